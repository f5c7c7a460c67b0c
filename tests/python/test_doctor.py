"""`mixccl doctor`, alone and on the testbed."""

import json
import os
import subprocess

from testbed import Host


def alone(cli, *arguments, prefix=(), **env):
    command = [*prefix, cli, "doctor", *arguments]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=120)


def findings(report, kind):
    return [finding for finding in report["findings"] if finding["kind"] == kind]


def test_alone_it_starts_ranks_and_measures_shared_memory(cli):
    done = alone(cli)
    assert (done.returncode, done.stderr) == (0, "")
    assert " ranks on 1 host" in done.stdout
    assert [line.split()[3] for line in done.stdout.splitlines() if line.startswith("1 -> 0")] == ["shm"]
    assert "All-reduce of 4 MiB: correct" in done.stdout


def test_it_tries_a_chain_of_ranks_and_notices_too_few_cores(cli):
    core = min(os.sched_getaffinity(0))
    done = alone(cli, "--ranks", "5", "--json", prefix=["taskset", "-c", str(core)])
    report = json.loads(done.stdout)
    assert done.returncode == 0 and report["ok"]
    assert [rank["cpus"] for rank in report["ranks"]] == [[core]] * 5
    chain = {(rank, rank + 1) for rank in range(4)}
    assert {(path["from"], path["to"]) for path in report["paths"]} == chain | {(b, a) for a, b in chain}
    assert report["all_reduce"]["wrong"] == 0
    assert "5 ranks on 1 core" in findings(report, "more_ranks_than_cores")[0]["symptom"]


def test_one_rank_has_no_links(cli):
    report = json.loads(alone(cli, "--ranks", "1", "--json").stdout)
    assert (report["ok"], report["paths"], report["findings"]) == (True, [], [])


def test_it_names_the_setting_that_forces_tcp(cli):
    report = json.loads(alone(cli, "--ranks", "2", "--json", MIXCCL_TRANSPORT="tcp").stdout)
    assert [link["from_nic"] for path in report["paths"] for link in path["links"]] == ["lo", "lo"]
    assert [each["cure"] for each in findings(report, "tcp_on_one_machine")] == ["unset MIXCCL_TRANSPORT"]


def test_an_absent_interface_is_an_error_that_lists_the_real_ones(cli):
    done = alone(cli, MIXCCL_SOCKET_IFNAME="absent0")
    assert done.returncode != 0
    assert '"absent0" matches no usable interface' in done.stderr
    assert "lo (127.0.0.1)" in done.stderr


def test_it_measures_each_link_and_finds_the_slow_and_the_unused_nic(cli, testbed):
    bed = testbed([Host(nics=(400, 40)), Host(nics=(400, 400, 400))])
    report = json.loads(bed.run([cli, "doctor", "--json"])[0].stdout)
    assert [[nic["name"] for nic in rank["nics"]] for rank in report["ranks"]] == [
        ["eth0", "eth1"],
        ["eth0", "eth1", "eth2"],
    ]
    assert len(report["paths"]) == 2
    for path in report["paths"]:
        megabits = {link["from_nic"]: link["bytes_per_second"] * 8e-6 for link in path["links"]}
        # A busy machine only lowers a speed. The shaper's burst raises it a little.
        assert megabits["eth1"] < 60
        assert megabits["eth1"] < megabits["eth0"] < 440
    assert [each["symptom"][:14] for each in findings(report, "slower_than_siblings")] == ["eth1 of rank 0"]
    assert [each["symptom"][:14] for each in findings(report, "unused_nic")] == ["eth2 of rank 1"]
    assert "their NICs report 20.0 Gbit/s" in findings(report, "below_nic_speed")[0]["symptom"]
    assert report["ok"]

"""Jobs that are short of descriptors, ports or /dev/shm, and calls beyond 32 bits."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest

from test_cli import mixccl
from test_launchers import SETTINGS, free_master_port, start
from test_networks import firewall, shell
from testbed import Host

BARRIER = ["bench", "barrier", "-n", "1", "-w", "0"]


@pytest.fixture
def program(build_dir):
    return [sys.executable, Path(__file__).with_name("limits_rank.py"), build_dir / "lib/libmixccl.so"]


def open_files(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_run_lifts_its_own_soft_limit_but_not_that_of_the_ranks(cli):
    script = f"ulimit -Sn; ulimit -Sn 256; exec '{cli}' {' '.join(BARRIER)} > /dev/null"
    done = mixccl(cli, "run", "-n", 16, "sh", "-c", script, env=SETTINGS, preexec_fn=open_files(16, 256))
    assert (done.returncode, done.stdout.split()) == (0, ["16"] * 16), done.stderr


def test_run_names_a_hard_limit_that_is_too_low(cli):
    done = mixccl(cli, "run", "-n", 32, cli, *BARRIER, env=SETTINGS, preexec_fn=open_files(32, 32))
    assert done.returncode == 1
    assert "of the 32 ranks; raise its `ulimit -n`" in done.stderr


def test_all_ranks_hear_that_rank_0_has_too_few_descriptors(cli):
    job = {"MIXCCL_STORE": f"127.0.0.1:{free_master_port()}", "MIXCCL_WORLD_SIZE": "24"}
    ranks = [
        start(["prlimit", f"--nofile={256 if rank else 24}", cli, *BARRIER], MIXCCL_RANK=str(rank), **job)
        for rank in range(24)
    ]
    for output in [rank.communicate()[0] for rank in ranks]:
        assert "of the 24 ranks; raise its `ulimit -n`" in output


def test_the_stores_port_may_be_the_first_of_the_range(cli):
    port = free_master_port()
    job = {"MIXCCL_STORE": f"127.0.0.1:{port}", "MIXCCL_PORT_RANGE": f"{port}-{port + 2}"}
    ranks = [start([cli, *BARRIER], MIXCCL_RANK=rank, MIXCCL_WORLD_SIZE="2", **job) for rank in "01"]
    outputs = [rank.communicate()[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs


@pytest.mark.parametrize("scenario", ["split", "separate"])
def test_eight_ports_serve_twenty_groups(program, testbed, scenario):
    bed = testbed([Host(2), Host(2)])
    ports = "30000-30007"
    for host in range(2):
        firewall(bed, host, f"tcp dport != {ports} drop")
    done = bed.run([*program, scenario], env={"MIXCCL_PORT_RANGE": ports}, timeout=120)
    assert [(rank.stdout, rank.stderr) for rank in done] == [("ok\n", "")] * 4


@pytest.mark.parametrize(
    "script",
    [
        pytest.param("mount -t tmpfs -o size=64m shm /dev/shm", id="64 MB"),
        pytest.param("mount -t tmpfs -o size=1m shm /dev/shm; fallocate -l 1M /dev/shm/full", id="full"),
        pytest.param("mount -t tmpfs -o ro shm /dev/shm", id="read-only"),
    ],
)
def test_ranks_share_memory_whatever_the_state_of_dev_shm(program, testbed, script):
    bed = testbed([Host(8)])
    shell(bed, 0, script)
    done = bed.run([*program, "128M"], timeout=300)
    assert [(rank.stdout, rank.stderr) for rank in done] == [("ok\n", "")] * 8
    loopback = subprocess.check_output(bed.command(0, ["cat", "/sys/class/net/lo/statistics/tx_bytes"]))
    assert int(loopback) < 10 << 20


@pytest.mark.slow
@pytest.mark.parametrize("transport", [{}, {"MIXCCL_TRANSPORT": "tcp"}], ids=["shm", "tcp"])
def test_calls_of_more_than_2_to_the_32_elements(cli, program, transport):
    """Needs 9 GB of memory."""
    job = start([cli, "run", "-n", "2", *program, "huge"], **transport)
    assert (job.communicate()[0], job.returncode) == ("ok\nok\n", 0)

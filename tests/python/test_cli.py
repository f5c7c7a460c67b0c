"""The `mixccl` command itself, and `mixccl run`."""

import os
import pty
import re
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest


def mixccl(cli, *arguments, env=None, **options):
    return subprocess.run(
        [cli, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )


@contextmanager
def job(cli, script):
    """Two ranks of a shell script, with the first line that each has printed."""
    command = [cli, "run", "-n", "2", "sh", "-c", script]
    # A test run in the background inherits an ignored SIGINT.
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as launcher:
        try:
            yield launcher, [launcher.stdout.readline().strip() for _ in range(2)]
        finally:
            launcher.kill()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_version_is_that_of_the_header(cli):
    header = (Path(__file__).parents[2] / "include/mixccl/mixccl.h").read_text()
    version = ".".join(re.findall(r"#define MIXCCL_VERSION_[A-Z]+ (\d+)", header))
    assert mixccl(cli, "--version").stdout == f"mixccl {version}\n"


def test_the_manual_names_every_subcommand(cli):
    listed = re.findall(r"^  ([a-z][a-z-]+) ", mixccl(cli, "--help").stdout.partition("SUBCOMMAND]")[2], re.M)
    assert {"run", "bench", "path", "build-torch"} <= set(listed)
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    assert [name for name in listed if f"mixccl {name}" not in manual] == []


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "bench"),
        (["frobnicate"], "frobnicate"),
        (["run", "true"], "--ranks"),
        (["run", "-n", "0", "true"], "--ranks"),
        (["run", "-n", "2"], "PROGRAM"),
        (["path", "share"], "known: include, lib, cmake"),
    ],
)
def test_bad_usage_is_named(cli, arguments, complaint):
    done = mixccl(cli, *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


def test_path_follows_the_installation_through_a_link(cli, tmp_path):
    prefix = tmp_path / "prefix"
    for folder in ("bin", "include"):
        (prefix / folder).mkdir(parents=True)
    link = tmp_path / "link"
    link.symlink_to(shutil.copy(cli, prefix / "bin"))
    missing = mixccl(link, "path", "cmake")
    assert missing.returncode == 1
    assert f"{prefix}/lib/cmake/mixccl does not exist" in missing.stderr

    (prefix / "lib/cmake/mixccl").mkdir(parents=True)
    for part, folder in {"include": "include", "lib": "lib", "cmake": "lib/cmake/mixccl"}.items():
        assert mixccl(link, "path", part).stdout == f"{prefix / folder}\n"


def test_build_torch_is_handed_to_python(cli, tmp_path):
    python = tmp_path / "python3"
    python.write_text('#!/bin/sh\necho "$@"\nexit 7\n')
    python.chmod(0o755)
    done = mixccl(cli, "build-torch", "--help", "a", "--b", env={"PATH": str(tmp_path)})
    assert (done.returncode, done.stdout) == (7, "-m mixccl build-torch --help a --b\n")


def environments(cli, **env):
    """Each rank's variables, by rank."""
    with tempfile.TemporaryDirectory() as folder:
        mixccl(cli, "run", "-n", 3, "sh", "-c", 'env -0 > "$RANK"', env=env, cwd=folder, check=True)
        texts = [file.read_text() for file in sorted(Path(folder).iterdir())]
    return [dict(entry.split("=", 1) for entry in text.split("\0") if entry) for text in texts]


def test_ranks_get_our_variables_and_those_of_torchrun(cli):
    ranks = environments(cli, RANK="9", MIXCCL_JOB_KEY="")
    assert len(ranks) == 3
    for rank, variables in enumerate(ranks):
        assert {variables[name] for name in ("MIXCCL_RANK", "RANK", "LOCAL_RANK")} == {str(rank)}
        assert {variables[name] for name in ("MIXCCL_WORLD_SIZE", "WORLD_SIZE", "LOCAL_WORLD_SIZE")} == {"3"}
        assert variables["MASTER_ADDR"] == "127.0.0.1"
        for name in ("MIXCCL_STORE", "MIXCCL_JOB_KEY", "MASTER_PORT"):
            assert variables[name] == ranks[0][name]
    host, port = ranks[0]["MIXCCL_STORE"].split(":")
    assert host == "127.0.0.1"
    assert port != ranks[0]["MASTER_PORT"]


def test_each_job_gets_a_new_key_unless_one_is_set(cli):
    keys = [environments(cli, MIXCCL_JOB_KEY=key)[0]["MIXCCL_JOB_KEY"] for key in ("", "", "chosen")]
    assert keys[0] != keys[1]
    assert len(keys[0]) == 64
    assert keys[2] == "chosen"


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_everything_after_the_program_belongs_to_it(cli, separator):
    words = ["-n", "5", "--help", "--", "run", "bench", "", "a b", "[x,y]", "++", "--ranks=2"]
    done = mixccl(cli, "run", "-n", 1, *separator, "printf", "%s\n", *words)
    assert done.stdout.splitlines() == words


def test_only_rank_0_reads_the_input(cli):
    done = mixccl(cli, "run", "-n", 2, "sh", "-c", 'echo "$RANK:$(cat)"', input="text")
    assert sorted(done.stdout.split()) == ["0:text", "1:"]


def test_a_missing_program_is_named_once(cli):
    done = mixccl(cli, "run", "-n", 3, "/no/such/program")
    assert done.returncode == 1
    assert done.stderr == 'mixccl: cannot run "/no/such/program": No such file or directory\n'


@pytest.mark.parametrize(
    ("failure", "status", "reason"),
    [("exit 3", 3, "exited with status 3"), ("kill -9 $$", 137, "killed by signal 9")],
)
def test_a_failed_rank_is_named_and_the_others_are_ended(cli, failure, status, reason):
    done = mixccl(cli, "run", "-n", 3, "sh", "-c", f'[ "$RANK" = 1 ] && {failure}; sleep 600')
    assert done.returncode == status
    assert re.findall(r"rank (\d)", done.stderr) == ["1"]
    assert reason in done.stderr


def test_a_rank_that_leaves_the_others_in_a_start_up_is_named(cli):
    script = f"echo; [ $RANK = 1 ] || MIXCCL_TIMEOUT=60 exec '{cli}' bench barrier"
    with job(cli, script) as (launcher, _):
        assert "rank 1 has exited with status 0, but other ranks wait" in launcher.stderr.readline()


def test_a_rank_that_ignores_the_request_to_end_is_killed(cli):
    with job(cli, "trap '' TERM; echo $$; exec sleep 600") as (launcher, pids):
        os.kill(int(pids[0]), signal.SIGKILL)
        assert launcher.wait(60) == 137
        assert not is_running(pids[1])


def test_what_the_ranks_leave_running_is_ended(cli):
    done = mixccl(cli, "run", "-n", 2, "sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!")
    assert (done.returncode, done.stderr) == (0, "")
    assert [is_running(pid) for pid in done.stdout.split()] == [False, False]


def test_a_child_from_before_the_launcher_is_left_alone(cli):
    script = f"sleep 600 >/dev/null 2>&1 & echo $!; exec '{cli}' run -n 1 true"
    pid = int(mixccl("sh", "-c", script).stdout)
    assert is_running(pid)
    os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("name", ["TERM", "INT", "USR1"])
def test_signals_reach_every_rank(cli, name):
    with job(cli, f"trap 'echo saved; exit 0' {name}; echo ready; sleep 600 & wait") as (launcher, _):
        launcher.send_signal(signal.Signals[f"SIG{name}"])
        assert launcher.wait(60) == 0
        assert launcher.stdout.read().split() == ["saved", "saved"]


def test_a_second_signal_ends_ranks_that_ignored_the_first(cli):
    with job(cli, "trap 'echo ignored' INT; echo ready; while :; do sleep 600 & wait; done") as (launcher, _):
        launcher.send_signal(signal.SIGINT)
        assert launcher.stdout.readline() == "ignored\n"
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(60) == -signal.SIGINT


def test_ctrl_c_at_a_terminal_ends_the_job_quietly(cli):
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--ctty", "env", "--default-signal=INT", cli, "run", "-n", "1"]
    command += ["sh", "-c", "read line; echo $line; exec sleep 600"]
    with subprocess.Popen(
        command, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as launcher:
        try:
            os.write(keyboard, b"typed\n")
            assert launcher.stdout.readline() == b"typed\n"
            os.write(keyboard, b"\x03")
            assert launcher.wait(60) == -signal.SIGINT
            assert launcher.stderr.read() == b""
        finally:
            launcher.kill()
            os.close(keyboard)
            os.close(terminal)


def test_ranks_die_with_a_killed_launcher(cli):
    with job(cli, "echo $$; exec sleep 600") as (launcher, pids):
        launcher.kill()
    deadline = time.monotonic() + 60
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(is_running, pids))

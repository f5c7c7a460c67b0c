"""Start-up under the real torchrun and both real mpiruns. Slurm is present by its variables only."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from testbed import Host

CACHE = Path(os.environ.get("MIXCCL_CACHE_DIR") or "~/.cache/mixccl").expanduser()
SETTINGS = {"MIXCCL_SOCKET_IFNAME": "lo", "MIXCCL_TIMEOUT": "120"}
MPIRUN_FLAGS = {
    "openmpi": ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
    "mpich": ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"],
}
# Trades the testbed's variables, which are torchrun's, for those of srun.
AS_SRUN = """SLURM_PROCID=$RANK SLURM_NTASKS=$WORLD_SIZE SLURM_JOB_ID=4711 SLURM_STEP_ID=2 \
SLURM_STEP_NODELIST='host[0-1]' exec env -u RANK -u WORLD_SIZE -u MASTER_ADDR -u MASTER_PORT "$@" """

RESTARTING_SCRIPT = """
import os, sys, time, torch, torch.distributed as dist

def all_reduce_in_new_group():
    dist.init_process_group("mixccl")
    value = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(value)
    dist.destroy_process_group()
    return value.item()

first = all_reduce_in_new_group()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "1":
    time.sleep(1)  # Rank 0 is killed in the middle of its second start-up.
    sys.exit(1)
os.write(1, f"sums {first} {all_reduce_in_new_group()}\\n".encode())
"""


@pytest.fixture
def program(build_dir):
    script = Path(__file__).with_name("launched_rank.py")
    return lambda tag: [sys.executable, "-I", script, build_dir / "lib/libmixccl.so", str(tag)]


def is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def free_master_port():
    """It and the 200 ports above it are free, and are not among those that the kernel hands out."""
    starts = range(12000 + os.getpid() % 30 * 200, 32000, 200)
    return next(start for start in starts if all(map(is_free, range(start, start + 200))))


def start(command, **settings):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=os.environ | SETTINGS | settings, text=True, **pipes)


def finish(job):
    try:
        output = job.communicate(timeout=300)[0]
    finally:
        job.terminate()
    assert job.returncode == 0, output
    return output


def check(output, size, tag, starts=3):
    expected = [f"rank {rank} has {list(range(tag, tag + size))}" for rank in range(size)] * starts
    assert sorted(re.findall(r"rank \d+ has \[.*?\]", output)) == sorted(expected), output


def torchrun(size, port, *arguments):
    place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}", *place, *arguments]


def test_two_torchrun_jobs_on_neighbouring_ports(program):
    port = free_master_port()
    jobs = [start(torchrun(3, port + i, "--no-python", *program(100 * i))) for i in range(2)]
    for i, job in enumerate(jobs):
        check(finish(job), 3, 100 * i)


def test_workers_that_torchrun_restarts_ignore_what_they_left_in_its_store(backend, tmp_path):
    script = tmp_path / "restarting.py"
    script.write_text(RESTARTING_SCRIPT)
    output = finish(start(torchrun(2, free_master_port(), "--max-restarts=1", script)))
    assert output.count("sums 3 3") == 2, output


@pytest.mark.parametrize("mpi", MPIRUN_FLAGS)
def test_two_mpirun_jobs_at_once_need_no_settings(program, mpi):
    mpirun = CACHE / "mpi" / mpi / "bin/mpirun"
    if not mpirun.exists():
        pytest.skip(f"there is no {mpirun}: install micromamba, and run `scripts/setup.sh mpi`")
    # The second job's ranks each have a parent of their own, as below a wrapper script.
    wrappers = [[], ["sh", "-c", '"$@"; exit $?', "sh"]]
    jobs = [start([mpirun, *MPIRUN_FLAGS[mpi], "-n", "3", *wrappers[i], *program(100 * i)]) for i in range(2)]
    for i, job in enumerate(jobs):
        check(finish(job), 3, 100 * i)


def test_two_slurm_steps_on_one_node(program):
    job = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_JOB_ID": str(os.getpid())}
    steps = [
        [start(program(100 * step), SLURM_PROCID=rank, SLURM_STEP_ID=str(step), **job) for rank in "01"]
        for step in range(2)
    ]
    for step, ranks in enumerate(steps):
        check("".join(map(finish, ranks)), 2, 100 * step)


def test_mixccl_run_serves_repeated_start_ups(program, cli):
    check(finish(start([cli, "run", "-n", "4", *program(7)])), 4, 7)


def run_on(bed, command, **settings):
    done = bed.run(command, env={"MIXCCL_SOCKET_IFNAME": "", **settings})
    return "".join(rank.stdout for rank in done)


def test_a_slurm_step_meets_on_the_first_host_of_its_list(program, testbed):
    check(run_on(testbed([Host(2), Host(1)]), ["sh", "-c", AS_SRUN, "sh", *program(5)]), 3, 5)


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_hosts_without_names_meet_by_launcher_by_store_and_by_id(program, testbed, tmp_path, ipv6):
    bed = testbed([Host(2), Host(2, nics=(1000, 1000))], ipv6=ipv6, resolve=False)
    check(run_on(bed, program(1), MIXCCL_PORT_RANGE="5000-5007"), 4, 1)
    store = f"[{bed.address(0)}]:6000" if ipv6 else f"{bed.address(0)}:6000"
    check(run_on(bed, program(2), MIXCCL_STORE=store, MIXCCL_JOB_KEY="ours"), 4, 2)
    check(run_on(bed, [*program(3), tmp_path / "id"]), 4, 3, starts=1)

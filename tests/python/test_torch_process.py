"""The backend as a guest in a Python process: signals, forks, output, idle time and exit."""

import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranks import PATIENCE, Ranks, announce, await_event, join, on_new_ranks
from tensors import assert_equal, numbered, total


def assert_sums(rank, count=6):
    tensor = numbered(rank, count)
    dist.all_reduce(tensor)
    assert_equal(tensor, total(count, range(2)))


def assert_interrupted(wait):
    """Without the signal, `wait` would outlast the test."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        wait()


@on_new_ranks(2)
def test_ctrl_c_ends_start_up(rank):
    from mixccl import _extension

    _extension.load()
    assert_interrupted(lambda: join(store=f"lonely {rank}", timeout=10 * PATIENCE))


@on_new_ranks(2)
def test_ctrl_c_ends_a_barrier(rank):
    join(timeout=10 * PATIENCE)
    if rank == 0:
        assert_interrupted(dist.barrier)
        announce("interrupted")
    await_event("interrupted")


@on_new_ranks(2)
def test_ctrl_c_ends_a_wait_which_can_be_taken_up_again(rank):
    join(timeout=10 * PATIENCE)
    if rank == 1:
        await_event("interrupted")
    tensor = numbered(rank)
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        assert_interrupted(work.wait)
        announce("interrupted")
    work.wait()
    assert_equal(tensor, total(ranks=range(2)))


@on_new_ranks(2)
def test_signals_whose_handlers_return_harm_nothing(rank):
    def handle(*_):
        announce(f"handled {rank}")

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    join()
    for count in range(0, 400_000, 20_000):
        assert_sums(rank, count)
    signal.setitimer(signal.ITIMER_REAL, 0)
    await_event(f"handled {rank}")


@on_new_ranks(2)
def test_no_signal_is_caught_or_ignored(rank):
    def dispositions():
        lines = Path("/proc/self/status").read_text().splitlines()
        return [line for line in lines if line.startswith(("SigCgt", "SigIgn", "SigBlk"))]

    threading.Thread().start()  # libc takes signals of its own with the first thread.
    before = dispositions()
    join()
    dist.all_reduce(numbered(rank), async_op=True).get_future().wait()
    assert dispositions() == before


@on_new_ranks(2)
def test_waiting_burns_no_processor_time(rank):
    join()
    dist.all_reduce(numbered(rank), async_op=True).get_future().wait()
    before = time.process_time()
    if rank == 1:
        time.sleep(1.5)
    dist.barrier()
    assert time.process_time() - before < 0.15


@on_new_ranks(2)
def test_data_loader_workers_may_fork_while_calls_are_pending(rank):
    join()
    pending = dist.irecv(torch.empty(6), 1 - rank)

    def use_group(_worker):
        with pytest.raises(dist.DistBackendError, match="forked"):
            dist.barrier()

    loader = torch.utils.data.DataLoader(
        range(4), num_workers=1, multiprocessing_context="fork", worker_init_fn=use_group
    )
    for _ in range(2):
        for batch in loader:
            assert_sums(rank, 100_000 * int(batch))
    dist.send(numbered(rank), 1 - rank)
    pending.wait()


def communicate_until_killed(rank, delay):
    from mixccl import _extension, empty

    _extension.load()
    threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
    try:
        join()
        while True:
            dist.all_reduce(empty(1 << 18).zero_())
    except dist.DistBackendError:
        signal.pause()


def test_killed_ranks_leave_no_file(backend, tmp_path):
    def files():
        return [*tmp_path.iterdir(), *Path("/dev/shm").glob("*mixccl*")]

    environment = {name: str(tmp_path) for name in ["TMPDIR", "XDG_RUNTIME_DIR"]}
    before, delays = files(), random.Random(0)
    for longest in [0.005, 0.02, 0.05, 0.3]:
        with Ranks(2, environment=environment) as ranks:
            ranks.run(communicate_until_killed, delays.uniform(0, longest), may_die=[0, 1])
            assert ranks.finish() == 2 * [-signal.SIGKILL]
    assert files() == before


def run_script(tmp_path, body, before_torch=""):
    """Runs two new interpreters to their very end, and returns each one's status and output."""
    script = f"""
import atexit, os, sys, threading, time
{before_torch}
import torch, torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("mixccl", init_method="file://{tmp_path}/store", rank=rank, world_size=2)
{textwrap.dedent(body)}
"""
    command = [sys.executable, "-c", script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*command, str(rank)], **pipes) for rank in range(2)]
    try:
        outputs = [process.communicate(timeout=PATIENCE.total_seconds())[0] for process in processes]
        return [(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]
    finally:
        for process in processes:
            process.kill()


def test_a_stock_script_prints_nothing_and_a_forked_child_may_exit(backend, tmp_path):
    body = """
        import warnings
        warnings.filterwarnings("ignore", ".*use of fork.*")
        tensor = torch.ones(3)
        work = dist.all_reduce(tensor, async_op=True)
        if os.fork() == 0:
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        work.wait()
        dist.all_reduce(tensor)
        print(tensor.tolist())
        dist.destroy_process_group()
    """
    assert run_script(tmp_path, body) == 2 * [(0, "[4.0, 4.0, 4.0]\n")]


def test_exit_without_clean_up_finishes_calls_callbacks_and_exit_handlers(backend, tmp_path):
    before_torch = "atexit.register(lambda: dist.all_reduce(tensor, async_op=True).get_future().then(report))"
    body = """
        def report(future):
            time.sleep(0.2)
            print(future.value()[0].unique().tolist())
        tensor = torch.ones(1 << 20)
        unmatched = dist.irecv(torch.empty(1), 1 - rank)
        dist.all_reduce(tensor, async_op=True)
    """
    assert run_script(tmp_path, body, before_torch) == 2 * [(0, "[4.0]\n")]


def test_a_failing_rank_exits_although_its_calls_and_a_daemon_thread_still_wait(backend, tmp_path):
    body = """
        other = dist.new_group()
        dist.barrier()
        if rank == 0:
            threading.Thread(target=dist.barrier, args=[other], daemon=True).start()
            dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda future: future.value())
            time.sleep(0.2)
            sys.exit(3)
        try:
            dist.recv(torch.empty(1), 0)
        except dist.DistBackendError:
            print("peer gone")
    """
    assert run_script(tmp_path, body) == [(3, ""), (0, "peer gone\n")]

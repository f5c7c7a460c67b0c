"""Processes that run test functions as ranks. They are forked from one that has imported torch already."""

import contextlib
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta

import pytest

# Only there to end a test that hangs.
PATIENCE = timedelta(seconds=120)

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp", "hypothesis", "pytest"])

seat = {}  # in a rank: its number, the number of ranks, and a directory that they share


def join(backend="mixccl", store="store", timeout=PATIENCE, **options):
    """In a rank: makes the default group."""
    import torch.distributed as dist

    file_store = dist.FileStore(os.path.join(seat["directory"], store), -1)
    dist.init_process_group(
        backend, store=file_store, rank=seat["rank"], world_size=seat["size"], timeout=timeout, **options
    )


def announce(event):
    """In a rank: tells the others, by other means than the backend, that `event` has happened."""
    open(os.path.join(seat["directory"], event), "w").close()


def await_event(event):
    wait_until(lambda: os.path.exists(os.path.join(seat["directory"], event)))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE.total_seconds() / 2
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


@functools.cache
def last_ranks(size):
    """In all ranks at once: a group of the last `size`, whose numbers differ from the default group's."""
    import torch.distributed as dist

    return dist.new_group(list(range(seat["size"] - size, seat["size"])), timeout=PATIENCE)


def serve(connection, rank, size, directory, environment, joined):
    os.environ.update(environment)
    seat.update(rank=rank, size=size, directory=directory)
    if joined:
        join()
    while (request := connection.recv()) is not None:
        module, name, args, kwargs = request
        try:
            function = getattr(importlib.import_module(module), name)
            connection.send((True, getattr(function, "body", function)(rank, *args, **kwargs)))
        except BaseException:
            connection.send((False, traceback.format_exc()))
    sys.exit(0)


class Ranks:
    """Starts on first use, and again after a failure, which may have left the ranks out of step."""

    def __init__(self, size, join=False, environment=None):
        self.size, self.join, self.environment = size, join, environment or {}
        self.processes, self.connections, self.directory = [], [], None

    def start(self):
        self.directory = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = (theirs, rank, self.size, self.directory.name, self.environment, self.join)
            self.processes.append(context.Process(target=serve, args=args))
            self.processes[-1].start()
            self.connections.append(ours)
            theirs.close()

    def run(self, function, /, *args, may_die=(), **kwargs):
        """Calls `function(rank, ...)`, which is a module's own, in all ranks. Returns results by rank."""
        if not self.processes:
            self.start()
        for connection in self.connections:
            connection.send((function.__module__, function.__name__, args, kwargs))
        results, waiting = [None] * self.size, list(self.connections)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, PATIENCE.total_seconds())
            if not ready:
                self.fail(f"ranks {[self.connections.index(connection) for connection in waiting]} hang")
            rank = self.connections.index(ready[0])
            waiting.remove(ready[0])
            try:
                succeeded, results[rank] = ready[0].recv()
            except (EOFError, ConnectionError):
                self.processes[rank].join()
                if rank not in may_die:
                    self.fail(f"rank {rank} ended with status {self.processes[rank].exitcode}")
            else:
                if not succeeded:
                    self.fail(f"rank {rank} failed:\n{results[rank]}")
        return results

    def fail(self, message):
        self.kill()
        raise AssertionError(message)

    def finish(self):
        """Lets the ranks end, and returns their exit statuses."""
        for connection in self.connections:
            with contextlib.suppress(ConnectionError):
                connection.send(None)
        for process in self.processes:
            process.join(PATIENCE.total_seconds())
        return [process.exitcode for process in self.processes]

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.directory:
            self.directory.cleanup()
        self.processes, self.connections, self.directory = [], [], None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def as_test(body, fixture, run):
    @functools.wraps(body)
    def test(**parameters):
        run(parameters.pop(fixture), parameters)

    rank, *others = inspect.signature(body).parameters.values()
    test.__signature__ = inspect.Signature([rank.replace(name=fixture), *others])
    test.body = body
    return test


def on_pool(body):
    """Makes a test of `body(rank, ...)`, which runs in every rank of the pool."""
    return as_test(body, "pool", lambda pool, parameters: pool.run(body, **parameters))


def on_new_ranks(size, may_die=(), **environment):
    """The same in new processes that have no group yet. All but `may_die` must then exit with status 0."""

    def decorate(body):
        def run(_backend, parameters):
            with Ranks(size, environment=environment) as ranks:
                ranks.run(body, may_die=may_die, **parameters)
                statuses = ranks.finish()
            if any(status != 0 for rank, status in enumerate(statuses) if rank not in may_die):
                pytest.fail(f"the exit statuses are {statuses}")

        return as_test(body, "backend", run)

    return decorate

"""One rank, through the C API alone: `limits_rank.py LIBRARY SCENARIO`. Prints "ok" if all was right."""

import ctypes
import os
import sys

import numpy as np

UINT8, INT32, SUM = 1, 4, 0
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
GROUPS = 20
PERIOD = 1_000_003  # a prime, so that an offset that wraps at a power of two lands on other values

library = ctypes.CDLL(sys.argv[1])
library.mixccl_last_error.restype = ctypes.c_char_p


def call(name, *arguments):
    if getattr(library, f"mixccl_{name}")(*arguments) != 0:
        sys.exit(library.mixccl_last_error().decode())


def start_up():
    comm = ctypes.c_void_p()
    call("comm_init_env", ctypes.byref(comm), None)
    return comm


def check_sums(groups):
    """Each group comes with the ranks that are in it."""
    for number, (comm, members) in enumerate(groups):
        value = ctypes.pointer(ctypes.c_int32(number << RANK))
        call("all_reduce", value, value, ctypes.c_size_t(1), INT32, SUM, comm, None)
        assert value[0] == sum(number << rank for rank in members)
    for comm, _ in groups:
        call("comm_destroy", comm)


def separate_groups():
    check_sums([(start_up(), range(SIZE)) for _ in range(GROUPS)])


def split_groups():
    world = start_up()
    groups = [(world, range(SIZE))]
    for number in range(GROUPS):
        colors = [number >> rank & 1 for rank in range(SIZE)]
        comm = ctypes.c_void_p()
        call("comm_split", world, colors[RANK], RANK, ctypes.byref(comm), None)
        groups.append((comm, [rank for rank in range(SIZE) if colors[rank] == colors[RANK]]))
    check_sums(groups)


def pattern_of(rank):
    return np.random.default_rng(rank).integers(256 // SIZE, size=PERIOD, dtype=np.uint8)


def periods(array):
    return (array[at : at + PERIOD] for at in range(0, len(array), PERIOD))


def fill(array, pattern):
    for part in periods(array):
        part[:] = pattern[: len(part)]


def holds(array, pattern):
    return all(np.array_equal(part, pattern[: len(part)]) for part in periods(array))


def address(array):
    return ctypes.c_void_p(array.ctypes.data)


def check_all_reduce(comm, array):
    fill(array, pattern_of(RANK))
    call("all_reduce", address(array), address(array), ctypes.c_size_t(array.size), UINT8, SUM, comm, None)
    assert holds(array, sum(map(pattern_of, range(SIZE))))


def check_all_gather(comm, array):
    parts = array.reshape(SIZE, -1)
    mine = parts[RANK]
    fill(mine, pattern_of(RANK))
    call("all_gather", address(mine), address(array), ctypes.c_size_t(mine.size), UINT8, comm, None)
    assert all(holds(part, pattern_of(rank)) for rank, part in enumerate(parts))


def in_place(size, *checks):
    comm, array = start_up(), np.empty(size, np.uint8)
    for check in checks:
        check(comm, array)
    call("comm_destroy", comm)


SCENARIOS = {
    "separate": separate_groups,
    "split": split_groups,
    "128M": lambda: in_place(128 << 20, check_all_reduce),
    "huge": lambda: in_place(SIZE * (2**31 + 4099), check_all_reduce, check_all_gather),
}
SCENARIOS[sys.argv[2]]()
os.write(1, b"ok\n")

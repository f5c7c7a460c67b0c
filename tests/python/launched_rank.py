"""One rank, through the C API alone: `launched_rank.py LIBRARY TAG [ID_FILE]`.

Starts up three times, and prints what every rank contributed: TAG plus its rank. With ID_FILE it starts up
once, from a unique id that the last rank writes there.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

INT32 = 4
library = ctypes.CDLL(sys.argv[1])
library.mixccl_last_error.restype = ctypes.c_char_p


def call(name, *arguments):
    if getattr(library, f"mixccl_{name}")(*arguments) != 0:
        sys.exit(library.mixccl_last_error().decode())


def gather_and_destroy(comm):
    rank, size = ctypes.c_int(), ctypes.c_int()
    call("comm_rank", comm, ctypes.byref(rank))
    call("comm_size", comm, ctypes.byref(size))
    mine, everyones = ctypes.c_int32(int(sys.argv[2]) + rank.value), (ctypes.c_int32 * size.value)()
    call("all_gather", ctypes.byref(mine), everyones, ctypes.c_size_t(1), INT32, comm, None)
    call("comm_destroy", comm)
    os.write(1, f"rank {rank.value} has {list(everyones)}\n".encode())


def share_id(path, is_maker):
    if is_maker:
        unique_id = ctypes.create_string_buffer(128)
        call("get_unique_id", unique_id)
        path.with_suffix(".part").write_bytes(unique_id.raw)
        path.with_suffix(".part").rename(path)
    while not path.exists():
        time.sleep(0.01)
    return path.read_bytes()


comm = ctypes.c_void_p()
if len(sys.argv) > 3:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    call(
        "comm_init_rank", ctypes.byref(comm), size, share_id(Path(sys.argv[3]), rank == size - 1), rank, None
    )
    gather_and_destroy(comm)
else:
    for _ in range(3):
        call("comm_init_env", ctypes.byref(comm), None)
        gather_and_destroy(comm)

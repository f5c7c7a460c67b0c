"""Finds, builds and loads the backend's C++ module, which fits only the torch that it was compiled for."""

import ctypes
import fcntl
import importlib.util
import logging
import os
import threading
from pathlib import Path
from types import ModuleType

import torch

from mixccl import _compiler
from mixccl._prefix import LIBRARY, prefix

ADVICE = (
    "Run `mixccl build-torch` where there is a C++20 compiler and this same torch, "
    "or point MIXCCL_CACHE_DIR at a directory that `mixccl build-torch --output DIR` has filled."
)

_loading = threading.Lock()
_module: ModuleType | None = None


def cache_directory() -> Path:
    return Path(os.path.expanduser(os.environ.get("MIXCCL_CACHE_DIR") or "~/.cache/mixccl"))


def path_under(root: Path) -> Path:
    return root / "backends" / f"{_compiler.build_name()}.so"


def build_under(root: Path) -> Path:
    """Builds the module unless it is there. Of ranks that start together, one builds and the others wait."""
    path = path_under(root)
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                compile_into(path)
    except OSError as error:
        raise _compiler.BuildError(f"cannot write to {path.parent}: {error.strerror}") from None
    return path


def compile_into(path: Path) -> None:
    command = _compiler.command()
    logging.getLogger("mixccl").warning(
        "mixccl: compiling the backend for torch %s, once; this takes about a minute", torch.__version__
    )
    # Some network file systems lock only within a host, so each builder has a file of its own.
    partial = path.with_suffix(f".{os.uname().nodename}.{os.getpid()}.partial")
    try:
        _compiler.run(command, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def find_or_build() -> Path:
    prebuilt = path_under(prefix())
    if prebuilt.exists():
        return prebuilt
    try:
        return build_under(cache_directory())
    except _compiler.BuildError as error:
        problem = f"mixccl has no backend for torch {torch.__version__}, and cannot build one: {error}"
        raise _compiler.BuildError(f"{problem}\n{ADVICE}") from None


def import_from(path: Path) -> ModuleType:
    # The module names its libraries without paths, so that it can be moved. Torch's are loaded already.
    ctypes.CDLL(str(prefix() / LIBRARY))
    spec = importlib.util.spec_from_file_location("mixccl._backend", path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        advice = f"Delete {path}, and run `mixccl build-torch`."
        raise ImportError(f"mixccl cannot load its backend: {error}\n{advice}") from None
    return module


def load() -> ModuleType:
    global _module
    with _loading:
        if _module is None:
            _module = import_from(find_or_build())
        return _module

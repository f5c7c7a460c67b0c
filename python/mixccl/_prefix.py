"""Where the native program, library and headers are."""

from pathlib import Path

import mixccl

LIBRARY = Path("lib/libmixccl.so")


def prefix() -> Path:
    """The package's directory with bin/, lib/ and include/. An editable install has several directories."""
    for directory in map(Path, mixccl.__path__):
        if (directory / LIBRARY).exists():
            return directory
    raise RuntimeError(f"{mixccl.__path__[0]} has no {LIBRARY}; install the package with `pip install`")

"""How the backend's module is built, cached and found. A script stands in for the slow compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ranks import Ranks


class Machine:
    """A copy of the package, an empty cache, and a compiler that counts its runs."""

    def __init__(self, root, build_dir, module):
        self.site, self.cache, self.log = root / "site", root / "cache", root / "compiler.log"
        self.package = self.site / "mixccl"
        shutil.copytree(
            build_dir / "python", self.site, symlinks=True, ignore=shutil.ignore_patterns("backends")
        )
        self.compiler = root / "compiler"
        self.set_compiler(f'for last; do :; done; sleep 0.3; cp {module} "$last"')
        self.environment = {"CXX": str(self.compiler), "MIXCCL_CACHE_DIR": str(self.cache)}

    def set_compiler(self, script):
        self.compiler.write_text(f"#!/bin/sh\necho run >> {self.log}\n{script}\n")
        self.compiler.chmod(0o755)

    def compilations(self):
        return len(self.log.read_text().split()) if self.log.exists() else 0

    def run(self, function, *args, ranks=1, **environment):
        with Ranks(ranks, environment=self.environment | environment) as processes:
            return processes.run(in_package, str(self.package), function, args)


def in_package(_rank, package, function, args):
    import mixccl

    mixccl.__path__[:] = [package]
    try:
        return function(*args)
    except (RuntimeError, ImportError, SystemExit) as error:
        return f"error: {error}"


def load(torch_version=None):
    from mixccl import _extension

    torch.__version__ = torch_version or torch.__version__
    return Path(_extension.load().__file__)


def command(*arguments):
    from mixccl.__main__ import main

    sys.argv = ["mixccl", *map(str, arguments)]
    return main()


@pytest.fixture
def machine(tmp_path, build_dir, backend):
    return Machine(tmp_path, build_dir, backend)


def test_ranks_that_start_together_compile_once_and_later_ones_not_at_all(machine):
    paths = machine.run(load, ranks=3) + machine.run(load)
    assert len(set(paths)) == 1 and paths[0].is_relative_to(machine.cache)
    assert machine.compilations() == 1


def test_another_torch_or_another_header_gets_its_own_build(machine):
    paths = machine.run(load) + machine.run(load, "2.99.0")
    header = (machine.package / "include/mixccl/mixccl.h").read_text()
    (machine.package / "include").unlink()
    (machine.package / "include/mixccl").mkdir(parents=True)
    (machine.package / "include/mixccl/mixccl.h").write_text(header + "\n")
    paths += machine.run(load)
    assert len(set(paths)) == machine.compilations() == 3


def test_a_build_in_the_package_needs_neither_compiler_nor_cache_until_torch_changes(machine):
    assert machine.run(command, "build-torch") == [None]
    bare = {"CXX": "", "PATH": "/nowhere"}
    assert machine.run(load, **bare)[0].is_relative_to(machine.package)
    assert not machine.cache.exists()

    [error] = machine.run(load, "2.99.0", **bare)
    assert "torch 2.99.0" in error and "no C++ compiler" in error and "mixccl build-torch" in error


def test_a_build_in_a_given_place_can_be_moved_and_is_only_read(machine, tmp_path):
    assert machine.run(command, "build-torch", "--output", tmp_path / "image") == [None]
    (tmp_path / "image").rename(machine.cache)
    for lock in machine.cache.rglob("*.lock"):
        lock.unlink()
    before = list(machine.cache.rglob("*"))
    assert machine.run(load)[0] in before
    assert list(machine.cache.rglob("*")) == before and machine.compilations() == 1


def test_a_cache_that_cannot_be_written_names_the_cure(machine):
    machine.cache.write_text("a file, which even root cannot use as a directory")
    [error] = machine.run(load)
    assert f"cannot write to {machine.cache}" in error and "mixccl build-torch" in error


def test_a_failed_build_shows_the_compilers_words_and_leaves_no_module(machine):
    machine.set_compiler('for last; do :; done; echo half > "$last"; echo "out of memory" >&2; exit 4')
    [error] = machine.run(load)
    assert "status 4" in error and "out of memory" in error
    assert [path.suffix for path in machine.cache.glob("*/*")] == [".lock"]


def test_a_damaged_module_is_named(machine):
    [path] = machine.run(load)
    path.write_text("damaged")
    assert f"Delete {path}" in machine.run(load)[0]


def test_an_old_torch_and_a_wrong_compiler_are_named(machine):
    assert "torch 2.8 or later" in machine.run(load, "2.7.1")[0]
    assert 'CXX is "g--"' in machine.run(load, CXX="g--")[0]


def test_importing_torch_registers_the_backend_and_loads_nothing_native(backend):
    check = (
        "import torch; print(torch.distributed.Backend.MIXCCL, 'libmixccl' in open('/proc/self/maps').read())"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "mixccl False\n"


def test_other_commands_go_to_the_native_program(backend):
    result = subprocess.run(
        [sys.executable, "-m", "mixccl", "path", "include"], capture_output=True, text=True
    )
    assert os.path.exists(f"{result.stdout.strip()}/mixccl/mixccl.h")

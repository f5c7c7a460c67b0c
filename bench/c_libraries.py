"""The libraries that c_api.py compares: how each is installed, linked with the timing loop, and launched.

Each is held to shared memory or to the loopback interface, its launcher included.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD_DIR = Path(os.environ.get("BUILD_DIR") or ROOT / "build").resolve()
MPI_DIR = Path(os.environ.get("MIXCCL_CACHE_DIR") or Path.home() / ".cache" / "mixccl").resolve() / "mpi"
CONDA_PACKAGES = {"openmpi": ["openmpi", "ucc"], "mpich": ["mpich"]}
UCX_ON_THIS_HOST = {"UCX_TLS": "sm,self"}


@dataclass(frozen=True)
class Point:
    op: str
    size: int
    warmups: int
    iterations: int


@dataclass(frozen=True)
class Timing:
    microseconds: float
    round_trips: tuple[float, float]  # nanoseconds between the cores, before and after


@dataclass(frozen=True)
class Run:
    """Each figure is that of the worst rank."""

    timings: list[Timing]  # by point
    extra_bytes: int
    log: str


@dataclass(frozen=True)
class Library:
    name: str
    launcher: Sequence[str | Path]  # takes -n
    program: Path
    environment: dict[str, str] = field(default_factory=dict)

    def with_settings(self, **settings: str) -> "Library":
        return replace(self, environment=self.environment | settings)

    def run(self, cores: Sequence[int], points: Sequence[Point], allocator: str = "malloc") -> Run:
        """Starts one rank for each entry of `cores`."""
        command = [*self.launcher, "-n", str(len(cores)), self.program, ",".join(map(str, cores)), allocator]
        command += [f"{p.op}:{p.size}:{p.warmups}:{p.iterations}" for p in points]
        with tempfile.NamedTemporaryFile() as probe:
            probe.truncate(64)
            done = subprocess.run(
                command,
                env=os.environ | self.environment | {"PROBE_FILE": probe.name},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
        lines = [line.split() for line in done.stdout.splitlines()]
        results = [
            [[*map(float, words[2:])] for words in lines if words[:2] == ["result", str(i)]]
            for i in range(len(points))
        ]
        if done.returncode != 0 or any(len(by_rank) != len(cores) for by_rank in results):
            sys.exit(f"{self.name} failed: {' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
        columns = (zip(*by_rank, strict=True) for by_rank in results)
        timings = [Timing(max(times), (min(before), min(after))) for times, before, after in columns]
        extra_bytes = max(int(words[1]) for words in lines if words[:1] == ["memory"])
        return Run(timings, extra_bytes, done.stdout + done.stderr)


def compile_loop(name: str, include: Path, lib: Path, *flags: str) -> Path:
    program = BUILD_DIR / "bench" / f"c_api_{name}"
    program.parent.mkdir(parents=True, exist_ok=True)
    command: list[str | Path] = [os.environ.get("CC", "cc"), "-O3", "-Wall", "-Wextra", f"-I{include}"]
    command += [ROOT / "bench" / "c_api_loop.c", "-o", program, f"-L{lib}", f"-Wl,-rpath,{lib}", *flags]
    subprocess.run(command, check=True)
    return program


@cache
def mpi_program(name: str) -> Path:
    prefix = MPI_DIR / name
    packages = CONDA_PACKAGES[name]
    if not all(any(prefix.glob(f"conda-meta/{package}-*.json")) for package in packages):
        installer = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
        if installer is None:
            sys.exit(f"{name} comes from conda-forge: install micromamba, or pass --no-peers")
        print(f"Installing {' and '.join(packages)} in {prefix}", flush=True)
        action = "install" if (prefix / "conda-meta").exists() else "create"
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run([installer, action, "-y", "-q", "-p", str(prefix), *channel, *packages], check=True)
    return compile_loop(name, prefix / "include", prefix / "lib", "-DWITH_MPI", "-lmpi")


def version(environment: str, package: str) -> str:
    return next((MPI_DIR / environment).glob(f"conda-meta/{package}-[0-9]*.json")).name.split("-")[1]


@cache
def mixccl() -> Library:
    cli = BUILD_DIR / "bin" / "mixccl"
    if not cli.exists():
        sys.exit(f"{cli} does not exist: run `make`, or set BUILD_DIR")
    program = compile_loop("mixccl", ROOT / "include", BUILD_DIR / "lib", "-lmixccl")
    return Library("mixccl", [cli, "run"], program, {"MIXCCL_SOCKET_IFNAME": "lo"})


def open_mpi() -> Library:
    program = mpi_program("openmpi")
    # The timing loop binds itself, in the same way for every library.
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    settings = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"}
    launcher: list[str | Path] = [MPI_DIR / "openmpi" / "bin" / "mpirun", *flags]
    return Library(
        f"Open MPI {version('openmpi', 'openmpi')}", launcher, program, settings | UCX_ON_THIS_HOST
    )


def open_mpi_with_ucc(cores: Sequence[int], ops: Sequence[str]) -> Library:
    """Open MPI falls back from UCC without a word, so this first makes it say what runs."""
    library = open_mpi().with_settings(OMPI_MCA_coll_ucc_enable="1", OMPI_MCA_coll_ucc_priority="100")
    probe = library.with_settings(OMPI_MCA_coll_ucc_verbose="3")
    for op in ops:
        log = probe.run(cores, [Point(op, 1024, 0, 1)]).log.replace("_", " ")
        call = op.replace("_", " " if op == "reduce_scatter" else "")
        if f"running ucc {call}" not in log or "running fallback" in log:
            sys.exit(f"Open MPI does not run {op} through UCC:\n{log}")
    return replace(library, name=f"with UCC {version('openmpi', 'ucc')}")


def mpich() -> Library:
    program = mpi_program("mpich")
    flags = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-bind-to", "none"]
    launcher: list[str | Path] = [MPI_DIR / "mpich" / "bin" / "mpiexec", *flags]
    return Library(f"MPICH {version('mpich', 'mpich')}", launcher, program, UCX_ON_THIS_HOST)

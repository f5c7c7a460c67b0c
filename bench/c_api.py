"""Times mixccl's C API beside Open MPI, Open MPI with UCC, and MPICH, on two cores of this host.

All run the loop of c_api_loop.c: float32, out of place, the same calls on the same cores, results checked.
The libraries take turns over several rounds. A figure is the slowest rank's median over the rounds that
placement.py finds comparable.
"""

import argparse
import os
import sys
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean, median

import c_libraries
import placement
from c_libraries import Library, Point
from report import Cell, Ratio, Report, format_bytes, parse_bytes

MIB = 1 << 20
MEAN_TARGETS = {"all_reduce": 1.4, "all_gather": 1.0, "reduce_scatter": 1.2}
SIZES = [8, 1 << 10, 64 << 10, MIB, 16 * MIB, 256 * MIB]
ROUND_TRIP = "core to core and back, ns"
MEMORY_SIZES = [256 * MIB, 2560 * MIB]


def two_cores() -> list[int]:
    """Two that this process may use; threads of one physical core only if there is no other choice."""
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        sys.exit("this benchmark needs two cores")

    def siblings(cpu: int) -> str:
        listing = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return listing.read_text() if listing.exists() else str(cpu)

    return [allowed[0], next((cpu for cpu in allowed if siblings(cpu) != siblings(allowed[0])), allowed[1])]


def proc_number(file: str, label: str) -> int:
    """The first number on the line that starts with `label:`."""
    lines = (line.partition(":") for line in Path(file).read_text().splitlines())
    return next(int(rest.split()[0]) for name, _, rest in lines if name.strip() == label)


def timed_point(op: str, size: int, ranks: int, most_iterations: int) -> Point:
    """Enough calls for some tens of milliseconds. Every rank gets at least one element."""
    iterations = max(2, min(most_iterations, 256 * MIB // size))
    return Point(op, max(size, 4 * ranks), max(1, iterations // 4), iterations)


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.ops: list[str] = options.ops
        self.chosen_sizes: list[int] | None = options.sizes
        self.sizes = self.chosen_sizes or SIZES
        self.rounds: int | None = options.rounds
        self.with_peers = not options.no_peers
        self.cores = two_cores()
        self.report = Report()

    @cached_property
    def peers(self) -> list[Library]:
        if not self.with_peers:
            return []
        return [
            c_libraries.open_mpi(),
            c_libraries.open_mpi_with_ucc(self.cores, self.ops),
            c_libraries.mpich(),
        ]

    def open_mpi(self, **settings: str) -> list[Library]:
        return [c_libraries.open_mpi().with_settings(**settings)] if self.with_peers else []

    def compare(
        self, title: str, libraries: list[Library], cores: list[int], most_iterations: int, usual_rounds: int
    ) -> dict[Point, float]:
        """Prints the times, and returns how much faster the first library is than the best of the others."""
        points = [
            timed_point(op, size, len(cores), most_iterations) for op in self.ops for size in self.sizes
        ]

        def contender(library: Library) -> placement.Contender:
            return lambda chosen: library.run(cores, chosen).timings

        results = placement.compare([*map(contender, libraries)], points, self.rounds or usual_rounds)
        ratios = {}
        rows: list[list[Cell]] = []
        for point, result in results.items():
            own, *others = result.microseconds
            if others:
                ratios[point] = min(others) / own
            ratio = Ratio(ratios[point]) if others else None
            rows.append([point.op, format_bytes(point.size), own, *others, ratio, result.round_trip_ns])
        names = [each.name for each in libraries]
        self.report.table(f"{title}, microseconds", ["call", "size", *names, "speed-up", ROUND_TRIP], rows)
        return ratios

    def worst_point(self, name: str, ratios: dict[Point, float], at_least: float) -> None:
        if ratios:
            worst = min(ratios, key=ratios.__getitem__)
            self.report.target(
                f"{name}, worst point ({worst.op}, {format_bytes(worst.size)})",
                ratios[worst],
                at_least=at_least,
            )

    def shared_memory(self) -> None:
        ratios = self.compare(
            "2 ranks, malloc'ed buffers",
            [c_libraries.mixccl(), *self.peers],
            self.cores,
            most_iterations=50_000,
            usual_rounds=5,
        )
        for op in self.ops if ratios else []:
            mean = geometric_mean(ratio for point, ratio in ratios.items() if point.op == op)
            self.report.target(f"{op} against the best MPI, geometric mean", mean, at_least=MEAN_TARGETS[op])
        self.worst_point("against the best MPI", ratios, 0.9)

    def mem_alloc(self) -> None:
        sizes = self.chosen_sizes or [size for size in SIZES if size >= 64 << 10]

        # Each copy follows its all-reduce on the same buffers, so that both meet the same memory.
        points = [timed_point(op, size, 2, 50_000) for size in sizes for op in ("all_reduce", "memcpy")]
        runs = [c_libraries.mixccl().run(self.cores, points, "mem_alloc") for _ in range(self.rounds or 9)]
        rows: list[list[Cell]] = []
        for index, size in enumerate(sizes):
            own, copy = (median(run.timings[2 * index + k].microseconds for run in runs) for k in (0, 1))
            cost = Ratio(own / copy)
            rows.append([format_bytes(size), own, copy, cost])
            if size >= 16 * MIB:
                self.report.target(
                    f"all_reduce of {format_bytes(size)} from mem_alloc, in memcpys", cost, at_most=1.25
                )
        self.report.table(
            "2 ranks, mixccl_mem_alloc buffers, against memcpy on both cores at once, microseconds",
            ["size", "all_reduce", "memcpy", "cost"],
            rows,
        )

    def crowded(self) -> None:
        libraries = [c_libraries.mixccl(), *self.open_mpi(OMPI_MCA_mpi_yield_when_idle="1")]
        ratios = self.compare(
            "4 ranks on 2 cores", libraries, self.cores * 2, most_iterations=3_000, usual_rounds=3
        )
        self.worst_point("4 ranks on 2 cores against Open MPI", ratios, 1.0)

    def tcp(self) -> None:
        libraries = [c_libraries.mixccl().with_settings(MIXCCL_TRANSPORT="tcp")]
        libraries += self.open_mpi(OMPI_MCA_btl="self,tcp", OMPI_MCA_btl_tcp_if_include="lo")
        for library in libraries:
            before = proc_number("/proc/net/dev", "lo")
            library.run(self.cores, [Point("all_reduce", 16 * MIB, 0, 1)])
            if proc_number("/proc/net/dev", "lo") - before < 2 * 16 * MIB:
                sys.exit(f"{library.name} did not send its data through the loopback interface")
        ratios = self.compare(
            "2 ranks over loopback TCP", libraries, self.cores, most_iterations=3_000, usual_rounds=5
        )
        self.worst_point("loopback TCP against Open MPI", ratios, 1.0)

    def memory(self) -> None:
        libraries = [c_libraries.mixccl(), *self.peers]
        rows: list[list[Cell]] = []
        for size in self.chosen_sizes or MEMORY_SIZES:
            points = [Point(op, max(size, 8), 0, 1) for op in self.ops]
            extras: list[float | None] = []
            for library in libraries:
                # Two ranks with two buffers each; an MPI may take up to two more.
                needed = 2 * size * (2 if library is libraries[0] else 4) + 512 * MIB
                if needed > proc_number("/proc/meminfo", "MemAvailable") << 10:
                    print(f"Not run: {library.name} at {format_bytes(size)} may need {needed // MIB} MiB")
                    extras.append(None)
                else:
                    extras.append(library.run(self.cores, points).extra_bytes / MIB)
            rows.append([format_bytes(size), *extras])
            if extras[0] is not None:
                self.report.target(
                    f"extra memory per rank at {format_bytes(size)}", extras[0], at_most=64, unit=" MiB"
                )
        self.report.table(
            "2 ranks, rise in a rank's peak resident memory over start-up and all calls, MiB",
            ["size", *(library.name for library in libraries)],
            rows,
        )


SECTIONS = {
    "shm": Benchmark.shared_memory,
    "mem_alloc": Benchmark.mem_alloc,
    "crowded": Benchmark.crowded,
    "tcp": Benchmark.tcp,
    "memory": Benchmark.memory,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--ops", nargs="+", choices=MEAN_TARGETS, default=list(MEAN_TARGETS))
    parser.add_argument("--sizes", nargs="+", type=parse_bytes, metavar="BYTES", help="such as 8 64K 16M")
    parser.add_argument("--rounds", type=int, help="default: 3 to 9, by section")
    parser.add_argument("--no-peers", action="store_true", help="time mixccl alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the tables and targets here")
    parser.add_argument("--strict", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not all(0 < size < 8 << 30 for size in options.sizes or []):
        parser.error("--sizes must be above 0 and below 8 GiB, since MPI counts in an int")

    benchmark = Benchmark(options)
    for section in options.sections:
        SECTIONS[section](benchmark)
    return benchmark.report.finish(options.json, strict=options.strict)


if __name__ == "__main__":
    sys.exit(main())

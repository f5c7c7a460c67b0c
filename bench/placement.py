"""Compares timings only where the two cores were equally far apart.

A hypervisor moves virtual cores about. Whether two of them share a cache can change from one second to the
next, and with it the time of a small call by a factor of three, in every library.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from c_libraries import Point, Timing

Contender = Callable[[list[Point]], list[Timing]]
FAR = 2  # times the shortest round trip
LEAST_SAMPLES = 3
MOST_ROUNDS = 4  # times those asked for


@dataclass(frozen=True)
class Comparison:
    microseconds: list[float]  # the median of each contender
    round_trip_ns: float | None  # None: the contenders never met the same placement


def alike(timings: list[list[Timing]], shortest: float) -> list[list[Timing]]:
    """Of each contender's timings, those in the placement that all have most of. It must last throughout."""
    placements = [
        [
            [each for each in own if all((ns >= FAR * shortest) == far for ns in each.round_trips)]
            for own in timings
        ]
        for far in (False, True)
    ]
    return max(placements, key=lambda placement: min(map(len, placement)))


def compare(contenders: Sequence[Contender], points: list[Point], rounds: int) -> dict[Point, Comparison]:
    """Each round starts with another contender. Points with too few like timings get further rounds."""
    timings: dict[Point, list[list[Timing]]] = {point: [[] for _ in contenders] for point in points}
    shortest = float("inf")
    unsettled = points
    for number in range(rounds * MOST_ROUNDS):
        if number >= rounds:
            enough = min(rounds, LEAST_SAMPLES)
            unsettled = [each for each in points if min(map(len, alike(timings[each], shortest))) < enough]
        for turn in range(len(contenders) if unsettled else 0):
            index = (number + turn) % len(contenders)
            for point, timing in zip(unsettled, contenders[index](unsettled), strict=True):
                timings[point][index].append(timing)
                shortest = min(shortest, *timing.round_trips)

    def summary(every: list[list[Timing]]) -> Comparison:
        chosen = alike(every, shortest)
        trip = median(each.round_trips[0] for own in chosen for each in own) if all(chosen) else None
        return Comparison(
            [median(each.microseconds for each in own) for own in (chosen if trip else every)], trip
        )

    return {point: summary(every) for point, every in timings.items()}

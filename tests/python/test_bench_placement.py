from itertools import cycle

from c_libraries import Point, Timing
from placement import compare

POINT = Point("all_reduce", 8, 1, 1)
NEAR, FAR, MOVING = (100, 100), (600, 600), (100, 600)


def contender(cost, *placements):
    turns = cycle(placements)
    return lambda _: [Timing(cost * max(trips := next(turns)), trips)]


def test_a_lucky_placement_does_not_decide_the_comparison():
    lucky = contender(2, NEAR, NEAR, NEAR, FAR)
    result = compare([contender(1, FAR), lucky], [POINT], rounds=3)[POINT]
    assert (result.microseconds, result.round_trip_ns) == ([600, 1200], 600)


def test_a_comparison_with_no_common_placement_says_so():
    assert compare([contender(1, NEAR), contender(1, FAR, MOVING)], [POINT], 3)[POINT].round_trip_ns is None

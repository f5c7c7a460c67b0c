"""Collective x dtype x operation x count x ranks x view, against single-process arithmetic."""

import dataclasses
import os

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from ranks import last_ranks
from tensors import (
    ARITHMETIC,
    BITS,
    OPAQUE,
    assert_reduced,
    assert_same_bits,
    laid_out,
    ops_for,
    raw,
    reduce_op,
    values,
    views_for,
)


@dataclasses.dataclass
class Case:
    ranks: int
    dtype: torch.dtype
    op: str | None
    counts: list[int]  # one for each pair of ranks; even collectives use the first
    views: list[str]  # each rank's input, then each rank's output
    root: int
    asynchronous: bool
    seed: int


class Call:
    """One rank's side of a case."""

    def __init__(self, case, group):
        self.case, self.group, self.rank = case, group, group.rank()
        self.everyone, self.count, self.is_root = range(case.ranks), case.counts[0], self.rank == case.root
        self.untouched = []

    def data(self, rank, count=None, part=0):
        seed = 100 * self.case.seed + 10 * rank + part
        return values(self.case.dtype, self.count if count is None else count, seed, self.case.op)

    def mine(self, flat):
        return laid_out(self.case.views[self.rank], flat)

    def input(self, flat):
        self.untouched.append((self.mine(flat), flat))
        return self.untouched[-1][0]

    def output(self, count):
        return laid_out(self.case.views[4 + self.rank], self.data(9, count))

    def __call__(self, collective, *args, **kwargs):
        if self.case.op:
            kwargs["op"] = reduce_op(self.case.op, self.rank)
        work = collective(*args, group=self.group, async_op=self.case.asynchronous, **kwargs)
        if self.case.asynchronous:
            work.wait()
        for tensor, flat in self.untouched:
            assert_same_bits(tensor, flat)


def joined(parts):
    dtype = parts[0].dtype
    return torch.cat([part.view(BITS[dtype.itemsize]) for part in parts]).view(dtype)


def all_reduce(call):
    tensor = call.mine(call.data(call.rank))
    call(dist.all_reduce, tensor)
    assert_reduced(tensor, [call.data(rank) for rank in call.everyone], call.case.op)
    return raw(tensor)


def reduce(call):
    tensor = (call.mine if call.is_root else call.input)(call.data(call.rank))
    call(dist.reduce, tensor, group_dst=call.case.root)
    if call.is_root:
        assert_reduced(tensor, [call.data(rank) for rank in call.everyone], call.case.op)


def reduce_scatter_tensor(call):
    output = call.output(call.count)
    parts = [call.data(call.rank, part=part) for part in call.everyone]
    call(dist.reduce_scatter_tensor, output, call.input(joined(parts)))
    assert_reduced(output, [call.data(rank, part=call.rank) for rank in call.everyone], call.case.op)


def reduce_scatter_uneven(call):
    counts = call.case.counts
    output = call.output(counts[call.rank])
    parts = [call.input(call.data(call.rank, counts[part], part)) for part in call.everyone]
    call(dist.reduce_scatter, output, parts)
    inputs = [call.data(rank, counts[call.rank], call.rank) for rank in call.everyone]
    assert_reduced(output, inputs, call.case.op)


def all_gather_tensor(call):
    output = call.output(call.count * call.case.ranks)
    call(dist.all_gather_into_tensor, output, call.input(call.data(call.rank)))
    assert_same_bits(output, joined([call.data(rank) for rank in call.everyone]))


def all_gather_uneven(call):
    counts = call.case.counts
    outputs = [call.output(counts[rank]) for rank in call.everyone]
    call(dist.all_gather, outputs, call.input(call.data(call.rank, counts[call.rank])))
    for rank in call.everyone:
        assert_same_bits(outputs[rank], call.data(rank, counts[rank]))


def all_to_all_even(call):
    output = call.output(call.count * call.case.ranks)
    parts = [call.data(call.rank, part=part) for part in call.everyone]
    call(dist.all_to_all_single, output, call.input(joined(parts)))
    assert_same_bits(output, joined([call.data(rank, part=call.rank) for rank in call.everyone]))


def exchanged(call):
    def part(sender, receiver):
        return call.data(sender, call.case.counts[4 * sender + receiver], receiver)

    return [part(call.rank, rank) for rank in call.everyone], [
        part(rank, call.rank) for rank in call.everyone
    ]


def all_to_all_uneven(call):
    sent, expected = exchanged(call)
    output = call.output(sum(map(len, expected)))
    call(
        dist.all_to_all_single,
        output,
        call.input(joined(sent)),
        list(map(len, expected)),
        list(map(len, sent)),
    )
    assert_same_bits(output, joined(expected))


def all_to_all_lists(call):
    sent, expected = exchanged(call)
    outputs = [call.output(len(part)) for part in expected]
    call(dist.all_to_all, outputs, [call.input(part) for part in sent])
    for output, part in zip(outputs, expected, strict=True):
        assert_same_bits(output, part)


def broadcast(call):
    tensor = call.mine(call.data(call.rank))
    call(dist.broadcast, tensor, group_src=call.case.root)
    assert_same_bits(tensor, call.data(call.case.root))


def gather(call):
    outputs = [call.output(call.count) for _ in call.everyone] if call.is_root else None
    call(dist.gather, call.input(call.data(call.rank)), outputs, group_dst=call.case.root)
    for rank, output in enumerate(outputs or []):
        assert_same_bits(output, call.data(rank))


def scatter(call):
    output = call.output(call.count)
    inputs = [call.input(call.data(rank)) for rank in call.everyone] if call.is_root else None
    call(dist.scatter, output, inputs, group_src=call.case.root)
    assert_same_bits(output, call.data(call.rank))


def send_around(call):
    if call.case.ranks > 1:
        left, right = (call.rank - 1) % call.case.ranks, (call.rank + 1) % call.case.ranks
        output = call.output(call.count)
        sending = dist.isend(call.input(call.data(call.rank)), group=call.group, group_dst=right)
        dist.recv(output, group=call.group, group_src=left)
        sending.wait()
        assert_same_bits(output, call.data(left))


REDUCTIONS = [all_reduce, reduce, reduce_scatter_tensor, reduce_scatter_uneven]
COPIES = [all_gather_tensor, all_gather_uneven, all_to_all_even, all_to_all_uneven, all_to_all_lists]
COPIES += [broadcast, gather, scatter, send_around]


@st.composite
def cases(draw, reduces):
    # Hypothesis favours small and repeated draws, and would leave many combinations out.
    random = draw(st.randoms(use_true_random=True))
    ranks = random.choice([1, 2, 2, 3, 3, 4, 4])
    dtype = random.choice(ARITHMETIC if reduces else ARITHMETIC + OPAQUE)
    count = st.one_of(st.integers(0, 9), st.integers(10, 5000), st.integers(5000, 100_000))
    return Case(
        ranks=ranks,
        dtype=dtype,
        op=random.choice(ops_for(dtype)) if reduces else None,
        counts=draw(st.lists(count, min_size=16, max_size=16)),
        views=random.choices(views_for(dtype), k=8),
        root=random.randrange(ranks),
        asynchronous=draw(st.booleans()),
        seed=random.randrange(1 << 20),
    )


def run_case(_rank, collective, case):
    group = last_ranks(case.ranks)
    return None if group == dist.GroupMember.NON_GROUP_MEMBER else collective(Call(case, group))


@pytest.mark.parametrize("collective", REDUCTIONS + COPIES, ids=lambda collective: collective.__name__)
def test_matches_single_process_arithmetic(pool, collective):
    reduces = collective in REDUCTIONS

    @settings(
        max_examples=(250 if reduces else 80) * (10 if os.environ.get("FULL_TESTS") == "1" else 1),
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],  # Each failing case restarts the ranks, which makes shrinking too slow.
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(reduces))
    def check(case):
        shared_results = pool.run(run_case, collective, case)[-case.ranks :]
        assert len(set(shared_results)) == 1, "the ranks got different bits"

    check()

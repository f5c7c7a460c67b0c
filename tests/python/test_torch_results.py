"""Results that other libraries have been reported to get wrong, and tensors of unusual layout."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist

from ranks import Ranks, join, last_ranks, on_new_ranks, on_pool
from tensors import FLOAT8, WIDE_FLOATS, assert_equal, assert_same_bits, numbered, raw, total

both_ways = pytest.mark.parametrize("asynchronous", [False, True], ids=["blocking", "asynchronous"])


def call(collective, asynchronous, *args, **kwargs):
    work = collective(*args, async_op=asynchronous, **kwargs)
    if asynchronous:
        work.wait()


def random_floats(rank, count):
    return torch.randn(count, generator=torch.Generator().manual_seed(rank))


@pytest.mark.parametrize("size", [1, 4])
@on_pool
def test_tiny_counts_work_and_so_does_the_next_call(rank, size):
    group = last_ranks(size)
    for count in [0, 1, 3, 0, 6] if rank >= 4 - size else []:
        tensor = numbered(rank, count)
        dist.all_reduce(tensor, group=group)
        assert_equal(tensor, total(count, range(4 - size, 4)))


@on_pool
def test_bool_sum_is_a_logical_or_stored_as_0_or_1(rank):
    tensor = (torch.arange(16) >> rank & 1).bool()
    dist.all_reduce(tensor)
    assert_equal(tensor.view(torch.uint8), [0] + 15 * [1])


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
@on_pool
def test_every_float8_pattern_survives_all_gather(rank, dtype):
    patterns = [torch.arange(256).roll(shift).to(torch.uint8) for shift in range(4)]
    output = torch.empty(4 * 256, dtype=dtype)
    dist.all_gather_into_tensor(output, patterns[rank].view(dtype))
    assert_equal(output.view(torch.uint8), torch.cat(patterns))


@on_pool
def test_two_float8_formats_do_not_mix(rank):
    group = dist.new_group()
    dtype = torch.float8_e4m3fnuz if rank == 2 else torch.float8_e4m3fn
    with pytest.raises(dist.DistBackendError, match="e4m3fnuz"):
        dist.all_gather_into_tensor(torch.empty(8, dtype=dtype), torch.zeros(2, dtype=dtype), group=group)
        dist.barrier(group)
    dist.barrier()
    dist.destroy_process_group(group)


@on_pool
def test_integer_average_rounds_towards_zero(rank):
    group = last_ranks(3)
    if rank > 0:
        tensor = torch.tensor([1, -1]) * min(rank, 2)
        dist.all_reduce(tensor, dist.ReduceOp.AVG, group)
        assert_equal(tensor, [1, -1])


@on_pool
def test_half_average_does_not_overflow(rank):
    tensor, part = torch.full((8,), 60000, dtype=torch.half), torch.empty(2, dtype=torch.half)
    dist.reduce_scatter_tensor(part, tensor, dist.ReduceOp.AVG)
    dist.all_reduce(tensor, dist.ReduceOp.AVG)
    assert_equal(torch.cat([part, tensor]), 10 * [60000])


@pytest.mark.parametrize("repeats", [1, 100_000])
@on_pool
def test_bfloat16_sum_rounds_once_in_any_order(rank, repeats):
    # Rounding after each addition loses every 1 that follows the 256.
    orders = torch.tensor(list(itertools.permutations([256, 1, 1, 2])), dtype=torch.bfloat16)
    tensor = orders[:, rank].repeat(repeats)
    dist.all_reduce(tensor)
    assert_equal(tensor, torch.full(tensor.shape, 260))


@pytest.mark.parametrize("dtype", WIDE_FLOATS, ids=str)
@on_pool
def test_special_values_behave_as_in_torch(rank, dtype):
    inputs = torch.tensor(
        list(itertools.product([math.nan, math.inf, -math.inf, 1.5], repeat=4)), dtype=dtype
    )
    for op, expected in [("SUM", inputs.sum(1)), ("MIN", inputs.amin(1)), ("MAX", inputs.amax(1))]:
        tensor = inputs[:, rank].clone()
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
        assert_equal(tensor, expected)


@pytest.mark.parametrize("count", [0, 1, 7, 100003])
@on_pool
def test_all_gather_and_reduce_scatter_of_odd_lengths_are_exact(rank, count):
    whole, part = torch.empty(4 * count), torch.empty(count)
    dist.all_gather_into_tensor(whole, numbered(rank, count))
    assert_equal(whole, torch.cat([numbered(other, count) for other in range(4)]))
    dist.reduce_scatter_tensor(part, numbered(rank, 4 * count))
    assert_equal(part, total(4 * count)[rank * count :][:count])


def sum_random_floats(rank):
    tensor = random_floats(rank, 300_001)
    dist.all_reduce(tensor)
    return raw(tensor)


def test_all_ranks_and_a_rerun_get_the_same_bits(pool):
    first = pool.run(sum_random_floats)
    pool.kill()
    with Ranks(4, join=True) as rerun:
        assert len({*first, *rerun.run(sum_random_floats)}) == 1


@on_new_ranks(4, MIXCCL_REPRODUCIBLE="1")
def test_reproducible_mode_sums_in_rank_order_at_any_size(rank):
    join()
    expected = sum(random_floats(other, 64) for other in range(4))
    for repeats in [1, 50_000]:
        tensor = random_floats(rank, 64).repeat(repeats)
        dist.all_reduce(tensor)
        assert_same_bits(tensor, expected.repeat(repeats))


@both_ways
@on_pool
def test_ranks_may_lay_one_tensor_out_differently(rank, asynchronous):
    tensor = numbered(rank, 24).view(1, 2, 3, 4)
    layouts = [tensor, tensor.mT.contiguous().mT, tensor.contiguous(memory_format=torch.channels_last)]
    tensor = layouts[rank % 3]
    call(dist.all_reduce, asynchronous, tensor)
    assert_equal(tensor, total(24).view(1, 2, 3, 4))


@both_ways
@on_pool
def test_a_strided_output_leaves_its_gaps_alone(rank, asynchronous):
    matrix = torch.full((6, 3), -7.0)
    matrix[:, 1] = numbered(rank)
    call(dist.all_reduce, asynchronous, matrix[:, 1])
    assert_equal(matrix, torch.stack([torch.full((6,), -7.0), total(), torch.full((6,), -7.0)], dim=1))


@both_ways
@on_pool
def test_expanded_tensors_work_wherever_the_result_fits(rank, asynchronous):
    output = torch.empty(4, 2, 6)
    call(dist.all_gather_into_tensor, asynchronous, output, numbered(rank).expand(2, 6))
    assert_equal(output, torch.stack([numbered(other).expand(2, 6) for other in range(4)]))

    tensor = numbered(rank).expand(2, 6)
    call(dist.all_reduce, asynchronous, tensor)
    assert_equal(tensor, total().expand(2, 6))

    with pytest.raises(ValueError, match="expanded tensor"):
        call(dist.all_gather_into_tensor, asynchronous, torch.empty(6).expand(4, 6), numbered(rank))


@both_ways
@on_pool
def test_conjugate_and_negative_views_are_read_and_written(rank, asynchronous):
    def spiral(other):
        return torch.complex(numbered(other), -2 * numbered(other))

    imaginary = spiral(rank).conj().imag
    assert imaginary.is_neg()
    call(dist.all_reduce, asynchronous, imaginary)
    assert_equal(imaginary, 2 * total())

    # Most functions of torch.distributed refuse a conjugate view themselves; the group's methods do not.
    tensor = spiral(rank).conj() if rank % 2 else spiral(rank).conj().resolve_conj()
    dist.group.WORLD.allreduce([tensor]).wait()
    assert_equal(tensor.resolve_conj(), torch.complex(total(), 2 * total()))


@on_pool
def test_gloo_still_reads_the_values_of_negative_views(rank):
    gloo = dist.new_group(backend="gloo")
    output = torch.empty(24)
    dist.all_gather_into_tensor(output, torch._neg_view(numbered(rank)), group=gloo)
    assert_equal(output, -torch.cat([numbered(other) for other in range(4)]))
    dist.destroy_process_group(gloo)


@both_ways
@pytest.mark.parametrize("shift", ["own part", "next part", "unaligned"])
@on_pool
def test_input_and_output_may_overlap(rank, shift, asynchronous):
    count = 70_001
    start = {"own part": rank * count, "next part": (rank + 1) % 4 * count, "unaligned": 3}[shift]
    whole = torch.empty(4 * count)
    part = whole[start : start + count].copy_(numbered(rank, count))
    call(dist.all_gather_into_tensor, asynchronous, whole, part)
    assert_equal(whole, torch.cat([numbered(other, count) for other in range(4)]))

    call(dist.reduce_scatter_tensor, asynchronous, part, whole.copy_(numbered(rank, 4 * count)))
    assert_equal(part, total(4 * count).chunk(4)[rank])

    call(dist.all_to_all_single, asynchronous, whole, whole.copy_(numbered(rank, 4 * count)))
    assert_equal(whole, torch.cat([numbered(other, 4 * count).chunk(4)[rank] for other in range(4)]))


@on_pool
def test_a_copy_on_write_tensor_leaves_its_twin_alone(rank):
    twin = numbered(rank)
    tensor = torch._lazy_clone(twin)
    dist.all_reduce(tensor)
    assert_equal(tensor, total())
    assert_equal(twin, numbered(rank))


@on_pool
def test_empty_makes_ordinary_tensors(rank):
    import mixccl

    for size, dtype in [((2, 3), None), (((0, 5),), torch.int8), (((),), torch.complex64)]:
        tensor, like = mixccl.empty(*size, dtype=dtype), torch.empty(*size, dtype=dtype)
        assert (tensor.shape, tensor.dtype, tensor.device) == (like.shape, like.dtype, like.device)
    tensor = mixccl.empty(1 << 19).copy_(numbered(rank, 1 << 19))
    dist.all_reduce(tensor)
    assert_equal(tensor, total(1 << 19))
    with pytest.raises(RuntimeError, match="negative"):
        mixccl.empty(-1)

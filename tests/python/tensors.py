"""Tensors for the torch tests: seeded values, ways to lay them out, and single-process arithmetic on them."""

import functools
import operator

import torch
import torch.distributed as dist

SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS = [*SIGNED, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
WIDE_FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
ARITHMETIC = [*INTEGERS, torch.bool, *WIDE_FLOATS, *FLOAT8, *COMPLEX]
OPAQUE = [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.bits16, torch.uint4]

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def ops_for(dtype):
    if dtype.is_complex:
        return ["SUM", "AVG", "PREMUL_SUM"]  # torch.distributed allows no others
    if dtype.is_floating_point:
        return ["SUM", "PRODUCT", "MIN", "MAX", "AVG", "PREMUL_SUM"]
    return ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", *(["AVG"] if dtype != torch.bool else [])]


def factor_of(rank):
    return [0.5, 2.0, -1.0, 1.0][rank]


def reduce_op(name, rank):
    return (
        dist._make_nccl_premul_sum(factor_of(rank)) if name == "PREMUL_SUM" else getattr(dist.ReduceOp, name)
    )


def values(dtype, count, seed, op=None):
    """Any bit patterns for a copy. For a reduction, whole numbers on which float32 arithmetic is exact."""
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.randint(2, (count,), generator=generator).bool()
    if op is None or (dtype in INTEGERS and op not in ("AVG", "MIN", "MAX")):
        data = torch.randint(256, ((count + 1) * dtype.itemsize,), generator=generator, dtype=torch.uint8)
        return data.view(dtype)[:count]
    limit = 3 if op == "PRODUCT" else 30 if dtype.itemsize == 1 else 3000
    numbers = torch.randint(-limit if dtype.is_signed else 0, limit + 1, (count, 2), generator=generator)
    return (torch.view_as_complex(numbers.double()) if dtype.is_complex else numbers[:, 0]).to(dtype)


def reduced(inputs, op):
    """The exact result, as a 64-bit type."""
    dtype = inputs[0].dtype
    wide = torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else torch.int64
    terms = [tensor.to(wide) for tensor in inputs]
    if op == "PREMUL_SUM":
        return sum(factor_of(rank) * term for rank, term in enumerate(terms))
    if op == "AVG":
        return torch.div(sum(terms), len(terms), rounding_mode="trunc" if wide == torch.int64 else None)
    combine = {
        "SUM": operator.add,
        "PRODUCT": operator.mul,
        "MIN": torch.minimum,
        "MAX": torch.maximum,
        "BAND": operator.and_,
        "BOR": operator.or_,
        "BXOR": operator.xor,
    }
    return functools.reduce(combine[op], terms)


def raw(tensor):
    """The bytes of the logical values, in order."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    flat = torch.empty(plain.numel(), dtype=BITS[plain.dtype.itemsize])
    flat.view(plain.shape).copy_(plain.view(flat.dtype))
    return flat.numpy().tobytes()


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert raw(actual) == raw(expected), f"got {actual}, expected {expected}"


def assert_equal(actual, expected):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.detach(), expected, rtol=0, atol=0, equal_nan=True)


def assert_reduced(actual, inputs, op):
    exact, dtype = reduced(inputs, op), actual.dtype
    if dtype in INTEGERS or dtype == torch.bool:
        return assert_same_bits(actual, exact.to(dtype))
    actual = actual.detach().reshape(-1).to(exact.dtype)
    if op == "AVG" and len(inputs) == 3:  # the one case where the accumulator rounds as well
        slack = (
            3000
            * torch.finfo(torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32).eps
        )
        return torch.testing.assert_close(actual, exact, rtol=torch.finfo(dtype).eps * 2, atol=slack)
    return assert_equal(actual, exact.to(dtype).to(exact.dtype))


def views_for(dtype):
    views = ["plain", "offset", "strided", "inference", "shared"]
    return views + (["negative", "requires_grad"] if dtype in (torch.float32, torch.float64) else [])


def laid_out(view, flat):
    """A new tensor with the values of `flat`."""
    import mixccl

    count, bits = flat.numel(), BITS[flat.dtype.itemsize]
    if view == "negative":
        return torch._neg_view(-flat)
    if view == "requires_grad":
        return flat.clone().requires_grad_()
    with torch.inference_mode(view == "inference"):
        if view == "offset":
            memory = torch.empty(count + 1, dtype=bits)[1:]
        elif view == "strided":
            memory = torch.empty(3 * count, dtype=bits)[::3]
        elif view == "shared":
            memory = mixccl.empty(count, dtype=bits)
        else:
            memory = torch.empty(count, dtype=bits)
        return memory.copy_(flat.view(bits)).view(flat.dtype)


def numbered(rank, count=6, dtype=torch.float32):
    """No value is another element's or another rank's."""
    return (torch.arange(count) + (count + 10) * rank + 1).to(dtype)


def total(count=6, ranks=range(4)):
    return sum(numbered(rank, count) for rank in ranks)

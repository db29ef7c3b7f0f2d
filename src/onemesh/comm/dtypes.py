"""The dtype and the native kernel with which each dtype is reduced."""

from functools import cache

import torch

from onemesh.comm.request import OPS

_BITWISE = ("and", "or", "xor")
_ON_BOOL = {"sum": "or", "max": "or", "product": "and", "min": "and"}


@cache
def accumulator(dtype: torch.dtype, op: str, ranks: int, sums_bfloat16: bool = False) -> torch.dtype:
    """The dtype that a reduction runs in. Narrow floats are summed in float32, and rounded once.

    With `sums_bfloat16`, that type travels as it is, at half the bytes, and is rounded at each rank on its way.
    """
    inexact = dtype.is_floating_point or dtype.is_complex
    if op not in OPS:
        raise ValueError(f"op is {op!r}: choose sum, mean, min, max, product, and, or or xor.")
    if op in _BITWISE and inexact:
        raise TypeError(f"The op {op!r} takes integers or bools, not {dtype}.")
    if op in ("min", "max") and dtype.is_complex:
        raise TypeError(f"The op {op!r} is not defined for {dtype}: complex numbers have no order.")
    if op == "mean" and dtype == torch.bool:
        raise TypeError("The op 'mean' is not defined for torch.bool.")
    if dtype == torch.complex32:
        return torch.complex64
    if not inexact:
        return torch.int64 if op == "mean" else dtype  # the sum may not fit where the mean does
    # The kernel for bfloat16 computes in float32, which is enough where it rounds only once.
    if dtype == torch.bfloat16 and (sums_bfloat16 or op in ("min", "max") or (ranks <= 2 and op != "mean")):
        return dtype
    return dtype if dtype.itemsize >= 4 else torch.float32


def kernel_name(dtype: torch.dtype, op: str) -> str:
    """The function in native/reduce.c."""
    op = "sum" if op == "mean" else op
    if dtype == torch.bool:
        op = _ON_BOOL.get(op, op)
    if op in _BITWISE:
        return f"{op}_uint8"
    name = str(dtype.to_real() if dtype.is_complex and op == "sum" else dtype).removeprefix("torch.")
    return f"{op}_u{name}" if name.startswith("int") and op in ("sum", "product") else f"{op}_{name}"


def divide(total: torch.Tensor, ranks: int) -> None:
    """Turn a sum into a mean. Integers round towards zero, as in NCCL."""
    inexact = total.is_floating_point() or total.is_complex()
    total.div_(ranks, rounding_mode=None if inexact else "trunc")

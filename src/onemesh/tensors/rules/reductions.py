"""Reductions. Along a split dimension each worker reduces its piece, and the result stays `Partial`."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from onemesh.tensors.calls import Call, Composite, Operand
from onemesh.tensors.factors import Factors
from onemesh.tensors.ops import aten
from onemesh.tensors.rules.registry import dims_of, rule


def reduction(
    call: Call, x: Operand, dims: Sequence[int], keepdim: bool, op: str | None, **options: Any
) -> Factors:
    """With no `op` that combines the workers' results, the reduced dimensions must be whole."""
    kept = [None if dim in dims else dim for dim in range(x.ndim) if keepdim or dim not in dims]
    whole = () if op else dims
    return Factors({x: range(x.ndim)}, [kept] * len(call.outputs), whole, reduce=op or "sum", **options)


def widened(x: torch.Tensor) -> torch.Tensor:
    """Half types are accumulated in float32, as torch's own kernels do."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


@rule([aten.sum.default, aten.sum.dim_IntList])
def _sum(call: Call, x: Operand, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Factors:
    return reduction(call, x, dims_of(x.ndim, dim), keepdim, "sum", linear=call.result.dtype == x.dtype)


@rule([aten.mean.default, aten.mean.dim])
def _mean(
    call: Call, x: Operand, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Factors | Composite:
    dims = dims_of(x.ndim, dim)
    if not x.is_split(*dims):
        return reduction(call, x, dims, keepdim, None)
    count, wide = (
        math.prod(x.shape[dim] for dim in dims),
        torch.promote_types(call.result.dtype, torch.float32),
    )
    return Composite(lambda x, *args, **kwargs: x.sum(dims, keepdim, dtype=wide) / count)


_EXTREMES = {
    aten.amax.default: "max",
    aten.max.default: "max",
    aten.amin.default: "min",
    aten.min.default: "min",
}


@rule(list(_EXTREMES))
def _extreme(call: Call, x: Operand, dim: Any = None, keepdim: bool = False) -> Factors:
    return reduction(call, x, dims_of(x.ndim, dim), keepdim, _EXTREMES[call.op.func])


@rule([aten.any.default, aten.any.dim, aten.any.dims, aten.all.default, aten.all.dim, aten.all.dims])
def _logical(call: Call, x: Operand, dim: Any = None, keepdim: bool = False) -> Factors:
    dims = [] if dim == [] else dims_of(x.ndim, dim)
    if x.dtype == torch.uint8 and x.is_split(*dims):
        return Composite(lambda x, *args: call.op.func(x.bool(), *args))  # type: ignore[return-value]
    return reduction(call, x, dims, keepdim, "max" if "any" in call.op.name else "min")


@rule(aten.linalg_vector_norm.default)
def _norm(
    call: Call, x: Operand, order: float, dim: Any, keepdim: bool, dtype: Any = None
) -> Factors | Composite:
    dims = dims_of(x.ndim, dim)
    if not x.is_split(*dims) or order in (0, math.inf, -math.inf):
        return reduction(call, x, dims, keepdim, {0: "sum", math.inf: "max", -math.inf: "min"}.get(order))

    def norm(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return widened(x.to(dtype or x.dtype)).abs().pow(order).sum(dims, keepdim).pow(1 / order)

    return Composite(norm)

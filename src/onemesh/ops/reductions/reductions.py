"""Reductions. Along a split dimension each worker reduces its piece, and the result stays `Partial`.

Where no single op combines the workers' results, each gives a summary from which all of them finish.
The kernels, which workers run, come first; the rules follow.
"""

import math
from collections.abc import Sequence

import torch

from onemesh.layout.batches import are_data_axes
from onemesh.layout.spans import Box
from onemesh.layout.strides import dense_strides
from onemesh.ops.registry import composite, define, dims_of, rule
from onemesh.ops.results import HALVES, wide, widened
from onemesh.ops.shares import indices, summarised
from onemesh.sharding.calls import Call, Composite, Operand
from onemesh.sharding.factors import Factors
from onemesh.sharding.op_table import aten
from onemesh.torch_compat import internals

Answer = Factors | Composite
Dim = int | Sequence[int] | None  # a `dim` argument as the user gave it
Dims = list[int]  # the same, counted from zero
DType = torch.dtype | None
Pair = tuple[torch.Tensor, torch.Tensor]


def share_sum(x: torch.Tensor, dims: Dims, keepdim: bool) -> torch.Tensor:
    return x.sum(dims, keepdim)


def power_sum(x: torch.Tensor, order: float, dims: Dims, keepdim: bool, dtype: torch.dtype) -> torch.Tensor:
    return torch.linalg.vector_norm(x, order, dims, keepdim, dtype=dtype).pow_(order)


def log_sum_exp(x: torch.Tensor, box: Box, dims: Dims, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype).logsumexp(dims, keepdim=True)


def moments(x: torch.Tensor, box: Box, dims: Dims, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """The count, the mean and the sum of squared deviations."""
    variance, mean = torch.var_mean(x.to(dtype), dims, correction=0, keepdim=True)
    count = x.numel() // mean.numel()
    return torch.full_like(variance, count), mean, variance.mul_(count)


def first_extreme(x: torch.Tensor, box: Box, dims: Dims, shape: Sequence[int], largest: bool) -> Pair:
    """The first extreme, and its global index: along the one dimension, or else in the flattened tensor."""
    pick = torch.max if largest else torch.min
    if len(dims) == 1:
        values, places = pick(x, dims[0], keepdim=True)
        return values, indices(box[dims[0]], x.device)[places]
    value, place = pick(x.reshape(-1), 0, keepdim=True)
    flat = torch.zeros_like(place)
    for span, size, length, step in zip(box, shape, x.shape, dense_strides(x.shape)):
        flat = flat * size + indices(span, x.device)[place // step % length]
    return value.view([1] * x.ndim), flat.view([1] * x.ndim)


def reduction(
    call: Call, x: Operand, dims: Sequence[int], keepdim: bool, op: str | None, linear: bool = False
) -> Factors:
    """With no `op` that combines the workers' results, the reduced dimensions must be whole."""
    kept = [None if dim in dims else dim for dim in range(x.ndim) if keepdim or dim not in dims]
    whole = () if op else dims
    return Factors({x: range(x.ndim)}, [kept] * len(call.outputs), whole, reduce=op or "sum", linear=linear)


def crosses(x: Operand, dims: Sequence[int]) -> bool:
    """Whether a reduction along `dims` takes elements from several workers."""
    return bool(dims and x.numel() and x.is_split(*dims))


def _dropped(x: torch.Tensor, dims: Sequence[int], keepdim: bool) -> torch.Tensor:
    return x if keepdim else x.squeeze(tuple(dims))


@rule([aten.sum.default, aten.sum.dim_IntList, aten.nansum.default])
def _sum(call: Call, x: Operand, dim: Dim = None, keepdim: bool = False, dtype: DType = None) -> Answer:
    dims, result = dims_of(x.ndim, dim), call.result.dtype
    add = torch.nansum if call.op.func is aten.nansum.default else torch.sum
    if result in HALVES and crosses(x, dims):
        over_batch = are_data_axes(call.mesh, [axis for dim in dims for axis in x.layout.splits[dim].axes])

        def of_halves(x: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
            if over_batch and add is torch.sum and internals.backward_id() >= 0:
                # A bias's gradient stays pending, as its weight's does: each worker rounds its own share.
                return _share_sum(x.to(result), dims, keepdim)
            return add(x.to(result), dims, keepdim, dtype=torch.float32)

        return Composite(of_halves)
    return reduction(call, x, dims, keepdim, "sum", linear=add is torch.sum and result == x.dtype)


_share_sum = define(share_sum, lambda call, x, dims, keepdim: reduction(call, x, dims, keepdim, "sum"))


@rule([aten.mean.default, aten.mean.dim])
def _mean(call: Call, x: Operand, dim: Dim = None, keepdim: bool = False, dtype: DType = None) -> Answer:
    dims = dims_of(x.ndim, dim)
    if not x.is_split(*dims):
        return reduction(call, x, dims, keepdim, None)
    count, precise = math.prod(x.shape[dim] for dim in dims), wide(call.result.dtype)
    return Composite(lambda x, *args, **kwargs: x.sum(dims, keepdim, dtype=precise) / count)


@rule([aten.prod.default, aten.prod.dim_int])
def _prod(call: Call, x: Operand, dim: Dim = None, keepdim: bool = False, dtype: DType = None) -> Answer:
    dims, result = dims_of(x.ndim, dim), call.result.dtype
    # One worker's product may overflow where the whole does not.
    precise = wide(result, torch.float64)
    if precise != result and crosses(x, dims):
        return Composite(lambda x, *args, **kwargs: call.op.func(x.to(result), *args, dtype=precise))
    return reduction(call, x, dims, keepdim, "product")


@rule([aten.count_nonzero.default, aten.count_nonzero.dim_IntList])
def _count(call: Call, x: Operand, dim: Dim) -> Factors:
    return reduction(call, x, dims_of(x.ndim, dim), False, "sum")


_EXTREMES = {
    aten.amax.default: "max",
    aten.max.default: "max",
    aten.amin.default: "min",
    aten.min.default: "min",
    aten._is_any_true.default: "max",
    aten._is_all_true.default: "min",
}


@rule(list(_EXTREMES))
def _extreme(call: Call, x: Operand, dim: Dim = None, keepdim: bool = False) -> Factors:
    return reduction(call, x, dims_of(x.ndim, dim), keepdim, _EXTREMES[call.op.func])


@rule(aten.aminmax.default)
def _both_extremes(call: Call, x: Operand, dim: int | None = None, keepdim: bool = False) -> Answer:
    dims = dims_of(x.ndim, dim)
    if crosses(x, dims):
        return Composite(lambda x, **kwargs: (x.amin(dims, keepdim), x.amax(dims, keepdim)))
    return reduction(call, x, dims, keepdim, None)


@rule([aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim])
def _where_extreme(call: Call, x: Operand, dim: int | None, keepdim: bool) -> Answer:
    dims, largest = dims_of(x.ndim, dim), "max" in call.op.name
    if not crosses(x, dims):
        return reduction(call, x, dims, keepdim, None)

    def first(x: torch.Tensor, *args: object) -> torch.Tensor | Pair:
        dtypes = (x.dtype, torch.int64)
        values, places = summarised(x, first_extreme, dims, dtypes, list(x.shape), largest)
        extreme = (values.amax if largest else values.amin)(dims, keepdim=True)
        # A NaN beats every number.
        place = places.masked_fill_((values != extreme) & (values == values), x.numel()).amin(dims, keepdim)
        return place if "arg" in call.op.name else (_dropped(extreme, dims, keepdim), place)

    return Composite(first)


@rule([aten.any.default, aten.any.dim, aten.any.dims, aten.all.default, aten.all.dim, aten.all.dims])
def _logical(call: Call, x: Operand, dim: Dim = None, keepdim: bool = False) -> Answer:
    dims = [] if dim == [] else dims_of(x.ndim, dim)
    if x.dtype == torch.uint8 and x.is_split(*dims):
        return Composite(lambda x, *args: call.op.func(x.bool(), *args))
    return reduction(call, x, dims, keepdim, "max" if "any" in call.op.name else "min")


@rule(aten.logsumexp.default)
def _logsumexp(call: Call, x: Operand, dim: Dim, keepdim: bool) -> Answer:
    dims = dims_of(x.ndim, dim)
    if not crosses(x, dims):
        return reduction(call, x, dims, keepdim, None)
    dtype = wide(call.result.dtype)
    return Composite(
        lambda x, *args: summarised(x, log_sum_exp, dims, [dtype], dtype)[0].logsumexp(dims, keepdim)
    )


@rule([aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction])
def _variance(
    call: Call, x: Operand, dim: Dim, correction: float | None = None, keepdim: bool = False
) -> Answer:
    dims = dims_of(x.ndim, dim)
    if not crosses(x, dims):
        return reduction(call, x, dims, keepdim, None)
    count = math.prod(x.shape[dim] for dim in dims)
    freedom = max(count - (1 if correction is None else correction), 0)

    def pooled(x: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor | Pair:
        """The pooling of Chan, Golub and LeVeque: no large sums are subtracted."""
        dtype = wide(x.dtype, torch.float64)
        dtypes = (torch.float64, dtype, torch.float64)
        counts, means, squares = summarised(x, moments, dims, dtypes, dtype)
        mean = (counts * means).sum(dims, keepdim=True) / count
        spread = (squares + counts * (means - mean).abs().square()).sum(dims, keepdim) / freedom
        spread = spread.sqrt() if "std" in call.op.name else spread
        return (spread, _dropped(mean, dims, keepdim)) if "mean" in call.op.name else spread

    return Composite(pooled)


def _power_sum_rule(
    call: Call, x: Operand, order: float, dims: Dims, keepdim: bool, *rest: object
) -> Factors:
    return reduction(call, x, dims, keepdim, "sum")


_power_sum = define(power_sum, _power_sum_rule)


@rule(aten.linalg_vector_norm.default)
def _norm(call: Call, x: Operand, order: float, dim: Dim, keepdim: bool, dtype: DType = None) -> Answer:
    dims = dims_of(x.ndim, dim)
    if not crosses(x, dims) or order in (0, math.inf, -math.inf):
        return reduction(call, x, dims, keepdim, {0: "sum", math.inf: "max", -math.inf: "min"}.get(order))
    precise = wide(dtype or x.dtype)
    return Composite(lambda x, *args, **kwargs: _power_sum(x, order, dims, keepdim, precise).pow(1 / order))


@rule([aten.norm.Scalar, aten.norm.ScalarOpt_dtype, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype])
def _old_norm(call: Call, *args: object, **kwargs: object) -> Composite:
    def norm(
        x: torch.Tensor, p: float | None, dim: Dim = None, keepdim: bool = False, dtype: DType = None
    ) -> torch.Tensor:
        return torch.linalg.vector_norm(x, 2 if p is None else p, dim or None, keepdim, dtype=dtype)

    return Composite(norm)


@composite(aten.dist.default)
def _distance(a: torch.Tensor, b: torch.Tensor, p: float) -> torch.Tensor:
    return torch.linalg.vector_norm(a - b, p)


@composite(aten.renorm.default)
def _renorm(x: torch.Tensor, p: float, dim: int, most: float) -> torch.Tensor:
    others = [d for d in range(x.ndim) if d != dim % x.ndim]
    norms = torch.linalg.vector_norm(widened(x), p, others, keepdim=True)
    return x * torch.where(norms > most, most / (norms + 1e-7), 1.0)

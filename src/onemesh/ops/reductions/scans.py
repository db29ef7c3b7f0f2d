"""`cumsum` and other scans. Along a split dimension, each worker continues from the totals of earlier pieces.

The kernels, which workers run, come first; the rules follow.
"""

import torch

from onemesh.layout import spans
from onemesh.layout.spans import Box
from onemesh.ops.reductions.reductions import Answer, Dims, Pair, crosses, log_sum_exp
from onemesh.ops.registry import define, dims_of, rule
from onemesh.ops.results import wide
from onemesh.ops.shares import funnelled, placed, reduced_layout, summarised
from onemesh.runtime.protocol.functions import resolve
from onemesh.sharding.calls import Call, Composite, Kernel, Local, Operand
from onemesh.sharding.factors import Factors
from onemesh.sharding.op_table import aten


def local_sum(x: torch.Tensor, box: Box, dims: Dims, dtype: torch.dtype) -> torch.Tensor:
    return x.sum(dims, keepdim=True, dtype=dtype)


def local_product(x: torch.Tensor, box: Box, dims: Dims, dtype: torch.dtype) -> torch.Tensor:
    return x.prod(dims[0], keepdim=True, dtype=dtype)


def last_extreme(x: torch.Tensor, box: Box, dims: Dims, scan: str) -> Pair:
    """Where `cummax` or `cummin` stands at the end of this piece."""
    values, places = (part.narrow(dims[0], -1, 1) for part in resolve(scan)(x, dims[0]))
    return values.clone(), places + box[dims[0]][0][0]


def scanned(
    scan: str, x: torch.Tensor, dim: int, before: int, start: int, *totals: torch.Tensor
) -> torch.Tensor | Pair:
    """A scan that continues from the totals of the `before` earlier pieces. This piece begins at `start`."""
    earlier = [part.narrow(dim, 0, before) for part in totals]
    result = resolve(scan)(torch.cat([earlier[0], x], dim), dim)
    if len(totals) == 1:
        return result.narrow(dim, before, x.shape[dim]).to(x.dtype, copy=True)
    values, places = (part.narrow(dim, before, x.shape[dim]) for part in result)
    found = places + (start - before)
    if before:
        found = torch.where(places < before, earlier[1].gather(dim, places.clamp(max=before - 1)), found)
    return values.clone(), found


_TOTALS = {
    aten.cumsum.default: local_sum,
    aten.cumprod.default: local_product,
    aten.logcumsumexp.default: log_sum_exp,
}


def _continue_rule(call: Call, scan: str, x: Operand, dim: int, *totals: Operand) -> Local:
    def kernel(rank: int) -> Kernel:
        span = x.layout.box(rank)[dim]
        start = span[0][0] if span else 0
        before = sum(spans.count_below(part, start) > 0 for part in x.layout.splits[dim].parts)
        return Kernel(scanned, scan, x, dim, before, start, *totals)

    return Local([operand.layout for operand in call.operands], [x.layout] * len(totals), kernel)


def _continue_meta(scan: str, x: torch.Tensor, dim: int, *totals: torch.Tensor) -> torch.Tensor | Pair:
    values = x.new_empty(x.shape)
    return values if len(totals) == 1 else (values, values.long().clone())


_continue_scan = define(scanned, _continue_rule, _continue_meta)


@rule([*_TOTALS, aten.cummax.default, aten.cummin.default])
def _scan(call: Call, x: Operand, dim: int, dtype: torch.dtype | None = None) -> Answer:
    dims, labels, op = dims_of(x.ndim, dim), range(x.ndim), call.op
    if not crosses(x, dims):
        return Factors({x: labels}, [labels] * len(call.outputs), dims)
    result = call.outputs[0].dtype
    # A product may overflow on one worker, and the rounding of a large logarithm ruins its gradient.
    precise = wide(result, torch.float32 if op.func is aten.cumsum.default else torch.float64)

    def across_pieces(x: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor | Pair:
        x = placed(x.to(result), funnelled(reduced_layout(x), dims[0], dims))
        if op.func in _TOTALS:
            totals = summarised(x, _TOTALS[op.func], dims, [precise], precise)
        else:
            totals = summarised(x, last_extreme, dims, [result, torch.int64], op.name)
        return _continue_scan(op.name, x, dims[0], *totals)

    return Composite(across_pieces)

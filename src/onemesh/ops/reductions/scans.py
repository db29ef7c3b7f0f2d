"""Scans. Along a split dimension, each worker goes on from the totals of the pieces before its own."""

from typing import Any

import torch

from onemesh.layout import spans
from onemesh.layout.spans import Box
from onemesh.ops.reductions.reductions import Dims, crosses, log_sum_exp
from onemesh.ops.registry import define, dims_of, rule
from onemesh.ops.results import wide
from onemesh.ops.shares import funnelled, placed, reduced_layout, summarised
from onemesh.runtime.protocol.functions import resolve
from onemesh.sharding.calls import Call, Composite, Kernel, Local, Operand
from onemesh.sharding.factors import Factors
from onemesh.sharding.op_table import aten


def total(x: torch.Tensor, box: Box, dims: Dims, dtype: torch.dtype) -> torch.Tensor:
    return x.sum(dims, keepdim=True, dtype=dtype)


def product(x: torch.Tensor, box: Box, dims: Dims, dtype: torch.dtype) -> torch.Tensor:
    return x.prod(dims[0], keepdim=True, dtype=dtype)


def last_record(x: torch.Tensor, box: Box, dims: Dims, scan: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Where `cummax` or `cummin` stands at the end of this piece."""
    values, places = (part.narrow(dims[0], -1, 1) for part in resolve(scan)(x, dims[0]))
    return values.clone(), places + box[dims[0]][0][0]


def scanned(scan: str, x: torch.Tensor, dim: int, before: int, start: int, *totals: torch.Tensor) -> Any:
    """A scan that goes on from the totals of the `before` earlier pieces. This piece begins at `start`."""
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
    aten.cumsum.default: total,
    aten.cumprod.default: product,
    aten.logcumsumexp.default: log_sum_exp,
}


def _go_on_rule(call: Call, scan: str, x: Operand, dim: int, *totals: Operand) -> Local:
    def kernel(rank: int) -> Kernel:
        span = x.layout.box(rank)[dim]
        start = span[0][0] if span else 0
        before = sum(spans.count_below(part, start) > 0 for part in x.layout.splits[dim].parts)
        return Kernel(scanned, scan, x, dim, before, start, *totals)

    return Local([operand.layout for operand in call.operands], [x.layout] * len(totals), kernel)


def _go_on_meta(scan: str, x: torch.Tensor, dim: int, *totals: torch.Tensor) -> Any:
    values = x.new_empty(x.shape)
    return values if len(totals) == 1 else (values, values.long().clone())


_go_on = define(scanned, _go_on_rule, _go_on_meta)


@rule([*_TOTALS, aten.cummax.default, aten.cummin.default])
def _scan(call: Call, x: Operand, dim: int, dtype: Any = None) -> Factors | Composite:
    dims, labels, op = dims_of(x.ndim, dim), range(x.ndim), call.op
    if not crosses(x, dims):
        return Factors({x: labels}, [labels] * len(call.outputs), dims)
    result = call.outputs[0].dtype
    # A product may overflow on one worker, and the rounding of a large logarithm spoils its gradient.
    precise = wide(result, torch.float32 if op.func is aten.cumsum.default else torch.float64)

    def scan(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        x = placed(x.to(result), funnelled(reduced_layout(x), dims[0], dims))
        if op.func in _TOTALS:
            totals = summarised(x, _TOTALS[op.func], dims, [precise], precise)
        else:
            totals = summarised(x, last_record, dims, [result, torch.int64], op.name)
        return _go_on(op.name, x, dims[0], *totals)

    return Composite(scan)

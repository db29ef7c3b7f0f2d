"""Scans. Along a split dimension, each worker goes on from the totals of the pieces before its own."""

from typing import Any

import torch

from onemesh.layout import spans
from onemesh.tensors.calls import Call, Composite, Kernel, Local, Operand
from onemesh.tensors.factors import Factors
from onemesh.tensors.ops import aten
from onemesh.tensors.rules.precision import wide
from onemesh.tensors.rules.reductions import crosses
from onemesh.tensors.rules.registry import define, dims_of, rule
from onemesh.tensors.rules.shares import funnelled, placed, settled_layout, summarised
from onemesh.worker.kernels import summaries

_TOTALS = {
    aten.cumsum.default: summaries.total,
    aten.cumprod.default: summaries.product,
    aten.logcumsumexp.default: summaries.log_sum_exp,
}


def _go_on_rule(call: Call, scan: str, x: Operand, dim: int, *totals: Operand) -> Local:
    def kernel(rank: int) -> Kernel:
        span = x.layout.box(rank)[dim]
        start = span[0][0] if span else 0
        before = sum(spans.count_below(part, start) > 0 for part in x.layout.splits[dim].parts)
        return Kernel(summaries.scanned, scan, x, dim, before, start, *totals)

    return Local([operand.layout for operand in call.operands], [x.layout] * len(totals), kernel)


def _go_on_meta(scan: str, x: torch.Tensor, dim: int, *totals: torch.Tensor) -> Any:
    values = x.new_empty(x.shape)
    return values if len(totals) == 1 else (values, values.long().clone())


_go_on = define(summaries.scanned, _go_on_rule, _go_on_meta)


@rule([*_TOTALS, aten.cummax.default, aten.cummin.default])
def _scan(call: Call, x: Operand, dim: int, dtype: Any = None) -> Factors | Composite:
    dims, labels, op = dims_of(x.ndim, dim), range(x.ndim), call.op
    if not crosses(x, dims):
        return Factors({x: labels}, [labels] * len(call.outputs), dims)
    result = call.outputs[0].dtype
    # A product may overflow on one worker, and the rounding of a large logarithm spoils its gradient.
    precise = wide(result, torch.float32 if op.func is aten.cumsum.default else torch.float64)

    def scan(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        x = placed(x.to(result), funnelled(settled_layout(x), dims[0], dims))
        if op.func in _TOTALS:
            totals = summarised(x, _TOTALS[op.func], dims, [precise], precise)
        else:
            totals = summarised(x, summaries.last_record, dims, [result, torch.int64], op.name)
        return _go_on(op.name, x, dims[0], *totals)

    return Composite(scan)

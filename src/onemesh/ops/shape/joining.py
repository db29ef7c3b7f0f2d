"""`cat` and `stack`. Joined along a split dimension, each worker keeps what it has of every input."""

from collections.abc import Sequence

import torch

from onemesh.layout import spans
from onemesh.layout.layout import Split
from onemesh.ops.registry import rule
from onemesh.ops.results import blank
from onemesh.sharding.calls import Call, Composite, Kernel, Local, Operand
from onemesh.sharding.factors import Factors
from onemesh.sharding.op_table import aten


def _usual_result(tensors: Sequence[Operand], dim: int) -> torch.Tensor | None:
    """torch's meta kernel imports Dynamo, which takes a second, and a growing cache would run it at every step."""
    first = tensors[0]
    if not -first.ndim <= dim < first.ndim or len({(x.dtype, x.ndim) for x in tensors}) > 1:
        return None
    dim %= first.ndim
    maybe_channels_last = first.ndim > 3 and first.strides[1] <= first.strides[-1]
    if maybe_channels_last or len({(*x.shape[:dim], *x.shape[dim + 1 :]) for x in tensors}) > 1:
        return None
    shape = (*first.shape[:dim], sum(x.shape[dim] for x in tensors), *first.shape[dim + 1 :])
    return blank(shape, first.dtype)


@rule(aten.cat.default)
def _cat(call: Call, tensors: Sequence[Operand], dim: int) -> Factors | Local:
    if (usual := _usual_result(tensors, dim)) is not None:
        call.result = usual
    ndim = call.result.ndim
    dim %= ndim
    parts = [x for x in tensors if x.ndim == ndim]  # torch lets an empty vector join anything
    lead = max(parts, key=lambda x: (x.is_split(), x.numel()))
    axes = lead.layout.splits[dim].axes
    if not axes:
        labels = [None if d == dim else d for d in range(ndim)]
        return Factors(dict.fromkeys(parts, labels), [labels], linear=len({x.dtype for x in tensors}) == 1)
    summed_alike = (lead.layout.partial, "sum", lead.dtype)
    pending = all((x.layout.partial, x.layout.op, x.dtype) == summed_alike for x in tensors)
    base = lead.layout if pending else lead.layout.reduced()
    splits = {x: x.layout.splits[dim].over(call.mesh, axes) for x in parts}
    joined: list[list[tuple[int, int]]] = [[] for _ in splits[lead].parts]
    start = 0
    for x in parts:
        for ranges, part in zip(joined, splits[x].parts):
            ranges += spans.shifted(part, start)
        start += x.shape[dim]
    inputs = [base.with_split(dim, splits[x]) if x in splits else None for x in tensors]
    result = base.with_split(dim, Split(axes, tuple(map(spans.joined, joined))))
    return Local(inputs, [result], Kernel(torch.cat, parts, dim))


@rule(aten.stack.default)
def _stack(call: Call, tensors: Sequence[Operand], dim: int) -> Factors | Composite:
    """One op for tensors that are alike, such as the hundreds of norms of a model's gradients."""
    first = tensors[0]
    alike = all((x.layout, x.dtype) == (first.layout, first.dtype) for x in tensors)
    # With more dimensions the result may have its channels last.
    if not alike or first.ndim > 2 or not -first.ndim - 1 <= dim <= first.ndim:
        return Composite(_stacked)
    labels: list[int | None] = [*range(first.ndim)]
    labels.insert(dim % (first.ndim + 1), None)
    call.result = blank([len(tensors) if d is None else first.shape[d] for d in labels], first.dtype)
    return Factors(dict.fromkeys(tensors, range(first.ndim)), [labels], linear=True)


def _stacked(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)

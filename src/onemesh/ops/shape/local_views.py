"""The commonest views, where each worker takes one of its piece as that lies. A third of all new plans are these.

Each function works out what torch's meta kernel and the op's rule would, in a fraction of their time. It answers
None for bad arguments and wherever something must move, and leaves those to the rule in `views.py`.
"""

import math
from collections.abc import Sequence

import torch

from onemesh.layout import spans
from onemesh.layout.layout import Layout, Split
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.reshape import reshaped, sliced
from onemesh.layout.strides import viewed_strides
from onemesh.runtime.protocol.commands import Input
from onemesh.sharding.calls import Kernel, LocalView
from onemesh.sharding.op_table import aten, local_view

Strides = tuple[int, ...]


def _are_dims(ndim: int, *dims: int) -> bool:
    return all(-ndim <= dim < ndim for dim in dims)


@local_view(aten.permute.default)
def _permute(x: Layout, strides: Strides, dims: Sequence[int]) -> LocalView | None:
    ndim = len(strides)
    if len(dims) != ndim or not _are_dims(ndim, *dims) or len({dim % ndim for dim in dims}) != ndim:
        return None
    return LocalView(x.with_splits([x.splits[dim] for dim in dims]), [strides[dim] for dim in dims])


@local_view(aten.t.default)
def _t(x: Layout, strides: Strides) -> LocalView | None:
    return LocalView(x.with_splits(x.splits[::-1]), strides[::-1]) if len(strides) <= 2 else None


@local_view(aten.transpose.int)
def _transpose(x: Layout, strides: Strides, a: int, b: int) -> LocalView | None:
    if not _are_dims(len(strides), a, b):
        return None
    splits, steps = list(x.splits), list(strides)
    splits[a], splits[b], steps[a], steps[b] = splits[b], splits[a], steps[b], steps[a]
    return LocalView(x.with_splits(splits), steps)


@local_view(aten.unsqueeze.default)
def _unsqueeze(x: Layout, strides: Strides, dim: int) -> LocalView | None:
    if not _are_dims(len(strides) + 1, dim):
        return None
    dim %= len(strides) + 1
    stride = x.shape[dim] * strides[dim] if dim < len(strides) else 1
    splits = (*x.splits[:dim], Split.whole(1), *x.splits[dim:])
    return LocalView(x.with_splits(splits), (*strides[:dim], stride, *strides[dim:]))


@local_view(aten.select.int)
def _select(x: Layout, strides: Strides, dim: int, index: int) -> LocalView | None:
    if not _are_dims(len(strides), dim) or x.splits[dim].axes or not -x.shape[dim] <= index < x.shape[dim]:
        return None
    splits, steps = list(x.splits), list(strides)
    offset = index % splits.pop(dim).size * steps.pop(dim)
    return LocalView(x.with_splits(splits), steps, offset)


@local_view(aten.slice.Tensor)
def _slice(
    x: Layout,
    strides: Strides,
    dim: int = 0,
    start: int | None = None,
    stop: int | None = None,
    step: int = 1,
) -> LocalView | None:
    if not _are_dims(len(strides), dim) or step < 1:
        return None
    split, steps = x.splits[dim], list(strides)
    first, last, _ = slice(start, stop, step).indices(split.size)
    if (first, last, step) == (0, split.size, 1):
        return LocalView(x, strides)
    if split.axes and step > 1:
        return None
    if split.axes:
        kept = x.with_split(dim, sliced(split, first, last := max(first, last), 1))
        return LocalView(
            kept, strides, first * strides[dim], by_rank=(_own_part, x.mesh, split, dim, first, last)
        )
    steps[dim] *= step
    return LocalView(
        x.with_split(dim, Split.whole(len(range(first, last, step)))), steps, first * strides[dim]
    )


def _own_part(mesh: DeviceMesh, split: Split, dim: int, first: int, last: int, rank: int) -> Kernel:
    held = split.span(mesh, rank)
    return Kernel(
        aten.slice.Tensor, Input(0), dim, spans.count_below(held, first), spans.count_below(held, last)
    )


@local_view(aten.expand.default)
def _expand(x: Layout, strides: Strides, size: Sequence[int]) -> LocalView | None:
    new = len(size) - len(strides)
    if new < 0 or not strides:
        return None
    splits, steps = [*[Split.whole(1)] * new, *x.splits], [*[0] * new, *strides]
    for dim in reversed(range(len(size))):
        if dim < new:
            steps[dim] = splits[dim + 1].size * steps[dim + 1]
        if size[dim] != splits[dim].size and (size[dim] != -1 or dim < new):
            if size[dim] < 0 or splits[dim].size != 1 or splits[dim].axes:
                return None
            splits[dim], steps[dim] = Split.whole(size[dim]), 0
    return LocalView(x.with_splits(splits), steps, shaping=aten.expand.default)


@local_view(aten.view.default, aten._unsafe_view.default)
def _view(x: Layout, strides: Strides, size: Sequence[int]) -> LocalView | None:
    shape, count = list(size), math.prod(x.shape)
    if -1 in shape and (others := -math.prod(shape)) > 0:
        shape[shape.index(-1)] = count // others
    if not strides or min(shape, default=0) < 1 or math.prod(shape) != count:
        return None
    steps = viewed_strides(x.shape, strides, shape)
    before, after = reshaped(x, shape)
    if steps is None or before is not x or after.split_axes != x.split_axes:
        return None
    return LocalView(after, steps, shaping=torch.reshape)

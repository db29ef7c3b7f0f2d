"""Views. Each worker takes the same view of its own piece; where that cannot be, the parent moves first.

The kernel, which workers run, comes first; the rules and handlers follow. `local_views.py` is asked before them.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from onemesh.layout import spans
from onemesh.layout.layout import Layout, Split
from onemesh.layout.reshape import common_shape, reshaped, sliced
from onemesh.layout.windows import Window
from onemesh.ops.registry import dims_of, rule
from onemesh.ops.shape.points import note_read
from onemesh.ops.windows import range_of, windowed
from onemesh.runtime.protocol.functions import resolve
from onemesh.runtime.protocol.plans import ResultShape
from onemesh.sharding.calls import Call, Composite, Kernel, Local, Operand
from onemesh.sharding.factors import Factors
from onemesh.sharding.op_table import LOCAL_VIEWS, Op, aten, handler
from onemesh.tensors.tensor import Tensor, layout_of
from onemesh.tensors.viewing import alias, run_view
from onemesh.torch_compat.internals import lazy_bits


def view_with_bits(function: str, bits: int, tensor: torch.Tensor, /, *args: object) -> torch.Tensor:
    """A view that depends on memory. Moves and copies resolve the lazy bits that the user's tensor still has."""
    if lazy_bits(tensor) != bits:
        tensor = tensor.resolve_conj().resolve_neg()
        tensor = tensor.conj_physical().conj() if bits & 1 else tensor
        tensor = torch.ops.aten._neg_view(-tensor) if bits & 2 else tensor
    if not tensor.numel():
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return resolve(function)(tensor, *args)


@handler(aten.detach, aten.alias, aten.lift_fresh)
def _same(op: Op, x: Tensor) -> Tensor:
    return alias(x, x._node)


@rule([aten.view.default, aten._unsafe_view, aten._reshape_alias])
def _reshape(call: Call, x: Operand, *args: object) -> Local | Composite:
    shape = tuple(call.result.shape)
    before, after = reshaped(x.layout, shape)
    if after.split_axes != x.layout.split_axes:
        flat = common_shape(x.shape, shape)
        if flat not in (x.shape, shape):  # The two shapes share no cut, but each shares one with this.
            return Composite(lambda x, *args: aten.view.default(aten.view.default(x, flat), shape))
    return Local([before], [after], Kernel(torch.reshape, x, ResultShape()), may_copy=True)


@rule([aten.permute, aten.t.default, aten.transpose.int, aten.unsqueeze.default])
def _never_moving(call: Call, x: Operand, *args: object) -> Local:
    call.result  # noqa: B018 - torch's own errors
    view = LOCAL_VIEWS[call.op.func](x.layout, x.strides, *args)
    return Local([x.layout], [view.layout if view else x.layout])  # A scalar may be transposed.


@rule(aten.expand.default)
def _expand(call: Call, x: Operand, size: Sequence[int], implicit: bool = False) -> Local:
    shape = call.result.shape
    new = len(shape) - x.ndim
    before = x.layout.gathered(*(dim for dim in range(x.ndim) if x.shape[dim] != shape[new + dim]))
    kept = {new + dim: split for dim, split in enumerate(before.splits) if split.axes}
    after = before.with_splits([kept.get(dim) or Split.whole(n) for dim, n in enumerate(shape)])
    return Local([before], [after], Kernel(aten.expand.default, x, ResultShape()))


def _without(layout: Layout, dims: Sequence[int]) -> tuple[Layout, Layout]:
    before = layout.gathered(*dims)
    return before, before.with_splits([split for dim, split in enumerate(before.splits) if dim not in dims])


@rule([aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims])
def _squeeze(call: Call, x: Operand, dims: int | Sequence[int] | None = None) -> Local:
    ones = [] if call.result.ndim == x.ndim else [dim for dim in dims_of(x.ndim, dims) if x.shape[dim] == 1]
    before, after = _without(x.layout, ones)
    return Local([before], [after], Kernel(aten.squeeze.dims, x, ones))


@rule(aten.slice.Tensor)
def _slice(call: Call, x: Operand, dim: int, start: int | None, stop: int | None, step: int) -> Local:
    dim %= call.result.ndim
    first, last, _ = slice(start, stop, step).indices(x.shape[dim])
    split = sliced(x.layout.splits[dim], first, max(first, last), step)

    def kernel(rank: int) -> Kernel:
        held, kept = x.layout.splits[dim].span(call.mesh, rank), split.span(call.mesh, rank)
        if not kept:
            return Kernel(aten.slice.Tensor, x, dim, 0, 0)
        low, high = (spans.count_below(held, first + step * index) for index in (kept[0][0], kept[-1][1] - 1))
        return Kernel(aten.slice.Tensor, x, dim, low, high + 1, step)

    if step > 1 and not x.layout.splits[dim].in_order:
        # Strides do not carry over from one range to the next.
        ordered = x.layout.with_split(dim, x.layout.splits[dim].ordered(call.mesh))
        x = replace(x, layout=ordered)
        split = sliced(ordered.splits[dim], first, max(first, last), step)
    return Local([x.layout], [x.layout.with_split(dim, split)], kernel)


@handler(aten.select.int)
def _select(op: Op, x: Tensor, dim: int, index: int) -> torch.Tensor:
    valid = -x.ndim <= dim < x.ndim and -x.shape[dim] <= index < x.shape[dim]
    if valid and layout_of(x).splits[dim].axes:
        # Only the chosen index moves.
        note_read(x)
        index %= x.shape[dim]
        return aten.squeeze.dim(aten.slice.Tensor(x, dim, index, index + 1), dim)
    return run_view(op, (x, dim, index), {})


@rule(aten.select.int)
def _select_whole(call: Call, x: Operand, dim: int, index: int) -> Local:
    before, after = _without(x.layout, [dim % (call.result.ndim + 1)])
    return Local([before], [after])


@handler(aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split, aten.unsafe_split_with_sizes)
def _split(op: Op, x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[torch.Tensor]:
    parts, start = [], 0
    for part in op.func(torch.empty(x.shape, device="meta"), sizes, dim):
        parts.append(aten.slice.Tensor(x, dim, start, start := start + part.shape[dim]))
    return parts


@handler(aten.unbind.int)
def _unbind(op: Op, x: Tensor, dim: int = 0) -> list[torch.Tensor]:
    return [aten.select.int(x, dim, index) for index in range(x.size(dim))]


@rule(aten.diagonal.default)
def _diagonal(call: Call, x: Operand, offset: int, first: int, second: int) -> Local:
    """Whoever holds a row, or else a column, holds the element of the diagonal that is in it."""
    size, first, second = call.result.shape[-1], first % x.ndim, second % x.ndim
    if not x.layout.splits[first].axes:
        first, second, offset = second, first, -offset
    rows, start = x.layout.splits[first].ordered(call.mesh), max(-offset, 0)
    before = x.layout.gathered(second).with_split(first, rows)
    others = [split for dim, split in enumerate(before.splits) if dim not in (first, second)]
    diagonal = sliced(rows, start, start + size, 1)
    after = before.with_splits([*others, Split(diagonal.axes, diagonal.parts)])

    def kernel(rank: int) -> Kernel:
        return Kernel(
            aten.diagonal.default, x, offset + range_of(rows.span(call.mesh, rank))[0], first, second
        )

    return Local([before], [after], kernel)


@rule(aten.unfold.default)
def _unfold(call: Call, x: Operand, dim: int, size: int, step: int) -> Local:
    shape, labels = call.result.shape, range(x.ndim)
    if not x.ndim or not size:
        return Local([x.layout.gathered(*labels)], [x.layout.with_splits([*map(Split.whole, shape)])])
    dim %= x.ndim
    window = Window.sliding(shape[dim], x.shape[dim], size, step)
    return windowed(call, Factors({x: labels}, [[*labels, None]]), {x: {dim: window}})


@rule([aten._conj, aten._neg_view])
def _lazy(call: Call, x: Operand) -> Local:
    return Local([x.layout.reduced()], [x.layout.reduced()], _with_bits(call, x))


@rule([aten.view_as_real, aten.view_as_complex, aten.view.dtype])
def _reinterpret(call: Call, x: Operand, *args: object) -> Local:
    """The last dimension may come, go or change its length."""
    shape = call.result.shape
    before = x.layout.reduced()
    if x.ndim and (len(shape) < x.ndim or shape[x.ndim - 1] != x.shape[-1]):
        before = before.gathered(x.ndim - 1)
    splits = [*before.splits, Split.whole(0)]
    after = before.with_splits([split if split.axes else Split.whole(n) for split, n in zip(splits, shape)])
    return Local([before], [after], _with_bits(call, x))


def _with_bits(call: Call, x: Operand) -> Kernel:
    return Kernel(view_with_bits, call.op.function, x.bits, *call.args)

"""Helpers for composites that depend on which piece each worker holds: moves, global indices and summaries.

The kernels, which workers run, come first; what composites call follows.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from onemesh import devices
from onemesh.layout import runs, spans
from onemesh.layout.layout import Layout, Split
from onemesh.layout.spans import Box, Span, box_shape
from onemesh.ops.registry import define
from onemesh.ops.results import blank
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.protocol.commands import LocalDevice
from onemesh.runtime.protocol.packing import put
from onemesh.sharding import wrappers
from onemesh.sharding.calls import Call, Kernel, Local, Operand
from onemesh.tensors.storage import Storage, fully_reduced
from onemesh.tensors.tensor import Tensor, uploaded, wrap
from onemesh.tensors.transfers import move, move_all

DTypes = Sequence[torch.dtype]
Summary = torch.Tensor | tuple[torch.Tensor, ...]
Summariser = Callable[..., Summary]


def indices(span: Span, device: torch.device) -> torch.Tensor:
    """The global indices in a span, in order."""
    if len(span) > 1:
        return devices.get(device).constant(np.concatenate([np.arange(start, stop) for start, stop in span]))
    return torch.arange(*span[0] if span else (0,), device=device)


def local_positions(box: Box, dim: int, device: torch.device) -> torch.Tensor:
    return indices(box[dim], device).view(box_shape(box))


def summary(x: torch.Tensor, function: Summariser, *args: object) -> Summary:
    return function(x, *args)


def local_required(x: torch.Tensor, condition: torch.Tensor, message: str) -> torch.Tensor:
    def judge(holds: bool) -> None:
        if not holds:
            raise RuntimeError(message)

    devices.get(x.device).check(condition.all(), judge)
    return x.clone()


def among_zeros(x: torch.Tensor, shape: Sequence[int], box: Box) -> torch.Tensor:
    put(result := x.new_zeros(shape), box, x)
    return result


def reduced_layout(x: torch.Tensor) -> Layout:
    assert isinstance(x, Tensor)
    return fully_reduced(x._node).spec.layout


def placed(x: torch.Tensor, layout: Layout) -> Tensor:
    """`x`, ours or plain, in a layout: itself if it is there already. Outside autograd."""
    if not isinstance(x, Tensor):
        return uploaded(x, current_pool(), layout)
    value = fully_reduced(x._node)
    return x if value.spec.layout.holds(layout) else wrap(Storage(move(value, layout)))


def beside(x: torch.Tensor, *others: torch.Tensor | None) -> Tensor:
    """`x` if it is ours, or else a replicated copy on the mesh of the first of `others` that is."""
    if isinstance(x, Tensor):
        return x
    mesh = next(other.device_mesh for other in others if isinstance(other, Tensor))
    return placed(x, Layout.replicated(mesh, x.shape))


def replicated(x: torch.Tensor) -> torch.Tensor:
    """A small tensor that every worker needs whole, such as a list of offsets."""
    return placed(x, Layout.replicated(x.device_mesh, x.shape)) if isinstance(x, Tensor) else x


def funnelled(layout: Layout, dim: int, dims: Iterable[int]) -> Layout:
    """`layout` with every axis that splits one of `dims` splitting `dim` instead, in order."""
    dims = list(dims)
    axes = tuple(sorted(axis for d in dims for axis in layout.splits[d].axes))
    split = layout.splits[dim].over(layout.mesh, axes).ordered(layout.mesh)
    return layout.reduced().gathered(*dims).with_split(dim, split)


def _positions_rule(call: Call, x: Operand, dim: int) -> Local:
    splits = [split if d == dim else Split.whole(1) for d, split in enumerate(x.layout.splits)]
    layout = Layout(call.mesh, tuple(splits))
    return Local([None], [layout], lambda rank: Kernel(local_positions, layout.box(rank), dim, LocalDevice()))


def _positions_here(x: torch.Tensor, dim: int) -> torch.Tensor:
    shape = [n if d == dim else 1 for d, n in enumerate(x.shape)]
    return torch.arange(x.shape[dim], device=x.device).view(shape)


_positions = define(local_positions, _positions_rule, _positions_here)


def positions(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Each element's global index along `dim`, in a tensor that broadcasts against `x` and is split like it."""
    return (_positions if isinstance(x, Tensor) else _positions_here)(x, dim % x.ndim)


def _summary_rule(
    call: Call, x: Operand, function: Summariser, dims: list[int], most: int, dtypes: DTypes, *args: object
) -> Local:
    before = after = x.layout.reduced()
    for dim in dims:
        split = before.splits[dim]
        lengths = split.runs or [(1, spans.length(part)) for part in split.parts]
        kept = runs.compressed((count, min(most, length)) for count, length in lengths)
        after = after.with_split(dim, Split.of_runs(split.axes, kept))
    call.result = [blank(after.shape, dtype) for dtype in dtypes]

    def kernel(rank: int) -> Kernel:
        if 0 in (shape := after.local_shape(rank)):
            return Kernel(wrappers.neutral, [shape] * len(dtypes), dtypes, "sum", LocalDevice())
        return Kernel(function, x, before.box(rank), dims, *args)

    return Local([before], [after] * len(dtypes), kernel)


_summarise = define(summary, _summary_rule)


def summarised(
    x: torch.Tensor, function: Summariser, dims: Sequence[int], dtypes: DTypes, *args: object, most: int = 1
) -> list[torch.Tensor]:
    """Every worker gets `function(piece, box, dims, *args)` of all pieces, side by side along `dims`.

    The function shrinks each of `dims` to at most `most` entries, and has a result for each of `dtypes`.
    """
    parts = _summarise(x, function, list(dims), most, list(dtypes), *args)
    values = [fully_reduced(part._node) for part in parts]
    whole = values[0].spec.layout.gathered(*dims)
    return [wrap(Storage(value)) for value in move_all(values, [whole] * len(values))]


def _required_rule(call: Call, x: Operand, condition: Operand, message: str) -> Local:
    return Local([x.layout, condition.layout.reduced()], [x.layout])


# required(x, condition, message): a copy of `x`, which fails unless all of `condition` holds. It does not wait.
required = define(local_required, _required_rule, lambda x, *rest: torch.empty_like(x))


def _pending_rule(call: Call, x: Operand, axes: Sequence[int]) -> Local:
    """Each piece is padded with zeros, to be a term of a sum along some of the axes that split `x`."""
    kept = (tuple(axis for axis in split.axes if axis not in axes) for split in x.layout.splits)
    splits = (split.over(call.mesh, own) for split, own in zip(x.layout.splits, kept))
    layout = Layout(call.mesh, tuple(splits), tuple(axes))

    def kernel(rank: int) -> Kernel:
        box = tuple(spans.overlap(*pair)[0] for pair in zip(layout.box(rank), x.layout.box(rank)))
        return Kernel(among_zeros, x, layout.local_shape(rank), box)

    return Local([x.layout], [layout], kernel)


# as_pending(x, axes): the same values, as a pending sum along those axes.
as_pending = define(among_zeros, _pending_rule, lambda x, axes: torch.empty_like(x))

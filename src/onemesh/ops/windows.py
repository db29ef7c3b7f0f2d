"""Helpers for the rules of ops in which each result reads a window of an input, so that only halos move."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import torch

from onemesh.layout import spans
from onemesh.layout.layout import Layout, Region
from onemesh.layout.strides import dense_strides
from onemesh.layout.windows import Range, Window
from onemesh.sharding.calls import Call, Local, Operand
from onemesh.sharding.factors import Factors, Place, solve


def framed(x: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int], fill: complex = 0) -> torch.Tensor:
    """`x` padded or cropped to `sizes` in its last dimensions, so that it starts at `offsets`. A crop is a view."""
    first = x.ndim - len(sizes)
    shape = (*x.shape[:first], *sizes)
    inside = [slice(None)] * first
    for dim, (offset, size) in enumerate(zip(offsets, sizes), first):
        start, stop = (min(max(edge, 0), size) for edge in (offset, offset + x.shape[dim]))
        inside.append(slice(start, stop))
        if stop - start != x.shape[dim]:
            x = x.narrow(dim, start - offset if start < stop else 0, stop - start)
    if x.shape == shape:
        return x
    frame = x.new_empty_strided(shape, dense_strides(shape, x.stride()))
    frame[tuple(inside)] = x
    for dim in range(first, x.ndim):
        for border in (slice(inside[dim].start), slice(inside[dim].stop, None)):
            frame[(*inside[:dim], border)].fill_(fill)
    return frame


def windowed(call: Call, factors: Factors, windows: Mapping[Operand, Mapping[int, Window]]) -> Local:
    """Solve `factors`, where some operands see the factor of a dimension through a window.

    The solver is shown stand-ins that have the factor's size. Each worker then gets the inputs that its share of
    the factor reaches.
    """
    stand_ins = {x: _stand_in(x, windows[x]) for x in call.operands if x in windows}
    shown = replace(call, operands=[stand_ins.get(x, x) for x in call.operands])
    shown.result = call.result
    labels = {factors.inputs[x][dim] for x in stand_ins for dim in windows[x]}
    inputs = {stand_ins.get(x, x): own for x, own in factors.inputs.items()}
    local = solve(shown, replace(factors, inputs=inputs, ordered={*factors.ordered, *labels}))
    needs = [
        _with_halo(x, target, windows[x]) if x in stand_ins and isinstance(target, Layout) else target
        for x, target in zip(call.operands, local.inputs)
    ]
    return replace(local, inputs=needs)


def _stand_in(x: Operand, windows: Mapping[int, Window]) -> Operand:
    layout = x.layout
    for dim, window in windows.items():
        layout = layout.with_split(dim, window.placed(layout.splits[dim], layout.mesh))
    return replace(x, layout=layout)


def _with_halo(x: Operand, target: Layout, windows: Mapping[int, Window]) -> Layout | Region:
    if not any(target.splits[dim].axes for dim in windows):
        whole = x.layout.gathered(*windows).splits
        return target.with_splits([whole[d] if d in windows else s for d, s in enumerate(target.splits)])
    boxes = tuple(
        tuple(
            spans.between(*windows[dim].reach(*range_of(span))) if dim in windows else span
            for dim, span in enumerate(box)
        )
        for box in target.boxes
    )
    stays = boxes == x.layout.boxes and target.partial == x.layout.partial
    return x.layout if stays else Region(target.mesh, boxes)


def range_of(span: spans.Span) -> Range:
    return span[0] if span else (0, 0)


def ranges_of(place: Place, labels: Sequence[Hashable]) -> list[Range]:
    """A worker's range of each of some ordered factors."""
    return [range_of(place.spans[label]) for label in labels]


def per_dim(values: int | Sequence[int], count: int) -> list[int]:
    """One number for each dimension, where torch lets one stand for all."""
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values

"""Padding, `flip` and `roll`, and the gradients of `slice` and `select`, which pad with zeros.

The kernels, which workers run, come first; the rules follow.
"""

from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from onemesh.layout import spans
from onemesh.layout.layout import Region, Split
from onemesh.layout.windows import Range, Window
from onemesh.ops.registry import dims_of, rule
from onemesh.ops.results import blank, image_format
from onemesh.ops.windows import framed, ranges_of, windowed
from onemesh.runtime.protocol.functions import resolve
from onemesh.runtime.protocol.plans import ResultShape
from onemesh.sharding.calls import Call, Composite, Kernel, Local, Operand
from onemesh.sharding.factors import Factors, Place
from onemesh.sharding.op_table import aten
from onemesh.tensors.tensor import Tensor, layout_of
from onemesh.torch_compat import internals


def local_pad(x: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int], fill: float) -> torch.Tensor:
    frame = framed(x, offsets, sizes, fill)
    return frame.clone() if frame.numel() <= x.numel() else frame


def local_border_pad(
    function: str, x: torch.Tensor, pad: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
) -> torch.Tensor:
    """A part of what reflecting or replicating the border gives."""
    return framed(resolve(function)(x, pad), offsets, sizes)


def _sides(ndim: int, pad: Sequence[int]) -> dict[int, Range]:
    """`F.pad`'s amounts by dimension, from the first to the last."""
    return {ndim - 1 - i: (pad[2 * i], pad[2 * i + 1]) for i in reversed(range(len(pad) // 2))}


def _pad_along(ndim: int, dim: int, low: int, high: int) -> list[int]:
    return [0, 0] * (ndim - 1 - dim) + [low, high]


@rule(aten.constant_pad_nd.default)
def _constant_pad(call: Call, x: Operand, pad: Sequence[int], value: float) -> Factors | Local:
    sides = {dim: sum(amounts) for dim, amounts in _sides(x.ndim, pad).items() if any(amounts)}
    regular = sides and len(pad) % 2 == 0 and len(pad) <= 2 * x.ndim and min(pad) >= 0 and x.numel()
    if regular and not any(x.layout.splits[dim].axes for dim in sides):
        call.result = blank(
            [n + sides.get(dim, 0) for dim, n in enumerate(x.shape)], x.dtype, image_format(x)
        )
        kept = [None if dim in sides else dim for dim in range(x.ndim)]
        return Factors({x: kept}, [kept], linear=value == 0)
    if max(pad, default=0) > 0:
        call.result = blank(call.result.shape, x.dtype, image_format(x))
    else:  # torch clones what is left
        call.result = x.meta()[tuple(map(slice, call.result.shape))].clone()
    lows = {dim: low for dim, (low, high) in _sides(x.ndim, pad).items() if low or high}
    windows = {dim: Window.embedding(call.result.shape[dim], x.shape[dim], lows[dim]) for dim in lows}

    def kernel(place: Place) -> Kernel:
        offsets = [0] * x.ndim
        for dim, own in zip(lows, ranges_of(place, list(lows))):
            offsets[dim] = windows[dim].reach(*own)[0] + lows[dim] - own[0]
        return Kernel(local_pad, x, offsets, place.shapes[0], value)

    labels = range(x.ndim)
    return windowed(call, Factors({x: labels}, [labels], linear=value == 0, kernel=kernel), {x: windows})


@rule(aten.slice_backward.default)
def _slice_backward(call: Call, gradient: Operand, sizes: Sequence[int], dim: int, *cut: int) -> Local:
    x = gradient.layout
    if (
        min(sizes, default=0) > 0
        and aten.slice.Tensor(whole := blank(sizes, gradient.dtype), dim, *cut).shape == x.shape
    ):
        call.result = whole  # The meta kernel is slow, and left to raise errors.
        if not x.splits[dim].axes and x.op == "sum" and x.shape[dim] != sizes[dim]:
            return Local(
                [x], [x.with_split(dim, Split.whole(sizes[dim]))], call.kernel(input_sizes=ResultShape())
            )
    dim %= call.result.ndim
    first, _, step = slice(*cut).indices(sizes[dim])
    window = Window.embedding(sizes[dim], gradient.shape[dim], first, step)

    def kernel(place: Place) -> Kernel:
        [own] = ranges_of(place, [dim])
        low, high = window.reach(*own)
        start = max(first + low * step - own[0], 0)
        stop = start + (high - low - 1) * step + 1 if low < high else start
        return Kernel(aten.slice_backward.default, gradient, place.shapes[0], dim, start, stop, step)

    labels = range(gradient.ndim)
    factors = Factors({gradient: labels}, [labels], linear=True, kernel=kernel)
    if gradient.shape[dim] == sizes[dim]:
        return Local([gradient.layout], [gradient.layout], Kernel(torch.clone, gradient))
    return windowed(call, factors, {gradient: {dim: window}})


@rule(aten.select_backward.default)
def _select_backward(call: Call, gradient: Operand, sizes: Sequence[int], dim: int, index: int) -> Factors:
    labels: list[int | None] = [*range(gradient.ndim)]
    labels.insert(dim % call.result.ndim, None)

    def kernel(place: Place) -> Kernel:
        return call.kernel(input_sizes=place.shapes[0])

    return Factors({gradient: range(gradient.ndim)}, [labels], linear=True, kernel=kernel)


class _Border(Window):
    """Padding that copies inputs near the border: with a `mirror`, as deep as the padding is."""

    def __init__(self, size: int, source: int, low: int, mirror: bool) -> None:
        plain = Window.embedding(size, source, low)
        super().__init__(size, source, plain.bounds, plain.skew)
        self.low, self.mirror = low, mirror

    def overhang(self, start: int, stop: int) -> Range:
        return max(self.low - start, 0), max(stop - self.low - self.source, 0)

    def reach(self, start: int, stop: int) -> Range:
        low, high = super().reach(start, stop)
        before, after = self.overhang(start, stop) if start < stop else (0, 0)
        low = min(low, self.source - 1 - after * self.mirror) if after else low
        high = max(high, 1 + before * self.mirror) if before else high
        return low, high


_BORDER_PADS = [f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)]


@rule([getattr(aten, name).default for name in _BORDER_PADS])
def _border_pad(call: Call, x: Operand, pad: Sequence[int]) -> Local:
    order = image_format(x) if len(pad) // 2 == x.ndim - 2 else torch.contiguous_format
    call.result = blank(call.result.shape, x.dtype, order)
    mirror = "reflection" in call.op.name
    windows = {
        dim: _Border(call.result.shape[dim], x.shape[dim], low, mirror)
        for dim, (low, _) in _sides(x.ndim, pad).items()
    }

    def kernel(place: Place) -> Kernel:
        amounts: list[int] = []
        offsets, sizes = [], []
        for window, own in zip(windows.values(), ranges_of(place, list(windows))):
            amounts[:0] = window.overhang(*own)
            offsets.append(window.reach(*own)[0] - amounts[0] + window.low - own[0])
            sizes.append(own[1] - own[0])
        return Kernel(local_border_pad, call.op.func, x, amounts, offsets, sizes)

    return windowed(call, Factors({x: range(x.ndim)}, [range(x.ndim)], kernel=kernel), {x: windows})


@rule([getattr(aten, f"{name}_backward").default for name in _BORDER_PADS])
def _border_pad_backward(
    call: Call, gradient: Operand, x: Operand, pad: Sequence[int]
) -> Factors | Composite | None:
    sides, mirror = _sides(x.ndim, pad), "reflection" in call.op.name
    if not gradient.is_split(*sides) and not x.is_split(*sides):
        labels = [None if dim in sides else dim for dim in range(x.ndim)]
        return Factors({gradient: labels, x: labels}, [labels])

    def folded_in(gradient: torch.Tensor, *args: object) -> torch.Tensor:
        for dim, (low, high) in sides.items():
            inner = functional.pad(gradient, _pad_along(gradient.ndim, dim, -low, -high))
            for width, start, at in ((low, 0, 1), (high, -high, -1 - high)):
                if width > 0 and mirror:
                    inner.narrow(dim, at, width).add_(gradient.narrow(dim, start, width).flip(dim))
                elif width > 0:
                    border = gradient.narrow(dim, start, width)
                    border = border.sum(dim, keepdim=True) if width > 1 else border
                    inner.narrow(dim, -1 if start else 0, 1).add_(border)
            gradient = inner
        return gradient

    some_left = all(x.shape[dim] + min(*amounts, 0) > 0 for dim, amounts in sides.items())
    return Composite(folded_in) if some_left else None


def _circular_pad(usual: Callable[..., torch.Tensor], x: Tensor, pad: Sequence[int]) -> torch.Tensor:
    """torch's own starts from an empty tensor of the padded shape, which knows nothing of the split."""
    sides = _sides(x.ndim, pad)
    if min(sides, default=-1) < 0 or min(pad) < 0 or not any(layout_of(x).splits[d].axes for d in sides):
        return usual(x, pad)
    functional.pad(blank(x.shape, x.dtype), pad, "circular")  # torch's own errors
    result = functional.pad(x, pad).contiguous()
    for dim, (low, high) in sides.items():
        size = x.shape[dim]
        for width, target, source in ((low, 0, size), (high, low + size, low)):
            if width:
                result.narrow(dim, target, width).copy_(result.narrow(dim, source, width))
    return result


internals.catch_whole("_pad_circular", _circular_pad)


@rule(aten.flip.default)
def _flip(call: Call, x: Operand, dims: Sequence[int]) -> Local:
    """Nothing moves: each worker flips its piece, and so holds the mirrored indices."""
    layout = x.layout
    for dim in dims_of(call.result.ndim, dims) if dims else ():
        split, size = layout.splits[dim], x.shape[dim]
        parts = (tuple((size - stop, size - start) for start, stop in part[::-1]) for part in split.parts)
        layout = layout.with_split(dim, Split(split.axes, tuple(parts), -split.skew))
    return Local([x.layout], [layout])


@rule(aten.roll.default)
def _roll(call: Call, x: Operand, shifts: Sequence[int], dims: Sequence[int]) -> Local | Composite:
    """The result has the input's layout, and the move that fills it is the whole op."""
    call.result  # noqa: B018 - torch's own errors
    if not dims:
        return Composite(lambda x, shifts, dims: x.reshape(-1).roll(shifts, 0).view(x.shape))
    totals = [0] * x.ndim
    for dim, shift in zip(dims_of(x.ndim, dims) if x.numel() and x.ndim else (), shifts):
        totals[dim] = (totals[dim] + shift) % x.shape[dim]
    if not any(total and x.is_split(dim) for dim, total in enumerate(totals)):
        rolled = [dim for dim, total in enumerate(totals) if total]
        local = Kernel(torch.roll, x, [totals[dim] for dim in rolled], rolled)
        return Local([x.layout], [x.layout], local if rolled else Kernel(torch.clone, x))
    boxes = tuple(tuple(map(spans.rolled_back, box, totals, x.shape)) for box in x.layout.boxes)
    kernel = Kernel(torch.clone if boxes == x.layout.boxes else aten.alias.default, x)
    return Local([Region(call.mesh, boxes)], [x.layout.reduced()], kernel)

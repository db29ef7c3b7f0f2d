"""Convolutions, split by batch, by channel or in space.

A convolution turns a fine image into a coarse one, and a transposed convolution does the reverse. With their
gradients that makes three products of one einsum: given two of fine, coarse and weight, find the third.
Kernels, which workers run, come first, and rules after.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from onemesh.layout.strides import dense_strides
from onemesh.layout.windows import Range, Window
from onemesh.ops.registry import rule
from onemesh.ops.results import blank, image_format
from onemesh.ops.windows import framed, per_dim, range_of, ranges_of, windowed
from onemesh.sharding.calls import Call, Composite, Kernel, Local, Operand
from onemesh.sharding.factors import Factors, Place
from onemesh.sharding.op_table import aten

Gradients = tuple[Tensor | None, ...]  # of input, weight and bias


class LocalConv(NamedTuple):
    """One worker's convolution. Its input lies at `offsets` in a frame of zeros, which torch pads further."""

    offsets: Sequence[int]
    frame: Sequence[int]
    padding: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def arguments(self, transposed: bool = False) -> tuple[Sequence[int] | int, ...]:
        """Transposed, the result keeps the cells that padding would crop."""
        zeros = [0] * len(self.stride)
        padding = zeros if transposed else self.padding
        return self.stride, padding, self.dilation, transposed, zeros, self.groups

    def frame_of(self, fine: Tensor) -> Tensor:
        return framed(fine, self.offsets, self.frame)

    def piece_of(self, frame: Tensor, sizes: Sequence[int]) -> Tensor:
        return framed(frame, [-offset for offset in self.offsets], sizes)


def convolve(fine: Tensor, weight: Tensor, bias: Tensor | None, conv: LocalConv) -> Tensor:
    return aten.convolution.default(conv.frame_of(fine), weight, bias, *conv.arguments())


def convolve_transposed(
    coarse: Tensor, weight: Tensor, bias: Tensor | None, conv: LocalConv, shape: Sequence[int]
) -> Tensor:
    """A transposed convolution, which is also the gradient of a convolution's input."""
    if not coarse.numel():
        fine = coarse.new_zeros(shape)
    elif coarse.is_floating_point():
        frame = (*shape[:2], *conv.frame)
        template = coarse.new_empty_strided(frame, dense_strides(frame, coarse.stride()))
        wanted = [True, False, False]
        results = aten.convolution_backward.default(coarse, template, weight, None, *conv.arguments(), wanted)
        fine = conv.piece_of(results[0], shape[2:])
    else:  # gradients have no kernels for integers
        whole = aten.convolution.default(coarse, weight, None, *conv.arguments(transposed=True))
        starts = [-offset - pad for offset, pad in zip(conv.offsets, conv.padding)]
        fine = framed(whole, starts, shape[2:])
    return fine if bias is None else fine + bias.view(-1, *[1] * len(conv.frame))


def weight_gradient(coarse: Tensor, fine: Tensor, conv: LocalConv, shape: Sequence[int]) -> Gradients:
    template, wanted = coarse.new_empty(shape), [False, True, False]
    frame = conv.frame_of(fine)
    return aten.convolution_backward.default(coarse, frame, template, None, *conv.arguments(), wanted)


@dataclass
class Geometry:
    """The shapes of a convolution's two images, and how its filter slides. Space is dimensions 2 and up."""

    fine: Sequence[int]
    coarse: Sequence[int]
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int = 1

    def __post_init__(self) -> None:
        self.space = range(2, len(self.fine))
        self.stride, self.padding, self.dilation = (
            per_dim(values, len(self.space)) for values in (self.stride, self.padding, self.dilation)
        )
        self.extents = [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation)]
        self.windows = {
            dim: Window.sliding(self.coarse[dim], self.fine[dim], extent, stride, padding)
            for dim, extent, stride, padding in zip(self.space, self.extents, self.stride, self.padding)
        }
        self.reverse = {dim: window.reversed() for dim, window in self.windows.items()}

    def for_coarse(self, place: Place) -> LocalConv:
        """One worker's convolution, where workers share out the coarse image."""
        coarse = ranges_of(place, self.space)
        return self._local([w.reach(*own) for w, own in zip(self.windows.values(), coarse)], coarse)

    def for_fine(self, place: Place) -> LocalConv:
        fine = ranges_of(place, self.space)
        return self._local(fine, [w.reach(*own) for w, own in zip(self.reverse.values(), fine)])

    def _local(self, fine: Sequence[Range], coarse: Sequence[Range]) -> LocalConv:
        rows = []
        for (low, high), (start, stop), extent, stride, padding in zip(
            fine, coarse, self.extents, self.stride, self.padding
        ):
            overhang = low - (start * stride - padding)
            count = (high - low + 2 * overhang - extent) // stride + 1
            if overhang >= 0 and high > low and count == stop - start:
                rows.append((0, high - low, overhang))  # torch's own padding does it, with no copy
            else:
                rows.append((overhang, (stop - start - 1) * stride + extent, 0))
        offsets, frame, pads = zip(*rows)
        return LocalConv(offsets, frame, pads, self.stride, self.dilation, self.groups)


def _product(
    call: Call, geometry: Geometry, wanted: str, given: dict[str, Operand], bias: Operand | None = None
) -> Local:
    """The plan that finds the `wanted` one of "fine", "coarse" and "weight"."""
    space, groups = geometry.space, geometry.groups
    labels: dict[str, list[Hashable]] = {
        "fine": ["n", "i", *space],
        "coarse": ["n", "o", *space],
        "weight": ["o", "i", *(None for _ in space)],
    }
    seen, through = ("coarse", geometry.reverse) if wanted == "fine" else ("fine", geometry.windows)
    windows = {given[seen]: dict(through)}
    channels = call.outputs[1].shape[0] if wanted == "weight" else call.outputs[0].shape[1]
    units: dict[Hashable, int] = {}
    if groups > 1:
        # One factor, the result's channels, is cut between groups. Each operand gives the same groups.
        labels["fine"][1] = labels["coarse"][1] = "o"
        labels["weight"][1], units["o"] = None, max(channels // groups, 1)
        for role, x in given.items():
            dim = int(role != "weight")
            if x.shape[dim] != channels:
                windows.setdefault(x, {})[dim] = Window.adaptive(channels, x.shape[dim])

    def kernel(place: Place) -> Kernel:
        conv = geometry.for_fine(place) if wanted == "fine" else geometry.for_coarse(place)
        if groups > 1:
            start, stop = range_of(place.spans["o"])
            conv = conv._replace(groups=(stop - start) // units["o"])
        local = place.shapes[wanted == "weight"]
        if wanted == "weight":
            return Kernel(weight_gradient, given["coarse"], given["fine"], conv, local)
        if wanted == "fine":
            return Kernel(convolve_transposed, given["coarse"], given["weight"], bias, conv, local)
        return Kernel(convolve, given["fine"], given["weight"], bias, conv)

    inputs = {x: labels[role] for role, x in given.items()} | {bias: labels[wanted][1:2]}
    factors = Factors(inputs, [labels[wanted]] * 3, ordered=units, addends=[bias], kernel=kernel, units=units)
    return windowed(call, factors, windows)


def _checked_shape(call: Call, x: Operand, weight: Operand, bias: Operand | None) -> tuple[int, ...]:
    """The real op on no images checks more than the meta kernel does."""
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other.dtype != x.dtype:
            raise RuntimeError(f"Input type ({x.dtype}) and {name} type ({other.dtype}) should be the same")
    shapes = [(0, *x.shape[1:]), *(other.shape for other in call.operands[1:])]
    empties = [torch.empty((), dtype=x.dtype, device="cpu").expand(shape) for shape in shapes]
    return (x.shape[0], *call.run_on(empties, "cpu").shape[1:])


def _geometry(call: Call, x: Operand, weight: Operand, result: Sequence[int]) -> tuple[Geometry, str, str]:
    """Also says which of "fine" and "coarse" the forward op's input is, and which its result."""
    options = map(call.argument, ("stride", "padding", "dilation", "groups"))
    if call.argument("transposed"):
        return Geometry(result, x.shape, weight.shape[2:], *options), "coarse", "fine"
    return Geometry(x.shape, result, weight.shape[2:], *options), "fine", "coarse"


@rule(aten.convolution.default)
def _convolution(call: Call, x: Operand, weight: Operand, bias: Operand | None, *_: object) -> Local | None:
    if not weight.numel():
        return None
    result = _checked_shape(call, x, weight, bias)
    call.result = blank(result, x.dtype, image_format(x, weight))
    geometry, source, wanted = _geometry(call, x, weight, result)
    return _product(call, geometry, wanted, {source: x, "weight": weight}, bias)


@rule(aten.convolution_backward.default)
def _convolution_backward(
    call: Call, gradient: Operand, x: Operand, weight: Operand, *options: object
) -> Local | Factors | Composite | None:
    wanted = call.argument("output_mask")
    if not weight.numel() or not any(wanted):
        return None
    order = image_format(x, weight)
    results = [blank(x.shape, x.dtype, order), blank(weight.shape, weight.dtype, order)]
    results.append(blank(gradient.shape[1:2], gradient.dtype))
    call.result = tuple(result if asked else None for result, asked in zip(results, wanted))
    rest = range(1, x.ndim)
    if not (x.is_split(*rest) or gradient.is_split(*rest) or weight.is_split()):
        batch = ["n", *(None for _ in rest)]
        return Factors({gradient: batch, x: batch}, [batch, [None] * x.ndim, [None]])
    if sum(wanted) > 1 or wanted[2]:
        return Composite(partial(_one_by_one, wanted))
    geometry, own, other = _geometry(call, x, weight, gradient.shape)
    # The tensor whose gradient this is has a say in the result's layout, but is not read.
    unread = x if wanted[0] else weight
    given = {own: x, other: gradient, "weight": weight}
    local = _product(call, geometry, own if wanted[0] else "weight", given)
    return replace(local, inputs=[None if o is unread else i for o, i in zip(call.operands, local.inputs)])


def _one_by_one(wanted: Sequence[bool], gradient: Tensor, *args: object) -> Gradients:
    """Each gradient is split in its own way."""
    return (
        aten.convolution_backward(gradient, *args[:-1], [True, False, False])[0] if wanted[0] else None,
        aten.convolution_backward(gradient, *args[:-1], [False, True, False])[1] if wanted[1] else None,
        gradient.sum([0, *range(2, gradient.ndim)]) if wanted[2] else None,
    )

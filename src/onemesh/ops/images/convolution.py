"""Convolutions, split by batch, by channel or in space.

A convolution turns a fine image into a coarse one, and a transposed convolution does the reverse. With their
gradients that makes three products of one einsum: given two of fine, coarse and weight, find the third.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from onemesh.layout.strides import dense_strides
from onemesh.layout.windows import Range, Window
from onemesh.ops.registry import rule
from onemesh.ops.results import blank, image_format
from onemesh.ops.windows import each, ends, framed, shares, windowed
from onemesh.sharding.calls import Call, Composite, Kernel, Local, Operand
from onemesh.sharding.factors import Factors, Place
from onemesh.sharding.op_table import aten


class Fit(NamedTuple):
    """A local convolution. Its input lies at `offsets` in a frame of zeros, which torch pads further."""

    offsets: Sequence[int]
    frame: Sequence[int]
    padding: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def arguments(self, transposed: bool = False) -> tuple[Any, ...]:
        """Transposed, the result keeps the cells that padding would crop."""
        zeros = [0] * len(self.stride)
        return (
            self.stride,
            zeros if transposed else self.padding,
            self.dilation,
            transposed,
            zeros,
            self.groups,
        )

    def frame_of(self, fine: torch.Tensor) -> torch.Tensor:
        return framed(fine, self.offsets, self.frame)

    def out_of(self, frame: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
        return framed(frame, [-offset for offset in self.offsets], sizes)


def convolved(fine: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, fit: Fit) -> torch.Tensor:
    return aten.convolution.default(fit.frame_of(fine), weight, bias, *fit.arguments())


def spread(
    coarse: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, fit: Fit, shape: Sequence[int]
) -> torch.Tensor:
    """A transposed convolution, which is also the gradient of a convolution's input."""
    if not coarse.numel():
        fine = coarse.new_zeros(shape)
    elif coarse.is_floating_point():
        frame = (*shape[:2], *fit.frame)
        model = coarse.new_empty_strided(frame, dense_strides(frame, coarse.stride()))
        wanted = [True, False, False]
        fine = aten.convolution_backward.default(coarse, model, weight, None, *fit.arguments(), wanted)[0]
        fine = fit.out_of(fine, shape[2:])
    else:  # gradients have no kernels for integers
        whole = aten.convolution.default(coarse, weight, None, *fit.arguments(transposed=True))
        starts = [-offset - pad for offset, pad in zip(fit.offsets, fit.padding)]
        fine = framed(whole, starts, shape[2:])
    return fine if bias is None else fine + bias.view(-1, *[1] * len(fit.frame))


def weight_gradient(coarse: torch.Tensor, fine: torch.Tensor, fit: Fit, shape: Sequence[int]) -> Any:
    model, wanted = coarse.new_empty(shape), [False, True, False]
    return aten.convolution_backward.default(
        coarse, fit.frame_of(fine), model, None, *fit.arguments(), wanted
    )


@dataclass
class Geometry:
    """The shapes of a convolution's two images, and how its kernel slides. Space is dimensions 2 and up."""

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
            each(values, len(self.space)) for values in (self.stride, self.padding, self.dilation)
        )
        self.extents = [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation)]
        self.windows = {
            dim: Window.sliding(self.coarse[dim], self.fine[dim], extent, stride, padding)
            for dim, extent, stride, padding in zip(self.space, self.extents, self.stride, self.padding)
        }
        self.reverse = {dim: window.reversed() for dim, window in self.windows.items()}

    def fit_coarse(self, place: Place) -> Fit:
        """The local convolution, where workers share out the coarse image."""
        coarse = shares(place, self.space)
        return self._fit([w.reach(*own) for w, own in zip(self.windows.values(), coarse)], coarse)

    def fit_fine(self, place: Place) -> Fit:
        fine = shares(place, self.space)
        return self._fit(fine, [w.reach(*own) for w, own in zip(self.reverse.values(), fine)])

    def _fit(self, fine: Sequence[Range], coarse: Sequence[Range]) -> Fit:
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
        return Fit(offsets, frame, pads, self.stride, self.dilation, self.groups)


def _product(
    call: Call, shape: Geometry, wanted: str, given: dict[str, Operand], bias: Operand | None = None
) -> Local:
    """The plan that finds the `wanted` one of "fine", "coarse" and "weight"."""
    space, groups = shape.space, shape.groups
    labels: dict[str, list[Hashable]] = {
        "fine": ["n", "i", *space],
        "coarse": ["n", "o", *space],
        "weight": ["o", "i", *(None for _ in space)],
    }
    seen, through = ("coarse", shape.reverse) if wanted == "fine" else ("fine", shape.windows)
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
        fit = shape.fit_fine(place) if wanted == "fine" else shape.fit_coarse(place)
        if groups > 1:
            start, stop = ends(place.spans["o"])
            fit = fit._replace(groups=(stop - start) // units["o"])
        local = place.shapes[wanted == "weight"]
        if wanted == "weight":
            return Kernel(weight_gradient, given["coarse"], given["fine"], fit, local)
        if wanted == "fine":
            return Kernel(spread, given["coarse"], given["weight"], bias, fit, local)
        return Kernel(convolved, given["fine"], given["weight"], bias, fit)

    inputs: dict[Any, Any] = {x: labels[role] for role, x in given.items()}
    inputs[bias] = labels[wanted][1:2]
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


@rule(aten.convolution.default)
def _convolution(
    call: Call, x: Operand, weight: Operand, bias: Operand | None, *options: Any
) -> Local | None:
    stride, padding, dilation, transposed, _, groups = options
    if not weight.numel():
        return None
    result = _checked_shape(call, x, weight, bias)
    call.result = blank(result, x.dtype, image_format(x, weight))
    source, wanted = ("coarse", "fine") if transposed else ("fine", "coarse")
    images = (result, x.shape) if transposed else (x.shape, result)
    shape = Geometry(*images, weight.shape[2:], stride, padding, dilation, groups)
    return _product(call, shape, wanted, {source: x, "weight": weight}, bias)


@rule(aten.convolution_backward.default)
def _backward(
    call: Call, gradient: Operand, x: Operand, weight: Operand, _: Any, *options: Any
) -> Local | Factors | Composite | None:
    stride, padding, dilation, transposed, _, groups, wanted = options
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
        return Composite(_one_by_one)
    own, other = ("coarse", "fine") if transposed else ("fine", "coarse")
    images = (gradient.shape, x.shape) if transposed else (x.shape, gradient.shape)
    shape = Geometry(*images, weight.shape[2:], stride, padding, dilation, groups)
    # The tensor whose gradient this is has a say in the result's layout, but is not read.
    unread = x if wanted[0] else weight
    given = {own: x, other: gradient, "weight": weight}
    local = _product(call, shape, own if wanted[0] else "weight", given)
    return replace(local, inputs=[None if o is unread else i for o, i in zip(call.operands, local.inputs)])


def _one_by_one(gradient: torch.Tensor, *args: Any) -> tuple[Any, ...]:
    """Each gradient is split in its own way."""
    *args, wanted = args  # type: ignore[assignment]
    return (
        aten.convolution_backward(gradient, *args, [True, False, False])[0] if wanted[0] else None,
        aten.convolution_backward(gradient, *args, [False, True, False])[1] if wanted[1] else None,
        gradient.sum([0, *range(2, gradient.ndim)]) if wanted[2] else None,
    )

"""Max and average pooling. In one dimension torch runs them as if in two.

Kernels, which workers run, come first, and rules after.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from onemesh import devices
from onemesh.layout.windows import Range, Window
from onemesh.ops.registry import rule
from onemesh.ops.windows import framed, per_dim, ranges_of, windowed
from onemesh.runtime.protocol.functions import resolve
from onemesh.sharding.calls import Call, Kernel, Local, Operand
from onemesh.sharding.factors import Factors, Place
from onemesh.sharding.op_table import aten


class Frame(NamedTuple):
    """A part of the image that starts on a stride, so that pooling it gives a part of the whole result.

    All are global indices, by dimension. What the worker lacks of the frame is read only by results that it drops.
    """

    starts: Sequence[int]
    sizes: Sequence[int]
    pooled_starts: Sequence[int]
    pooled_sizes: Sequence[int]


def _minus(a: Sequence[int], b: Sequence[int]) -> list[int]:
    return [x - y for x, y in zip(a, b)]


def _coordinates(flat: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    coordinates = []
    for size in sizes[:0:-1]:
        coordinates.append(flat % size)
        flat = flat // size
    return [flat, *coordinates[::-1]]


def _flat(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:]):
        flat = flat * size + coordinate
    return flat


def pool_piece(
    function: str,
    x: Tensor,
    options: Sequence[object],
    frame: Frame,
    held: Sequence[int],
    own: Sequence[int],
    sizes: Sequence[int],
    image: Sequence[int],
) -> Tensor | tuple[Tensor, Tensor]:
    """`x` starts at `held`. The results that are kept start at `own`, and have these `sizes`."""
    result = resolve(function)(framed(x, _minus(held, frame.starts), frame.sizes), *options)
    offsets = _minus(frame.pooled_starts, own)
    if isinstance(result, Tensor):
        return framed(result, offsets, sizes)
    values, indices = (framed(part, offsets, sizes) for part in result)
    coordinates = [c + start for c, start in zip(_coordinates(indices, frame.sizes), frame.starts)]
    return values, _flat(coordinates, image)


def avg_pool_backward(
    function: str,
    gradient: Tensor,
    options: Sequence[object],
    frame: Frame,
    held: Sequence[int],
    own: Sequence[int],
    shape: Sequence[int],
) -> Tensor:
    """`gradient` starts at `held`. The result starts at `own`, and has this `shape`."""
    if not gradient.numel():
        return gradient.new_zeros(shape)
    batch = len(shape) - len(own)
    gradient = framed(gradient, _minus(held, frame.pooled_starts), frame.pooled_sizes)
    result = resolve(function)(gradient, gradient.new_empty((*shape[:batch], *frame.sizes)), *options)
    return framed(result, _minus(frame.starts, own), shape[batch:])


def max_pool_backward(
    gradient: Tensor, indices: Tensor, image: Sequence[int], own: Sequence[int], shape: Sequence[int]
) -> Tensor:
    """The gradient of any max pooling: each value goes to the cell that won, if this worker holds it."""
    batch = len(shape) - len(image)
    sizes, cells = shape[batch:], math.prod(shape[batch:])
    local = [c - start for c, start in zip(_coordinates(indices, image), own)]
    places = _flat(local, sizes)
    for coordinate, size in zip(local, sizes):
        places = places.masked_fill((coordinate < 0) | (coordinate >= size), cells)
    result = gradient.new_zeros((*shape[:batch], cells + 1))
    return result.scatter_add_(-1, places.flatten(batch), gradient.flatten(batch))[..., :-1].reshape(shape)


def adaptive_max_pool(
    function: str, x: Tensor, tables: Sequence[np.ndarray], held: Sequence[int], image: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """A table has a row of global indices for each window. Short windows repeat their last index."""
    lists = [devices.get(x.device).constant(table).flatten() for table in tables]
    for dim, (cells, start) in enumerate(zip(lists, held), x.ndim - len(tables)):
        x = x.index_select(dim, cells - start)
    values, indices = resolve(function)(x, [table.shape[1] for table in tables])
    coordinates = _coordinates(indices, [len(cells) for cells in lists])
    return values, _flat([cells[c] for cells, c in zip(lists, coordinates)], image)


def _space(call: Call, x: Operand) -> range:
    return range(x.ndim - (3 if "3d" in call.op.name else 2), x.ndim)


def _whole_images(call: Call, space: range) -> Factors | None:
    """The op as it stands, if no worker holds only a part of an image."""
    if any(x.is_split(*space) and x.numel() for x in call.operands):
        return None
    labels = [None if dim in space else dim for dim in range(space.stop)]
    return Factors(dict.fromkeys(call.operands, labels), [labels] * len(call.outputs))


@rule([aten.max_unpool2d, aten.max_unpool3d, aten.fractional_max_pool2d, aten.fractional_max_pool3d])
@rule([aten.fractional_max_pool2d_backward, aten.fractional_max_pool3d_backward])
def _by_image(call: Call, x: Operand, *args: object) -> Factors | None:
    """These ops' windows depend on data, so each worker needs whole images."""
    batch = range(_space(call, x).start)
    if len(batch) != 2:
        return None
    if call.op.func is aten.fractional_max_pool3d_backward.default:
        call.result = call.argument("self").meta()  # it has no meta kernel
    inputs = {other: [*batch, *[None] * (other.ndim - 2)] for other in call.operands}
    return Factors(inputs, [inputs[x]] * 2)


class _Geometry:
    """How a pooling window slides over the images of `x`."""

    def __init__(self, call: Call, x: Operand, coarse: Sequence[int]) -> None:
        self.space = space = _space(call, x)
        kernel = per_dim(call.argument("kernel_size"), len(space))
        dilation = per_dim(call.argument("dilation") if "dilation" in call.op.names else 1, len(space))
        self.extents = [d * (k - 1) + 1 for k, d in zip(kernel, dilation)]
        self.stride = per_dim(call.argument("stride") or kernel, len(space))
        self.padding = per_dim(call.argument("padding"), len(space))
        self.ceil_mode = call.argument("ceil_mode")
        self.windows = {
            dim: Window.sliding(coarse[dim], x.shape[dim], *slide)
            for dim, *slide in zip(space, self.extents, self.stride, self.padding)
        }

    def frame(self, results: Sequence[Range]) -> Frame:
        rows = []
        for window, own, extent, stride, padding in zip(
            self.windows.values(), results, self.extents, self.stride, self.padding
        ):
            low, high = window.reach(*own)
            # Some kernels refuse an image that is smaller than the window, however it is padded.
            high = min(max(high, low + extent), window.source)
            low = max(min(low, high - extent), 0) // stride * stride
            count = (high - low + 2 * padding - extent + (stride - 1) * self.ceil_mode) // stride + 1
            count -= self.ceil_mode and (count - 1) * stride >= high - low + padding
            rows.append((low, high - low, low // stride, count))
        return Frame(*zip(*rows))


def _starts(ranges: Sequence[Range]) -> list[int]:
    return [start for start, _ in ranges]


def _reaches(windows: dict[int, Window], own: Sequence[Range]) -> list[Range]:
    return [window.reach(*share) for window, share in zip(windows.values(), own)]


@rule([aten.max_pool2d_with_indices, aten.max_pool3d_with_indices, aten.avg_pool2d, aten.avg_pool3d])
def _pool(call: Call, x: Operand, *options: object) -> Factors | Local:
    shape = call.outputs[0].shape
    if factors := _whole_images(call, _space(call, x)):
        return factors
    geometry, labels = _Geometry(call, x, shape), range(x.ndim)

    def kernel(place: Place) -> Kernel:
        own = ranges_of(place, geometry.space)
        held, sizes = _starts(_reaches(geometry.windows, own)), [stop - start for start, stop in own]
        frame, image = geometry.frame(own), x.shape[geometry.space.start :]
        return Kernel(pool_piece, call.op.func, x, options, frame, held, _starts(own), sizes, image)

    return windowed(call, Factors({x: labels}, [labels] * 2, kernel=kernel), {x: geometry.windows})


def _backward(call: Call, x: Operand, reverse: dict[int, Window], kernel: Callable[[Place], Kernel]) -> Local:
    """The input has a say in its gradient's layout, but is not read."""
    labels = range(x.ndim)
    factors = Factors(dict.fromkeys(call.operands, labels), [labels], kernel=kernel)
    local = windowed(call, factors, {other: reverse for other in call.operands if other is not x})
    return replace(local, inputs=[None if o is x else i for o, i in zip(call.operands, local.inputs)])


@rule([aten.avg_pool2d_backward, aten.avg_pool3d_backward])
def _average_backward(call: Call, gradient: Operand, x: Operand, *options: object) -> Factors | Local:
    if factors := _whole_images(call, _space(call, x)):
        return factors
    geometry = _Geometry(call, x, gradient.shape)
    reverse = {dim: window.reversed() for dim, window in geometry.windows.items()}

    def kernel(place: Place) -> Kernel:
        own = ranges_of(place, geometry.space)
        held = _reaches(reverse, own)
        arguments = options, geometry.frame(held), _starts(held), _starts(own), place.shapes[0]
        return Kernel(avg_pool_backward, call.op.func, gradient, *arguments)

    return _backward(call, x, reverse, kernel)


def _adaptive(space: range, coarse: Sequence[int], x: Operand) -> dict[int, Window]:
    return {dim: Window.adaptive(coarse[dim], x.shape[dim]) for dim in space}


@rule([aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward])
@rule([aten.adaptive_max_pool2d_backward, aten.adaptive_max_pool3d_backward])
def _max_backward(call: Call, gradient: Operand, x: Operand, *options: object) -> Factors | Local:
    space = _space(call, x)
    if factors := _whole_images(call, space):
        return factors
    adaptive = "adaptive" in call.op.name
    windows = _adaptive(space, gradient.shape, x) if adaptive else _Geometry(call, x, gradient.shape).windows

    def kernel(place: Place) -> Kernel:
        own = _starts(ranges_of(place, space))
        return Kernel(max_pool_backward, gradient, options[-1], x.shape[space.start :], own, place.shapes[0])

    return _backward(call, x, {dim: window.reversed() for dim, window in windows.items()}, kernel)


@rule([aten.adaptive_max_pool2d, aten.adaptive_max_pool3d])
def _adaptive_max(call: Call, x: Operand, size: Sequence[int]) -> Factors | Local | None:
    space, labels, result = _space(call, x), range(x.ndim), call.outputs[0]
    if (factors := _whole_images(call, space)) or not result.numel():
        return factors
    windows = _adaptive(space, result.shape, x)
    function = getattr(aten, f"max_pool{len(space)}d_with_indices").default

    def kernel(place: Place) -> Kernel:
        own, tables = ranges_of(place, space), []
        for window, share in zip(windows.values(), own):
            low, high = np.array([window.bounds(index) for index in range(*share)]).T
            tables.append(np.minimum(low[:, None] + np.arange((high - low).max()), high[:, None] - 1))
        held = _starts(_reaches(windows, own))
        return Kernel(adaptive_max_pool, function, x, tables, held, x.shape[space.start :])

    return windowed(call, Factors({x: labels}, [labels] * 2, kernel=kernel), {x: windows})

"""Unfold and fold, which cut an image into patches or put one together from them.

Kernels, which workers run, come first, and rules after.
"""

from collections.abc import Sequence

from torch import Tensor

from onemesh.layout.windows import Window
from onemesh.ops.images.convolution import Geometry, LocalConv
from onemesh.ops.registry import define, rule
from onemesh.ops.results import blank
from onemesh.ops.windows import framed, per_dim, ranges_of, windowed
from onemesh.sharding.calls import Call, Composite, Kernel, Local, Operand
from onemesh.sharding.factors import Factors, Place
from onemesh.sharding.op_table import aten


def cut_patches(fine: Tensor, kernel: Sequence[int], conv: LocalConv, shape: Sequence[int]) -> Tensor:
    """`F.unfold`, with the patches still in rows and columns."""
    columns = aten.im2col.default(conv.frame_of(fine), kernel, conv.dilation, conv.padding, conv.stride)
    return columns.reshape(shape)


def fold_patches(coarse: Tensor, kernel: Sequence[int], conv: LocalConv, shape: Sequence[int]) -> Tensor:
    if not coarse.numel():
        return coarse.new_zeros(shape)
    columns = coarse.flatten(3).flatten(1, 2)
    frame = aten.col2im.default(columns, conv.frame, kernel, conv.dilation, conv.padding, conv.stride)
    return conv.piece_of(frame, shape[2:])


def overlap_add(windows: Tensor, dim: int, step: int, offset: int, shape: Sequence[int]) -> Tensor:
    """The gradient of `Tensor.unfold`, where the first window starts at `offset`."""
    if not windows.numel():
        return windows.new_zeros(shape)
    size, sizes = windows.shape[-1], list(shape)
    sizes[dim] = (windows.shape[dim] - 1) * step + size
    summed = aten.unfold_backward.default(windows, sizes, dim, size, step)
    return framed(summed, [offset * (d == dim) for d in range(len(shape))], shape)


def _patch_counts(image: Sequence[int], *options: Sequence[int]) -> list[int]:
    """`options` are the kernel, dilation, padding and stride."""
    return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, d, p, s in zip(image, *options)]


def _patches_rule(call: Call, x: Operand, image: Sequence[int], *options: Sequence[int]) -> Local:
    """Between an image and its patches, as (batch, channel, place in the patch, row, column), either way."""
    kernel, dilation, padding, stride = options
    counts, folding = _patch_counts(image, *options), x.ndim == 5
    geometry = Geometry((0, 0, *image), (0, 0, *counts), kernel, stride, padding, dilation)
    inner = (*image,) if folding else (kernel[0] * kernel[1], *counts)
    call.result = blank((*x.shape[:2], *inner), x.dtype)
    fine, coarse = [0, 1, 2, 3], [0, 1, None, 2, 3]
    if folding:

        def fold(place: Place) -> Kernel:
            return Kernel(fold_patches, x, kernel, geometry.for_fine(place), place.shapes[0])

        reverse = {dim + 1: window for dim, window in geometry.reverse.items()}
        return windowed(call, Factors({x: coarse}, [fine], kernel=fold), {x: reverse})

    def cut(place: Place) -> Kernel:
        return Kernel(cut_patches, x, kernel, geometry.for_coarse(place), place.shapes[0])

    return windowed(call, Factors({x: fine}, [coarse], kernel=cut), {x: geometry.windows})


_patches = define(cut_patches, _patches_rule)


@rule(aten.im2col.default)
def _im2col(call: Call, x: Operand, *options: Sequence[int]) -> Composite:
    shape, pairs = call.result.shape, [per_dim(option, 2) for option in options]
    batched = x.ndim == 4
    return Composite(lambda x, *args: _patches(x if batched else x[None], x.shape[-2:], *pairs).view(shape))


@rule(aten.col2im.default)
def _col2im(call: Call, x: Operand, image: Sequence[int], *options: Sequence[int]) -> Composite:
    shape, pairs = call.result.shape, [per_dim(option, 2) for option in options]
    batch, places = x.shape[0] if x.ndim == 3 else 1, pairs[0][0] * pairs[0][1]
    unfolded = (batch, shape[-3], places, *_patch_counts(image, *pairs))
    return Composite(lambda x, *args: _patches(x.reshape(unfolded), image, *pairs).view(shape))


@rule(aten.unfold_backward.default)
def _unfold_backward(
    call: Call, gradient: Operand, sizes: Sequence[int], dim: int, size: int, step: int
) -> Local | None:
    if not sizes or not gradient.numel():
        return None
    call.result, labels = blank(sizes, gradient.dtype), range(len(sizes))
    dim %= len(sizes)
    reverse = Window.sliding(gradient.shape[dim], sizes[dim], size, step).reversed()

    def kernel(place: Place) -> Kernel:
        [own] = ranges_of(place, [dim])
        offset = reverse.reach(*own)[0] * step - own[0]
        return Kernel(overlap_add, gradient, dim, step, offset, place.shapes[0])

    factors = Factors({gradient: [*labels, None]}, [labels], kernel=kernel)
    return windowed(call, factors, {gradient: {dim: reverse}})

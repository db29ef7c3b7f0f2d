"""Ops that cut an image into patches, or put one together from them."""

from collections.abc import Sequence

from onemesh.layout.windows import Window
from onemesh.tensors.calls import Call, Composite, Kernel, Local, Operand
from onemesh.tensors.factors import Factors, Place
from onemesh.tensors.ops import aten
from onemesh.tensors.rules.convolution import Geometry
from onemesh.tensors.rules.registry import define, rule
from onemesh.tensors.rules.results import blank
from onemesh.tensors.rules.windows import each, shares, windowed
from onemesh.worker.kernels import windows as kernels


def _patch_counts(image: Sequence[int], *options: Sequence[int]) -> list[int]:
    """`options` are the kernel, dilation, padding and stride."""
    return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, d, p, s in zip(image, *options)]


def _patches_rule(call: Call, x: Operand, image: Sequence[int], *options: Sequence[int]) -> Local:
    """Between an image and its patches, as (batch, channel, place in the patch, row, column), either way."""
    kernel, dilation, padding, stride = options
    counts, folding = _patch_counts(image, *options), x.ndim == 5
    shape = Geometry((0, 0, *image), (0, 0, *counts), kernel, stride, padding, dilation)
    inner = (*image,) if folding else (kernel[0] * kernel[1], *counts)
    call.result = blank((*x.shape[:2], *inner), x.dtype)
    fine, coarse = [0, 1, 2, 3], [0, 1, None, 2, 3]
    if folding:

        def fold(place: Place) -> Kernel:
            return Kernel(kernels.folded, x, kernel, shape.fit_fine(place), place.shapes[0])

        reverse = {dim + 1: window for dim, window in shape.reverse.items()}
        return windowed(call, Factors({x: coarse}, [fine], kernel=fold), {x: reverse})

    def cut(place: Place) -> Kernel:
        return Kernel(kernels.patches, x, kernel, shape.fit_coarse(place), place.shapes[0])

    return windowed(call, Factors({x: fine}, [coarse], kernel=cut), {x: shape.windows})


_patches = define(kernels.patches, _patches_rule)


@rule(aten.im2col.default)
def _im2col(call: Call, x: Operand, *options: Sequence[int]) -> Composite:
    shape, pairs = call.result.shape, [each(option, 2) for option in options]
    batched = x.ndim == 4
    return Composite(lambda x, *args: _patches(x if batched else x[None], x.shape[-2:], *pairs).view(shape))


@rule(aten.col2im.default)
def _col2im(call: Call, x: Operand, image: Sequence[int], *options: Sequence[int]) -> Composite:
    shape, pairs = call.result.shape, [each(option, 2) for option in options]
    batch, places = x.shape[0] if x.ndim == 3 else 1, pairs[0][0] * pairs[0][1]
    patches = (batch, shape[-3], places, *_patch_counts(image, *pairs))
    return Composite(lambda x, *args: _patches(x.reshape(patches), image, *pairs).view(shape))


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
        [own] = shares(place, [dim])
        offset = reverse.reach(*own)[0] * step - own[0]
        return Kernel(kernels.overlap_added, gradient, dim, step, offset, place.shapes[0])

    factors = Factors({gradient: [*labels, None]}, [labels], kernel=kernel)
    return windowed(call, factors, {gradient: {dim: reverse}})

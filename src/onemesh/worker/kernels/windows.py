"""Padding and convolution on one worker's part of an image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from onemesh.layout.strides import dense_strides
from onemesh.worker.steps import resolve

aten = torch.ops.aten


def framed(x: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int], fill: Any = 0) -> torch.Tensor:
    """`x` laid at `offsets` in a frame, along its last dimensions. A frame that `x` covers is a view of it."""
    first = x.ndim - len(sizes)
    shape = (*x.shape[:first], *sizes)
    room = [slice(None)] * first
    for dim, (offset, size) in enumerate(zip(offsets, sizes), first):
        start, stop = (min(max(edge, 0), size) for edge in (offset, offset + x.shape[dim]))
        room.append(slice(start, stop))
        if stop - start != x.shape[dim]:
            x = x.narrow(dim, start - offset if start < stop else 0, stop - start)
    if x.shape == shape:
        return x
    frame = x.new_empty_strided(shape, dense_strides(shape, x.stride()))
    frame[tuple(room)] = x
    for dim in range(first, x.ndim):
        for border in (slice(room[dim].start), slice(room[dim].stop, None)):
            frame[(*room[:dim], border)].fill_(fill)
    return frame


def padded(x: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int], fill: Any) -> torch.Tensor:
    frame = framed(x, offsets, sizes, fill)
    return frame.clone() if frame.numel() <= x.numel() else frame


def extended(
    function: Any, x: torch.Tensor, pad: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
) -> torch.Tensor:
    """A part of what reflecting or replicating the border gives."""
    return framed(resolve(function)(x, pad), offsets, sizes)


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


def patches(fine: torch.Tensor, kernel: Sequence[int], fit: Fit, shape: Sequence[int]) -> torch.Tensor:
    """`F.unfold`, with the patches still in rows and columns."""
    return aten.im2col.default(fit.frame_of(fine), kernel, fit.dilation, fit.padding, fit.stride).reshape(
        shape
    )


def folded(coarse: torch.Tensor, kernel: Sequence[int], fit: Fit, shape: Sequence[int]) -> torch.Tensor:
    if not coarse.numel():
        return coarse.new_zeros(shape)
    columns = coarse.flatten(3).flatten(1, 2)
    frame = aten.col2im.default(columns, fit.frame, kernel, fit.dilation, fit.padding, fit.stride)
    return fit.out_of(frame, shape[2:])


def overlap_added(
    windows: torch.Tensor, dim: int, step: int, offset: int, shape: Sequence[int]
) -> torch.Tensor:
    """The gradient of `Tensor.unfold`, where the first window starts at `offset`."""
    if not windows.numel():
        return windows.new_zeros(shape)
    size, sizes = windows.shape[-1], list(shape)
    sizes[dim] = (windows.shape[dim] - 1) * step + size
    summed = aten.unfold_backward.default(windows, sizes, dim, size, step)
    return framed(summed, [offset * (d == dim) for d in range(len(shape))], shape)

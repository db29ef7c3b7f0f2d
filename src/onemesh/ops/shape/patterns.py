"""Ops that lay elements out in a pattern: triangles, diagonals, tiles and shuffles."""

from collections.abc import Sequence

import torch

from onemesh.layout import spans
from onemesh.layout.layout import Split
from onemesh.ops.registry import composite, rule
from onemesh.ops.shares import beside, positions
from onemesh.sharding.calls import Call, Composite, Kernel, Local, Operand
from onemesh.sharding.factors import Factors, Place
from onemesh.sharding.op_table import aten


@rule([aten.tril.default, aten.triu.default, aten.tril_.default, aten.triu_.default])
def _triangle(call: Call, x: Operand, diagonal: int) -> Factors:
    def kernel(place: Place) -> Kernel:
        return call.kernel(diagonal=diagonal + place.start(-2) - place.start(-1))

    labels = range(-x.ndim, 0)
    return Factors({x: labels}, [labels], ordered={-2, -1}, kernel=kernel)


@composite(aten.trace.default)
def _trace(x: torch.Tensor) -> torch.Tensor:
    size = min(x.shape)
    places = positions(x[:size, :size], 0).flatten()
    return x[places, places].sum()


@composite(aten.diagonal_scatter.default)
def _onto_diagonal(
    x: torch.Tensor, source: torch.Tensor, offset: int, first: int, second: int
) -> torch.Tensor:
    x = beside(x, source).movedim((first, second), (-2, -1))
    row, column = positions(x, -2), positions(x, -1)
    # Each row gets the one element that it may need.
    start = min(max(-offset, 0), x.shape[-2])
    end = x.shape[-2] - start - source.shape[-1]
    above, below = (source.new_zeros(*source.shape[:-1], n) for n in (start, end))
    source = torch.cat([above, source, below], -1).to(x.dtype)
    return torch.where(column - row == offset, source[..., None], x).movedim((-2, -1), (first, second))


@composite(aten.diagonal_backward.default)
def _diagonal_backward(gradient: torch.Tensor, shape: Sequence[int], *where: int) -> torch.Tensor:
    return _onto_diagonal(gradient.new_zeros(()).expand(shape), gradient, *where)


@composite(aten.diag_embed.default)
def _diag_embed(x: torch.Tensor, offset: int, first: int, second: int) -> torch.Tensor:
    size = x.shape[-1] + abs(offset)
    zeros = x.new_zeros(()).expand(*x.shape[:-1], size, size).movedim((-2, -1), (first, second))
    return _onto_diagonal(zeros, x, offset, first, second)


@composite(aten.block_diag.default)
def _block_diag(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    blocks = [torch.atleast_2d(beside(x, *tensors)) for x in tensors]
    rows, left, width = [], 0, sum(x.shape[1] for x in blocks)
    for x in blocks:
        right = width - left - x.shape[1]
        rows.append(torch.cat([x.new_zeros(len(x), left), x, x.new_zeros(len(x), right)], 1))
        left += x.shape[1]
    return torch.cat(rows)


@composite(aten.select_scatter.default)
def _select_scatter(x: torch.Tensor, source: torch.Tensor, dim: int, index: int) -> torch.Tensor:
    result = beside(x, source).clone()
    result.select(dim, index).copy_(source)
    return result


@composite(aten.slice_scatter.default)
def _slice_scatter(x: torch.Tensor, source: torch.Tensor, *where: int | None) -> torch.Tensor:
    result = beside(x, source).clone()
    aten.slice.Tensor(result, *where).copy_(source)
    return result


@rule(aten.repeat.default)
def _repeat(call: Call, x: Operand, repeats: Sequence[int]) -> Local:
    """Each worker tiles its own piece, and so holds a range of every tile."""
    shape = call.result.shape
    new = len(shape) - x.ndim
    before = x.layout.gathered(*(d for d, n in enumerate(x.shape) if n == 1 and repeats[new + d] > 1))
    splits = [Split.whole(size) for size in shape]
    for dim, split in enumerate(before.splits):
        if split.axes:
            tiles = [tile * split.size for tile in range(repeats[new + dim])]
            parts = (spans.joined(pair for t in tiles for pair in spans.shifted(p, t)) for p in split.parts)
            splits[new + dim] = Split(split.axes, tuple(parts))
    return Local([before], [before.with_splits(splits)])


@composite(aten.rot90.default)
def _rot90(x: torch.Tensor, turns: int, dims: list[int]) -> torch.Tensor:
    flipped = [[], [dims[1]], dims, [dims[0]]][turns % 4]
    x = x.flip(flipped) if flipped else x
    return x.transpose(*dims) if turns % 2 else x


@rule([aten.pixel_shuffle.default, aten.pixel_unshuffle.default, aten.channel_shuffle.default])
def _shuffle(call: Call, x: Operand, n: int) -> Composite:
    def shuffle(x: torch.Tensor, n: int) -> torch.Tensor:
        if call.op.func is aten.channel_shuffle.default:
            return x.unflatten(1, (n, x.shape[1] // n)).transpose(1, 2).flatten(1, 2)
        *batch, c, h, w = x.shape
        if call.op.func is aten.pixel_shuffle.default:
            x = x.reshape(*batch, c // n**2, n, n, h, w).movedim((-4, -3), (-3, -1))
        else:
            x = x.reshape(*batch, c, h // n, n, w // n, n).movedim((-3, -1), (-4, -3))
        return x.reshape(call.result.shape)

    return Composite(shuffle)

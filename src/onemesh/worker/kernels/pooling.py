"""Pooling and resampling on one worker's part of an image."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from onemesh import devices
from onemesh.worker.kernels.windows import framed
from onemesh.worker.steps import resolve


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


def _coordinates(flat: torch.Tensor, sizes: Sequence[int]) -> list[torch.Tensor]:
    coordinates = []
    for size in sizes[:0:-1]:
        coordinates.append(flat % size)
        flat = flat // size
    return [flat, *coordinates[::-1]]


def _flat(coordinates: Sequence[torch.Tensor], sizes: Sequence[int]) -> torch.Tensor:
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:]):
        flat = flat * size + coordinate
    return flat


def pooled(
    function: Any,
    x: torch.Tensor,
    options: Sequence[Any],
    frame: Frame,
    held: Sequence[int],
    own: Sequence[int],
    sizes: Sequence[int],
    image: Sequence[int],
) -> Any:
    """`x` starts at `held`. The results that are kept start at `own`, and have these `sizes`."""
    result = resolve(function)(framed(x, _minus(held, frame.starts), frame.sizes), *options)
    offsets = _minus(frame.pooled_starts, own)
    if isinstance(result, torch.Tensor):
        return framed(result, offsets, sizes)
    values, indices = (framed(part, offsets, sizes) for part in result)
    return values, _flat(
        [c + start for c, start in zip(_coordinates(indices, frame.sizes), frame.starts)], image
    )


def unaveraged(
    function: Any,
    gradient: torch.Tensor,
    options: Sequence[Any],
    frame: Frame,
    held: Sequence[int],
    own: Sequence[int],
    shape: Sequence[int],
) -> torch.Tensor:
    """The gradient of average pooling."""
    if not gradient.numel():
        return gradient.new_zeros(shape)
    batch = len(shape) - len(own)
    gradient = framed(gradient, _minus(held, frame.pooled_starts), frame.pooled_sizes)
    result = resolve(function)(gradient, gradient.new_empty((*shape[:batch], *frame.sizes)), *options)
    return framed(result, _minus(frame.starts, own), shape[batch:])


def routed(
    gradient: torch.Tensor,
    indices: torch.Tensor,
    image: Sequence[int],
    own: Sequence[int],
    shape: Sequence[int],
) -> torch.Tensor:
    """The gradient of any max pooling: each value goes to the cell that won, if this worker holds it."""
    batch = len(shape) - len(image)
    sizes, cells = shape[batch:], math.prod(shape[batch:])
    local = [c - start for c, start in zip(_coordinates(indices, image), own)]
    places = _flat(local, sizes)
    for coordinate, size in zip(local, sizes):
        places = places.masked_fill((coordinate < 0) | (coordinate >= size), cells)
    result = gradient.new_zeros((*shape[:batch], cells + 1))
    return result.scatter_add_(-1, places.flatten(batch), gradient.flatten(batch))[..., :-1].reshape(shape)


def adaptive_max(
    function: Any, x: torch.Tensor, tables: Sequence[Any], held: Sequence[int], image: Any
) -> Any:
    """A table has a row of global indices for each window. Short windows repeat their last index."""
    lists = [devices.get(x.device).constant(table).flatten() for table in tables]
    for dim, (cells, start) in enumerate(zip(lists, held), x.ndim - len(tables)):
        x = x.index_select(dim, cells - start)
    values, indices = resolve(function)(x, [table.shape[1] for table in tables])
    coordinates = _coordinates(indices, [len(cells) for cells in lists])
    return values, _flat([cells[c] for cells, c in zip(lists, coordinates)], image)


def resampled(x: torch.Tensor, dim: int, size: int, rows: Any, columns: Any, weights: Any) -> torch.Tensor:
    """A sparse matrix applied along one dimension. With no `weights`, each row takes one column."""
    constant = devices.get(x.device).constant
    picked = x.index_select(dim, constant(columns))
    if weights is None:
        return picked
    picked *= constant(weights, x.dtype).view(-1, *[1] * (x.ndim - 1 - dim))
    result = x.new_zeros((*x.shape[:dim], size, *x.shape[dim + 1 :]))
    return result.index_add_(dim, constant(rows), picked)

"""Which workers send their pieces in a fetch, and how the pieces become one plain tensor."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from operator import mul

import numpy as np
import torch

from onemesh.layout.layout import Layout, Split, places
from onemesh.layout.mesh import DeviceMesh
from onemesh.runtime.protocol.commands import mask_of
from onemesh.runtime.protocol.packing import Packed, put, unpack

# Above this, torch's threads copy a piece faster than NumPy can join it with the others.
_JOINED_BYTES = 1 << 16
# Types that both NumPy and torch have, by their size in bytes.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


@functools.cache
def _offsets(mesh: DeviceMesh, axes: tuple[int, ...]) -> list[int]:
    """What each place along some axes adds to a rank."""
    steps = [math.prod(mesh.shape[axis + 1 :]) for axis in axes]
    return [sum(map(mul, place, steps)) for place in places(mesh, axes)]


def _stretches(mesh: DeviceMesh, split: Split) -> Iterator[tuple[list[int], int, slice]]:
    """For each run of parts that are not empty: their offsets, their length, and the indices that they cover."""
    offsets, first, start = _offsets(mesh, split.axes), 0, 0
    for count, length in split.runs or ():
        if length:
            yield offsets[first : first + count], length, slice(start, start + count * length)
        first, start = first + count, start + count * length


@functools.lru_cache(256)
def senders(layout: Layout) -> tuple[int, list[int]]:
    """One holder of each piece that is not empty: the mask of their workers, and their ranks."""
    offsets = [
        [offset for own, _, _ in _stretches(layout.mesh, split) for offset in own]
        if split.in_order
        else list(itertools.compress(_offsets(layout.mesh, split.axes), split.parts))
        for split in layout.splits
    ]
    ranks = list(map(sum, itertools.product(*offsets)))
    return mask_of([layout.mesh.workers[rank] for rank in ranks]), ranks


def fill(whole: torch.Tensor, layout: Layout, pieces: Sequence[bytearray | memoryview]) -> None:
    """Write the senders' pieces, which are listed by rank, into `whole`."""
    ranks = senders(layout)[1]
    small = math.prod(layout.largest_shape) * whole.itemsize <= _JOINED_BYTES
    if len(ranks) > 1 and small and whole.ndim <= 16 and all(split.in_order for split in layout.splits):
        return _fill_by_grids(whole, layout, pieces)
    for rank in ranks:
        packed = Packed(whole.dtype, layout.local_shape(rank), np.frombuffer(pieces[rank], np.uint8))
        put(whole, layout.box(rank), unpack(packed))


def _fill_by_grids(whole: torch.Tensor, layout: Layout, pieces: Sequence[bytearray | memoryview]) -> None:
    """One copy for each grid of equal pieces. It takes two of NumPy's 32 dimensions for each of the tensor's."""
    words, ndim = whole.view(_WORDS[whole.itemsize]).numpy(), whole.ndim
    order = [axis for dim in range(ndim) for axis in (dim, ndim + dim)]
    for grid in itertools.product(*(_stretches(layout.mesh, split) for split in layout.splits)):
        offsets, lengths, slices = zip(*grid)
        joined = b"".join([pieces[rank] for rank in map(sum, itertools.product(*offsets))])
        block = np.frombuffer(joined, words.dtype).reshape(*map(len, offsets), *lengths)
        words[slices] = block.transpose(order).reshape(words[slices].shape)

"""A worker's side of cloud-in-cell transfers. A particle is handled where its cell's lowest corner lies.

So only the particles over another worker's piece travel, and one layer of points along each piece's upper faces.
Where those particles would outweigh the grid, none travels, and each worker has a frame round the whole grid.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from onemesh.comm.communicator import Communicator
from onemesh.layout import blocks
from onemesh.layout.blocks import Block
from onemesh.layout.halos import Tiling
from onemesh.science.irregular.shuffles import Shuffle
from onemesh.science.particles.cloud import Space

# Particles at a time, so that the steps between stay in the cache.
_BATCH = {"cpu": 1 << 15, "cuda": 1 << 24}


class _Cells:
    """Places are in the grid's units, with a row for each axis. A grid has its components first."""

    def __init__(self, comm: Communicator, space: Space, tiling: Tiling, positions: Tensor) -> None:
        self._comm, self._tiling, self._periodic = comm, tiling, space.periodic
        self.piece = tiling.pieces[comm.rank]
        self.places = places = positions.new_empty(positions.shape[::-1], dtype=torch.float64)
        away = torch.zeros(len(positions), dtype=torch.bool, device=positions.device)
        for row, x, low, high, periodic, size, (start, stop) in zip(
            places, positions.T, *space[:3], tiling.shape, self.piece
        ):
            row.copy_(x).sub_(low).mul_((size - (not periodic)) / (high - low))
            if periodic:
                row.sub_(row.div(size).floor_(), alpha=size)
            row.clamp_(0, math.nextafter(size, 0) if periodic else size - 1)
            if (start, stop) != (0, size):
                away |= (row < start) | (row >= stop)
        comm.all_reduce(count := away.sum())
        outweigh = count.item() * (1 + len(places)) > comm.size * math.prod(tiling.shape)
        self._is_whole = outweigh and all(map(blocks.volume, tiling.pieces))
        self.frame = self._framed(self.piece)
        self.leaving = away[: 0 if self._is_whole else None].nonzero()[:, 0]
        gone = places.index_select(1, self.leaving)
        self.shuffle = Shuffle(comm, self._owners(gone))
        self.arrived = self.shuffle.send(comm, gone.T).T
        # To take out those that have left would copy all. They stay behind with no weight, at the frame's corner.
        for row, (start, _) in zip(places, self.frame):
            row.index_fill_(0, self.leaving, start)
        self.places = places[:, : None if blocks.volume(self.frame) else 0]

    def _framed(self, piece: Block) -> Block:
        """With the points above it. One beyond a wall has no weight."""
        piece = blocks.whole(self._tiling.shape) if self._is_whole else piece
        return tuple((start, stop + bool(blocks.volume(piece))) for start, stop in piece)

    def _owners(self, places: Tensor) -> Tensor:
        ranks = self._comm.rank, *self._tiling.peers(self._comm.rank)
        pieces = {rank: piece for rank in ranks if blocks.volume(piece := self._tiling.pieces[rank])}
        starts = [sorted({start for start, _ in along}) for along in zip(*pieces.values())]
        table = torch.zeros(list(map(len, starts)), dtype=torch.int64, device="cpu")
        for rank, piece in pieces.items():
            table[tuple(own.index(start) for own, (start, _) in zip(starts, piece))] = rank
        index = (
            torch.bucketize(row, row.new_tensor(own), right=True) - 1 for row, own in zip(places, starts)
        )
        return table.to(places.device)[tuple(index)]

    def corners(
        self, places: Tensor, dtype: torch.dtype
    ) -> Iterator[tuple[slice, Tensor, list[tuple[int, Tensor]]]]:
        """For each batch: its particles, their lowest points in the flat frame, and each corner's step and weights."""
        sizes, batch = blocks.shape_of(self.frame), _BATCH[places.device.type]
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        first = sum(start * stride for (start, _), stride in zip(self.frame, strides))
        for start in range(0, places.shape[1], batch):
            own = places[:, start : start + batch]
            lowest = own.floor()
            above = (own - lowest).to(dtype)
            corners = [(0, 1 - above[0]), (strides[0], above[0])]
            for share, stride in zip(above[1:], strides[1:]):
                uppers = [(step + stride, weights * share) for step, weights in corners]
                corners = [
                    *((step, whole - part) for (step, whole), (_, part) in zip(corners, uppers)),
                    *uppers,
                ]
            flat = lowest[-1]
            for row, stride in zip(lowest[:-1], strides):
                flat = flat.add(row, alpha=stride)
            yield slice(start, start + batch), flat.sub_(first).long(), corners

    def borders(self) -> Iterator[tuple[int, list[Block], list[Block]]]:
        """For each rank: what its frame has of this piece, in the piece; and this frame of its piece, in the frame."""
        own, shape = self._comm.rank, self._tiling.shape

        def images(owner: int, reader: int) -> list[tuple[Block, Block]]:
            piece, frame = self._tiling.pieces[owner], self._framed(self._tiling.pieces[reader])
            axes = zip(frame, self._periodic, shape)
            inside = tuple(
                (start, stop if periodic else min(stop, size)) for (start, stop), periodic, size in axes
            )
            return list(blocks.images(piece, inside, shape))

        for rank in (own, *self._tiling.peers(own)) if blocks.volume(self.piece) else ():
            yield (
                rank,
                [source for source, _ in images(own, rank)],
                [target for _, target in images(rank, own)],
            )

    def exchange(self, piece: Tensor, frame: Tensor, to_frames: bool) -> None:
        """Adds the pieces to the frames that have their points, or the other way round."""
        sends, receives, sums = [], [], list[tuple[Tensor, Tensor]]()
        for rank, in_piece, in_frame in self.borders():
            ends = [_parts(piece, self.piece, in_piece), _parts(frame, self.frame, in_frame)]
            sources, targets = ends if to_frames else ends[::-1]
            if rank != self._comm.rank:
                sends += [(rank, source.contiguous()) for source in sources]
                sources = [target.new_empty(target.shape) for target in targets]
                receives += [(rank, source) for source in sources]
            sums += zip(targets, sources)
        if sends or receives:
            self._comm.exchange(sends, receives)
        for target, source in sums:
            target.add_(source)


def _parts(x: Tensor, held: Block, wanted: list[Block]) -> list[Tensor]:
    return [x[:, *(slice(a - at, b - at) for (a, b), (at, _) in zip(block, held))] for block in wanted]


def deposit(comm: Communicator, space: Space, tiling: Tiling, positions: Tensor, weights: Tensor) -> Tensor:
    """`weights` has a column for each component."""
    cells, count = _Cells(comm, space, tiling, positions), weights.shape[1]
    frame = weights.new_zeros((count, blocks.volume(cells.frame)))
    own = weights.index_fill(0, cells.leaving, 0) if len(cells.leaving) else weights
    arrived = cells.shuffle.send(comm, weights.index_select(0, cells.leaving))
    for places, given in ((cells.places, own), (cells.arrived, arrived)):
        for rows, points, corners in cells.corners(places, weights.dtype.to_real()):
            for (total, column), (step, shares) in itertools.product(zip(frame, given[rows].T), corners):
                total[step:].index_add_(0, points, column * shares)
    piece = weights.new_zeros((count, *blocks.shape_of(cells.piece)))
    cells.exchange(piece, frame.view(count, *blocks.shape_of(cells.frame)), to_frames=False)
    return piece


def sample(comm: Communicator, space: Space, tiling: Tiling, positions: Tensor, piece: Tensor) -> Tensor:
    """Gives a column for each component."""
    cells, count = _Cells(comm, space, tiling, positions), len(piece)
    frame = piece.new_zeros((count, *blocks.shape_of(cells.frame)))
    cells.exchange(piece, frame, to_frames=True)

    def at(places: Tensor) -> Tensor:
        found = piece.new_zeros((count, places.shape[1]))
        for rows, points, corners in cells.corners(places, piece.dtype.to_real()):
            for (total, values), (step, shares) in itertools.product(
                zip(found[:, rows], frame.flatten(1)), corners
            ):
                total.addcmul_(values[step:].index_select(0, points), shares)
        return found.T

    own, returned = at(cells.places), cells.shuffle.answer(comm, at(cells.arrived).contiguous())
    return own.index_copy_(0, cells.leaving, returned) if blocks.volume(cells.frame) else returned

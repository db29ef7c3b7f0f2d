"""Which cells go to which worker when a grid's halos are exchanged."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onemesh.layout import blocks
from onemesh.layout.blocks import Block
from onemesh.layout.layout import Layout
from onemesh.layout.mesh import index_along


class Tiling(NamedTuple):
    """Each rank's piece of a grid. Where the grid is replicated, each copy exchanges halos on its own."""

    shape: tuple[int, ...]
    pieces: tuple[Block, ...]
    copies: tuple[int, ...]

    @staticmethod
    def of(layout: Layout) -> "Tiling":
        mesh = layout.mesh
        others = [axis for axis in range(mesh.ndim) if axis not in layout.split_axes]
        pieces = tuple(tuple(span[0] if span else (0, 0) for span in box) for box in layout.boxes)
        copies = tuple(index_along(mesh, rank, others) for rank in range(mesh.size))
        return Tiling(layout.shape, pieces, copies)

    @staticmethod
    def even(shape: Sequence[int], counts: Sequence[int]) -> "Tiling":
        pieces = tuple(blocks.cut(blocks.whole(shape), counts))
        return Tiling(tuple(shape), pieces, (0,) * len(pieces))

    def peers(self, rank: int) -> list[int]:
        """The other ranks that hold cells of the same copy."""
        same_copy = (peer for peer, copy in enumerate(self.copies) if copy == self.copies[rank])
        return [peer for peer in same_copy if peer != rank and blocks.volume(self.pieces[peer])]

    def halo(self, sender: int, receiver: int, needed: Block, corners: bool) -> Iterator[tuple[Block, Block]]:
        """What `sender` holds of the block that `receiver` needs, as (where it is, where it goes)."""
        own = self.pieces[receiver]
        for source, target in blocks.images(self.pieces[sender], needed, self.shape):
            outside = sum(start >= stop for start, stop in blocks.overlap(target, own))
            if corners or outside < 2:
                yield source, target

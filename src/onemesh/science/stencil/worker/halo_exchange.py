"""One worker's halo messages: one to each neighbour and one from each, in buffers that are used again."""

import itertools
from collections.abc import Callable, Iterable

import torch

from onemesh.comm.communicator import Communicator
from onemesh.comm.work import Work
from onemesh.layout import blocks
from onemesh.layout.blocks import Block
from onemesh.layout.halos import Tiling
from onemesh.science.stencil.worker.patches import Patch
from onemesh.science.stencil.worker.pipeline import Pipeline
from onemesh.science.stencil.worker.workspace import Workspace


class Exchange:
    """`outgoing` are the packed cells of this worker's piece, and `halos` the cells that it receives."""

    def __init__(
        self, pipeline: Pipeline, tiling: Tiling, rank: int, fields: Iterable[int], space: Workspace
    ) -> None:
        scheme = pipeline.scheme
        self.outgoing: dict[int, list[Patch]] = {field: [] for field in fields if field in pipeline.halos}
        self.halos: dict[int, list[Patch]] = {field: [] for field in self.outgoing}
        self._sends: list[tuple[int, torch.Tensor]] = []
        self._receives: list[tuple[int, torch.Tensor]] = []

        def parts(sender: int, receiver: int) -> list[tuple[int, Block]]:
            return [
                (field, source if sender == rank else target)
                for field in self.halos
                for source, target in tiling.halo(
                    sender,
                    receiver,
                    scheme.around(field, tiling.pieces[receiver], pipeline.halos[field]),
                    corners=pipeline.steps > 1 or scheme.reads_corners(field),
                )
            ]

        for peer in tiling.peers(rank):
            for message, messages, patches in (
                (parts(rank, peer), self._sends, self.outgoing),
                (parts(peer, rank), self._receives, self.halos),
            ):
                if sizes := [blocks.volume(block) for _, block in message]:
                    flat = space.blank(((0, sum(sizes)),))
                    messages.append((peer, flat.data))
                    for (field, block), start in zip(message, itertools.accumulate(sizes, initial=0)):
                        patches[field].append(flat.folded(start, block))
        self.has_messages = bool(self._sends or self._receives)

    def packing(self, fields: dict[int, Patch]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each part of the messages, with the cells of `fields` that it stands for."""
        return [(p.data, fields[f].view(p.block)) for f, parts in self.outgoing.items() for p in parts]

    def start(self, comm: Communicator | None) -> Work | None:
        if comm is None or not self.has_messages:
            return None
        return comm.exchange(self._sends, self._receives, async_op=True)

    def repeated(self, comm: Communicator) -> Callable[[], object]:
        """What exchanges the messages and waits for them, for buffers that stay where they are."""
        return comm.repeated_exchange(self._sends, self._receives)

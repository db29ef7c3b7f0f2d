"""Puts stored tensors into existing ones. Each worker reads only its own box."""

from collections.abc import Sequence

import torch

from onemesh.checkpoint import piece_files
from onemesh.checkpoint.index import Stored
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.spans import whole_box
from onemesh.runtime.protocol.commands import PerRank
from onemesh.tensors import spmd
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, layout_of

# New pieces exist beside the old ones until a whole batch is read.
_BATCH_BYTES = 1 << 28

Fill = tuple[torch.Tensor, Stored]


def read_here(stored: Stored) -> torch.Tensor:
    return piece_files.read([(whole_box(stored.shape), stored.dtype, stored.sources)], torch.device("cpu"))[0]


@torch.no_grad()
def fill(fills: Sequence[Fill]) -> None:
    batches: dict[DeviceMesh, list[list[tuple[Tensor, Stored]]]] = {}
    room: dict[DeviceMesh, int] = {}
    seen = set()
    for target, stored in fills:
        if not isinstance(target, Tensor):
            target.copy_(read_here(stored))
        elif target._node not in seen:
            seen.add(target._node)
            if room.get(mesh := target.device_mesh, 0) <= 0:
                batches.setdefault(mesh, []).append([])
                room[mesh] = _BATCH_BYTES
            batches[mesh][-1].append((target, stored))
            room[mesh] -= target.numel() * target.element_size()
    for mesh, own in batches.items():
        for batch in own:
            _fill_batch(mesh, batch)


def _fill_batch(mesh: DeviceMesh, batch: Sequence[tuple[Tensor, Stored]]) -> None:
    outputs = [(layout_of(target).reduced(), target.dtype) for target, _ in batch]
    boxes = [
        [(layout.box(rank), dtype, stored.sources) for (layout, dtype), (_, stored) in zip(outputs, batch)]
        for rank in range(mesh.size)
    ]
    results = spmd.launch(piece_files.read_task, mesh, PerRank(boxes), outputs=outputs)
    spmd.collect(piece_files.look_task, mesh, [], [], *results).result()  # Raises if a read has failed.
    for (target, _), result in zip(batch, results):
        node, value = target._node, result._node.current()
        if (
            isinstance(node, Storage)
            and node.value.spec.strides == value.spec.strides
            and not node.value.spec.layout.partial
        ):
            # Replaced rather than written to, which also heals a tensor that a failed op has poisoned.
            value.spec = node.value.spec
            node.drop_views()
            node.value = value
            torch.autograd.graph.increment_version(target)
        else:
            target.copy_(result)

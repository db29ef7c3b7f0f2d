"""Which workers take over after a loss, and which keep copies against one. It needs no process."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from onemesh.layout.mesh import DeviceMesh

# The dimensions that can best do without a slice come first. Those with other names follow `cp`.
_SHRINKING = ("dp", "fsdp", "ep", "cp", None, "tp", "pp")


def successors_of(
    meshes: Iterable[DeviceMesh], lost: Collection[int], spares: Sequence[int], alive: Sequence[int]
) -> dict[DeviceMesh, DeviceMesh]:
    """A spare takes a lost worker's place. Where none is left, a mesh gives up the slice that has that worker.

    The other workers of such a slice are spares in turn. Larger meshes decide first, and those inside them follow.
    """
    free, stand_ins, dropped, found = list(spares), dict[int, int](), dict[DeviceMesh, set[int]](), {}
    for mesh in sorted(meshes, key=lambda mesh: -mesh.size):
        ids = np.reshape(mesh.workers, mesh.shape)
        gone = {w for outer, own in dropped.items() if {*mesh.workers} <= {*outer.workers} for w in own}
        for axis in range(mesh.ndim):
            kept = [
                place for place, slab in enumerate(np.moveaxis(ids, axis, 0)) if not {*np.ravel(slab)} <= gone
            ]
            ids = ids.take(kept, axis) if kept else ids
        while missing := [w for w in ids.ravel().tolist() if w in lost]:
            worker = missing[0]
            if worker not in stand_ins and (usable := [spare for spare in free if spare not in ids]):
                free.remove(stand_ins.setdefault(worker, usable[0]))
            if worker in stand_ins and stand_ins[worker] not in ids:
                ids = np.where(ids == worker, stand_ins[worker], ids)
            elif ids.size == 1:  # A stage that has lost its last worker shares another's.
                ids = np.full_like(ids, next((w for w in alive if w > worker), alive[-1]))
            else:
                axis = min(
                    (a for a in range(ids.ndim) if ids.shape[a] > 1), key=lambda a: _loss(mesh, ids, a)
                )
                place = np.argwhere(ids == worker)[0][axis]
                slab, ids = ids.take(place, axis).ravel().tolist(), np.delete(ids, place, axis)
                dropped.setdefault(mesh, set()).update(slab)
                free += [w for w in slab if w not in lost]
        if tuple(ids.ravel().tolist()) != mesh.workers:
            found[mesh] = DeviceMesh(mesh.device_type, ids, mesh.mesh_dim_names)
    # Two meshes that took each other's places would never come to rest.
    return {
        old: new for old, new in found.items() if new not in found or not set(lost).isdisjoint(old.workers)
    }


def _loss(mesh: DeviceMesh, ids: np.ndarray, axis: int) -> tuple[int, int]:
    name = mesh.mesh_dim_names[axis] if mesh.mesh_dim_names else None
    return _SHRINKING.index(name if name in _SHRINKING else None), -ids.shape[axis]


def keepers(paths: Mapping[int, Sequence[str]]) -> dict[int, int]:
    """For each worker, the one that keeps a copy of its pieces: as far from it as all can be.

    `paths` has each worker's switches from the top down, and then its host.
    """
    workers = sorted(paths, key=lambda worker: (tuple(paths[worker]), worker))
    half, shift = len(workers) // 2, 1
    for level in (slice(None), slice(-1)):  # hosts, and then racks
        groups = Counter(tuple(path[level]) for path in paths.values())
        if len(groups) > 1:
            shift = min(max(groups.values()), half)
    return dict(zip(workers, workers[shift:] + workers[:shift]))

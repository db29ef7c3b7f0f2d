"""`om.decompose`: the mesh and placements for a grid."""

from collections.abc import Sequence

import numpy as np

from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.placements import Placement, Shard
from onemesh.runtime.controller.api import current_pool, init_device_mesh
from onemesh.science.stencil.decomposition.choice import arrange, best_decomposition


def decompose(
    shape: Sequence[int],
    num_workers: int,
    device_type: str = "cpu",
    halo: int | Sequence[int] = 1,
    kind: str = "auto",
) -> tuple[DeviceMesh, list[Placement]]:
    """The cut that exchanges the least halo, with the largest faces within a host first, then within a rack.

    `kind` is "auto", or cuts one axis ("slab"), two ("pencil") or all ("block").
    """
    cut = best_decomposition(shape, num_workers, halo, kind)
    workers, pool = init_device_mesh(device_type, (num_workers,)).workers, current_pool()
    ids = np.array(workers)[arrange(cut, [pool.path(worker) for worker in workers])]
    axes = [axis for axis, count in enumerate(cut.counts) if count > 1] or [0]
    mesh = DeviceMesh(device_type, ids.reshape([cut.counts[axis] for axis in axes]))
    return mesh, [Shard(axis) for axis in axes]

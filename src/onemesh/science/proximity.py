"""Where the workers of a mesh are in the network."""

import numpy as np

from onemesh.layout.mesh import DeviceMesh, checked_mesh
from onemesh.runtime.controller.api import current_pool
from onemesh.topology.ordering import distance


def hosts_of(mesh: DeviceMesh) -> list[str]:
    """By rank. The workers are started, if need be."""
    checked_mesh(mesh)
    pool = current_pool()
    pool.attach(mesh)
    return [pool.host(worker) for worker in mesh.workers]


def distances(mesh: DeviceMesh) -> np.ndarray:
    """The links between each two ranks."""
    hosts, host_of_rank = np.unique(hosts_of(mesh), return_inverse=True)
    if len(hosts) == 1:
        return np.zeros((mesh.size, mesh.size))
    topology = current_pool().topology
    between = np.array([[distance(one, other, topology) for other in hosts] for one in hosts], np.float64)
    return between[np.ix_(host_of_rank, host_of_rank)]

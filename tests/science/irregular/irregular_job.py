"""A solve, particles and work stealing on emulated racks, in a program of its own."""

import socket
import time
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import onemesh as om
from tests.forks import run_job
from tests.racks import Racks


def steal(mesh, folder):
    def task(index):
        # No task ends until every host has one.
        Path(folder, host := socket.gethostname()).touch()
        while len(list(Path(folder).iterdir())) < 4:
            time.sleep(0.01)
        return index, host

    indices, hosts = zip(*om.map_tasks(task, range(100), mesh, start_on=0))
    assert list(indices) == list(range(100)) and len(set(hosts)) == 4


def solve(mesh):
    # Parts 0 and 2 are tied closely, and so are 1 and 3: they must share racks, whatever their names.
    matrix = sp.kron([[9, 0, 1, 0], [0, 9, 0, 1], [1, 0, 9, 0], [0, 1, 0, 9]], sp.eye_array(10)).tocsr()
    A, b = om.sparse.distribute(matrix, mesh, om.partition.rcb(np.arange(40), 4)), np.arange(40.0)
    racks = np.array([int(worker.host[-1]) % 2 for worker in om.workers()])[list(mesh.workers)][A.owners]
    assert (racks[:20] == racks[20:]).all()
    np.testing.assert_allclose(matrix @ om.sparse.cg(A, b).x, b, atol=1e-6)


def count_pairs(mesh):
    ring = om.Particles(np.arange(40) + 0.5, mesh, 40, 2.5)
    ring.positions += 17
    assert ring.pair_forces(lambda r: (0, 1))[1].tolist() == [2] * 40


def program(folder):
    mesh = om.init_device_mesh("cpu", (4,))
    steal(mesh, folder)
    solve(mesh)
    count_pairs(mesh)


if __name__ == "__main__":
    with Racks(2, 2) as cluster:
        (folder := cluster.directory / "seen").mkdir()
        run_job(cluster, program, folder)

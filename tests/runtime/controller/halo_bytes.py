"""Prints the bytes that a stencil sends between two emulated racks, in our order and in name order."""

import json

import numpy as np
import torch

import onemesh as om
from tests.faults import SWEEPS, heat, plain_heat
from tests.forks import run_job
from tests.racks import Racks


def count(cluster, kind, shape):
    mesh, placements = om.decompose(shape, len(cluster.hosts), kind=kind)
    by_name = [info.id for info in sorted(om.workers(), key=lambda info: info.host)]
    start, counts = torch.rand(shape), {"mesh": mesh.shape}
    for order, workers in (("ours", mesh.workers), ("names", by_name)):
        u = om.distribute_tensor(start, om.DeviceMesh("cpu", np.reshape(workers, mesh.shape)), placements)
        om.synchronize()
        before = np.sum([*cluster.uplink_bytes().values()], 0)[0]
        u = heat.iterate(u, steps=SWEEPS)
        om.synchronize()
        counts[order] = int(np.sum([*cluster.uplink_bytes().values()], 0)[0] - before)
        torch.testing.assert_close(u.to_torch(), plain_heat(start))
    print(json.dumps(counts), flush=True)


if __name__ == "__main__":
    for hosts_per_rack, kind, shape in ((2, "slab", (1024, 1024)), (4, "block", (512, 1024))):
        with Racks(2, hosts_per_rack) as cluster:
            run_job(cluster, count, cluster, kind, shape)

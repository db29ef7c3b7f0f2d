"""A controller for emulated racks. Its arguments: `om.init`'s as JSON, and a folder that one host cannot see.

It compares fine-tuning, the heat example and CG on four hosts with the same on one, or in plain PyTorch.
"""

import copy
import json
import os
import runpy
import signal
import sys
import tempfile

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch

import onemesh as om
from tests.parallel.models import gpt2, text_batch
from tests.processes import ROOT, eventually


def losses(model):
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(3):
        loss = model(**text_batch()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def heat(workers):
    with tempfile.NamedTemporaryFile(suffix=".png") as picture:
        sys.argv[1:] = ["--cells=67", "--steps=50", f"--workers={workers}", f"--output={picture.name}"]
        return runpy.run_path(str(ROOT / "examples/heat.py"))["u"].to_torch()


def solve(workers):
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (19, 19))
    matrix, right = scipy.sparse.kronsum(line, line, "csr"), np.sin(np.arange(19 * 19))
    ours = om.sparse.distribute(matrix, om.init_device_mesh("cpu", (workers,)))
    result = om.sparse.cg(ours, ours.vector(right), rtol=1e-12)
    np.testing.assert_allclose(result.x.numpy(), scipy.sparse.linalg.spsolve(matrix, right), atol=1e-9)
    return result.iterations


def main(arguments, unshared):
    om.init(**arguments)
    mesh = om.init_device_mesh("cpu", (2, 2), ["dp", "tp"])
    hosts = {info.id: info.host for info in om.workers()}
    assert [[hosts[worker] for worker in row] for row in mesh.worker_ids] == [
        ["node1", "node3"],
        ["node2", "node4"],
    ]

    model = gpt2().eval()
    ours = om.parallelize(copy.deepcopy(model), mesh)
    torch.testing.assert_close(list(losses(ours)), list(losses(model)), rtol=1e-4, atol=0)
    assert heat(4).equal(heat(1))
    assert abs(solve(4) - solve(1)) <= 1
    assert sorted(om.map_tasks(lambda item: item * item, range(20), mesh)) == [
        item * item for item in range(20)
    ]
    with pytest.raises(ValueError, match=r"on node4 cannot see .* needs a shared file system"):
        om.save({"model": ours}, f"{unshared}/checkpoint")

    if "ray" in arguments:
        import ray

        assert eventually(lambda: not ray.available_resources().get("CPU"))
        os.kill(om.workers()[1].pid, signal.SIGKILL)
        assert len(om.workers()) == 3
        replaced = om.init_device_mesh("cpu", (4,))  # in the room that the lost one had
        assert replaced.workers == (0, 4, 2, 3)
        assert om.ones(7, device_mesh=replaced, placements=[om.Shard(0)]).sum().item() == 7
        om.shutdown()
        ray.init(arguments["ray"])
        assert eventually(lambda: ray.available_resources().get("CPU") == 4)
        with pytest.raises(ValueError, match="no room within 1 s for 5 workers"):
            om.init(ray="auto", num_workers=5, join_timeout=1)
        assert ray.is_initialized()
        assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])

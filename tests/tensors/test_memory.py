import gc
import os
import sys

import pytest
import torch

import onemesh as om
from onemesh.runtime.controller.api import current_pool


def resident(pid):
    with open(f"/proc/{pid}/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.sweep
def test_memory_is_flat_over_100_000_ops():
    mesh = om.init_device_mesh("cpu", (2,))
    weight = om.ones(4, 4, device_mesh=mesh, placements=[om.Shard(0)], requires_grad=True)
    optimizer = torch.optim.AdamW([weight])

    def after(steps):
        for step in range(steps):  # 25 ops, with views, a reduction and numbers that change
            (weight.t()[1:].sum() * step).backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        workers = om.workers()[:2]
        held = [*(worker.memory_bytes for worker in workers), len(current_pool().plans)]
        return held, sys.getallocatedblocks(), [resident(worker.pid) for worker in workers]

    early, late = after(400), after(4000)
    assert all(b <= a for a, b in zip(early[0], late[0]))  # What earlier tests have left may go meanwhile.
    assert late[1] - early[1] < 1000
    assert all(b - a < 5 << 20 for a, b in zip(early[2], late[2]))


def test_a_sharded_tensor_is_not_in_the_controller():
    mesh = om.init_device_mesh("cpu", (2,))
    om.ones(2, device_mesh=mesh).sum().item()
    before = resident(os.getpid())
    x = om.ones(1 << 15, 1 << 14, device_mesh=mesh, placements=[om.Shard(0)])
    assert x.amax().item() == 1 and "..." in str(x)
    assert resident(os.getpid()) - before < 50e6
    held = sum(worker.memory_bytes for worker in om.workers())
    assert held >= 2 << 30
    del x
    assert held - sum(worker.memory_bytes for worker in om.workers()) >= 2 << 30


def test_small_survivors_do_not_pin_large_holes():
    x = om.ones(2048, 1024, device_mesh=om.init_device_mesh("cpu", (1,)))
    pid, kept = om.workers()[0].pid, []
    before = resident(pid)
    for _ in range(200):
        x = x + 1
        kept.append(x[0, :4].sum())
    assert kept[-1].item() == 4 * 201
    assert resident(pid) - before < 20 * x.nbytes

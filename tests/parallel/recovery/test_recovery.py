"""`om.Recovery` with kills at chosen places. `tests/kills.py` has those at random ones."""

import argparse
import os
import resource
import signal

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import onemesh as om
from onemesh.runtime.controller.api import current_pool
from tests.compare import assert_same
from tests.processes import eventually, pool_set_aside


@pytest.fixture(scope="module", autouse=True)
def _own_workers():
    with pool_set_aside():
        yield


def kill(*workers):
    pool = current_pool()
    for worker in workers:
        os.kill(pool.links[worker].hello.result().pid, signal.SIGKILL)
    assert eventually(lambda: set(workers) <= pool.lost.keys())


def trained(victims, **options):
    """Six steps, in the fifth of which the workers at the places `victims` are killed."""
    torch.manual_seed(0)
    mesh = om.init_device_mesh("cpu", (3,), ["dp"])
    model = nn.Sequential(nn.Linear(4, 12), nn.BatchNorm1d(12), nn.Dropout(0.3), nn.Linear(12, 1))
    model.register_buffer("scale", torch.tensor(2.0), persistent=False)
    optimizer = torch.optim.Adam(om.parallelize(model, mesh).parameters(), 0.1)
    losses, counts, passes = [], np.zeros(2), 0
    state = {"model": model, "optimizer": optimizer, "losses": losses, "counts": counts}
    recovery = om.Recovery(state, every=3, **options)
    while len(losses) < 6:
        with recovery:
            passes += 1
            x = om.randn(7, 4, device_mesh=mesh, placements=[om.Shard(0)])
            loss = (model(x) * model.scale - 1).square().mean()
            loss.backward()
            if passes == 5:
                kill(*(mesh.workers[place] for place in victims))
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            state["counts"] += 1
            if len(losses) == 2 and "checkpoint" in options:
                om.save(state, options["checkpoint"])
    assert state["losses"] is losses and state["counts"].tolist() == [6, 6]
    return passes, losses, [x.to_torch() for x in model.state_dict().values()]


def test_a_run_goes_back_to_its_last_snapshot_and_says_so():
    _, *expected = trained([])
    with pytest.warns(RuntimeWarning, match=r"is lost.* snapshot of 1 pass before, on mesh \(dp=3\)"):
        passes, *found = trained([1])
    assert passes == 8
    assert_same(found, expected, rtol=0, atol=0)


def test_with_every_copy_gone_it_takes_the_checkpoint_or_raises(tmp_path):
    _, *expected = trained([])
    with pytest.warns(RuntimeWarning, match="from the checkpoint"):
        passes, *found = trained([0, 1, 2], checkpoint=tmp_path)
    assert passes == 9
    assert_same(found, expected, rtol=0, atol=0)
    with pytest.raises(om.WorkerLost, match="No whole snapshot is left"):
        trained([0, 1])


def test_a_last_copy_that_is_lost_while_a_replacement_starts_is_missed(tmp_path, monkeypatch):
    _, *expected = trained([])
    pool = current_pool()
    spares, workers = pool.spares, om.init_device_mesh("cpu", (3,)).workers

    def spares_after_a_loss(*args):
        kill(*(worker for worker in workers if worker not in pool.lost))
        return spares(*args)

    monkeypatch.setattr(pool, "spares", spares_after_a_loss)
    with pytest.warns(RuntimeWarning, match="from the checkpoint"):
        _, *found = trained([0], checkpoint=tmp_path)
    assert_same(found, expected, rtol=0, atol=0)


def test_a_split_tensor_outside_the_state_is_named_as_the_cause():
    mesh = om.init_device_mesh("cpu", (2,))
    data, state = om.ones(4, device_mesh=mesh, placements=[om.Shard(0)]), {"x": om.zeros(4, device_mesh=mesh)}
    recovery = om.Recovery(state)
    with pytest.warns(RuntimeWarning), recovery:
        kill(mesh.workers[0])
    with pytest.raises(om.WorkerLost, match="not in the state"), recovery:
        state["x"] += data
    assert state["x"].tolist() == [0] * 4


def test_errors_that_are_no_losses_pass_through():
    state = {"x": om.zeros(3, device_mesh=om.init_device_mesh("cpu", (2,)))}
    recovery = om.Recovery(state)
    with pytest.raises(om.WorkerError, match="out of bounds"), recovery:
        state["x"][torch.tensor([7])]
    with pytest.raises(ZeroDivisionError), recovery:
        state["x"] += 1 / 0
    with (
        pytest.raises(TypeError, match=r"\['options'\] is a Namespace"),
        om.Recovery({"options": argparse.Namespace()}),
    ):
        pass


def test_a_tensor_that_the_survivors_have_whole_lives_on_by_itself():
    mesh = om.init_device_mesh("cpu", (2, 2))
    whole, halves, quarters = (
        om.arange(8.0, device_mesh=mesh, placements=placements)
        for placements in (None, [om.Replicate(), om.Shard(0)], [om.Shard(0)] * 2)
    )
    view = halves[2:]
    kill(mesh.workers[1])
    assert whole.tolist() == list(range(8)) and view.tolist() == list(range(2, 8))
    assert (whole.add_(1) * halves).sum().item() == 168
    with pytest.raises(om.WorkerLost):
        quarters.sum().item()


def test_survivors_do_not_pass_off_what_a_failed_worker_sent():
    mesh = om.init_device_mesh("cpu", (2,))
    ids = om.tensor([0, 9], device_mesh=mesh, placements=[om.Shard(0)])
    total = om.ones(3, 1, device_mesh=mesh)[ids].redistribute(placements=[om.Replicate()])
    om.workers()
    kill(mesh.workers[1])
    with pytest.raises(om.WorkerLost):
        total.tolist()
    with pytest.raises(om.WorkerError):
        om.synchronize()


def test_too_little_memory_for_a_move_or_an_upload_fails_that_alone():
    mesh = om.init_device_mesh("cpu", (2, 2))
    kept, rows = om.arange(8.0, device_mesh=mesh, placements=[om.Shard(0)] * 2), [om.Shard(0)] * 2
    large, plain = om.ones(4, 10 << 20, device_mesh=mesh, placements=rows), torch.zeros(40 << 20)
    pid = next(worker.pid for worker in om.workers() if worker.id == mesh.workers[1])
    worker = psutil.Process(pid)
    worker.rlimit(resource.RLIMIT_AS, (worker.memory_info().vms + (100 << 20), resource.RLIM_INFINITY))
    for name, make in (("move", large.redistribute), ("upload", lambda: om.distribute_tensor(plain, mesh))):
        with pytest.raises(om.WorkerError, match=name):
            make().sum().item()
        assert kept.sum().item() == 28 and kept.redistribute().tolist() == list(range(8))
    om.synchronize()

"""`profile` names the straggler, also while the others wait for it inside a function of their own."""

import time

import pytest
import torch

import onemesh as om
from onemesh.runtime.worker.recorder import Recorder

DELAY = 0.5
WAITS = {
    "for the end": lambda comm, x: None,
    "in a collective": lambda comm, x: comm.all_reduce(x),
    "for a call in flight": lambda comm, x: comm.barrier(async_op=True).wait(),
}


def check(profile, slow, mesh):
    worker, cost = profile.straggler
    assert worker == slow and cost > DELAY / 2 and f"straggler: worker {slow}" in str(profile)
    others = [row for row in profile.workers if row.id in mesh.workers and row.id != slow]
    assert all(row.communication > row.compute for row in others)


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_waiting_inside_a_function_is_communication(mesh, wait):
    def step(x, delay):
        comm = om.communicator()
        time.sleep(delay * (comm.rank == 1))
        wait(comm, x)
        return x

    run, x = om.local_map(step, [om.Shard(0)]), om.ones(6, device_mesh=mesh, placements=[om.Shard(0)])
    run(x, 0)
    with om.profile() as profile:
        result = run(x, DELAY)
    check(profile, mesh.workers[1], mesh)
    assert torch.equal(result.to_torch(), x.to_torch())


def test_the_worker_with_the_long_task(mesh):
    om.map_tasks(time.sleep, [0, 0, 0], mesh)
    with om.profile() as profile:
        om.map_tasks(time.sleep, [0, 0, DELAY], mesh)
    check(profile, mesh.workers[2], mesh)


def test_a_wait_at_the_end_of_one_profile_stays_out_of_the_next():
    recorder = Recorder({})
    recorder.collect(stop=False)
    recorder.stalled("wait for exchange", time.time())
    assert [event.name for event in recorder.collect(stop=True).events] == ["wait for exchange"]
    recorder.collect(stop=False)
    recorder.ran("add", "compute", time.time())
    assert [event.name for event in recorder.collect(stop=True).events] == ["add"]

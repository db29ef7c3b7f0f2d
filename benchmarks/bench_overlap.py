"""How much communication hides behind compute, on two emulated hosts with a 200 Mbit link between them.

Three things are timed in turn: the job; its compute alone, as two halves that exchange nothing; and its
messages alone. Without overlap the job would take the sum of the other two.
"""

import copy
import statistics
import sys
import time
from pathlib import Path

import torch
from harness import medians, not_run, report
from torch import nn

import onemesh as om

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests import racks
from tests.forks import run_job

ROWS = [om.Shard(0)]
ROUNDS, TARGET = 7, 0.8
LAYERS, WIDTH, BATCH = 8, 724, 5120
SLAB, STEPS, DEPTH = (320, 512, 512), 16, 2


def message_seconds(mesh, nbytes, collective):
    """One message on an idle link, whose allowance for a burst it gets too, as it would without overlap."""

    def timed(_):
        comm, seconds = om.communicator(), []
        x, y = torch.zeros(2, nbytes // 4)
        for _ in range(ROUNDS):
            time.sleep(0.02)
            comm.barrier()
            start = time.perf_counter()
            comm.all_reduce(x) if collective else comm.exchange([(1 - comm.rank, x)], [(1 - comm.rank, y)])
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)

    return om.local_map(timed, None)(om.zeros(1, device_mesh=mesh))


def compare(case, job, halves, messages, early, share):
    """`early` is the time of the messages that have compute after them, and `share` that part of the compute."""
    contenders = {"job": lambda: (job(), om.synchronize()), "compute": lambda: (halves(), om.synchronize())}
    seconds = medians(contenders, ROUNDS)
    in_turn, coverable = seconds["compute"] + messages, min(early, share * seconds["compute"])
    print(
        f"{case}: compute {seconds['compute']:.3f} s, messages {messages:.3f} s, of which compute could cover "
        f"{coverable:.3f} s; {(in_turn - seconds['job']) / coverable:.0%} of that is hidden (target {TARGET:.0%})"
    )
    report(case, "compute, then messages", seconds["job"], in_turn, in_turn / (in_turn - TARGET * coverable))


def training(mesh):
    plain = nn.Sequential(*(m for _ in range(LAYERS) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))
    inputs = torch.randn(BATCH, WIDTH)

    def stepper(mesh, inputs):
        model, x = om.parallelize(copy.deepcopy(plain), mesh), om.distribute_tensor(inputs, mesh, ROWS)

        def step():
            model.zero_grad()
            model(x).square().mean().backward()

        return model, step

    model, job = stepper(mesh, inputs)
    alone = [om.DeviceMesh("cpu", [worker], ["dp"]) for worker in mesh.workers]
    models, halves = zip(*map(stepper, alone, inputs.chunk(2)))
    each = message_seconds(mesh, 4 * WIDTH * (WIDTH + 1), collective=True)
    # The first layer's gradient is made last, when no compute is left. Backward is two thirds of a step.
    compare(
        "overlap in training",
        job,
        lambda: [half() for half in halves],
        LAYERS * each,
        (LAYERS - 1) * each,
        2 / 3,
    )
    for ours, one, other in zip(*(each.parameters() for each in (model, *models))):
        torch.testing.assert_close(
            ours.grad.cpu(), (one.grad.cpu() + other.grad.cpu()) / 2, rtol=1e-3, atol=1e-8
        )


@om.stencil
def heat(u):
    return 0.4 * u[0, 0, 0] + 0.1 * (
        u[1, 0, 0] + u[-1, 0, 0] + u[0, 1, 0] + u[0, -1, 0] + u[0, 0, 1] + u[0, 0, -1]
    )


def stencil(mesh):
    def stepped(u):
        return heat.iterate(u, steps=STEPS, halo_depth=DEPTH)

    whole = om.rand(2 * SLAB[0], *SLAB[1:], device_mesh=mesh, placements=ROWS)
    halves = [om.rand(SLAB, device_mesh=own, placements=ROWS) for own in mesh.unbind("dp")]
    messages = STEPS // DEPTH * message_seconds(mesh, 4 * DEPTH * SLAB[1] * SLAB[2], collective=False)
    compare(
        "overlap in a stencil", lambda: stepped(whole), lambda: [*map(stepped, halves)], messages, messages, 1
    )

    column = whole[:, : STEPS + 4, : STEPS + 4].to_torch()
    for _ in range(STEPS):
        padded = nn.functional.pad(column, [1] * 6)
        around = sum(padded.roll(shift, axis) for axis in range(3) for shift in (1, -1))
        column = 0.4 * column + 0.1 * around[1:-1, 1:-1, 1:-1]
    torch.testing.assert_close(stepped(whole)[:, :4, :4].to_torch(), column[:, :4, :4])


def both():
    mesh = om.init_device_mesh("cpu", (2,), ["dp"])
    for case in (training, stencil):
        if case.__name__ in (sys.argv[1:] or [case.__name__]):
            case(mesh)


if __name__ == "__main__":
    if reason := racks.unavailable():
        not_run("overlap", reason)
    else:
        with racks.Racks(2, 1, "200mbit") as cluster:
            run_job(cluster, both)

"""The planner's stages, acted out on NumPy arrays."""

import math
import pickle
import random

import numpy as np
import pytest

from onemesh.layout import spans
from onemesh.layout.layout import Layout, Region
from onemesh.layout.mesh import DeviceMesh, index_along, ranks_along
from onemesh.layout.moves import (
    AllGather,
    AllReduce,
    Exchange,
    Neutral,
    ReduceScatter,
    plan_move,
)
from onemesh.layout.placements import Partial, Replicate, Shard
from onemesh.layout.volumes import missing_elements
from tests.layouts import random_layout, random_mesh, selector

REDUCE = {"sum": np.sum, "max": np.max, "product": np.prod, "mean": np.mean}


def stages_of(source, target):
    plan = pickle.loads(pickle.dumps(plan_move(source, target)))
    return {worker: plan.stages(worker) for worker in plan.workers}


def next_piece(worker, stages, pieces):
    stage = stages[worker]
    if isinstance(stage, Neutral):
        return np.full_like(pieces[worker], stage.op == "product")
    if isinstance(stage, AllReduce | ReduceScatter):
        assert all(stages[peer].group == stage.group for peer in stage.group)
        total = REDUCE[stage.op]([pieces[peer] for peer in stage.group], 0)
        return (
            total if isinstance(stage, AllReduce) else total[selector(stage.boxes[stage.group.index(worker)])]
        )
    if stage.shape is None:
        return None
    result = np.full(stage.shape, np.nan)
    if isinstance(stage, AllGather):
        for peer, box in zip(stage.group, stage.boxes):
            result[selector(box)] = pieces[peer]
        return result
    if stage.keep:
        result[selector(stage.keep[1])] = pieces[worker][selector(stage.keep[0])]
    for rank, box in stage.receives:
        sender = stage.group[rank]
        [sent] = [sent for to, sent in stages[sender].sends if stage.group[to] == worker]
        result[selector(box)] = pieces[sender][selector(sent)]
    return result


def acted_out(plan, pieces):
    for kind in (ReduceScatter, AllReduce, AllGather, Exchange, Neutral):
        stages = {worker: stage for worker, own in plan.items() for stage in own if isinstance(stage, kind)}
        pieces = pieces | {worker: next_piece(worker, stages, pieces) for worker in stages}
    return pieces


def random_region(rng, mesh, shape):
    def span(size):
        return spans.joined(sorted(rng.choices(range(size + 1), k=2)) for _ in range(2))

    return Region(mesh, tuple(tuple(map(span, shape)) for _ in mesh.workers))


@pytest.mark.parametrize("seed", range(8))
def test_every_worker_ends_with_its_box(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    for _ in range(150):
        shape, mesh = [rng.randint(0, 6) for _ in range(rng.randint(1, 3))], random_mesh(rng)
        op, there = rng.choice([None, *REDUCE]), rng.choice([mesh, mesh, random_mesh(rng)])
        source = random_layout(rng, mesh, shape, op)
        target = random_layout(rng, there, shape, rng.choice([None, op, "sum"]))
        target = random_region(rng, there, shape) if rng.random() < 0.3 else target
        terms = numbers.normal(size=(math.prod(mesh.shape[axis] for axis in source.partial), *shape))
        pieces = {
            worker: terms[index_along(mesh, rank, source.partial)][selector(source.box(rank))]
            for rank, worker in enumerate(mesh.workers)
        }
        pieces, whole = acted_out(stages_of(source, target), pieces), REDUCE[source.op](terms, 0)
        for rank, box in enumerate(target.boxes):
            peers = ranks_along(there, rank, getattr(target, "partial", ()))
            value = REDUCE[getattr(target, "op", "sum")]([pieces[there.workers[peer]] for peer in peers], 0)
            np.testing.assert_allclose(value, whole[selector(box)], atol=1e-12)


def test_no_worker_receives_what_it_holds():
    rng = random.Random(0)
    for _ in range(300):
        mesh = random_mesh(rng)
        source, target = random_layout(rng, mesh, (6, 5)), random_region(rng, mesh, (6, 5))
        received = [
            box for stages in stages_of(source, target).values() for s in stages for _, box in s.receives
        ]
        assert sum(math.prod(spans.box_shape(box)) for box in received) == missing_elements(source, target)


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        (Shard(0), Replicate(), AllGather),
        (Partial(), Replicate(), AllReduce),
        (Partial(), Shard(1), ReduceScatter),
        (Shard(0), Shard(1), Exchange),
    ],
)
def test_a_move_that_is_a_collective_runs_as_one(before, after, kind):
    mesh = DeviceMesh("cpu", [0, 1, 2])
    plan = stages_of(Layout.of(mesh, (7, 5), [before]), Layout.of(mesh, (7, 5), [after]))
    assert [[type(stage) for stage in stages] for stages in plan.values()] == [[kind]] * 3

"""Splits that are kept as runs agree with tables of every part, and planning with them lists no rank."""

import itertools
import math
import pickle
import random

import numpy as np
import pytest

from onemesh.layout import runs, spans
from onemesh.layout.layout import Layout, Split, _tabled
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.moves import plan_move
from onemesh.layout.placements import Partial, Replicate, Shard
from onemesh.layout.reshape import reshaped, sliced
from onemesh.layout.volumes import missing_elements, priced_elements
from tests.layouts import listed, random_layout, random_mesh


def test_runs_are_clipped_and_merged_as_their_parts_are():
    rng = random.Random(0)
    for _ in range(2000):
        ways = rng.randint(1, 4)
        lengths = [
            length for _ in range(rng.randint(1, 4)) for length in [rng.randint(0, 3)] * rng.randint(1, 5)
        ]
        lengths += [1] * (-len(lengths) % ways)
        own, edges = runs.compressed((1, length) for length in lengths), [0, *itertools.accumulate(lengths)]
        low, high = sorted(rng.choices(range(edges[-1] + 1), k=2))
        others = [length for _ in lengths for length in [rng.randint(0, 3)] * 3][: len(lengths)]
        middle = (np.array(edges) + np.cumsum([0, *others])) // 2
        for found, expected in (
            (runs.halfway(own, runs.compressed((1, length) for length in others)), np.diff(middle)),
            (runs.clipped(own, low, high), np.diff(np.clip(edges, low, high))),
            (runs.merged(own, ways), np.diff(edges[::ways])),
        ):
            assert found == runs.compressed((1, length) for length in expected)
        assert [runs.bounds(own, index) for index in range(len(lengths))] == list(itertools.pairwise(edges))


def test_layouts_answer_as_their_boxes_do():
    rng = random.Random(1)
    for _ in range(1500):
        mesh, shape = random_mesh(rng), [rng.randint(0, 9) for _ in range(rng.randint(0, 3))]
        a, b = (random_layout(rng, mesh, shape) for _ in "ab")
        assert a.has_boxes_of(b) == (a.boxes == b.boxes)
        assert (a.largest_shape, a.has_empty_piece) == (
            max(a.local_shapes),
            any(0 in s for s in a.local_shapes),
        )
        kept = (
            math.prod(len({*listed(x)} & {*listed(y)}) for x, y in zip(*pair))
            for pair in zip(a.boxes, b.boxes)
        )
        assert missing_elements(a, b) == sum(map(math.prod, b.local_shapes)) - sum(kept)
        assert pickle.loads(pickle.dumps(a)) == a
        for one, other in zip(a.splits, b.splits):
            if one.axes != other.axes:
                assert one.over(mesh, other.axes) == _tabled(one, mesh, other.axes, 1)


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        ([Partial(), Shard(1)], [Replicate(), Shard(1)], ("all_reduce",)),
        ([Shard(0), Shard(0)], [Replicate(), Replicate()], ("all_gather",)),
        ([Shard(0), Shard(0)], [Shard(1), Shard(1)], ("exchange",)),
        ([Partial(), Shard(1)], [Shard(0), Shard(1)], ("reduce_scatter",)),
    ],
)
def test_a_plan_for_thousands_of_ranks_lists_none(before, after, kinds, monkeypatch):
    mesh = DeviceMesh("cpu", np.arange(4096).reshape(512, 8))
    monkeypatch.setattr(Split, "parts", None)
    monkeypatch.setattr(spans, "overlap", None)
    source, target = (Layout.of(mesh, (8192, 4100), placements) for placements in (before, after))
    plan = plan_move(source, target)
    assert plan.kinds == kinds
    assert len(pickle.dumps(plan)) < 1000 + 4000 * (after[0] == Shard(1))  # 4100 is cut unevenly twice
    assert sliced(source.splits[0], 1, 8000, 1).size == 7999
    assert reshaped(source, (8192, 4100, 1))[0] == source


def test_an_element_costs_what_the_dearest_axis_on_its_way_does():
    mesh = DeviceMesh("cpu", np.arange(8).reshape(2, 4))
    spread, whole = Layout.of(mesh, (8, 4), [Shard(0), Shard(1)]), Layout.replicated(mesh, (8, 4))
    # Of the 28 that a worker lacks, 12 are in its own row of the mesh and 4 in its own column.
    assert priced_elements(spread, whole, ()) == 8 * 28
    assert priced_elements(spread, whole, (10, 1)) == 8 * (12 + 10 * 16)
    assert priced_elements(spread, whole, (1, 10)) == 8 * (4 + 10 * 24)

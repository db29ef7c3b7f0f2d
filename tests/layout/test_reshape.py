import math
import random

import numpy as np

from onemesh.layout import reshape
from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.placements import Shard
from onemesh.layout.strides import may_overlap, nesting
from tests.layouts import listed, random_layout, random_mesh, random_split, selector


def regrouped(rng, primes):
    shape = [1] * rng.randint(1, 4)
    for prime in primes:
        shape[rng.randrange(len(shape))] *= prime
    return tuple(shape)


def test_each_worker_can_reshape_its_own_piece(monkeypatch):
    rng = random.Random(0)
    for _ in range(1500):
        monkeypatch.setattr(reshape, "MOST_RANGES", rng.choice([3, 4096]))
        primes = rng.choices([2, 2, 2, 3, 3, 5, 7, 0], [9] * 7 + [1], k=rng.randint(0, 4))
        old, new = regrouped(rng, primes), regrouped(rng, primes)
        before, after = reshape.reshaped(random_layout(rng, random_mesh(rng), old), new)
        assert (before.shape, after.shape) == (old, new)
        assert len(set(after.split_axes)) == len(after.split_axes)
        cells = np.arange(math.prod(old))
        for a, b in zip(before.boxes, after.boxes):
            np.testing.assert_array_equal(
                *(cells.reshape(s)[selector(x)].ravel() for s, x in ((old, a), (new, b)))
            )


def test_merging_dimensions_and_parting_them_again_moves_nothing():
    rng = random.Random(1)
    for _ in range(300):
        shape, mesh = (rng.randint(4, 7), rng.randint(4, 7), 3), DeviceMesh("cpu", [[0, 1], [2, 3]])
        layout = Layout.of(mesh, shape, [Shard(rng.randrange(2)) for _ in range(2)])
        before, merged = reshape.reshaped(layout, (shape[0] * shape[1], 3))
        assert before == layout
        assert reshape.reshaped(merged, shape) == (merged, layout)


def test_a_slice_leaves_each_worker_what_it_has():
    rng = random.Random(2)
    for _ in range(500):
        mesh, start, step = random_mesh(rng), rng.randint(0, 6), rng.randint(1, 3)
        split, kept = random_split(rng, mesh, 12, (0,)), range(start, rng.randint(start, 12), step)
        for old, new in zip(split.parts, reshape.sliced(split, start, kept.stop, step).parts):
            assert [kept[index] for index in listed(new)] == [index for index in listed(old) if index in kept]


def test_strides_name_the_cells_that_their_nesting_does():
    rng, found = random.Random(3), 0
    for _ in range(3000):
        shape = tuple(rng.randint(1, 3) for _ in range(rng.randint(1, 3)))
        strides, offset = tuple(rng.choice([0, 1, 2, 3, 6, 12]) for _ in shape), rng.randrange(12)
        cells = offset + np.tensordot(strides, np.indices(shape), 1)
        assert may_overlap(shape, strides) or len(np.unique(cells)) == cells.size
        if cells.max() < 36 and (nest := nesting(shape, strides, offset, 36)):
            cuts = [slice(start, start + shape[dim]) for dim, start in zip(nest.dims, nest.starts)]
            block = np.arange(36).reshape(nest.frame)[(*cuts, nest.starts[-1])]
            np.testing.assert_array_equal(block.ravel(), np.unique(cells))
            found += 1
    assert found > 500

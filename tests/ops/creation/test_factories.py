import numpy as np
import pytest
import torch

import onemesh as om
from tests.compare import assert_same, placements_of

CALLS = [
    ("zeros", (2, 5), {}),
    ("ones", ((2, 5),), {"dtype": torch.int8}),
    ("zeros", ((),), {}),
    ("full", ((4, 0), 2), {}),
    ("full", ((4,), True), {}),
    ("arange", (10,), {}),
    ("arange", (4.0,), {}),
    ("arange", (2**60, 2**60 - 9, -2), {}),
    ("arange", (0.5, 2, 0.1), {"dtype": torch.float64}),
    ("linspace", (-1, 3, 7), {}),
    ("linspace", (2, 5, 1), {}),
    ("linspace", (0, 10, 4), {"dtype": torch.int32}),
    ("eye", (4, 2), {}),
    ("tensor", ([[1, 2.5], [3, 4]],), {}),
]


@pytest.mark.parametrize(("name", "args", "options"), CALLS)
def test_factories_match_torch(name, args, options, mesh):
    expected = getattr(torch, name)(*args, **options)
    for placements in placements_of(expected, mesh, partial=True):
        ours = getattr(om, name)(*args, **options, device_mesh=mesh, placements=placements)
        assert ours.placements == tuple(placements) and ours.device == torch.device("cpu")
        assert_same(ours, expected)


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_fresh_split_is_balanced(workers, make_mesh):
    x = om.empty(10, 2, device_mesh=make_mesh((workers,)), placements=[om.Shard(0)])
    assert x.local_shapes == [(n, 2) for n in {1: [10], 2: [5, 5], 4: [3, 3, 2, 2]}[workers]]


def test_distribute_tensor_takes_arrays_and_keeps_requires_grad(mesh):
    array = np.arange(12.0).reshape(3, 4)[::-1]
    assert_same(om.distribute_tensor(array, mesh, [om.Shard(1)]), torch.tensor(array.copy()))
    x = om.distribute_tensor(torch.ones(3, requires_grad=True) * 2, mesh)
    assert x.is_leaf and x.requires_grad


def test_bad_arguments_raise_at_the_call(mesh):
    with pytest.raises(ValueError, match="placements has 2 entries"):
        om.zeros(3, device_mesh=mesh, placements=[om.Shard(0), om.Replicate()])
    with pytest.raises(ValueError, match=r"Shard\(1\) names a dimension"):
        om.zeros(3, device_mesh=mesh, placements=[om.Shard(1)])
    with pytest.raises(RuntimeError, match="negative dimension"):
        om.zeros(-1, device_mesh=mesh)
    with pytest.raises(RuntimeError, match="from"):
        om.randint(5, 5, (2,), device_mesh=mesh)
    with pytest.raises(TypeError, match="device_mesh"):
        om.ones(2)
    with pytest.raises(TypeError, match=r"device_mesh=.*not device="):
        om.ones(2, device="cpu", device_mesh=mesh)
    with pytest.raises(RuntimeError, match="must match"):
        om.ones(2, device_mesh=mesh) + om.ones(3, device_mesh=mesh)
    with pytest.raises(RuntimeError):
        om.ones(2, 3, device_mesh=mesh) @ om.ones(2, 3, device_mesh=mesh)

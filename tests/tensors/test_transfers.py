import asyncio
import itertools

import pytest
import torch

import onemesh as om
from tests.compare import assert_same, check, place, placements_of


@pytest.mark.parametrize("shape", [(1,), (2,), (4,), (2, 2)])
def test_between_any_two_layouts(shape, make_mesh):
    mesh, x = make_mesh(shape), torch.randn(3, 5)
    for before, after in itertools.product(placements_of(x, mesh, partial=True), repeat=2):
        y = place(x, mesh, before).redistribute(placements=after)
        assert y.placements == tuple(after)
        assert_same(y, x)


def test_between_meshes_with_gradients(make_mesh, device_type):
    meshes = [
        make_mesh((3,)),
        make_mesh((2, 2)),
        om.DeviceMesh(device_type, [3, 1]),
        om.DeviceMesh("cpu", [2]),
    ]
    x = torch.randn(2, 5)
    for step, (here, there) in enumerate(itertools.permutations(meshes, 2)):
        after = placements_of(x, there)[step % 3]

        def doubled(t, there=there, after=after):
            return (t.redistribute(there, after) if isinstance(t, om.Tensor) else t) * 2

        for before in placements_of(x, here, partial=True)[step % 2 :: 2]:
            assert check(doubled, [x], here, [before]).device_mesh is there


@pytest.mark.parametrize("op", ["sum", "mean", "min", "max", "product"])
def test_every_pending_reduction(op, mesh):
    x = torch.randn(4, 2)
    assert_same(om.distribute_tensor(x, mesh, [om.Partial(op)]).redistribute(placements=[om.Shard(1)]), x)


def test_operands_move_to_the_first_ones_mesh(make_mesh):
    first, second = make_mesh((2, 2), ["a", "b"]).unbind("a")
    x, y = (om.arange(5, device_mesh=mesh, placements=[om.Shard(0)]) for mesh in (first, second))
    assert (y * x).device_mesh is second
    assert (y * x).tolist() == [0, 1, 4, 9, 16]


def test_only_what_must_move_is_counted(make_mesh):
    x = om.zeros(8, 8, device_mesh=make_mesh((4,)), placements=[om.Shard(0)])
    with om.profile() as p:
        x.redistribute(placements=[om.Shard(1)])
    assert p.bytes_moved == 4 * 12 * 4


def test_a_future_holds_the_value_at_the_call(mesh):
    x = om.ones(4, device_mesh=mesh, placements=[om.Shard(0)])
    first = x.to_torch_async()
    x += 1

    async def later():
        return await x.to_torch_async()

    assert first.result().tolist() == [1] * 4 and asyncio.run(later()).tolist() == [2] * 4

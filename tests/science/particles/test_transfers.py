"""`deposit` and `sample`, tables of coefficients, and changes of the box."""

import itertools

import numpy as np
import pytest
import torch

import onemesh as om
from tests.compare import assert_same

S, R = om.Shard, om.Replicate


def shares(x, box, periodic, shape):
    """A particle's share in each point, as a product of tents."""
    result = torch.ones(len(x), dtype=torch.float64)
    for axis, ((low, high), wraps, size) in enumerate(zip(box, periodic, shape)):
        distance = (x[:, axis, None] - low) / (high - low) * (size - (not wraps)) - torch.arange(size)
        tent = sum(
            (1 - (distance + turn * size).abs()).clamp(min=0) for turn in (range(-4, 5) if wraps else [0])
        )
        result = result[..., None] * tent.view(len(x), *[1] * axis, size)
    return result


@pytest.mark.parametrize(
    ("shape", "periodic", "placements"),
    [
        ((9,), [True], [S(0), S(0)]),
        ((3,), [False], [S(0), S(0)]),
        ((7, 5), [True, False], [S(1), S(0)]),
        ((1, 6), [True, True], [S(0), R()]),
        ((4, 3, 5), [False, True, True], [S(2), S(0)]),
        ((4, 5), [True, True], None),
        ((30, 20), [True, False], [S(1), S(0)]),
    ],
)
def test_transfers_and_their_gradients_are_sums_of_tents(make_mesh, shape, periodic, placements):
    mesh, box = make_mesh((2, 2)), [(-1.0, 2.0 + axis) for axis in range(len(shape))]
    low, high = torch.tensor(box).double().T
    x = torch.cat([low + (high - low) * torch.rand(40, len(shape)).double(), low[None], high[None]])
    particles = om.Particles(x, mesh, box, 0.1, periodic)
    x = torch.where(torch.tensor(periodic), 3 * x, x)
    particles.positions = x
    weights, field = (torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((42, 2), shape))
    grid = om.distribute_tensor(field, mesh, placements) if placements else field
    found = particles.deposit(weights, grid), particles.sample(torch.stack([grid, grid**2])).to_tensor()
    assert_same(particles.deposit(2, grid), 2 * (tents := shares(x, box, periodic, shape)).sum(0))
    assert particles.deposit(weights[:, 0], grid).placements == tuple(placements or [R(), R()])
    particles.positions = x.flip(0)
    particles.migrate()
    expected = (
        torch.tensordot(weights.T, tents, 1),
        tents.flatten(1) @ torch.stack([field, field**2]).flatten(1).T,
    )
    losses = [sum(y.sin().sum() for y in results) for results in (found, expected)]
    assert_same(
        (found, torch.autograd.grad(losses[0], (weights, grid))),
        (expected, torch.autograd.grad(losses[1], (weights, field))),
    )


def test_only_borders_move_where_particles_lie_over_their_own_piece(make_mesh):
    mesh, x = make_mesh((2,)), np.random.default_rng(0).random((5000, 2))
    particles, grid = om.Particles(x, mesh, 1, 0.1), om.zeros(64, 64, device_mesh=mesh, placements=[S(0)])
    particles.migrate((x[:, 0] >= 0.5).astype(int))
    with om.profile() as profile:
        particles.sample(particles.deposit(1, grid))
    assert profile.bytes_moved < 5 * 65 * 4
    particles.positions[3] = torch.nan
    with pytest.raises(ValueError, match="particle 3"):
        particles.sample(grid)


def test_coefficients_are_looked_up_by_type(mesh):
    x, kinds = torch.rand(30, 2).double(), torch.arange(30) % 3
    particles = om.Particles(x, mesh, 1, 2, periodic=False, fields={"kind": kinds})
    strength, sizes = torch.randn(3, 3, 2).double(), torch.rand(3).double()
    forces = particles.pair_forces(lambda r, a, b: strength[a.kind][b.kind, -1] * (r - sizes[b.kind]))
    apart = x[:, None] - x
    r = apart.norm(dim=2)
    assert_same(
        forces.to_torch(),
        ((strength[kinds][:, kinds, 1] * (r - sizes[kinds]) / r).nan_to_num(0, 0, 0)[..., None] * apart).sum(
            1
        ),
    )
    with pytest.raises(IndexError, match="kind runs from 0 to 2, but indexes a table of size 2"):
        particles.pair_forces(lambda r, a, b: sizes[:2][a.kind] * r)
    with pytest.raises(ValueError, match="requires a gradient"):
        particles.pair_forces(lambda r: torch.ones((), requires_grad=True) * r)


def test_the_box_and_the_cutoff_can_change_and_the_box_is_saved(mesh, tmp_path):
    def force(particles):
        return particles.pair_forces(lambda r: 1 / r).abs().max().item()

    particles = om.Particles([[0.5], [9.5]], mesh, box=10, cutoff=2)
    for (box, cutoff), expected in zip(itertools.product([10, 11], [0.5, 3]), [0, 1, 0, 0.5]):
        particles.box, particles.cutoff = box, cutoff
        assert force(particles) == pytest.approx(expected)
    om.save({"atoms": particles, "old": dict(particles.state_dict())}, tmp_path)
    state = {
        name: om.Particles([[0.0], [1.0]], mesh, box=4, cutoff=3, periodic=name == "old")
        for name in ("atoms", "old")
    }
    om.load(state, tmp_path)
    assert force(state["atoms"]) == pytest.approx(0.5) and state["old"].box.tolist() == [[0, 4]]
    walled = om.Particles([[3.0]], mesh, box=4, cutoff=1, periodic=False)
    with pytest.raises(ValueError, match="outside the closed box"):
        walled.box = 2
    assert walled.box.tolist() == [[0, 4]]

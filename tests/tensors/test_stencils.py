"""A 5-point stencil in plain PyTorch moves little more than its halo, however it is written."""

import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from tests.compare import assert_same

WEIGHTS = torch.tensor([[0.0, 0.25, 0], [0.25, 0, 0.25], [0, 0.25, 0]])[None, None]


def average(u):
    return 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])


def slices(u):
    return average(F.pad(u, (1, 1, 1, 1)))


def slices_then_padding(u):
    return F.pad(average(u), (1, 1, 1, 1))


def assignment(u):
    u[1:-1, 1:-1] = average(u)
    return u


def update(u):
    """Other ways to order the terms, with the boundary set on every step."""
    inner = u[1:-1, 1:-1]
    inner += 0.1 * (u[1:-1, :-2] + u[2:, 1:-1] - 4 * inner + u[1:-1, 2:] + u[:-2, 1:-1])
    return u


def copy(u):
    v = u.clone()
    v[1:-1, 1:-1] = average(u)
    return v


def convolution(u):
    return F.conv2d(u[None, None], WEIGHTS, padding=1)[0, 0]


def rolls(u):
    return 0.25 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1))


def circular_convolution(u):
    return F.conv2d(F.pad(u[None, None], (1, 1, 1, 1), "circular"), WEIGHTS)[0, 0]


def boundaries(u):
    u = assignment(u)
    u[0, :] = 1.0
    u[:, -1] = u[:, -2]
    return u


PERIODIC = [rolls, circular_convolution]
FORMS = [slices, slices_then_padding, assignment, update, copy, convolution, boundaries, *PERIODIC]


def halo_bytes(size, mesh, periodic):
    """Each cut has one line of cells sent each way."""
    cuts = sum(count - (not periodic) for count in mesh.shape)
    return cuts * 2 * size * 4


def iterate(step, mesh, size, steps):
    expected = torch.rand(size, size)
    u = om.distribute_tensor(expected, mesh, [om.Shard(dim) for dim in range(mesh.ndim)])
    shapes = u.local_shapes
    with om.strict(), om.profile() as profile:
        for _ in range(steps):
            u, expected = step(u), step(expected)
    assert_same(u, expected)
    assert u.local_shapes == shapes
    return profile.bytes_moved / steps / halo_bytes(size, mesh, step in PERIODIC)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize("step", FORMS)
def test_the_layout_does_not_drift(make_mesh, step, shape):
    assert 0.9 < iterate(step, make_mesh(shape), 101, 30) <= 2


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize("step", [slices, assignment, rolls, convolution])
def test_a_large_grid_moves_only_its_halo(make_mesh, step, shape):
    assert 0.9 < iterate(step, make_mesh(shape), 2048, 2) <= 1.01


@pytest.mark.parametrize("step", [slices, copy, rolls, convolution])
def test_the_gradient_moves_only_halos_too(mesh, step):
    theirs = torch.rand(90, 90, requires_grad=True)
    ours = om.distribute_tensor(theirs, mesh, [om.Shard(0)])
    losses = [step(step(u)).square().sum() for u in (ours, theirs)]
    with om.strict(), om.profile() as profile:
        torch.autograd.backward(losses)
    assert_same(ours.grad, theirs.grad)
    assert profile.bytes_moved <= 2 * 2 * halo_bytes(90, mesh, step in PERIODIC)

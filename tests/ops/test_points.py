"""Updates and reads at a few points of a split tensor."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from tests.compare import assert_same

S = om.Shard


def updated(x, w):
    u = x * 2
    u[100, 7] += w[0]
    u[3] *= w
    u.T[5, 20:30] -= w[:10]
    u[4, 2:3].zero_()
    u[9] = u[9].detach()
    return u.square().sum() + u[70, 3] * u[torch.tensor([1, 99]), torch.tensor([2, 3])].sum()


def test_neither_an_update_nor_its_gradient_moves_the_grid(make_mesh):
    plain = [torch.randn(128, 128, requires_grad=True), torch.randn(128, requires_grad=True)]
    ours = [om.distribute_tensor(plain[0], make_mesh((2,)), [S(0)]), plain[1]]
    with om.profile() as profile:
        gradients = torch.autograd.grad(loss := updated(*ours), ours)
    assert profile.bytes_moved < plain[0].nbytes / 4 and gradients[0].placements == (S(0),)
    assert_same(
        (loss, gradients),
        (expected := updated(*plain), torch.autograd.grad(expected, plain)),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("shape", [(2, 2, 41, 50), (1, 2, 1, 40, 60)])
def test_grid_sample_gathers_no_grid(make_mesh, shape):
    ndim, mesh = len(shape) - 2, make_mesh((2, 2))
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    grid = (2 * torch.randn(shape[0], *[2] * ndim, ndim, dtype=torch.float64)).requires_grad_()
    ours = om.distribute_tensor(x, mesh, [S(2), S(3)]), grid

    def sampled(inputs, *options):
        result = F.grid_sample(*inputs, *options)
        return result, torch.autograd.grad(result.square().sum(), inputs)

    for options in itertools.product(
        ["bilinear", "nearest"], ["zeros", "border", "reflection"], [False, True]
    ):
        with om.profile() as profile:
            found = sampled(ours, *options)
        assert_same(found, sampled((x, grid), *options))
        assert profile.bytes_moved < x.nbytes / 2

import copy
import pickle

import numpy as np
import pytest
import torch

import onemesh as om
from onemesh.science.irregular.numbering import Numbering
from onemesh.science.irregular.tensor import IrregularTensor

pytestmark = pytest.mark.filterwarnings("ignore::onemesh.errors.FallbackWarning")

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(2, 11, 3, generator=GENERATOR, dtype=torch.float64)
LOCAL = [
    lambda x, y: 2 * x - y / 3 + (1 - x) ** 2,
    lambda x, y: torch.where(x > y, x.exp(), torch.sin(y)).float(),
    lambda x, y: x * torch.tensor([1.0, 2.0, 3.0]) * y[:, :1] / y.norm(dim=1, keepdim=True),
    lambda x, y: x.sum(-1)[:, None] + y[..., 0].unsqueeze(1),
    lambda x, y: x.add_(y, alpha=2)[:, 1].mul_(0),
    lambda x, y: x.__setitem__((slice(None), 1), y[:, 2]),
    lambda x, y: torch.mul(y, 2, out=x),
]
ANY = [
    lambda x, y: x.mean(0) + x.max() + torch.linalg.norm(y) + x.std(),
    lambda x, y: torch.dot(x[:, 0], y[:, 1]) + x[:, 0] @ y[:, 2] + x[:, 0] @ Y[:, 0],
    lambda x, y: Y - x + y,
    lambda x, y: x[:, 0] * Y[:, :1],
    lambda x, y: x[:, 0] + y[:, :1],
    lambda x, y: x[:, 0].argmax() + x.max(0).indices + torch.where(y[:, 0] > 0)[0].sum(),
    lambda x, y: x.cumsum(0)[2:7] + x[4] + x[y[:, 0] > 0].sum(),
    lambda x, y: torch.cat([x, y]).T @ torch.cat([y, x]),
    lambda x, y: x.T @ y,
    lambda x, y: x.__setitem__(slice(2, 5), 7),
    lambda x, y: x.__setitem__(y > 0, 0),
    lambda x, y: x.cumsum_(0),
    lambda x, y: Y.clone().add_(x),
    lambda x, y: x[3:7].zero_(),
    lambda x, y: x[4].__setitem__(1, 9),
    lambda x, y: sum(part.add_(k).sum() for k, part in enumerate([x[:3], x[2:], x.view(-1), *x.T, x.data])),
]


def scattered(values, seed):
    mesh = om.init_device_mesh("cpu", (3,))
    numbering = Numbering.of_owners(
        mesh, 2 * np.random.default_rng(seed).integers(0, 2, 11)
    )  # rank 1 has none
    return IrregularTensor(numbering.stored(values), numbering)


def check(program, x, y):
    expected_x = X.clone()
    result, expected = program(x, y), program(expected_x, Y)
    if expected is not None:
        torch.testing.assert_close(result.cpu(), expected)
    torch.testing.assert_close(x.to_torch(), expected_x)


@pytest.mark.parametrize("program", LOCAL + ANY)
def test_it_acts_as_a_tensor_in_the_users_order(program):
    check(program, scattered(X, 0), scattered(Y, 1))
    x = scattered(X, 0)
    check(program, x, 0 * x + Y)


@pytest.mark.parametrize("program", LOCAL)
def test_work_within_rows_moves_nothing(program):
    x = scattered(X, 0)
    y = 0 * x + Y
    with om.profile() as profile:
        program(x, y)
    assert profile.bytes_moved == 0


def test_a_stale_slice_cannot_undo_a_change():
    x = scattered(X, 0)
    part = x[2:5]
    x += 1
    with pytest.raises(RuntimeError, match="out of date"):
        part.zero_()
    torch.testing.assert_close(x.to_torch(), X + 1)


def test_conversions():
    x = scattered(X, 0)
    for values in (
        x.numpy(),
        np.asarray(x),
        x.tolist(),
        torch.as_tensor(x),
        np.concatenate([x, x])[11:],
        list(x),
        pickle.loads(pickle.dumps(x)),
        copy.deepcopy(x),
    ):
        np.testing.assert_array_equal(values, X)
    np.testing.assert_array_equal(Y.numpy() - x, Y - X)
    assert np.sum(x) == X.numpy().sum()
    assert (len(x), x.shape, x.dtype) == (11, X.shape, X.dtype) and f"{X[0, 0]:.4f}" in repr(x)


def test_gradients_follow_the_rows():
    leaf = X.clone().requires_grad_()
    (scattered(leaf, 0) * scattered(Y, 1)).cumsum(0).sum().backward()
    torch.testing.assert_close(leaf.grad, Y * torch.arange(11, 0, -1)[:, None])

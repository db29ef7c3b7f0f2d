import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from tests.compare import check, check_everywhere

CASES = {
    "slices": lambda x: (x[:, 1:], x[:, 2:4], x[:, 1::3], x[:, 5:5], x[..., -2:], x[:], x[:, 6::4]),
    "select": lambda x: (x[1], x[:, -1], x[..., 2]),
    "slice_scatter": lambda x: x.slice_scatter(x[:, :3] * 2, 1, 1, 6, 2),
    "select_scatter": lambda x: x.select_scatter(x[:, 0] * 2, 1, 5),
    "constant": lambda x: (F.pad(x, (1, 2, 3, 0), value=2.5), F.pad(x, (0, 0, 9, 9, 1, 0)), F.pad(x, (0, 0))),
    "cropping": lambda x: (F.pad(x, (-1, 1, 2, -4)), F.pad(x, (0, 0, -6, 0))),
    "reflect": lambda x: (F.pad(x, (1, 4, 6, 2), "reflect"), F.pad(x, (0, 2), "reflect")),
    "replicate": lambda x: (F.pad(x, (1, 7, 9, 0), "replicate"), F.pad(x[None], (1,) * 6, "replicate")),
    "cropping and mirroring": lambda x: (
        F.pad(x, (-2, 3, 4, -3), "reflect"),
        F.pad(x, (2, -1, -5, 3), "replicate"),
    ),
    "circular": lambda x: (F.pad(x, (1, 5, 4, 2), "circular"), F.pad(x, (0, 2), "circular")),
    "roll": lambda x: (x.roll(1, 1), x.roll((-4, 9, 1), (1, 2, 1)), x.roll(7, 1), x.roll(3), x.roll(1, 0)),
    "flip": lambda x: (x.flip(1), x.flip(0, -1) + x, x.flip(1).roll(2, 1), F.pad(x.flip(1), (0, 0, 1, 2))),
    "diff": lambda x: (x.diff(dim=1), x.diff(2, prepend=x[..., :1]), *torch.gradient(x, dim=1)),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_torch(mesh, name):
    check_everywhere(CASES[name], [torch.randn(2, 7, 5)], mesh, partial=True)


@pytest.mark.parametrize("name", CASES)
def test_matches_torch_in_blocks(make_mesh, name):
    check(CASES[name], [torch.randn(2, 7, 5)], make_mesh((2, 2)), [[om.Shard(1), om.Shard(2)]])


def test_the_gradient_of_a_slice_has_the_layout_of_the_whole(mesh):
    x = om.randn(30, 4, device_mesh=mesh, placements=[om.Shard(0)], requires_grad=True)
    with om.profile() as profile:
        part = x[3:12]
        part.backward(part.detach())
    assert profile.bytes_moved == 0
    assert x.grad.local_shapes == x.local_shapes


@pytest.mark.parametrize("function", [lambda x: x.roll(0, 0), lambda x: F.pad(x, (0, 0, -1, 0))])
def test_a_result_never_shares_memory_with_its_input(mesh, function):
    x = om.ones(6, 2, device_mesh=mesh, placements=[om.Shard(0)])
    function(x).zero_()
    assert x.sum().item() == 12

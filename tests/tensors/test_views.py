"""Views share memory as they do in torch, wherever the pieces are."""

import copy

import pytest
import torch

import onemesh as om
from tests.compare import assert_same, check_everywhere, place, placements_of


def through_expansion(x):
    x.expand(3, 6, 4)[1, 2:5].add_(1)
    x[:, None].expand(6, 2, 4)[4][0].mul_(3)
    x[0].expand(2, 4).fill_(7)


def through_windows(x):
    x.unfold(0, 3, 1)[2].zero_()
    x.unfold(1, 2, 1)[5, 1].add_(5)
    x.unfold(0, 2, 2)[..., 0].neg_()


def through_strides(x):
    x.as_strided((2, 2), (8, 1), 5).mul_(2)
    x.as_strided((4,), (5,), 2).add_(1)
    x[2:].as_strided((3,), (1,)).fill_(9)


def through_other_dtypes(x):
    x.view(torch.int32)[1:, 1].bitwise_and_(0x7FFFFFFF)
    z = torch.view_as_complex(x.view(6, 2, 2))
    z.conj()[4].imag.fill_(2)
    z.conj()[1].mul_(1j)


def with_overlapping_operands(x):
    x[:, 0] = x[:, 1]
    x[::2] += x[1::2]
    x[:3] = x[3:]
    x.mul_(x)


def with_several_targets(x):
    torch._foreach_add_([x.view(8, 3)[:2], x.view(3, 8)[2], x[2]], 1.0)
    torch.aminmax(x[:2].clone(), dim=0, out=(x[4], x[5]))


def by_index(x):
    x[x > 1] = 0.5
    x[[4, 0], 1:3] = torch.tensor([1.0, 2])
    x[-1] = 3
    x[..., 2] = torch.arange(6.0)
    x[3, 1] += 1
    x.t()[:, 2] += 1
    x[-2, 1:] = x[0, :3]
    x[1:, -1] = x[0, 0]
    x.view(3, 2, 4)[:, 1] = x[:3].clone()
    x.view(3, 2, 4)[1, ..., 0] = x[0, :2]
    x[2, None] = x[:1].sum(0, keepdim=True)[None]


def reshaping_in_place(x):
    x.unsqueeze_(0).squeeze_(0).t_().transpose_(0, 1).swapaxes_(0, 1)
    x[1].zero_()
    x.as_strided_((2, 3), (4, 1), 1).add_(1)
    x.resize_(5).mul_(2)


def through_data(x):
    x.data[1:].mul_(2)
    x.detach().t()[0].zero_()
    x[2].apply_(abs)
    copy.copy(x)[3].add_(1)


@pytest.mark.filterwarnings("ignore::onemesh.FallbackWarning")
@pytest.mark.parametrize(
    "write",
    [
        *(through_expansion, through_windows, through_strides, through_other_dtypes, through_data),
        *(with_overlapping_operands, with_several_targets, by_index, reshaping_in_place),
    ],
)
def test_writes_reach_every_alias(make_mesh, write):
    value = torch.randint(-4, 5, (6, 4)).float()
    cases = [(make_mesh((3,)), p) for p in placements_of(value, make_mesh((3,)), partial=True)]
    for mesh, placements in [*cases, (make_mesh((2, 2)), [om.Shard(1), om.Shard(0)])]:
        results = []
        for x in (place(value, mesh, placements), value.clone()):
            results.append((x, x.t(), x.view(8, 3), x[4]))
            write(x)
        assert_same(*results)


def test_gradients_flow_through_writes(mesh):
    def program(x, y):
        x = x * 2
        before = x[1:]
        x.view(-1)[2:8].mul_(3)
        x[0] = y[1]
        x.diagonal().add_(y[:, 0].sum())
        x.t_().unsqueeze_(0)[0, 1].mul_(3)
        return x, before

    check_everywhere(program, [torch.randn(4, 3), torch.randn(2, 3)], mesh)


def test_gradients_survive_a_change_of_shape_in_place(mesh):
    def program(x):
        base, other = x * 2, x * 3
        corner, rows = base[1, 2], other[1:]
        base.t_()
        rows.t_()[0].mul_(3)
        return corner, base, rows, other

    check_everywhere(program, [torch.randn(4, 4)], mesh)


@pytest.mark.parametrize("dim", [0, 1])
def test_writes_that_torch_refuses_change_nothing(mesh, dim):
    value = torch.randn(4, 4)
    x = om.distribute_tensor(value, mesh, [om.Shard(dim)])
    for write in (lambda: x[1:].copy_(x[:-1]), lambda: x.add_(x.t()), lambda: x[0].expand(2, 4).add_(1)):
        with pytest.raises(RuntimeError, match="single memory location"):
            write()
    with pytest.raises(IndexError, match="out of bounds"):
        x[4] = 1
    with pytest.raises(RuntimeError, match="size"):
        x[1] = torch.ones(3)
    with pytest.raises(RuntimeError, match="storage has only 16"):
        x.as_strided((5, 4), (4, 1))
    assert_same(x, value)


def test_autograd_notices_a_write_through_a_view(mesh):
    x = om.randn(4, 3, device_mesh=mesh, placements=[om.Shard(0)], requires_grad=True).exp()
    x[1].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.diagonal(1).add_(1),
        lambda x: x.as_strided((4, 2), (6, 2), 13) + 1,
        lambda x: x.t().reshape(2, 3, 9)[:, 1, 2:] * 2,
        lambda x: x.__setitem__((0, slice(None)), 1.0),
        lambda x: x.__setitem__(-1, torch.ones(6)),
    ],
)
def test_these_move_nothing(mesh, use):
    x = om.randn(9, 6, device_mesh=mesh, placements=[om.Shard(0)])
    with om.strict(), om.profile() as profile:
        use(x)
    assert profile.bytes_moved == 0


@pytest.mark.parametrize("dim", [0, 1])
def test_shapes_with_no_common_cut_are_not_gathered(mesh, dim):
    theirs = torch.randn(7, 5)
    ours = om.distribute_tensor(theirs, mesh, [om.Shard(dim)])
    with om.strict():
        views = [x.view(5, 7) for x in (ours, theirs)]
        for base, view in zip((ours, theirs), views):
            view[1:3].neg_()
            base[0] += 1
        assert_same([ours, views[0]], [theirs, views[1]])
    assert views[0].local_shapes == [(2, 7), (2, 7), (1, 7)]


def test_a_long_chain_of_views_survives_a_write(mesh):
    base = view = om.zeros(5, device_mesh=mesh, placements=[om.Shard(0)])
    for _ in range(1200):
        view = view.view(5)
    base += 1
    assert copy.deepcopy(view).tolist() == view.tolist() == [1] * 5

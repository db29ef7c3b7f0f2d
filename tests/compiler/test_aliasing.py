import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from tests.compare import assert_same
from tests.compiled import assert_whole, check, split


def against_plain(script, function, mesh, dim=0):
    """`script(function, base)` must see the same on our tensor, compiled, as on a plain one."""
    base = torch.arange(24.0).view(6, 4)
    with om.profile() as profile:
        found = script(om.compile(function), split(base, mesh, dim))
    assert_same(found, script(function, base.clone()))
    return profile


@pytest.mark.parametrize("dim", [0, 1])
def test_writes_reach_the_input_and_its_other_views(mesh, dim):
    def function(x):
        x.mul_(2)
        x[1:, 0] = -1.0
        return x.sum(0)

    def script(function, base):
        other = base.view(8, 3)
        before = other + 0
        return function(base.view(12, 2)[2:]), base, other, before

    assert_whole(against_plain(script, function, mesh, dim), backward=0)


def test_two_views_of_one_storage(mesh):
    def function(a, b):
        before = b * 2
        a.add_(1)
        return before + b

    def script(function, base):
        apart = function(base[:4].clone(), base[2:].clone())
        return apart, function(base[:4], base[2:]), function(base, base.detach()), base

    profile = against_plain(script, function, mesh)
    assert any("shares memory" in reason for reason in profile.not_captured)


def test_results_that_are_views_stay_views(mesh):
    def function(x):
        y = x + 1
        return x, x[1:].t(), y, y.view(8, 3)[2:], y.detach(), *(x * 2).chunk(2)

    def script(function, base):
        results = function(base)
        assert results[0] is base
        for place, result in enumerate(results):
            result.add_(10**place)
        return base, results

    assert_whole(against_plain(script, function, mesh), backward=0)


def test_gradients_flow_through_writes_to_a_returned_view(mesh):
    def function(x):
        y = x * x
        return y, y[1:]

    def script(function, base):
        y, rest = function(base.requires_grad_())
        rest.mul_(3)
        y.sum().backward()
        return base.grad

    against_plain(script, function, mesh)


def test_a_write_to_an_input_that_has_a_gradient(mesh):
    def function(h, w):
        h[1:].mul_(w * 2)
        return h.sum(1)

    def script(function, base):
        w = base[0].detach().clone().requires_grad_()
        h = base.requires_grad_() + 1
        (function(h, w).sum() + (h * h).sum()).backward()
        return base.grad, w.grad

    against_plain(script, function, mesh)


def test_a_changed_shape_and_the_storage_behind_a_view(mesh):
    def function(x, row):
        x.unsqueeze_(0)
        return x + 1, row.as_strided((2,), (1,), 0) + 1

    against_plain(lambda function, base: (function(base, base.clone()[3]), base), function, mesh)


def test_gradients_share_no_memory(mesh):
    x, y = (split(torch.randn(4, requires_grad=True), mesh) for _ in range(2))
    om.compile(lambda x, y: (x + y) * 2)(x, y).sum().backward()
    x.grad.zero_()
    assert y.grad.tolist() == [2] * 4


def test_batch_norm_updates_its_statistics(mesh):
    def function(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True).tanh()

    def make():
        x = split(torch.randn(7, 3, requires_grad=True), mesh)
        return x, om.zeros(3, device_mesh=mesh), om.ones(3, device_mesh=mesh)

    assert_whole(check(function, make))


def test_a_plain_tensor_that_changes_between_uses(mesh):
    def function(x, counter):
        y = x + counter
        counter += 1
        return y * counter

    check(function, lambda: (split(torch.randn(4), mesh), torch.zeros(4)))

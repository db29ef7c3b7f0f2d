"""What `parallelize` saves in traffic, by `profile().bytes_moved`."""

import copy

import pytest
import torch
from torch import nn

import onemesh as om
from tests.compare import assert_same
from tests.parallel.models import assert_same_gradients, llama, mesh_of, text_batch


def layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64)) for _ in range(3)))


def train(model, counts, forward=None, set_to_none=True, between=None):
    """The bytes of each step, which has as many batches as its count says."""
    optimizer, moved = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), []
    generator = torch.Generator().manual_seed(1)
    for count in counts:
        with om.profile() as profile:
            for _ in range(count):
                (forward or model)(torch.randn(5, 64, generator=generator)).square().sum().div(64).backward()
                if between:
                    between(model)
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        moved.append(profile.bytes_moved)
    return moved


@pytest.mark.parametrize(("set_to_none", "compiled"), [(True, False), (False, False), (True, True)])
def test_accumulated_gradients_are_reduced_once_a_step(make_mesh, set_to_none, compiled):
    model, counts = layers(), [1, 1, 4, 4, 4, 2, 3, 1]
    ours = om.parallelize(copy.deepcopy(model), mesh_of(make_mesh, "dp=3"))
    moved = train(ours, counts, om.compile(ours) if compiled else ours, set_to_none)
    train(model, counts, model, set_to_none)
    assert moved[2] > 2 * moved[1], "The first step of four batches cannot know."
    assert moved[3] == moved[4] == pytest.approx(moved[1], rel=1e-3)
    assert moved[5] <= 1.5 * moved[1]
    assert_same(list(ours.parameters()), list(model.parameters()), rtol=1e-4, atol=1e-5)


def test_a_gradient_may_be_read_and_changed_between_the_batches(make_mesh):
    def between(model):
        norms.append(float(nn.utils.clip_grad_norm_(model[1].parameters(), 0.1)))
        model[0][0].weight.grad[3:5] *= 2

    model, norms = layers(), []
    ours = om.parallelize(copy.deepcopy(model), mesh_of(make_mesh, "dp=2,tp=2"))
    for net in (ours, model):
        train(net, [3, 3, 3], between=between)
    assert norms[:9] == pytest.approx(norms[9:], rel=1e-4)
    assert_same(list(ours.parameters()), list(model.parameters()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_under_autocast_fsdp_gathers_half_the_bytes(make_mesh, device_type, compiled):
    model = om.parallelize(layers(), mesh_of(make_mesh, "fsdp=2"))
    forward, weights = om.compile(model) if compiled else model, sum(p.nbytes for p in model.parameters())

    def gathered(enabled):
        with om.profile() as profile:
            with torch.autocast(device_type, torch.bfloat16, enabled):
                result = forward(torch.randn(4, 64))
            result.float().sum().backward()
        model.zero_grad()
        return profile.bytes_moved - weights  # The gradients are reduced in float32.

    full, low = gathered(False), gathered(True)
    assert low <= 0.55 * full


def test_weights_that_were_cast_before_they_travelled_give_the_same_step(make_mesh):
    model, batch = llama().eval(), text_batch()
    ours = om.parallelize(copy.deepcopy(model), mesh_of(make_mesh, "fsdp=3"))
    for net in (ours, model):
        optimizer = torch.optim.SGD(net.parameters(), 0.5)
        for _ in range(2):
            optimizer.step()
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                (net(**batch).loss + net(**batch).loss).backward()
    assert_same_gradients(ours, model, tolerance=0.03)


def test_a_cast_weight_keeps_its_values_when_either_side_changes(make_mesh):
    class Casting(nn.Linear):
        def forward(self, x):
            old, changed = self.weight.bfloat16(), self.weight.bfloat16()
            x = x.bfloat16()
            first = x @ old
            changed.add_(1)
            self.weight.mul_(3)
            return first, x @ old, x @ changed, x @ self.weight.bfloat16()

    model, x = Casting(6, 6).requires_grad_(False), torch.eye(6)
    ours = om.parallelize(copy.deepcopy(model), mesh_of(make_mesh, "fsdp=2"))
    assert_same(ours(x), model(x))

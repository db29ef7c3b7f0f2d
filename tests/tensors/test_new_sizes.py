"""A call at new sizes reuses what was planned at others, and still gives torch's values, strides and errors."""

import copy

import pytest
import torch
from torch.nn import functional

import onemesh as om
from onemesh.runtime.controller.api import current_pool
from onemesh.tensors import planning
from tests.compare import assert_same, place
from tests.parallel import models


@pytest.fixture
def ruled(monkeypatch):
    """The names of the ops whose rules are asked."""
    names, usual = [], planning.make_plan
    monkeypatch.setattr(
        planning, "make_plan", lambda call, *rest: names.append(call.op.name) or usual(call, *rest)
    )
    return names


def layer(x, w):
    y = functional.layer_norm(x.transpose(0, 1) * 2, x.shape[-1:]).transpose(0, 1)
    scores = (y.reshape(-1, 4) @ w).view(*x.shape[:2], -1)[..., 1:].unsqueeze(1)
    return y, (x @ x.mT).softmax(-1), scores.mul_(0.5), scores.sum(2), (x > 0) + 1


@pytest.mark.parametrize("placement", [om.Shard(0), om.Shard(1), om.Partial(), om.Replicate()], ids=str)
def test_values_dtypes_strides_and_layouts_do_not_depend_on_earlier_lengths(placement, mesh):
    w, found = torch.randn(4, 5), []
    for forget in (False, True):
        for rows, length in [(6, 6), (6, 9), (7, 4), (3, 1), (1, 5), (2, 2), (4, 7)]:
            if forget:
                current_pool().plans.clear()
            x = torch.randn(rows, length, 4)
            ours, expected = layer(place(x, mesh, [placement]), om.distribute_tensor(w, mesh)), layer(x, w)
            assert_same(ours, expected, rtol=1e-4, atol=1e-4)
            if 1 not in x.shape:
                assert [y.stride() for y in ours[:2]] == [y.stride() for y in expected[:2]]
            found.append([(y.stride(), y.placements, y.local_shapes) for y in ours])
    assert found[:7] == found[7:]


def test_no_rule_is_asked_at_a_new_length(mesh, ruled):
    w = om.ones(4, 5, device_mesh=mesh)
    for length in (5, 6, 11, 300):
        ruled.clear()
        layer(om.ones(6, length, 4, device_mesh=mesh, placements=[om.Shard(0)]), w)
    assert ruled == []


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (torch.add, [(6, 4), (6, 4)], [(6, 5), (6, 7)]),
        (torch.Tensor.add_, [(6, 4), (6, 4)], [(6, 1), (6, 7)]),
        (lambda a, b: a.T @ b, [(6, 4), (6, 5)], [(9, 4), (12, 5)]),
        (lambda a, b: torch.cat([a, b], 1), [(6, 4), (6, 4)], [(9, 4), (12, 4)]),
        (lambda a, b: torch.stack([a, b]), [(6, 4), (6, 4)], [(6, 5), (6, 7)]),
        (lambda a, b: a.view(3, 8), [(6, 4), (6, 4)], [(6, 5), (6, 7)]),
        (lambda a, b: functional.layer_norm(a, (4,)), [(6, 4), (6, 4)], [(6, 5), (6, 7)]),
    ],
)
def test_sizes_that_torch_refuses_raise_at_the_call(function, good, bad, mesh):
    def call(shapes):
        return function(*(om.ones(shape, device_mesh=mesh, placements=[om.Shard(0)]) for shape in shapes))

    call(good)
    with pytest.raises(RuntimeError):
        function(*map(torch.ones, bad))
    with pytest.raises(RuntimeError):
        call(bad)


def test_dtypes_that_torch_refuses_raise_at_every_size(mesh):
    for length in (3, 4, 5):
        a = om.ones(2, 6, length, device_mesh=mesh, placements=[om.Shard(2)])
        assert_same(a.bmm(a.mT), torch.full((2, 6, 6), float(length)))
        with pytest.raises(RuntimeError, match="type"):
            a.bmm(a.mT.double())


@pytest.mark.parametrize("kind", ["dp", "tp"])
def test_a_model_at_new_lengths_asks_few_rules(kind, make_mesh, ruled):
    plain = models.llama()
    model = om.parallelize(copy.deepcopy(plain), make_mesh((3,), [kind]))
    current_pool().plans.clear()
    asked = []
    for length in (7, 10, 13):
        ids = models.tokens(6, length)
        ruled.clear()
        losses = [own(ids, labels=ids).loss for own in (model, plain)]
        for loss in losses:
            loss.backward()
        asked.append(len(ruled))
        assert_same(*losses, rtol=1e-4, atol=1e-5)
    assert_same(*([p.grad for p in own.parameters()] for own in (model, plain)), rtol=1e-3, atol=1e-5)
    assert asked[-1] <= asked[0] // 3, ruled

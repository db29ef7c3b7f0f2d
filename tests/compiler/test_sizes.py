"""Sizes that change from call to call: in training, and in decoding with a growing cache."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import onemesh as om
from onemesh.compiler import cases, chains, segments
from onemesh.compiler.cases import Cases
from tests.compare import assert_same
from tests.compiled import assert_whole, split
from tests.parallel.models import assert_same_gradients, mesh_of


def traces():
    return counters["frames"]["total"]


@pytest.fixture
def recorded(monkeypatch):
    """The cases that have been recorded."""
    found, record = [], segments.record
    for module in (segments, chains):
        monkeypatch.setattr(module, "record", lambda case, *rest: found.append(case) or record(case, *rest))
    return found


class Layer(nn.Module):
    """Its queries, keys and values are views of one product, and what it keeps is a view too."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x, past, mask):
        q, k, v = (y.unflatten(-1, (2, 4)).transpose(1, 2) for y in self.qkv(self.norm(x)).split(8, -1))
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        attended = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        return (x + F.dropout(self.out(attended), 0.2, self.training)).tanh() * 2, (k, v[:, :, 0:])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(4))

    def forward(self, x, cache=(None,) * 4, mask=None):
        kept = []
        for layer, past in zip(self.layers, cache):
            x, own = layer(x, past, mask)
            kept.append(own)
        return x, kept


@pytest.mark.parametrize(
    "kinds", ["tp=2", *(pytest.param(k, marks=pytest.mark.sweep) for k in ("dp=2", "fsdp=2,tp=2", "pp=2"))]
)
@torch.no_grad()
def test_a_new_length_of_the_cache_records_one_layers_attention(make_mesh, kinds, recorded):
    model, prompt = Decoder().eval(), torch.randn(2, 3, 8)
    ours = om.parallelize(copy.deepcopy(model), mesh_of(make_mesh, kinds))
    compiled, cache, expected = om.compile(ours), ours(prompt)[1], model(prompt)[1]
    for length in range(4, 10):
        x, mask = torch.randn(2, 1, 8), torch.rand(2, 1, 1, length) + 1
        before, recorded[:] = traces(), []
        with om.profile() as profile:
            y, cache = compiled(x, cache, mask)
        result, expected = model(x, expected, mask)
        assert_same((y, cache), (result, expected), rtol=1e-4, atol=1e-5)
        assert profile.not_captured == []
        if length > 6:
            assert traces() == before
            names = [line.name for case in recorded for line in case.lines]
            assert "linear" not in names
            assert names.count("scaled_dot_product_attention") == (2 if "pp" in kinds else 1)
            assert not any(case.fusing for case in recorded)


@pytest.mark.sweep
@torch.no_grad()
def test_a_new_prompt_records_one_layer_and_draws_the_same_masks(make_mesh, recorded):
    ours = om.parallelize(Decoder(), make_mesh((2,), ["fsdp"]))
    compiled = om.compile(lambda x: ours(x)[0])
    for length in (3, 4, 5):
        x, recorded[:] = torch.randn(2, length, 8), []
        with torch.random.fork_rng(), om.profile() as profile:
            found = compiled(x)
        assert_same(found, ours(x)[0].to_torch())
        assert profile.not_captured == []
    assert sum(line.name == "layer_norm" for case in recorded for line in case.lines) <= 3


@pytest.mark.parametrize("kind", ["dp", pytest.param("fsdp", marks=pytest.mark.sweep)])
def test_training_needs_no_trace_for_a_new_length_and_records_one_that_comes_again(make_mesh, kind, recorded):
    model = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Flatten(0, 1), nn.Linear(6, 4))
    compiled = om.compile(om.parallelize(copy.deepcopy(model), make_mesh((2,), [kind])))

    def step(length):
        x, recorded[:] = torch.randn(4, length, 4), []
        with om.profile() as profile:
            compiled(x).square().mean().backward()
        model(x).square().mean().backward()
        assert_same_gradients(compiled, model)
        return profile

    assert_whole(step(3))
    assert_whole(step(5))
    before, first = traces(), step(7)
    assert not recorded and not first.graphs and "sizes" in first.not_captured[0]
    assert_whole(step(7))
    assert [case.fusing for case in recorded] == [False]
    for _ in range(cases._FUSING_CALLS - 2):
        step(7)
    assert [case.fusing for case in recorded] == [True]
    assert traces() == before


def test_a_checkpoint_may_run_again_under_another_trace(mesh):
    def block(x):
        return (x.sin() * x.shape[0]).exp() * x

    compiled = om.compile(block)
    plain = [torch.rand(length, requires_grad=True) / 4 for length in (4, 5, 6, 6)]
    ours = [split(x.detach().requires_grad_(), mesh) for x in plain]
    sum(checkpoint(compiled, x, use_reentrant=False).sum() for x in ours).backward()
    assert_same([x.grad for x in ours], torch.autograd.grad(sum(block(x).sum() for x in plain), plain))


def test_sizes_in_arithmetic_and_as_results(mesh):
    def function(x, count):
        y = torch.cat([x, x[1:]])
        return y[: len(y) // 2] * y.numel() + torch.arange(x.shape[1]) * count, y.shape[0] % 3, y.shape

    compiled = om.compile(function)
    for rows, columns, count in [(4, 2, 1), (5, 3, 2), (8, 4, 3), (8, 4, 3), (8, 4, 4), (1, 1, 0)]:
        x = torch.randn(rows, columns)
        assert_same(compiled(split(x, mesh), count), function(x, count))


def test_a_size_that_a_later_line_fixes_is_a_constant(mesh):
    def function(x):
        y = x * 2
        columns = y.shape[1]
        return (y + torch.ones(len(y), columns))[:, : columns - 1] * (2 if columns == 3 else 1)

    compiled = om.compile(function)
    for x in (torch.randn(4, 2), torch.randn(5, 3)):
        with om.profile() as profile:
            assert_same(compiled(split(x, mesh)), function(x))
        assert_whole(profile, backward=0)


def test_the_recording_that_was_used_longest_ago_goes_and_only_for_a_case_that_keeps_coming():
    kept = Cases(lines=10_000, symbolic=False)
    for key in range(32):
        assert kept.deserves_recording(kept.count(key))
        kept.add(key, f"case {key}", fused=True)
    assert kept.find(0).recording == "case 0"
    assert [kept.deserves_recording(kept.count("new")) for _ in range(4)] == [False, False, False, True]
    kept.add("new", "new", fused=True)
    assert kept.find(0) and kept.find("new") and not kept.find(1)

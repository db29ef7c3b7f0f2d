"""A compiled module's methods, `generate` above all, and `torch.compile` of a parallelized model."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers as hf
from torch import nn

import onemesh as om
from onemesh.tensors import transfers
from tests.compare import assert_same
from tests.compiled import assert_whole
from tests.parallel import models

OPTIONS = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}


def prompt(rows=2, length=4, padded=False):
    ids = models.tokens(rows, length)
    mask = torch.ones_like(ids)
    mask[0, : 2 * padded] = 0
    return {"input_ids": ids, "attention_mask": mask}


def test_generate_is_compiled_and_fetches_only_tokens(make_mesh, monkeypatch):
    model, batch = models.llama().eval(), prompt(padded=True)
    ours = om.parallelize(copy.deepcopy(model), make_mesh((2,), ["tp"]))
    compiled, fetched, fetch = om.compile(ours), [], transfers.fetch
    monkeypatch.setattr(transfers, "fetch", lambda value, then: fetched.append(value) or fetch(value, then))
    with om.profile() as profile:
        found = compiled.generate(**batch, **OPTIONS, return_dict_in_generate=True)
        compiled.generate(**batch, max_new_tokens=3, do_sample=True, top_k=9, top_p=0.9, temperature=0.7)
    assert found.sequences.tolist() == model.generate(**batch, **OPTIONS).tolist()
    assert profile.not_captured == [] and profile.graphs["forward"] >= 8
    assert found.past_key_values.layers[1].keys.local_shapes == [(2, 2, 8, 4), (2, 1, 8, 4)]
    assert fetched and not any(value.spec.dtype.is_floating_point for value in fetched)
    with om.profile() as profile:
        ours.generate(**batch, max_new_tokens=1)
    assert not profile.graphs


@pytest.mark.parametrize("wrap", [lambda model: model, om.compile], ids=["eager", "compiled"])
def test_a_static_cache_lies_on_the_workers(make_mesh, wrap):
    model, batch = models.llama().eval(), prompt(padded=True)
    ours = wrap(om.parallelize(copy.deepcopy(model), make_mesh((2,), ["tp"])))
    cache = hf.StaticCache(model.config, max_cache_len=12)
    with om.profile() as profile:
        found = ours.generate(**batch, **OPTIONS, cache=cache)
    assert found.tolist() == model.generate(**batch, **OPTIONS).tolist()
    assert cache.layers[1].values.local_shapes == [(2, 2, 12, 4), (2, 1, 12, 4)]
    assert profile.not_captured == [] and profile.graphs["forward"] == (5 if wrap is om.compile else 0)


def mistral():
    model = models.llama(6, 2, "Mistral")
    model.config.sliding_window = 6
    return model


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("make", "kinds", "options"),
    [
        (models.gpt2, "tp=2", {}),
        (models.gpt2, "dp=2", {"cache_implementation": "static"}),
        (models.llama, "fsdp=2,tp=2", {}),
        (models.llama, "pp=2", {}),
        (models.llama, "pp=2", {"cache_implementation": "static"}),
        (models.llama, "tp=2", {"num_beams": 2}),
        (models.llama, "tp=2", {"use_cache": False}),
        (models.neox, "tp=3", {}),
        (models.t5, "tp=2", {}),
        (mistral, "tp=2", {}),
        (mistral, "tp=2", {"cache_implementation": "static"}),
    ],
)
def test_prompts_of_many_sizes_give_the_same_tokens(make_mesh, make, kinds, options):
    model = make().eval()
    compiled = om.compile(om.parallelize(copy.deepcopy(model), models.mesh_of(make_mesh, kinds)))
    for rows, length in [(2, 4), (2, 5), (4, 3), (2, 4)]:
        arguments = {**prompt(rows, length, padded=True), **OPTIONS, **options}
        with om.profile() as profile:
            assert compiled.generate(**arguments).tolist() == model.generate(**arguments).tolist()
        assert profile.graphs["forward"]


class Stack(nn.Sequential):
    def forward(self, x, labels=None):
        return super().forward(x)

    def twice(self, x):
        return self(self.forward(x))


def test_a_compiled_module_passes_for_its_class(make_mesh):
    model, x = Stack(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), torch.randn(4, 3)
    ours = om.parallelize(copy.deepcopy(model), make_mesh((2,), ["dp"]))
    compiled = om.compile(ours)
    assert isinstance(compiled, Stack) and len(compiled) == 3 and type(compiled[:2]) is Stack
    assert inspect.signature(compiled.forward) == inspect.signature(model.forward)
    assert hf.utils.find_labels(compiled.__class__) == ["labels"]
    with om.profile() as profile:
        assert_same(compiled.twice(x), model.twice(x))
    assert profile.graphs["forward"] == 2
    # As Accelerate does for mixed precision.
    inner = compiled.forward
    compiled.forward = lambda x: inner(x) + 1
    assert_same([compiled(x), ours(x)], [model(x) + 1] * 2)
    assert_same(pickle.loads(pickle.dumps(om.compile(model)))(x), model(x))


@pytest.mark.parametrize("way", ["module", "fullgraph", "function", "before"])
def test_torch_compile_captures_a_parallelized_model(make_mesh, way):
    model, x = Stack(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)), torch.randn(4, 3)
    ours = copy.deepcopy(model)
    early = torch.compile(ours)
    om.parallelize(ours, make_mesh((2,), ["dp"]))
    compiled = {
        "module": torch.compile(ours),
        "fullgraph": torch.compile(ours, fullgraph=True),
        "function": torch.compile(lambda x: ours(x) * 1),
        "before": early,
    }[way]
    with om.profile() as profile:
        result = compiled(x)
        result.sum().backward()
    assert_whole(profile)
    assert result.placements == (om.Shard(0),)
    model(x).sum().backward()
    models.assert_same_gradients(ours, model)
    assert_same(torch.compile(model, backend="eager")(x), model(x))

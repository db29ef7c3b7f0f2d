"""The automatic `tp` plan for layers that have adapters, wrappers or computed weights."""

import copy

import peft
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, parametrize, prune

import onemesh as om
from onemesh.parallel.tensor.plan import cuts_of
from tests.compare import assert_same
from tests.parallel import models

pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|weight_norm|tie_word|tied)")


class Adapted(nn.Module):
    """Registers its adapter first, as bare matrices for `x @ down @ up`."""

    def __init__(self, layer):
        super().__init__()
        self.down = nn.Parameter(torch.randn(layer.in_features, 2) / 4)
        self.up = nn.Parameter(torch.randn(2, layer.out_features) / 4)
        self.inner = layer

    def forward(self, x):
        return self.inner(x) + x @ self.down @ self.up


class Merged(nn.Module):
    """Takes over its layer's parameters."""

    def __init__(self, layer):
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.a, self.b = nn.Linear(layer.in_features, 2, False), nn.Linear(2, layer.out_features, False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias) + self.b(self.a(x))


class LowRank(nn.Module):
    def __init__(self, outputs, inputs):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.randn(shape) / 4) for shape in ((2, inputs), (outputs, 2)))

    def forward(self, weight):
        return weight + self.b @ self.a


def each_linear(*wrappers):
    def wrap(model):
        for parent in list(model.base_model.modules()):
            for name, layer in list(parent.named_children()):
                if isinstance(layer, nn.Linear):
                    for wrapper in wrappers:
                        layer = wrapper(layer)
                    setattr(parent, name, layer)
        return model

    return wrap


def lora(model, **options):
    options = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def two_adapters(model):
    model = lora(model)
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules="all-linear"))
    return model


def ia3(model):
    return peft.get_peft_model(
        model, peft.IA3Config(target_modules=".*_proj", feedforward_modules=".*down_proj")
    )


WRAPPERS = {
    "lora": lora,
    "wide lora": lambda model: lora(model, r=64),
    "dora": lambda model: lora(model, use_dora=True),
    "two adapters": two_adapters,
    "ia3": ia3,
    "bare matrices": each_linear(Adapted),
    "merged": each_linear(Merged),
    "checkpoint": each_linear(checkpoint_wrapper),
    "checkpointed adapter": each_linear(Adapted, checkpoint_wrapper),
    "parametrized": each_linear(
        lambda x: parametrize.register_parametrization(x, "weight", LowRank(*x.weight.shape))
    ),
    "weight_norm": each_linear(parametrizations.weight_norm),
    "older weight_norm": each_linear(nn.utils.weight_norm),
    "spectral_norm": each_linear(parametrizations.spectral_norm),
    "pruned": each_linear(lambda x: prune.l1_unstructured(x, "weight", 0.5)),
}


def matrix_cuts(model):
    """By a matrix's sum, since a wrapper may give it another name or make it another parameter."""
    cuts = cuts_of(model, 2)
    return {(p.shape, p.sum().item()): cuts.get(id(p)) for p in model.parameters() if p.ndim == 2}


@pytest.mark.parametrize(
    ("family", "wrapper"),
    [
        *(("llama", name) for name in WRAPPERS),
        *((family, "lora") for family in models.MODELS if family != "llama"),
        *((family, name) for family in ("phi3", "bert") for name in ("checkpoint", "older weight_norm")),
    ],
)
def test_base_weights_are_split_as_in_the_bare_model(family, wrapper):
    model = models.MODELS[family][0]()
    bare = matrix_cuts(model)
    wrapped = matrix_cuts(WRAPPERS[wrapper](model))
    assert {key: wrapped[key] for key in bare} == bare


def test_torchs_attention_with_an_adapter():
    model = nn.TransformerEncoderLayer(8, 2, 16)
    bare = matrix_cuts(model)
    wrapped = matrix_cuts(lora(model, target_modules=["self_attn", "linear1", "linear2"]))
    assert {key: wrapped[key] for key in bare} == bare


def step(model, batch):
    with om.profile() as profile:
        loss = model(**batch).loss
        loss.backward()
    return loss, profile


@pytest.mark.parametrize(
    "wrapper",
    [
        "lora",
        *(
            pytest.param(name, marks=pytest.mark.sweep)
            for name in ("bare matrices", "merged", "parametrized", "weight_norm", "ia3", "dora")
        ),
    ],
)
def test_wrapped_layers_add_only_small_moves(wrapper, make_mesh):
    mesh, model = make_mesh((3,), ["tp"]), models.llama().eval()
    ids = models.tokens(4, 16)
    batch = {"input_ids": ids, "labels": ids}
    _, bare = step(om.parallelize(copy.deepcopy(model), mesh), batch)
    model = WRAPPERS[wrapper](model).eval()
    ours = om.parallelize(copy.deepcopy(model), mesh)
    loss, wrapped = step(ours, batch)
    assert_same(loss, step(model, batch)[0], rtol=1e-4, atol=0)
    models.assert_same_gradients(ours, model)
    assert wrapped.bytes_moved < 1.2 * bare.bytes_moved and not wrapped.fallbacks

import copy
import threading

import pytest
import torch
from torch import nn

import onemesh as om
from tests.compare import assert_same
from tests.parallel.models import MODELS, assert_same_gradients, mesh_of


@pytest.mark.parametrize(("name", "kinds"), [("gpt2", "pp=2,dp=2"), ("t5", "pp=3"), ("llama", "pp=2,fsdp=2")])
def test_micro_batches_give_the_whole_batchs_gradients(name, kinds, make_mesh):
    model, batch = MODELS[name][0]().eval(), MODELS[name][1]()
    ours = om.parallelize(copy.deepcopy(model), mesh_of(make_mesh, kinds))
    counts = (batch["labels"][:, name != "t5" :] != -100).sum(1)
    loss = om.pipeline_step(lambda **rows: ours(**rows).loss, microbatches=3, weights=counts, **batch)
    expected = model(**batch).loss
    expected.backward()
    assert_same(loss, expected)
    assert_same_gradients(ours, model)


def layers(make_mesh):
    return om.parallelize(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), make_mesh((3,), ["pp"]))


def test_each_stage_runs_one_forward_then_one_backward(make_mesh):
    model, order = layers(make_mesh), ["", "", ""]

    def note(stage, letter):
        order[stage] += letter

    for stage, layer in enumerate(model):
        layer.register_forward_hook(lambda *_, stage=stage: note(stage, "F"))
        layer.weight.register_hook(lambda _, stage=stage: note(stage, "B"))
    om.pipeline_step(lambda x: model(x).mean(), torch.randn(5, 4), microbatches=5)
    assert order == ["FFFBFBFBBB", "FFBFBFBFBB", "FBFBFBFBFB"]


def test_an_error_in_one_micro_batch_ends_the_others(make_mesh):
    model, threads = layers(make_mesh), threading.active_count()

    def loss(x):
        y = model(x).mean()
        if x[0, 0] == 8:
            raise KeyError("third")
        return y

    with pytest.raises(KeyError, match="third"):
        om.pipeline_step(loss, torch.arange(20.0).view(5, 4), microbatches=5)
    assert threading.active_count() == threads
    with pytest.raises(ValueError, match="one batch size"):
        om.pipeline_step(loss, torch.ones(5, 4), torch.ones(4), microbatches=2)

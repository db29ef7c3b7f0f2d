import copy

import pytest
import torch
import transformers as hf
from torch import nn

import onemesh as om
from tests.compare import assert_same
from tests.compiled import assert_whole
from tests.parallel.models import VOCABULARY, mesh_of


def train(model, batches, evaluate_from, whole=False):
    """The losses, through a changing learning rate and a switch to `eval()`, and then the parameters."""
    torch.manual_seed(5)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    losses = []
    for step, ids in enumerate(batches):
        model.train(step < evaluate_from)
        with om.profile() as profile:
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
        if whole:
            assert_whole(profile)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return losses, [parameter.to_torch() for parameter in model.parameters()]


def check_training(model, mesh, batches, evaluate_from):
    expected = train(om.parallelize(copy.deepcopy(model), mesh), batches, evaluate_from)
    found = train(om.compile(om.parallelize(model, mesh)), batches, evaluate_from, whole=True)
    assert_same(found, expected, rtol=1e-4, atol=1e-5)


def tiny_gpt2():
    sizes = {"n_layer": 2, "n_embd": 12, "n_head": 2, "n_positions": 8, "vocab_size": VOCABULARY}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


@pytest.mark.parametrize(
    ("kinds", "rows", "evaluate_from"),
    [("dp=2", [4, 4, 3, 4], 3), ("fsdp=2,tp=2", [4, 4], 2), ("pp=2,cp=2", [2, 2], 2)],
)
def test_gpt2_trains_as_it_does_uncompiled(make_mesh, kinds, rows, evaluate_from):
    batches = [torch.randint(VOCABULARY, (count, 6)) for count in rows]
    check_training(tiny_gpt2(), mesh_of(make_mesh, kinds), batches, evaluate_from)


@pytest.mark.hub
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kind", ["dp", "fsdp", "tp"])
def test_distilgpt2_trains_as_it_does_uncompiled(make_mesh, kind):
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    batches = [torch.randint(50257, (3 if step == 16 else 4, 32)) for step in range(20)]
    check_training(model, make_mesh((2,), [kind]), batches, evaluate_from=17)


def layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))


def test_a_whole_training_step_equals_plain_torch(make_mesh):
    def losses(model, wrap):
        optimizer = torch.optim.AdamW(model.parameters())

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        for rate in (0.1, 0.05, 0.02):
            optimizer.param_groups[0]["lr"] = rate
            with om.profile() as profile:
                yield step(x).item()
            assert profile.graphs["backward"] == (wrap is om.compile)

    model, x = layers(), torch.randn(5, 8)
    ours = om.parallelize(copy.deepcopy(model), make_mesh((2,), ["fsdp"]))
    assert_same(list(losses(ours, om.compile)), list(losses(model, lambda step: step)), rtol=1e-4, atol=0)


def test_fsdp_keeps_no_gathered_parameters_between_the_passes(make_mesh):
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(4)))
    compiled = om.compile(om.parallelize(model, make_mesh((2,), ["fsdp"])))
    before = om.workers()[0].memory_bytes
    result = compiled(torch.randn(2, 128))
    assert om.workers()[0].memory_bytes - before < 128 * 128 * 4
    result.sum().backward()
    assert all(p.grad.placements == (om.Shard(0),) for p in model.parameters())


def test_micro_batches_of_a_compiled_model(make_mesh):
    model, x = layers(), torch.randn(6, 8)
    ours = om.compile(om.parallelize(copy.deepcopy(model), make_mesh((2,), ["pp"])))
    om.pipeline_step(lambda x: ours(x).square().mean(), x, microbatches=3)
    model(x).square().mean().backward()
    assert_same([p.grad for p in ours.parameters()], [p.grad for p in model.parameters()])


def test_backward_refuses_a_sharded_parameter_that_has_been_replaced(make_mesh):
    model = om.parallelize(layers(), make_mesh((2,), ["fsdp"]))
    loss = om.compile(model)(torch.randn(4, 8)).sum()
    model.double()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

import copy

import pytest
import torch
from torch import nn

import onemesh as om
from tests.compare import assert_same
from tests.parallel.models import MODELS, assert_same_gradients, check_step, gpt2, mesh_of, text_batch, tokens

KINDS = ["dp=3", "fsdp=2", "tp=2", "cp=2", "pp=2"]
PAIRS = [f"{a[:-1]}2,{b[:-1]}2" for i, a in enumerate(KINDS) for b in KINDS[i + 1 :]]
MAIN = ["gpt2", "llama", "t5", "vit"]
CASES = [
    *((name, kinds) for name in MAIN for kinds in KINDS),
    *((MAIN[(i + turn) % 4], kinds) for i, kinds in enumerate(PAIRS) for turn in (0, 2)),
    *((name, "dp=2,tp=2") for name in MODELS if name not in MAIN),
    ("llama", "tp=4"),
    ("gpt2", "dp=1,tp=1"),
    ("gpt2", "pp=2,dp=2,tp=2"),
]


@pytest.mark.parametrize(("name", "kinds"), CASES)
def test_loss_and_gradients_match_one_process(name, kinds, make_mesh):
    build, batch = MODELS[name]
    _, profile = check_step(build(), batch(), mesh_of(make_mesh, kinds))
    assert profile.fallbacks == []


@pytest.mark.parametrize("kinds", ["dp=3", "fsdp=2", "tp=2", "cp=2", "pp=2", "dp=2,tp=2"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_greedy_generation_gives_the_same_tokens(name, kinds, make_mesh):
    model, prompt = MODELS[name][0]().eval(), tokens(2, 4)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)  # or every token repeats the last
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 4, "do_sample": False}
    expected = model.generate(prompt, **options)
    om.parallelize(model, mesh_of(make_mesh, kinds))
    assert model.generate(prompt, **options).tolist() == expected.tolist()


def train(model, batches, **options):
    """With accumulation, clipping and a schedule."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, **options)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    losses = []
    for step, batch in enumerate(batches):
        losses.append(model(**batch).loss)
        losses[-1].backward()
        if step % 2:
            losses.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad(set_to_none=step > 1)
    return losses


@pytest.mark.parametrize(
    ("kinds", "options"), [("dp=3", {}), ("fsdp=2,tp=2", {"fused": True}), ("pp=2,dp=2", {"foreach": True})]
)
def test_training_follows_one_process(kinds, options, make_mesh):
    model, batches = gpt2().eval(), [text_batch() for _ in range(6)]
    ours = om.parallelize(copy.deepcopy(model), mesh_of(make_mesh, kinds))
    with om.strict():
        losses = train(ours, batches, **options)
    assert_same(losses, train(model, batches, **options), rtol=1e-4, atol=0)


def test_dropout_does_not_depend_on_the_mesh(make_mesh):
    model, batch, losses = gpt2(), text_batch(), []
    for kinds in ("dp=1", "dp=3", "tp=2,cp=2", "pp=2"):
        ours = om.parallelize(copy.deepcopy(model), mesh_of(make_mesh, kinds))
        torch.manual_seed(1)
        losses.append(ours(**batch).loss.item())
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-5)
    assert losses[0] != pytest.approx(model.eval()(**batch).loss.item(), rel=1e-5)


def mlp(width=64, layers=4):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)))


def step(model, optimizer, width=64):
    model(torch.randn(8, width)).square().mean().backward()
    optimizer.step()


def test_dp_reduces_each_gradient_once_and_shares_the_update(make_mesh):
    model = om.parallelize(mlp(), make_mesh((2,), ["dp"]))
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer)
    optimizer.zero_grad()
    with om.profile() as profile:
        step(model, optimizer)
    size = sum(4 * p.numel() for p in model.parameters())
    assert 2 * size <= profile.bytes_moved <= 2 * size + 64
    weight = model[0][0].weight
    assert weight.placements == (om.Replicate(),)
    assert optimizer.state[weight]["exp_avg"].local_shapes == [(32, 64)] * 2


def test_fsdp_holds_a_share_and_frees_each_layer(make_mesh):
    mesh = make_mesh((4,), ["fsdp"])
    before = [worker.memory_bytes for worker in om.workers()[:4]]
    model = om.parallelize(mlp(256, 16), mesh)
    size = sum(4 * p.numel() for p in model.parameters())
    with om.profile() as profile:
        loss = model(torch.randn(8, 256)).sum()
    assert all(row.peak_memory_bytes - old < 0.5 * size for row, old in zip(profile.workers, before))
    del loss
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer, 256)
    assert all(worker.memory_bytes - old <= 0.3 * 4 * size for worker, old in zip(om.workers(), before))


def test_explicit_placements_override_the_plan(make_mesh):
    whole, rows = om.Replicate(), om.Shard(0)
    placements = {
        "*.c_attn.weight": [whole, om.Shard(1)],
        "*.c_fc.*": [whole, whole],
        "*.wpe.*": [rows, om.Shard(1)],
    }
    ours, profile = check_step(gpt2(), text_batch(), make_mesh((2, 2), ["dp", "tp"]), placements)
    assert ours.transformer.h[1].attn.c_attn.weight.placements == (whole, om.Shard(1))
    assert ours.transformer.h[0].mlp.c_fc.bias.placements == (whole, whole)
    assert ours.transformer.wpe.weight.placements == (rows, om.Shard(1))
    assert profile.fallbacks == []


def test_an_existing_optimizer_a_new_dtype_a_copy_and_another_mesh(make_mesh):
    theirs, x = mlp(), torch.randn(5, 64, dtype=torch.float64)
    ours = copy.deepcopy(theirs)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (ours, theirs)]
    old_graph = ours(x.float())
    om.parallelize(ours, make_mesh((2,), ["fsdp"])).double()
    theirs.double()
    for mesh in (None, make_mesh((3,), ["tp"])):
        if mesh:
            om.parallelize(ours, mesh)
        for model, optimizer in zip((ours, theirs), optimizers):
            model(x).sum().backward()
            optimizer.step()
        assert_same([ours(x), copy.deepcopy(ours)(x)], [theirs(x)] * 2)
    assert old_graph.shape == (5, 64)


@pytest.mark.parametrize("kinds", ["fsdp=2,tp=2", "pp=2"])
def test_checkpointing_frozen_parameters_and_autocast(kinds, make_mesh):
    model, batch = gpt2(), text_batch()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    model.gradient_checkpointing_enable()
    model.transformer.wpe.requires_grad_(False)
    ours = om.parallelize(copy.deepcopy(model), mesh_of(make_mesh, kinds))
    with om.autocast(torch.bfloat16):
        results = [m(**batch, use_cache=False) for m in (ours, model)]
    for result in results:
        result.loss.backward()
    assert results[0].logits.dtype == torch.bfloat16
    assert_same(results[0].loss, results[1].loss, rtol=1e-2, atol=0)
    assert_same_gradients(ours, model, tolerance=3e-2)


def test_bad_arguments_leave_the_model_as_it_was(make_mesh):
    model = mlp(layers=2)
    for mesh, placements, message in [
        (make_mesh((2,), ["data"]), None, "name each dimension"),
        (make_mesh((2,), ["tp"]), {"*.wieght": [om.Shard(0)]}, "matches no parameter"),
        (make_mesh((2,), ["tp"]), {"*": [om.Shard(1)]}, "For 0.0.bias"),
        (make_mesh((3,), ["pp"]), None, "only 2 layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            om.parallelize(model, mesh, placements)
    assert all(type(p) is nn.Parameter for p in model.parameters())


def test_inputs_are_still_split_after_an_interrupted_call(make_mesh):
    model = om.parallelize(mlp(), make_mesh((2,), ["dp"]))

    def interrupt(*args):
        raise KeyboardInterrupt

    with model[2].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(torch.ones(4, 64))
    assert model(torch.ones(4, 64)).placements == (om.Shard(0),)
    assert torch.zeros_like(model[0][0].weight.detach()).placements == (om.Shard(0),)

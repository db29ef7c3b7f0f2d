import collections
import copy
import dataclasses
import json
import re
import sys
import threading
import types

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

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


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_under_dp_gradients_are_reduced_once_for_all_micro_batches(dtype, make_mesh):
    model, batch = MODELS["gpt2"][0]().eval(), MODELS["gpt2"][1]()["input_ids"].repeat(3, 1)
    ours = om.parallelize(copy.deepcopy(model), make_mesh((2,), ["dp"]))

    def loss(model, rows):
        with om.autocast(dtype or torch.bfloat16, enabled=bool(dtype)):
            return model(rows).logits.float().square().sum() / len(rows)

    loss(ours, batch)  # This gathers the weights.
    with om.profile() as profile:
        om.pipeline_step(lambda rows: loss(ours, rows), batch, microbatches=3)
    loss(model, batch).backward()
    assert_same_gradients(ours, model, tolerance=2e-2 if dtype else 1e-4)
    assert profile.collectives["reduce_scatter"] == len(list(model.parameters()))
    assert profile.bytes_moved < 1.01 * sum(p.nbytes for p in model.parameters())


def test_a_large_activation_goes_to_the_next_stage_in_shares(make_mesh):
    model, x = layers(2), torch.randn(1 << 16, 4)
    ours = om.parallelize(copy.deepcopy(model), make_mesh((2, 2), ["pp", "tp"]), {"*": [om.Replicate()] * 2})
    with om.profile() as profile:
        ours(x).square().mean().backward()
    model(x).square().mean().backward()
    assert_same_gradients(ours, model)
    assert (
        dict(profile.collectives) == {"exchange": 2, "all_gather": 2} and profile.bytes_moved == 4 * x.nbytes
    )


def test_the_bias_of_a_tied_layer_is_on_its_weights_stage():
    plan = om.parallel_plan(MODELS["bert"][0](), om.DeviceMesh("cpu", [0, 1], ["pp"]))
    names = ("decoder.weight", "decoder.bias", "transform.dense.bias")
    assert [plan.homes[f"cls.predictions.{name}"].stage for name in names] == [0, 0, 1]


def layers(count=3):
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(count)))


def passes(step, tmp_path):
    """For each worker, its forward and backward passes through a `tanh`, in their order."""
    with om.profile() as profile:
        step()
    profile.export_chrome_trace(tmp_path / "trace.json")
    letters = {"aten.tanh.default": "F", "aten.tanh_backward.default": "B"}
    order = collections.defaultdict(str)
    for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]:
        if not event.get("tid"):
            order[event["pid"]] += letters.get(
                event["name"], "-" if event.get("cat") == "communication" and "wait" in event["name"] else " "
            )
    # An op that waits for its operand shows before the wait and after it.
    order = {worker: re.sub(r"[FB]?-| ", "", own) for worker, own in order.items()}
    return [order[worker] for worker in sorted(order) if order[worker]], str(profile)


ONE_F_ONE_B = ["FFFBFBFBBB", "FFBFBFBFBB", "FBFBFBFBFB"]


@pytest.mark.parametrize("way", ["plain", "batch norm", "settings", "compiled model", "compiled loss"])
def test_each_stage_runs_one_forward_then_one_backward(way, make_mesh, tmp_path):
    model = layers()
    if way == "batch norm":
        model = nn.Sequential(*(layer.insert(1, nn.BatchNorm1d(4, affine=False)) for layer in model))
    reference, x = copy.deepcopy(model), torch.randn(15, 4)
    om.parallelize(model, make_mesh((3,), ["pp"]))
    run = om.compile(model) if way == "compiled model" else model

    def loss(rows):
        if way != "settings":
            return run(rows).mean()
        with sdpa_kernel(SDPBackend.MATH):
            return run(rows).mean()

    loss = om.compile(loss) if way == "compiled loss" else loss
    for _ in range(2):  # The second step adds to gradients that were there before it.
        order, text = passes(lambda: om.pipeline_step(loss, x, microbatches=5), tmp_path)
        assert order == ONE_F_ONE_B
        assert "drained" not in text
        looped(lambda rows: reference(rows).mean(), x, 5)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("kind", ["dp", "fsdp", "tp"])
def test_stages_of_several_workers_keep_that_order(kind, make_mesh, tmp_path):
    model, x = om.parallelize(layers(2), make_mesh((2, 2), ["pp", kind])), torch.randn(12, 4)
    for _ in range(2):
        order, _ = passes(lambda: om.pipeline_step(lambda x: model(x).mean(), x, microbatches=4), tmp_path)
        assert order == ["FFBFBFBB"] * 2 + ["FBFBFBFB"] * 2


def test_a_tied_output_layer_keeps_the_stages_busy(make_mesh, tmp_path):
    model = nn.Sequential(nn.Embedding(2, 4), *layers(2), nn.Linear(4, 2, bias=False))
    model[-1].weight = model[0].weight
    om.parallelize(model, make_mesh((2,), ["pp"]))
    ids = torch.randint(2, (5, 2))
    order, _ = passes(lambda: om.pipeline_step(lambda x: model(x).mean(), ids, microbatches=5), tmp_path)
    # The first stage runs the output layer too, so one more micro-batch is under way.
    assert order == ["FFFBFBFBBB", "FFBFBFBFBB"]


def looped(loss_fn, x, count):
    losses = []
    for i in range(count):
        rows = x[len(x) * i // count : len(x) * (i + 1) // count]
        loss = loss_fn(rows) * (len(rows) / len(x))
        loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def checkpointed_dropout(model):
    def loss(x):
        for layer in model:
            x = checkpoint(nn.Sequential(layer, nn.Dropout(0.3)), x, use_reentrant=False)
        return x.square().mean()

    return loss


def a_teacher_with_other_weights(model):
    def loss(x):
        with torch.no_grad():
            halved = {name: p / 2 for name, p in model.named_parameters()}
            target = torch.func.functional_call(model, halved, (x,))
        return (model(x) - target).square().mean()

    return loss


def features_of_the_last_micro_batch(model):
    seen = []
    model[-1].register_forward_hook(lambda module, args, out: seen.append(out.detach()))
    return lambda x: model(x + (seen[-1].mean() if seen else 0)).square().mean()


def writes_to_parameters(model):
    def loss(x):
        for layer in model:
            layer[0].weight.data[0].mul_(0.5)
        return model(x).square().mean()

    return loss


def writes_to_what_an_older_view_shows(model):
    scale = torch.ones_like(model[0][0].bias)
    view = scale[None]

    def loss(x):
        scale.data.add_(1)
        return model(model[0](x) * view).square().mean()

    return loss


def reads_of_gradients(model):
    def loss(x):
        gradient = model[0][0].bias.grad
        return model(x if gradient is None else x + gradient.sum()).square().mean()

    return loss


def reads_of_values(model):
    def loss(x):
        y = model(x)
        return y[y > y.mean().item()].sum()

    return loss


def a_compiled_write(model):
    scale = torch.ones_like(model[0][0].bias)
    bump = om.compile(lambda scale: scale.mul_(2).sum())
    return lambda x: bump(scale.data) * 0 + model(model[0](x) * scale).square().mean()


def another_thread(model):
    total = torch.zeros_like(model[-1][0].bias)

    def loss(x):
        y = model(x)
        thread = threading.Thread(target=lambda: total.add_(y.detach().sum(0)).tolist())
        thread.start()
        thread.join()
        return (y * total).mean()

    return loss


HABITS = [
    checkpointed_dropout,
    a_teacher_with_other_weights,
    features_of_the_last_micro_batch,
    writes_to_parameters,
    writes_to_what_an_older_view_shows,
    reads_of_gradients,
    reads_of_values,
    a_compiled_write,
    another_thread,
]
OTHER_MESHES = [
    pytest.param(kinds, marks=pytest.mark.sweep)
    for kinds in ("pp=2,fsdp=2", "pp=2,dp=2", "pp=2,tp=2", "dp=2")
]


@pytest.mark.parametrize("kinds", ["pp=3", *OTHER_MESHES])
@pytest.mark.parametrize("habit", HABITS)
def test_a_step_is_bit_for_bit_a_loop(habit, kinds, make_mesh):
    original, x, results = layers(), torch.randn(11, 4), []
    for step in (looped, lambda loss, x, count: om.pipeline_step(loss, x, microbatches=count)):
        model = om.parallelize(copy.deepcopy(original), mesh_of(make_mesh, kinds))
        torch.manual_seed(1)
        loss = habit(model)
        losses = [step(loss, x, 5) for _ in range(2)]
        results.append([losses, [(p.to_torch(), p.grad.to_torch()) for p in model.parameters()]])
    # Under `dp`, a step adds up a worker's own gradients before it reduces them, and a first loop does not.
    rounding = 1e-6 if "dp" in mesh_of(make_mesh, kinds).mesh_dim_names else 0
    assert_same(
        results[1], [[loss.to_torch() for loss in results[0][0]], results[0][1]], rtol=0, atol=rounding
    )


def test_gathered_parameters_follow_the_writes_of_each_micro_batch(make_mesh):
    test_a_step_is_bit_for_bit_a_loop(writes_to_parameters, "pp=2,fsdp=2", make_mesh)


def test_the_profile_names_the_line_that_drains_the_pipeline(make_mesh, tmp_path):
    model, lines = om.parallelize(layers(), make_mesh((3,), ["pp"])), set()

    def loss(x):
        y = model(x).mean()
        lines.add((y.item(), sys._getframe().f_lineno)[1])
        return y

    _, text = passes(lambda: om.pipeline_step(loss, torch.randn(5, 4), microbatches=5), tmp_path)
    assert f"pipeline drained by reading a value at {__file__}:{lines.pop()} (5x)" in text


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_leaves_what_a_loop_would(error, make_mesh, tmp_path):
    reference, x = layers(), torch.arange(20.0).view(5, 4) / 8
    model = om.parallelize(copy.deepcopy(reference), make_mesh((3,), ["pp"]))
    threads = threading.active_count()

    def loss(model, x):
        y = model(x).mean()
        if x[0, 0] == 1:
            raise error("third")
        return y

    with pytest.raises(error, match="third"):
        om.pipeline_step(lambda x: loss(model, x), x, microbatches=5)
    with pytest.raises(error, match="third"):
        looped(lambda x: loss(reference, x), x, 5)
    assert threading.active_count() == threads
    assert_same_gradients(model, reference)
    order, _ = passes(lambda: om.pipeline_step(lambda x: model(x).mean(), x, microbatches=5), tmp_path)
    assert order == ONE_F_ONE_B
    with pytest.raises(ValueError, match="one batch size"):
        om.pipeline_step(loss, torch.ones(5, 4), torch.ones(4), microbatches=2)


@pytest.mark.parametrize("distributed", [False, True])
def test_inputs_that_an_encoder_made(distributed, make_mesh):
    reference, mesh = layers(2), make_mesh((2,), ["pp"])
    model, prompt = om.parallelize(copy.deepcopy(reference), mesh), torch.randn(5, 4)
    ours = om.distribute_tensor(prompt, mesh, [om.Shard(0)]) if distributed else prompt.clone()
    calls = []

    def inputs(prompt):
        x = prompt.requires_grad_().tanh() * 2
        x.register_hook(lambda _: calls.append(None))
        return x, x.sin(), prompt.exp().mean(), prompt.cos()

    def loss(model):
        return lambda x, y, scale, unused: (model(y.relu_() + x) * scale).square().mean()

    got = om.pipeline_step(loss(model), *inputs(ours), microbatches=3)
    assert len(calls) == 1
    expected = loss(reference)(*inputs(prompt))
    expected.backward()
    assert_same((got, ours.grad), (expected, prompt.grad))
    assert_same_gradients(model, reference)


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    name: str = "rows"


class Attributes(dict):
    __getattr__ = dict.__getitem__


class OwnAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


Named = collections.namedtuple("Named", "x")
CONTAINERS = {
    "namedtuple": (Named, lambda batch: batch.x),
    "dataclass": (Record, lambda batch: batch.x),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda batch: batch.x),
    "ordered": (lambda x: collections.OrderedDict(x=x), lambda batch: batch["x"]),
    "default": (lambda x: collections.defaultdict(list, x=[Record(x)]), lambda batch: batch["x"][0].x),
    "attributes": (lambda x: Attributes(x=x), lambda batch: batch.x),
    "own attributes": (lambda x: OwnAttributes(x=x), lambda batch: batch.x + 0 * batch["x"]),
    "read-only": (lambda x: types.MappingProxyType({"x": x}), lambda batch: batch["x"]),
    "deque": (lambda x: collections.deque([x]), lambda batch: batch[0]),
    "encoding": (lambda x: hf.BatchEncoding({"x": x}), lambda batch: batch.x),
    "output": (lambda x: hf.modeling_outputs.CausalLMOutput(logits=x), lambda b: b.logits + 0 * b["logits"]),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_batch_is_cut_in_any_container(name):
    (make, read), x, seen = CONTAINERS[name], torch.randn(5, 4), []
    batch, weight = make(x), torch.ones(4, requires_grad=True)

    def loss(rows, log):
        assert type(rows) is type(batch)
        log.append(read(rows))
        return (read(rows) * weight).mean()

    om.pipeline_step(loss, batch, log=seen, microbatches=2)
    assert_same([seen, read(batch)], [[x[:2], x[2:]], x])

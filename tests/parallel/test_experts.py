"""Mixtures of experts under `ep`, against one process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onemesh as om
from onemesh.parallel.expert.mixtures import listed_experts, stacked_experts
from onemesh.runtime.controller.pool import Pool
from tests.compare import assert_same
from tests.parallel.mixtures import MIXTURES, Handwritten, mixtral
from tests.parallel.models import MODELS, assert_same_gradients, check_step, mesh_of, text_batch, tokens

MESHES = ["ep=4", "dp=2,ep=2", "ep=2,tp=2", "ep=2,cp=2", "pp=2,ep=2", "ep=2,fsdp=2"]
QUICK = {*zip(MIXTURES, MESHES[2:] + MESHES[:2]), ("qwen", "ep=4"), ("mixtral", "dp=2,ep=2")}


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        pytest.param(name, kinds, marks=() if (name, kinds) in QUICK else pytest.mark.sweep)
        for name in MIXTURES
        for kinds in MESHES
    ],
)
def test_losses_gradients_and_tokens_match_one_process(make_mesh, name, kinds):
    model, batch = MIXTURES[name](), text_batch()
    ours, profile = check_step(model, batch, mesh_of(make_mesh, kinds))
    assert profile.fallbacks == []
    with torch.no_grad():
        found, expected = ours(**batch), model(**batch)
    assert_same(getattr(found, "aux_loss", None), getattr(expected, "aux_loss", None))
    assert_same(found.logits.argmax(-1), expected.logits.argmax(-1))
    if hasattr(model, "generate"):
        options = {"max_new_tokens": 3, "do_sample": False, "output_router_logits": False}
        prompt = batch["input_ids"][:1]
        assert ours.generate(prompt, **options).tolist() == model.generate(prompt, **options).tolist()


@pytest.mark.parametrize(
    "build", [lambda: mixtral(6, num_experts_per_tok=1), lambda: Handwritten(style="mask")]
)
def test_all_tokens_go_to_the_same_experts(make_mesh, build):
    model = build()
    favoured = torch.tensor([0.0, 0, 0, 0, 50, 40])
    for name, module in model.named_modules():
        if name.endswith("router"):
            module.bias.data = favoured.clone()
        elif name.endswith("mlp.gate"):
            module.register_forward_hook(lambda _, __, out: (*out[:2], torch.full_like(out[2], 4)))
    ids = tokens(rows=3)
    check_step(model, {"input_ids": ids, "labels": ids}, mesh_of(make_mesh, "ep=4"))


def experts_of(model):
    return [p for name, p in model.named_parameters() if ".experts." in name]


@pytest.mark.parametrize(
    "build", [lambda n: mixtral(8, intermediate_size=n), lambda n: Handwritten(8, inside=n)]
)
def test_each_worker_holds_its_own_experts_and_they_never_move(make_mesh, build):
    mesh, batch, moved = mesh_of(make_mesh, "ep=4"), text_batch(), []
    for inside in (512, 1024):
        model = om.parallelize(build(inside), mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            with om.profile() as profile:
                model(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        moved.append(profile.bytes_moved)
    held, total = dict.fromkeys(mesh.workers, 0), sum(p.nbytes for p in experts_of(model))
    for p in experts_of(model):
        for worker, shape in zip(p.device_mesh.workers, p.local_shapes):
            held[worker] += shape.numel() * p.itemsize
    assert max(held.values()) <= 0.27 * total
    assert moved[1] - moved[0] < 0.15 * total


def test_tp_splits_stacked_experts(make_mesh):
    plan = om.parallel_plan(mixtral(), mesh_of(make_mesh, "ep=2,tp=2"))
    homes = [home for name, home in plan.homes.items() if "layers.0.mlp.experts" in name]
    assert [home.used.largest_shape for home in homes] == [(2, 24, 16), (2, 16, 12)]


@pytest.mark.parametrize(("name", "most"), [("mixtral", 0), ("list", 2), ("masks", 2)])
def test_the_controller_waits_at_most_once_for_a_list_and_never_for_a_stack(
    make_mesh, monkeypatch, name, most
):
    model, batch, requests = om.parallelize(MIXTURES[name](), mesh_of(make_mesh, "ep=2")), text_batch(), []
    usual = Pool.request
    monkeypatch.setattr(Pool, "request", lambda *args: requests.append(args) or usual(*args))
    model(**batch).loss.backward()
    assert len(requests) <= most


def test_the_experts_of_a_list_run_side_by_side():
    """No worker's first expert comes after it has added up another worker's result."""
    model = om.parallelize(Handwritten(4), om.init_device_mesh("cpu", (2,), ["ep"]))
    with om.profile() as profile:
        model.layers[0](torch.randn(4, 7, 16))
    names = [event.name for event in profile._events[1]]
    last_expert = max(place for place, name in enumerate(names) if "gelu" in name)
    assert last_expert < names.index("aten.index_add_.default")


def test_a_whole_step_of_stacked_experts_compiles(make_mesh):
    def stepper(model, compile):
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)

        @compile
        def step(ids):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return step

    model = mixtral(num_hidden_layers=1)
    ours = om.parallelize(copy.deepcopy(model), mesh_of(make_mesh, "ep=2"))
    steps = stepper(ours, om.compile), stepper(model, lambda step: step)
    for _ in range(3):
        ids = tokens()
        with om.profile() as profile:
            found = steps[0](ids)
        assert_same(found, steps[1](ids))
    assert (profile.not_captured, profile.commands) == ([], 1)


@pytest.mark.parametrize("name", ["mixtral", "list"])
def test_a_run_saved_under_ep_resumes_under_fsdp(make_mesh, tmp_path, name):
    def state_of(model):
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), eps=1e-3)}

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](**batch).loss.backward()
        nn.utils.clip_grad_norm_(state["model"].parameters(), 1.0)
        state["optimizer"].step()

    plain, batch = state_of(MIXTURES[name]()), text_batch()
    before = state_of(om.parallelize(copy.deepcopy(plain["model"]), mesh_of(make_mesh, "ep=2")))
    after = state_of(om.parallelize(MIXTURES[name](), mesh_of(make_mesh, "fsdp=3")))
    step(before)
    om.save(before, tmp_path / "run")
    om.load(after, tmp_path / "run")
    for state in (after, plain, plain):
        step(state)
    assert_same_gradients(after["model"], plain["model"])
    assert_same(list(after["model"].parameters()), list(plain["model"].parameters()), atol=1e-4, rtol=1e-4)


def test_models_without_experts_have_none():
    for build, _ in MODELS.values():
        model = build()
        assert not listed_experts(model) and not list(stacked_experts(model))


@pytest.mark.parametrize("kinds", ["ep=3", "dp=2,ep=2"])
def test_rows_by_index_with_repeats_and_empty_pieces(make_mesh, kinds):
    def program(x, index, rows):
        taken = x[index]
        put = x.clone()
        put[index] = rows
        added = x.index_add(0, index % len(x), rows, alpha=0.5)
        return (
            taken,
            put,
            added,
            x.index_put([index], rows, accumulate=True),
            x.t().index_select(1, index.abs()),
        )

    mesh = mesh_of(make_mesh, kinds)
    for length, index in ((2, [1, -1, 0, 1, 1]), (7, [6, 0]), (5, [3, 3, 4, -4, 0, 2, 3, 1, 0, 0])):
        plain = torch.randn(length, 3), torch.tensor(index), torch.randn(len(index), 3)
        ours = [om.distribute_tensor(x, mesh, [om.Shard(0)] * mesh.ndim) for x in plain]
        assert_same(program(*ours), program(*plain))
    with pytest.raises(om.WorkerError, match="index 9 is out of bounds"):
        ours[0][torch.tensor([0, 9])].tolist()


def test_rows_that_are_in_no_group_give_zeros_and_no_gradient(make_mesh):
    mesh, ends = mesh_of(make_mesh, "ep=3"), torch.tensor([0, 5], dtype=torch.int32)
    a, b = torch.randn(8, 4, requires_grad=True), torch.randn(2, 4, 4, requires_grad=True)
    ours = [om.distribute_tensor(x.detach(), mesh, [om.Shard(0)]).requires_grad_() for x in (a, b)]
    found, expected = F.grouped_mm(*ours, offs=ends), F.pad(a[:5] @ b[1], (0, 0, 0, 3))
    for result in (found, expected):
        result.square().sum().backward()
    assert_same([found, *(x.grad for x in ours)], [expected, a.grad, b.grad])

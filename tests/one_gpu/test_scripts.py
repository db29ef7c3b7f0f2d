"""What a script that was written for one GPU does with devices."""

import copy

import pytest
import torch
from torch import nn

import onemesh as om
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.protocol.commands import Run, Upload
from tests.compare import assert_same
from tests.compiled import assert_whole, split
from tests.parallel import models


def network(layers=2):
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh()) for _ in range(layers)))


MOVES = {
    "to": lambda x: x.to("cuda"),
    "another card": lambda x: x.to(torch.device("cuda", torch.cuda.device_count() - 1), non_blocking=True),
    "an index": lambda x: x.to(0),
    "a keyword": lambda x: x.to(device="cuda:0", dtype=torch.float32),
    "like a tensor": lambda x: x.to(torch.ones(1, device="cuda")),
    "cuda": lambda x: x.cuda(),
    "cuda with an index": lambda x: x.cuda(0, non_blocking=True),
}


@pytest.mark.parametrize("move", MOVES)
def test_moving_to_cuda_leaves_things_where_they_are(move, make_mesh):
    mesh = make_mesh((2,), ["fsdp"])
    x, model = split(torch.randn(4, 6), mesh), om.parallelize(network(), mesh)
    assert MOVES[move](x) is x and x.device == torch.device("cpu")
    before = [(id(p), p.placements) for p in model.parameters()]
    if move != "cuda with an index":
        MOVES[move](model)
    assert [(id(p), p.placements) for p in model.parameters()] == before


def test_a_copy_or_a_cast_for_cuda_stays_on_the_mesh(mesh):
    plain = torch.randn(4, 6)
    x = split(plain, mesh).requires_grad_()
    results = [
        x.to("cuda", torch.float64),
        x.to("cuda", copy=True),
        x.to("cuda", torch.float32, False, True),
        x.type_as(torch.ones(1, dtype=torch.float64, device="cuda")),
        torch.ones_like(x, device="cuda") * x,
        x.new_zeros(4, 6, device="cuda") + x,
    ]
    assert all(isinstance(y, om.Tensor) and y is not x and y.placements == x.placements for y in results)
    sum(y.sum() for y in results).backward()
    assert_same([y.float() for y in results], [plain] * 6)
    assert_same(x.grad, torch.full_like(plain, 6))


def test_a_tensor_on_a_cpu_mesh_still_moves_to_a_card(device_type):
    x = split(torch.arange(4.0), om.init_device_mesh("cpu", (2,)))
    for moved in (x.to("cuda"), x.cuda()):
        assert type(moved) is torch.Tensor and moved.is_cuda and moved.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("compiled", [False, True])
def test_plain_cuda_tensors_mix_in_and_get_their_gradients_there(compiled, make_mesh):
    theirs = network().cuda()
    ours = om.parallelize(copy.deepcopy(theirs), make_mesh((2,), ["dp"]))

    def outcome(model, wrap=lambda f: f):
        torch.manual_seed(1)
        x, scale, target = (torch.randn(shape).cuda().requires_grad_() for shape in ((5, 6), (), (5, 6)))
        total = torch.zeros((), device="cuda")
        loss = wrap(lambda x, scale, target: (model(x) * scale - target).square().mean())(
            x * 2, scale, target
        )
        loss.backward()
        total += loss.detach()
        return total, x.grad, scale.grad, target.grad

    with om.profile() as profile:
        found = outcome(ours, om.compile if compiled else lambda f: f)
    assert_same(found, outcome(theirs))
    if compiled:
        assert_whole(profile)


def test_in_place_ops_take_numbers(mesh):
    def outcome(x):
        y = x * 1
        y += 1
        y.mul_(2).div_(4).sub_(1, alpha=3).remainder_(5).multiply_(2).true_divide_(3).pow_(2)
        y.sum().backward()
        return y.cpu(), x.grad.cpu()

    plain = torch.arange(24.0).view(4, 6)
    ours = split(plain, mesh).requires_grad_()
    assert_same(outcome(ours), outcome(plain.cuda().requires_grad_()))


def test_a_plain_cuda_tensor_can_be_written_to(mesh):
    plain, index = torch.randn(4, 6), torch.tensor([5, 0, 2, 3]).cuda()

    def outcome(x):
        table = torch.ones(6, 6, device="cuda")
        table[index] = x
        table[:4].mul_(x)
        total = torch.zeros((), device="cuda")
        total += (x * x).sum()
        (total + table.sum()).backward()
        return table.cpu(), x.grad.cpu()

    assert_same(outcome(split(plain, mesh).requires_grad_()), outcome(plain.cuda().requires_grad_()))


def test_a_gradient_penalty_whose_gradients_are_given_on_cuda(make_mesh):
    theirs, points = network().cuda(), torch.randn(4, 6).cuda().requires_grad_()
    ours = om.parallelize(copy.deepcopy(theirs), make_mesh((2,), ["dp"]))
    for model in (ours, theirs):
        [slope] = torch.autograd.grad(
            model(points), points, torch.ones(4, 6, device="cuda"), create_graph=True
        )
        (slope.norm(dim=1) - 1).square().mean().backward()
    models.assert_same_gradients(ours, theirs.cpu())


@pytest.mark.filterwarnings("ignore:You are calling .generate")
@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize("kind", ["tp", "pp"])
def test_a_model_takes_its_masks_on_cuda_and_generates(kind, name, make_mesh):
    build, make_batch = models.MODELS[name]
    theirs, batch = build().eval().cuda(), {key: value.cuda() for key, value in make_batch().items()}
    ours = om.parallelize(copy.deepcopy(theirs), make_mesh((2,), [kind])).cuda()
    assert_same(ours(**batch).loss, theirs(**batch).loss.cpu())
    del batch["labels"]
    found, expected = (model.generate(**batch, max_new_tokens=3, do_sample=False) for model in (ours, theirs))
    assert found.tolist() == expected.tolist()


def test_cuda_as_the_default_device(make_mesh):
    with torch.device("cuda"):
        theirs, x = network(), torch.randn(4, 6)
        ours = om.parallelize(copy.deepcopy(theirs), make_mesh((2,), ["fsdp"]))
        for model in (ours, theirs):
            optimizer = torch.optim.AdamW(model.parameters())
            nn.functional.dropout(model(x), 0.0).mul(torch.arange(6)).sum().backward()
            optimizer.step()
        assert_same(ours(x), theirs(x).cpu(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("fused", [None, True])
def test_a_grad_scaler_skips_and_scales_as_on_one_card(fused, make_mesh):
    theirs = network().cuda()
    ours = om.parallelize(copy.deepcopy(theirs), make_mesh((2,), ["dp"]))
    batches = torch.randn(5, 4, 6).cuda()
    batches[2, 0, 0] = torch.inf

    def train(model):
        optimizer, scales = torch.optim.SGD(model.parameters(), 0.1, fused=fused), []
        scaler = torch.amp.GradScaler(init_scale=1024, growth_interval=2)
        for batch in batches:
            with torch.autocast("cuda"):
                loss = model(batch).square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        return scales

    assert train(ours) == train(theirs) == [1024, 2048, 1024, 1024, 2048]
    assert_same(list(ours.parameters()), [p.cpu() for p in theirs.parameters()], rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "make",
    [torch.optim.AdamW, lambda p: torch.optim.AdamW(p, fused=True), lambda p: torch.optim.SGD(p, 0.1, 0.9)],
)
def test_an_optimizers_commands_do_not_grow_with_the_parameters(make, make_mesh, monkeypatch):
    def commands(layers):
        theirs, x = network(layers), torch.randn(4, 6)
        ours = om.parallelize(copy.deepcopy(theirs), make_mesh((2,), ["dp"]))
        optimizers, sent = [make(model.parameters()) for model in (theirs, ours)], []
        for _ in range(2):
            for model, optimizer in zip((theirs, ours), optimizers):
                optimizer.zero_grad()
                model(x).square().sum().backward()
                stream, sent = current_pool().stream, []
                with monkeypatch.context() as patch:
                    patch.setattr(
                        stream, "emit", lambda c, emit=stream.emit, sent=sent: [sent.append(type(c)), emit(c)]
                    )
                    optimizer.step()
        assert_same(list(ours.parameters()), list(theirs.parameters()), rtol=1e-3, atol=1e-4)
        assert optimizers[1].state_dict()["param_groups"] == optimizers[0].state_dict()["param_groups"]
        return sent.count(Run) + sent.count(Upload)

    assert 0 < commands(1) == commands(4) < 12

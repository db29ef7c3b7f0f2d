import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils import clip_grad_norm_

import onemesh as om
from tests.compare import assert_same
from tests.parallel.models import VOCABULARY, mesh_of

QUICK_MESHES = ["dp=2"]
OTHER_MESHES = ["fsdp=3", "tp=2", "cp=2", "pp=2", "fsdp=2,tp=2", "pp=2,dp=2"]


def trained(model, wrap, batches, folder):
    """Through dropout, a schedule, a skipped step, a shorter batch, and a save and load."""
    torch.manual_seed(5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    @wrap
    def step(ids, skip):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        norm = clip_grad_norm_(model.parameters(), 0.5)
        if not skip:
            optimizer.step()
            scheduler.step()
        optimizer.zero_grad()
        return loss, norm

    figures = []
    for number, ids in enumerate(batches):
        with om.profile() as profile:
            results = step(ids, skip=number == 7)
        figures += [result.item() for result in results]
        if wrap is om.compile and number in (5, 19):
            assert (profile.commands, profile.not_captured) == (1, [])
            assert profile.graphs == {"forward": 1, "backward": 1}
        if number == 12:
            om.save(state, folder)
        elif number == 14:
            om.load(state, folder)
    counts = [state["step"] for state in optimizer.state.values()]
    return figures, [parameter.to_torch() for parameter in model.parameters()], counts


@pytest.mark.parametrize(
    "kinds", QUICK_MESHES + [pytest.param(kinds, marks=pytest.mark.sweep) for kinds in OTHER_MESHES]
)
def test_twenty_compiled_steps_equal_the_eager_ones(make_mesh, kinds, tmp_path):
    layers = 2 if "pp" in kinds else 1
    sizes = {"n_layer": layers, "n_embd": 12, "n_head": 2, "n_positions": 8, "vocab_size": VOCABULARY}
    model = hf.GPT2LMHeadModel(
        hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    ).double()
    batches, mesh = (
        [torch.randint(VOCABULARY, (3 if n == 10 else 4, 6)) for n in range(20)],
        mesh_of(make_mesh, kinds),
    )
    expected = trained(
        om.parallelize(copy.deepcopy(model), mesh), lambda step: step, batches, tmp_path / "eager"
    )
    found = trained(om.parallelize(model, mesh), om.compile, batches, tmp_path / "compiled")
    assert_same(found, expected, rtol=1e-4, atol=1e-5)  # The loss is computed in float32.


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(3, 5), nn.Linear(5, 3), nn.Linear(2, 2)
        self.first.bias.requires_grad = False

    def forward(self, x):
        return self.second(self.first(x).tanh())


def compare(make_mesh, script, calls=3):
    """`script(model, seen)` gives an optimizer and a step. Returns the profile of the last compiled call."""
    model, batches, outcomes = Net().double(), torch.randn(calls, 4, 3, dtype=torch.float64), []
    for wrap in (lambda step: step, om.compile):
        own, seen = copy.deepcopy(model), []
        own = om.parallelize(own, make_mesh((2,), ["dp"])) if wrap is om.compile else own
        optimizer, step, *between = script(own, seen)
        step = wrap(step)
        for number, batch in enumerate(batches):
            with om.profile() as profile:
                result = step(batch)
            seen.append(result)
            for action in between:
                action(number)
        state = optimizer.state_dict()
        tensors = [list(entry.values()) for _, entry in sorted(state["state"].items())]
        gradients = [parameter.grad for parameter in own.parameters()]
        outcomes.append(([seen, list(own.parameters()), gradients, tensors], state["param_groups"]))
    assert_same(outcomes[1][0], outcomes[0][0], rtol=1e-9, atol=1e-12)
    assert outcomes[1][1] == outcomes[0][1]
    return profile


def is_whole(profile):
    return (profile.commands, profile.not_captured, profile.graphs["forward"]) == (1, [], 1)


def simple(optimizer_of):
    def script(model, seen):
        optimizer = optimizer_of(model)

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        return optimizer, step

    return script


def in_groups(model):
    groups = [
        {"params": model.first.parameters(), "amsgrad": True},
        {"params": model.second.parameters(), "lr": 1},
    ]
    return torch.optim.Adam(groups, weight_decay=0.1, maximize=True)


@pytest.mark.parametrize("optimizer_of", [lambda m: torch.optim.AdamW(m.parameters(), fused=True), in_groups])
def test_adam_is_part_of_the_graph(make_mesh, optimizer_of):
    assert is_whole(compare(make_mesh, simple(optimizer_of)))


def test_another_optimizer_is_part_of_the_command(make_mesh):
    assert compare(make_mesh, simple(lambda model: torch.optim.RAdam(model.parameters()))).commands == 1


def test_gradients_accumulate_between_calls_and_in_a_loop(make_mesh):
    def between_calls(model, seen):
        optimizer, now = torch.optim.AdamW(model.parameters()), {"updates": False}

        def step(x):
            (model(x).square().mean() / 2).backward()
            if now["updates"]:
                optimizer.step()
                model.zero_grad()

        return optimizer, step, lambda number: now.update(updates=number % 2 == 0)

    def in_a_loop(model, seen):
        optimizer = torch.optim.AdamW(model.parameters())

        def step(x):
            for half in x.chunk(2):
                model(half).square().mean().backward()
            norm = clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            return norm

        return optimizer, step

    assert is_whole(compare(make_mesh, between_calls, calls=4))
    assert compare(make_mesh, in_a_loop).commands == 1


def test_a_step_that_python_may_skip(make_mesh):
    def script(model, seen):
        optimizer = torch.optim.AdamW(model.parameters())

        def step(x):
            optimizer.zero_grad()
            (model(x).square().mean() * scale).backward()
            if clip_grad_norm_(model.parameters(), 1.0) < 1e3:
                optimizer.step()

        scale = torch.ones(())
        return optimizer, step, lambda number: scale.fill_(1e9 if number == 0 else 1)

    assert compare(make_mesh, script).commands <= 5


def test_python_sees_gradients_and_rates_as_they_are_at_that_line(make_mesh):
    def gradients(model, seen):
        optimizer = torch.optim.AdamW(model.parameters())

        def norm():
            return model.second.weight.grad.norm()

        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            result = norm()
            optimizer.zero_grad()
            return result

        return optimizer, step

    def rates(model, seen):
        optimizer = torch.optim.AdamW(model.parameters())
        group = optimizer.param_groups[0]

        def step(x):
            group["lr"] = 0.5 ** len(seen)
            model(x).square().mean().backward()
            optimizer.step()

        return optimizer, step

    def schedule(model, seen):
        optimizer, progress = torch.optim.AdamW(model.parameters()), {"done": False}
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5 if progress["done"] else 1)

        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            progress["done"] = True
            scheduler.step()
            progress["done"] = False

        return optimizer, step

    for script in (gradients, rates, schedule):
        compare(make_mesh, script, calls=2)


@pytest.mark.parametrize("kind", ["parameter", "optimizer"])
def test_a_hook_that_is_added_later_runs_in_its_place(make_mesh, kind):
    def script(model, seen):
        optimizer, log = torch.optim.AdamW(model.parameters()), []

        def step(x):
            log.clear()
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        def between(number):
            seen.append(len(log))
            if number == 0 and kind == "parameter":
                model.second.bias.register_hook(lambda gradient: log.append(1) or gradient * 2)
            elif number == 0:
                optimizer.register_step_post_hook(lambda *_: log.append(1))

        return optimizer, step, between

    compare(make_mesh, script, calls=2)


def test_a_scaler_skips_the_step_that_overflows(make_mesh):
    def script(model, seen):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler, scale = torch.amp.GradScaler("cpu"), torch.ones(())

        def step(x):
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean() * scale).backward()
            scaler.step(optimizer)
            scaler.update()

        return optimizer, step, lambda number: scale.fill_(torch.inf if number == 0 else 1)

    compare(make_mesh, script)


def test_a_result_can_be_differentiated_again_only_where_torch_allows_it(make_mesh):
    model = Net()
    ours, x = om.parallelize(copy.deepcopy(model), make_mesh((2,), ["dp"])), torch.randn(4, 3)

    def step(model, other):
        loss = model(x).square().mean()
        loss.backward()
        return model.second.weight.exp().sum() if other else loss

    with pytest.raises(RuntimeError, match="a second time"):
        om.compile(step)(ours, other=False).backward()
    step(model, other=False)
    om.compile(step)(ours, other=True).backward()
    step(model, other=True).backward()
    assert_same([p.grad for p in ours.parameters()], [p.grad for p in model.parameters()])


def test_a_pipeline_step_is_one_command(make_mesh):
    def losses(model, wrap):
        optimizer = torch.optim.AdamW(model.parameters())

        @wrap
        def step(x):
            loss = om.pipeline_step(lambda x: model(x).square().mean(), x, microbatches=3)
            optimizer.step()
            optimizer.zero_grad()
            return loss

        for x in batches:
            with om.profile() as profile:
                loss = step(x)
            yield loss.item()
        assert wrap is not om.compile or (profile.commands, profile.graphs["backward"]) == (1, 3)

    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))
    ours, batches = om.parallelize(copy.deepcopy(model), make_mesh((2,), ["pp"])), torch.randn(3, 6, 8)
    assert_same(list(losses(ours, om.compile)), list(losses(model, lambda step: step)), rtol=1e-4, atol=0)


def test_a_failure_in_a_step_is_raised_and_names_its_op(make_mesh):
    model = om.parallelize(nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 1)), make_mesh((2,), ["dp"]))

    @om.compile
    def step(ids):
        model.zero_grad()
        loss = model(ids).sum()
        loss.backward()
        return loss

    good = [step(torch.tensor([1, 2])).item() for _ in range(3)]
    with pytest.raises(om.WorkerError, match="embedding"):
        step(torch.tensor([1, 7])).item()
    assert step(torch.tensor([1, 2])).item() == good[0]


def test_constants_are_shared_with_no_caller(mesh):
    @om.compile
    def function(x):
        return x * torch.arange(4.0) + torch.rand(4), torch.ones(4)[:2]

    x = om.ones(4, device_mesh=mesh)
    for seed in range(3):
        torch.manual_seed(seed)
        result, ones = function(x)
        torch.manual_seed(seed)
        assert_same([result, ones], [torch.arange(4.0) + torch.rand(4), torch.ones(2)])
        ones.zero_()

import copy

import pytest
import torch

import onemesh as om
import onemesh.ops
from onemesh.runtime.controller.api import current_pool
from onemesh.sharding.op_table import HANDLERS
from onemesh.torch_compat import internals
from tests.compare import assert_same, place, placements_of

OPS = sorted((op for op in HANDLERS if str(op).startswith("aten._foreach_")), key=str)
SHAPES = [(2, 4), (5,)]


def argument(name, kind):
    if kind == "List[Tensor]":
        return [torch.rand(shape) / 2 + 0.25 for shape in SHAPES]
    if kind == "Tensor":
        return torch.tensor([0.5, 2.0] if name == "scalars" else 0.5)
    return {"number": 0.5, "List[number]": [0.5, 2.0]}[kind]


def test_every_foreach_op_on_lists_of_mixed_layouts(mesh):
    assert len(OPS) > 100
    ways = [om.Shard(0), om.Shard(-1), om.Partial(), om.Replicate(), om.Shard(0)]
    for turn, op in enumerate(OPS):
        needed = [a for a in internals.schema(op).arguments if not a.has_default_value()]
        theirs = [argument(a.name, str(a.type)) for a in needed]
        ours = [
            [place(x, mesh, [ways[(turn + i + 2 * j) % 5]]) for j, x in enumerate(arg)]
            if isinstance(arg, list) and torch.is_tensor(arg[0])
            else arg
            for i, arg in enumerate(theirs)
        ]
        with om.strict():
            assert_same((op(*ours), ours), (op(*theirs), theirs), rtol=1e-4, atol=1e-4, msg=str(op))


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1)])
@pytest.mark.parametrize(
    "optimizer", [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad]
)
def test_fused_optimizers_with_a_gradient_scaler(optimizer, rate, mesh):
    theirs = [torch.randn(shape).requires_grad_() for shape in SHAPES]
    ours = [om.distribute_tensor(x, mesh, [om.Shard(-1)]) for x in theirs]
    for parameters in (ours, theirs):
        steps, scaler = optimizer(parameters, lr=rate, fused=True), torch.amp.GradScaler("cpu")
        with om.strict():
            for factor in (1.0, torch.inf, 2.0):
                steps.zero_grad()
                scaler.scale(parameters[0].sin().sum() * parameters[1].sum() * factor).backward()
                scaler.step(steps)
                scaler.update()
        assert scaler.get_scale() == 2**15
    assert_same(ours, theirs)


@pytest.mark.parametrize("order", [2, 1, 3.5, 0, torch.inf])
def test_norms_of_tensors_in_any_layouts_and_dtypes(order, make_mesh):
    grid = make_mesh((2, 2))
    theirs = [torch.randn(3, 5) for _ in range(16)]
    ours = [place(x, grid, way) for x, way in zip(theirs, placements_of(theirs[0], grid, partial=True))]
    others = [
        torch.randn(1),
        torch.randn(7).double(),
        torch.randn(7).bfloat16(),
        torch.randn(4, dtype=torch.cfloat),
    ]
    ours += [*(place(x, grid, [om.Shard(0)] * 2) for x in others), theirs[0]]
    theirs += [*others, theirs[0]]
    norms = torch._foreach_norm(ours, order)
    norms[1].add_(1).sub_(1)  # Each has memory of its own.
    for norm, expected in zip(norms, torch._foreach_norm(theirs, order), strict=True):
        assert_same(norm, expected)


def test_clipping_and_the_default_optimizer_take_as_many_commands_for_any_number_of_tensors(
    make_mesh, monkeypatch
):
    mesh, counts = make_mesh((3,), ["dp"]), []
    for layers in (2, 6):
        plain = torch.nn.Sequential(*(torch.nn.Linear(6, 6) for _ in range(layers)))
        model, x = om.parallelize(copy.deepcopy(plain), mesh), torch.randn(6, 6)
        optimizers = [torch.optim.AdamW(own.parameters(), eps=1e-3) for own in (plain, model)]
        for own, optimizer in [*zip((plain, model), optimizers)] * 2:
            optimizer.zero_grad()
            own(x).square().sum().backward()
            stream, commands = current_pool().stream, []
            with monkeypatch.context() as patch:
                patch.setattr(
                    stream, "emit", lambda c, emit=stream.emit, seen=commands: (seen.append(c), emit(c))
                )
                torch.nn.utils.clip_grad_norm_(own.parameters(), 0.1)
                optimizer.step()
        assert_same(list(model.parameters()), list(plain.parameters()))
        assert optimizer.param_groups[0]["foreach"] is None
        counts.append(len(commands))
    assert 0 < counts[0] == counts[1]

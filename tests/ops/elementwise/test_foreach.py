import pytest
import torch

import onemesh as om
import onemesh.ops
from onemesh.sharding.op_table import HANDLERS
from onemesh.torch_compat import internals
from tests.compare import assert_same, place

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

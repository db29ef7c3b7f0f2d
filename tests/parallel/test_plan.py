import pytest
from torch import nn

import onemesh as om
from tests.parallel import models


def plan(model, **sizes):
    ids = list(range(max(sizes.values())))
    return om.parallel_plan(model, om.DeviceMesh("cpu", ids, list(sizes)))


def parts(model, name, workers=2):
    (split,) = (split for split in plan(model, tp=workers).homes[name].used.splits if split.axes)
    return split.parts


def test_a_fused_projection_gives_each_worker_its_heads_of_q_k_and_v():
    assert parts(models.gpt2(), "transformer.h.1.attn.c_attn.weight") == (
        ((0, 16), (24, 40), (48, 64)),
        ((16, 24), (40, 48), (64, 72)),
    )
    assert parts(models.gpt2(), "transformer.h.1.attn.c_proj.weight") == (((0, 16),), ((16, 24),))


def test_heads_that_are_interleaved_stay_together():
    assert parts(models.neox(), "gpt_neox.layers.0.attention.query_key_value.weight") == (
        ((0, 48),),
        ((48, 72),),
    )


def test_queries_follow_their_keys_until_there_are_too_few():
    prefix = "model.layers.0.self_attn."
    assert parts(models.llama(), prefix + "q_proj.weight") == (((0, 24),), ((24, 36),))
    assert parts(models.llama(), prefix + "k_proj.weight") == (((0, 8),), ((8, 12),))
    homes = plan(models.llama(), tp=4).homes
    assert homes[prefix + "k_proj.weight"].used.placements == (om.Replicate(),)
    assert homes[prefix + "q_proj.weight"].used.local_shapes == ((12, 36), (8, 36), (8, 36), (8, 36))


def test_torchs_own_layers():
    homes = plan(nn.TransformerEncoderLayer(8, 2, 16), tp=2).homes
    names = ["self_attn.in_proj_weight", "self_attn.out_proj.weight", "linear1.weight", "linear2.weight"]
    assert [homes[name].used.placements[0].dim for name in names] == [0, 1, 0, 1]


@pytest.mark.parametrize(("widths", "stages"), [([4] * 5, [0, 0, 1, 1]), ([4, 4, 4, 4, 40], [0, 0, 0, 1])])
def test_stages_are_balanced(widths, stages):
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    assert [plan(model, pp=2).homes[f"{i}.weight"].stage for i in range(4)] == stages


def test_a_plan_prints_as_a_table():
    lines = str(plan(models.gpt2(), tp=2)).splitlines()
    assert lines[0] == "plan for mesh (tp=2)"
    assert lines[2].split() == ["transformer.wte.weight", "(53,", "24)", "Shard(0)", "(27,", "24)"]

import contextlib

import pytest
import torch
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops.out_dtype import out_dtype
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import onemesh as om
from tests.compare import assert_same, check, place
from tests.parallel import models

pytestmark = pytest.mark.filterwarnings("ignore:.*flex_attention")

# Each with the same in ordinary ops, since torch takes seconds to trace one for plain tensors.
CONTROL_FLOW = {
    "cond": (
        lambda x, w: torch.cond(x.abs().sum() > 0, lambda x: x.sin() * w, lambda x: x + w, (x,)),
        lambda x, w: x.sin() * w,
    ),
    "the other branch": (
        lambda x, w: torch.cond(x.abs().sum() < 0, lambda x: x.sin() * w, lambda x: x + w, (x,)),
        lambda x, w: x + w,
    ),
    "while_loop": (
        lambda x, w: torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * w), (torch.tensor(0), x))[
            1
        ],
        lambda x, w: x * w**3,
    ),
    "scan": (
        lambda x, w: scan(lambda total, row: (total + row * w, total * 2), torch.zeros(2), x),
        lambda x, w: ((x * w).sum(0), ((x * w).cumsum(0) - x * w) * 2),
    ),
    "associative_scan": (
        lambda x, w: associative_scan(lambda a, b: a + b, x * w, 0, combine_mode="generic"),
        lambda x, w: (x * w).cumsum(0),
    ),
    "map": (lambda x, w: map_rows(lambda row: row.sin() * w, x), lambda x, w: x.sin() * w),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
@pytest.mark.parametrize("operand", [[om.Shard(1)], None], ids=["ours", "only captured"])
def test_control_flow_gives_torchs_values_and_gradients(name, operand, mesh):
    def function(x, w):
        return CONTROL_FLOW[name][not isinstance(w, om.Tensor)](x, w)

    check(function, [torch.randn(4, 2), torch.randn(2)], mesh, [operand, [om.Shard(0)]])


def test_another_higher_order_op_is_refused(mesh):
    x = om.ones(2, 2, dtype=torch.int8, device_mesh=mesh)
    with pytest.raises(NotImplementedError, match="higher-order op out_dtype cannot take"):
        out_dtype(torch.ops.aten.mm.default, torch.int32, x, x)


def attend(attention, q, k, bias, lengths):
    def allowed(b, h, i, j):
        return (i >= j) & (j < lengths[b])

    mask = create_block_mask(allowed, 2, None, 5, 5, "cpu")
    return attention(q, k, k, lambda s, b, h, i, j: s + bias[h, i - j], mask, enable_gqa=True)


def attend_densely(q, k, bias, lengths):
    i, j = torch.arange(5)[:, None], torch.arange(5)
    mask = bias[:, i - j].masked_fill((i < j) | (j >= lengths.view(2, 1, 1, 1)), -torch.inf)
    return torch.nn.functional.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True)


@pytest.mark.parametrize(
    ("way", "dim", "ours"),
    [("default", 0, "qkbl"), ("eager", 1, "qk"), ("compiled", 2, "qkbl"), ("default", 0, "b")],
)
def test_flex_attention_with_a_mask_and_captured_tensors(way, dim, ours, mesh):
    q, k, bias = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(4, 5, requires_grad=True)
    inputs = [q, k, bias, torch.tensor([5, 3])]
    placed = [
        place(x, mesh, [om.Shard(dim % x.ndim)])
        if key in ours
        else x.detach().requires_grad_(x.requires_grad)
        for key, x in zip("qkbl", inputs)
    ]
    attention = torch.compile(flex_attention, fullgraph=True) if way == "compiled" else flex_attention
    with torch.compiler.set_stance("force_eager") if way == "eager" else contextlib.nullcontext():
        result, expected = attend(attention, *placed), attend_densely(*inputs)
    result.square().sum().backward()
    expected.square().sum().backward()
    assert_same((result, placed[2].grad), (expected, bias.grad), rtol=1e-4, atol=1e-5)


def test_flex_attention_is_a_fallback(mesh):
    q = om.randn(2, 2, 4, 8, device_mesh=mesh, placements=[om.Shard(0)])
    with om.profile() as profile:
        assert flex_attention(q, q, q).placements == (om.Shard(0),)
    assert profile.fallbacks == ["flex_attention"]
    with om.strict(), pytest.raises(om.FallbackError, match=r"flex_attention at .*test_higher_order"):
        flex_attention(q, q, q)


# With a plain padding mask, as under tp, transformers has Inductor compile the block mask, which takes a minute.
@pytest.mark.sweep
@pytest.mark.parametrize("kinds", ["dp=2", "tp=2"])
@torch.no_grad()
def test_a_hugging_face_model_with_flex_attention(kinds, make_mesh):
    model, batch = models.llama(6, 2).eval(), models.text_batch(masked=True)
    expected = model(**batch).logits
    model.set_attn_implementation("flex_attention")
    om.parallelize(model, models.mesh_of(make_mesh, kinds))
    with om.profile() as profile:
        assert_same(model(**batch).logits, expected, rtol=1e-4, atol=1e-5)
    assert "flex_attention" in profile.fallbacks


@pytest.mark.sweep
def test_higher_order_ops_under_compile(mesh):
    def function(q):
        return torch.cond(q.sum() > 0, torch.sin, torch.cos, (flex_attention(q, q, q),)) + 1

    q = torch.randn(2, 2, 4, 8)
    compiled = om.compile(function)
    for x in (q, -q, q):
        assert_same(compiled(place(x, mesh, [om.Shard(0)])), function(x))

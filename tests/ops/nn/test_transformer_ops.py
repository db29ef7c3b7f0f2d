import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import onemesh as om
from tests.compare import assert_same, check, check_everywhere, placements_of

r = torch.randn
labels = torch.tensor([0, 3, -100, 1, 3])

CASES = {
    "broadcast": (lambda a, b: (a * b + 2).tanh() - b, [(4, 2), (2,)]),
    "mm": (torch.mm, [(4, 2), (2, 5)]),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5), [(2,), (2, 4), (4, 2)]),
    "matmul": (lambda a, b: a @ b, [(2, 4, 2), (2, 2, 3)]),
    "linear": (F.linear, [(2, 4, 2), (5, 2)]),
    "sum": (lambda a: (a.sum(), a.sum(1), a.sum((0, 2), keepdim=True)), [(2, 4, 5)]),
    "mean": (lambda a: (a.mean(), a.mean(1)), [(2, 4)]),
    "extremes": (lambda a: (a.max(), a.amin(0), (a > 0).any(1), (a > -9).all()), [(2, 4)]),
    "norm": (lambda a: (a.norm(), a.norm(1, 0), a.norm(float("inf"), 1)), [(2, 4)]),
    "softmax": (lambda a: ((50 * a).softmax(1), a.log_softmax(0)), [(2, 4)]),
    "layer_norm": (lambda a, w, b: F.layer_norm(a, (4,), w, b), [(2, 4), (4,), (4,)]),
    "cat": (lambda a, b: torch.cat([a, b, a], 1) * 2, [(2, 4), (2, 1)]),
    "stack": (lambda a, b: torch.stack([a, b], 1), [(2, 4), (2, 4)]),
    "embedding": (lambda w: F.embedding(torch.tensor([[3, 0], [1, 3]]), w, padding_idx=1), [(4, 2)]),
    "cross_entropy": (lambda a: F.cross_entropy(a, labels, torch.tensor([1.0, 2, 3, 4])), [(5, 4)]),
    "unreduced_loss": (lambda a: F.cross_entropy(a, labels, reduction="none"), [(5, 4)]),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_on_every_placement(name, mesh):
    function, shapes = CASES[name]
    check_everywhere(function, [r(shape) for shape in shapes], mesh, partial=len(shapes) == 1)


@pytest.mark.parametrize("name", ["mm", "cross_entropy", "softmax", "embedding", "sum"])
def test_on_a_mesh_of_two_dimensions(name, make_mesh):
    function, shapes = CASES[name]
    mesh, inputs = make_mesh((2, 2)), [r(shape) for shape in shapes]
    for step, first in enumerate(placements_of(inputs[0], mesh)):
        rest = [placements_of(x, mesh)[(5 * step + 1) % 9] for x in inputs[1:]]
        check(function, inputs, mesh, [first, *rest])


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"attn_mask": torch.ones(5, 5).triu().bool()}, {"scale": 0.1}]
)
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_attention(options, kv_heads, mesh):
    inputs = [r(2, 4, 5, 8), r(2, kv_heads, 5, 8), r(2, kv_heads, 5, 8)]
    for placements in placements_of(inputs[0], mesh):
        check(
            lambda *x: F.scaled_dot_product_attention(*x, **options, enable_gqa=True),
            inputs,
            mesh,
            [placements] * 3,
        )


def test_attention_with_a_learned_bias_and_a_second_derivative(mesh):
    def penalty(q, k, bias):
        y = F.scaled_dot_product_attention(q, k, k, bias) + F.scaled_dot_product_attention(q, k, k)
        return torch.autograd.grad(y.square().sum(), q, create_graph=True)

    with sdpa_kernel(SDPBackend.MATH):  # torch's other kernels have no second derivative
        check(penalty, [r(4, 5, 2), r(4, 5, 2), r(5, 5)], mesh, [[om.Shard(0)], [om.Shard(1)], None])


def test_linear_with_no_gradient_adds_its_bias_once(mesh):
    check_everywhere(F.linear, [r(2, 4), r(5, 4), r(5)], mesh, gradients=False)


def test_an_index_that_no_worker_holds_fails(mesh):
    weight = om.randn(6, 2, device_mesh=mesh, placements=[om.Shard(0)])
    for index in (6, -1):
        with pytest.raises(om.WorkerError, match="out of range"):
            F.embedding(torch.tensor([index]), weight).to_torch()
        with pytest.raises(om.WorkerError, match="out of bounds"):
            F.nll_loss(weight.t(), torch.tensor([0, index])).item()


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_optimizers(optimizer, options, mesh):
    theirs = [r(4, 3).requires_grad_(), r(2).requires_grad_(), r(()).requires_grad_()]
    placements = [om.Shard(1), om.Shard(0), om.Replicate()]
    ours = [om.distribute_tensor(x, mesh, [p]) for x, p in zip(theirs, placements)]
    for params in (ours, theirs):
        steps = optimizer(params, lr=0.1, weight_decay=0.1, **options)
        with om.strict():
            for _ in range(3):
                steps.zero_grad()
                (params[0].sin().sum() * params[1].sum() * params[2]).backward()
                torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=options.get("foreach"))
                steps.step()
    assert_same(ours, theirs)


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": r(4, 1, 5)}])
def test_grouped_heads_stay_with_their_keys(options, make_mesh):
    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, **options, enable_gqa=True)

    inputs, placements = [r(2, 4, 5, 8), r(2, 2, 5, 8), r(2, 2, 5, 3)], [om.Shard(2), om.Shard(1)]
    check(attend, inputs, make_mesh((2, 2)), [placements] * 3)
    with om.profile() as profile:
        attend(*(om.distribute_tensor(x, make_mesh((2,)), [om.Shard(1)]) for x in inputs))
    assert profile.bytes_moved == 0


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": r(5, 5)}, {"attn_mask": r(4, 1, 5)}])
def test_attention_without_a_batch(options, kv_heads, make_mesh):
    """From torch 2.14, this takes a fused kernel."""

    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, **options, enable_gqa=True)

    check(attend, [r(4, 5, 8), r(kv_heads, 5, 8), r(kv_heads, 5, 8)], make_mesh((2,)), [[om.Shard(0)]] * 3)

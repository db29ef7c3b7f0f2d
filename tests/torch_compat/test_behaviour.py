"""torch's private API behaves as `torch_compat` takes it to. Each case is named for what it relies on."""

import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from onemesh.torch_compat import attention, autocast, capture, internals, settings
from onemesh.torch_compat.shape_functions import blank_operand, shape_function
from onemesh.torch_compat.step_tracing import StepTracer

aten = torch.ops.aten


@torch.library.custom_op("torch_compat_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def in_backward(ask, **options):
    answers, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: answers.append(ask()))
    (x * x).backward(**options)
    return answers[0]


def inside(block, ask):
    with block:
        return ask()


def in_vmap(ask):
    answers = []
    torch.vmap(lambda x: answers.append(ask(x)) or x)(torch.ones(2))
    return answers[0]


def queue_callback():
    calls = []
    return in_backward(lambda: internals.after_backward(lambda: calls.append(1)) or not calls) and calls == [
        1
    ]


def swap_tensor_impl():
    a, b = torch.zeros(1), torch.ones(2)
    internals.swap(a, b)
    return (a.tolist(), b.tolist()) == ([1, 1], [0])


def use_count():
    alone = internals.holders(x := torch.ones(2))
    view = x[:1]
    return internals.is_view(view) and (alone, internals.holders(x)) == (0, 1)


def lazy_bits():
    internals.set_lazy_bits(x := torch.tensor([1 + 2j]), 3)
    return (
        internals.lazy_bits(x) == 3 and x.item() == internals.with_lazy_bits(torch.tensor([1 + 2j]), 3).item()
    )


def backward_hooks():
    (x := torch.ones(1, requires_grad=True)).register_hook(print)
    return internals.gradient_hooks(x) == [print]


def forward_hooks():
    module = nn.Identity()
    module.register_forward_pre_hook(lambda *_: 1)
    module.register_forward_hook(lambda *_: 2)
    internals.drop_forward_hooks(module)
    return module(0) == 0


def python_kernel(op):
    return internals.python_kernel(op, "cpu", internals.kernel_table(op))


def dispatch_mode():
    x, ops = torch.ones(1), []
    return inside(internals.watching(lambda op, *_: ops.append(op)), x.neg) == -1 and ops == [
        aten.neg.default
    ]


def throw_on_data_ptr():
    internals.forbid_memory_access(x := torch.ones(1))
    try:
        x.data_ptr()
    except RuntimeError:
        return True


def setters():
    before = settings.read()
    with sdpa_kernel(SDPBackend.MATH), internals.without_onednn():
        changed = settings.read()
    settings.change(before, changed)
    followed = settings.attention_backends() == (SDPBackend.MATH.value,) and not torch.backends.mkldnn.enabled
    settings.change(settings.read(), before)
    return followed and settings.read() == before


def flash_attention():
    q, k, v = inputs = [torch.randn(1, 2, 4, 8, requires_grad=True) for _ in range(3)]
    problem = attention.Problem(q, k, v, None, True, 0.5)
    kernels = attention.ON_CPU[attention.chosen_backend(problem)]
    expected = (0.5 * q @ k.mT + torch.full((4, 4), -torch.inf).triu(1)).softmax(-1) @ v
    with torch.no_grad():
        result, total = kernels.forward(problem)
        found = result, *kernels.backward(problem, torch.ones_like(result), result, total)
    pairs = zip(found, (expected, *torch.autograd.grad(expected.sum(), inputs)), strict=True)
    return all(torch.allclose(*pair, atol=1e-5) for pair in pairs)


X = torch.ones(2, 2)
RELIED_ON = {
    "OpOverload._schema": lambda: internals.schema(internals.op_named("add.Tensor")).name == "aten::add",
    "OpOverload._op": lambda: internals.unwrapped(aten.neg.default)(X).sum() == -4,
    "OpOverload._op_dk": lambda: internals.decompose(aten.linear.default, X, X).sum() == 8,
    "_dispatch_get_all_op_names": lambda: "mm" in internals.op_names(),
    "_dispatch_get_registrations_for_dispatch_key": lambda: (
        "add_.Tensor" in internals.in_place_ops_with_operands()
        and "mm" in autocast.cast_ops("CPU")
        and "aten.mm.default" in internals.only_on_cpu("IPU")
    ),
    "_dispatch_has_kernel": lambda: not internals.is_dispatched(aten.add.int),
    "_dispatch_has_kernel_for_dispatch_key": lambda: (
        internals.is_composite(aten.linear.default) and not internals.is_composite(aten.mm.default)
    ),
    "_dispatch_dump": lambda: (
        python_kernel(aten.mm.default) is None
        and python_kernel(internals.custom_op_overload(double))(X).sum() == 8
    ),
    "CustomOpDef._init_fn": lambda: (
        internals.custom_op_function(internals.custom_op_overload(double), "cpu")(1) == 2
    ),
    "decomposition_table": lambda: internals.decomposition(aten.hardswish.default) is not None,
    "TorchDispatchMode": dispatch_mode,
    "_ExcludeDispatchKeyGuard": lambda: (
        inside(torch.autocast("cpu"), lambda: inside(autocast.suspended(), lambda: X @ X)).dtype == X.dtype
    ),
    "_AutoDispatchBelowAutograd": lambda: (
        not internals.below_autograd(aten.neg.default, nn.Parameter(X)).requires_grad
    ),
    "_set_throw_on_mutable_data_ptr": throw_on_data_ptr,
    "_set_conj, _set_neg": lazy_bits,
    "Tensor._version": lambda: internals.version(torch.ones(1).add_(1)) == 1,
    "Tensor._use_count": use_count,
    "Tensor._backward_hooks": backward_hooks,
    "_swap_tensor_impl": swap_tensor_impl,
    "suggest_memory_format": lambda: (
        internals.suggested_format(torch.ones(2, 3, 4, 5).permute(0, 3, 1, 2)) == torch.channels_last
    ),
    "_parse_to": lambda: (
        internals.parse_to("cpu", torch.half) == (torch.device("cpu"), torch.half, False, None)
    ),
    "PRINT_OPTS": lambda: inside(internals.summarised(), lambda: internals.print_options().threshold) == 0,
    "queue_callback": queue_callback,
    "_current_graph_task_id": lambda: internals.backward_id() == -1 < in_backward(internals.backward_id),
    "_get_current_graph_task_keep_graph": lambda: (
        in_backward(internals.keeps_graph, retain_graph=True) and not in_backward(internals.keeps_graph)
    ),
    "_top_saved_tensors_default_hooks": lambda: (
        inside(torch.autograd.graph.save_on_cpu(), internals.saved_tensors_are_hooked)
        and not internals.saved_tensors_are_hooked()
    ),
    "forward_ad._current_level": lambda: (
        inside(torch.autograd.forward_ad.dual_level(), internals.forward_ad_active)
        and not internals.forward_ad_active()
    ),
    "_are_functorch_transforms_active": lambda: in_vmap(lambda _: internals.transforms_active()),
    "_functorch.get_unwrapped": lambda: in_vmap(
        lambda x: internals.is_transformed(x) and internals.untransformed(x).shape == (2,)
    ),
    "Module._forward_hooks": forward_hooks,
    "_default_to_fused_or_foreach": lambda: internals.defaults_to_foreach(sys.modules["torch.optim.adam"]),
    "the shape function of a structured op": lambda: (
        shape_function(torch.ops.aten.mm.default)(*[blank_operand((3, 3), (1, 3), torch.half)] * 2).stride()
        == (3, 1)
    ),
    "the getters and setters of settings": setters,
    "_fused_sdp_choice, _scaled_dot_product_flash_attention_for_cpu": flash_attention,
}


@pytest.mark.parametrize("name", RELIED_ON)
def test_it_behaves_as_relied_on(name):
    assert RELIED_ON[name](), f"{name} has changed in torch {torch.__version__}"


class Ours(torch.Tensor):
    __torch_function__ = internals.no_torch_function

    def only_ours(self):
        return self


def traced_graphs(function, x, report=pytest.fail):
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return graph

    steps = StepTracer(Ours, print, lambda owner, method: None, lambda owner: [], {})
    capture.Dynamo(backend, Ours, {}, steps, lambda file: False, report)(function)(x)
    return graphs


def test_under_its_patches_dynamo_takes_a_subclass_for_a_plain_tensor():
    reasons = []
    graphs = traced_graphs(lambda x: (x + 1, x.only_ours() + 2), X.as_subclass(Ours), reasons.append)
    example = next(iter(graphs[0].graph.nodes)).meta["example_value"]
    assert internals.is_fake(example), "VariableBuilder._wrap no longer decides how a tensor is traced"
    assert reasons and "only_ours" in reasons[0], (
        "TensorVariable.call_method or graph_break_reasons has changed"
    )


def test_dynamo_writes_changes_of_mode_as_the_nodes_that_we_know():
    def function(x):
        with torch.no_grad(), torch.autocast("cpu"), sdpa_kernel(SDPBackend.MATH), torch.inference_mode():
            return x + 1

    (graph,) = traced_graphs(function, X)
    found = {change[0] for node in graph.graph.nodes if (change := capture.mode_change(node))} - {"none"}
    assert found == {"grad", "autocast", "attention", "inference", "exit"}, f"new nodes in {graph.code}"


def test_dynamo_writes_a_checkpoint_as_the_node_that_we_replace():
    (graph,) = traced_graphs(
        lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False), X
    )
    capture.restore_checkpoints(graph)
    targets = [node.target for node in graph.graph.nodes]
    assert capture.checkpoint in targets, f"tag_activation_checkpoint is not in {graph.code}"


def test_the_patches_that_last_take_effect():
    """In a process of its own, since they cannot be undone."""
    program = """
    import torch
    from onemesh.torch_compat import autocast, internals

    for key in ("DeferredInit", "AutocastIPU"):
        assert not torch._C._dispatch_get_registrations_for_dispatch_key(key), f"torch now has kernels for {key}"

    x = torch.ones(2, 2, requires_grad=True)
    internals.convert_given_gradients(lambda output, gradient: 3 * gradient)
    (x + 1).backward(torch.ones(2, 2))
    assert x.grad.sum() == 12, "backward no longer calls torch.autograd._make_grads"

    internals.catch_whole("neg", lambda usual, x: usual(x) * 5)
    with torch._C._IncludeDispatchKeyGuard(internals._catching_key):
        y = x.neg()
    assert y.sum() == -20 and y.grad_fn, "the key DeferredInit no longer lies above autograd"

    internals.catch_whole("mul_.Tensor", lambda usual, x, number: usual(x, number + 1))
    with torch._C._IncludeDispatchKeyGuard(internals._catching_key):
        y = torch.ones(()).mul_(2)
    assert y == 3, "_should_allow_numbers_as_tensors has changed"

    seen = []
    autocast.tie(lambda op, usual, *args: seen.append(str(op)) or usual(*args), lambda: seen.append("left"))
    block = torch.autocast("cuda", torch.float16)
    block._enabled = True  # which torch turns off where there is no GPU
    with block:
        assert torch.is_autocast_enabled("cpu"), "torch.autocast.__enter__ no longer sets the switch"
        assert torch.mm(x, x).dtype == x.dtype, "the key AutocastIPU no longer lies above AutocastCPU"
    assert seen == ["aten.mm.default", "left"], f"torch.autocast.__exit__ or AutocastIPU has changed: {seen}"
    assert not autocast.is_tied() and not torch.is_autocast_enabled("cpu")
    """
    run = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

"""The private side of Dynamo and Inductor, and the patches under which Dynamo takes our tensors for plain ones."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch.fx import GraphModule, Node

from onemesh.torch_compat import settings


class _Traced(threading.local):
    tensor: object = None  # of ours, the last that the frame being traced has taken up


traced = _Traced()


def inductor(function: Callable[..., object], examples: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """`function` compiled for tensors of these shapes and strides that share no memory."""
    import torch._inductor
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True):
        fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in examples]
        graph = make_fx(function)(*fakes)
    # No pool of compiling processes beside every worker; half types round after each op, as they do unfused.
    options = {"compile_threads": 1, "emulate_precision_casts": True}
    options["cpp.vec_isa_ok"] = True  # Trying each instruction set first costs a process that imports torch.
    return torch._inductor.compile(graph, fakes, options)  # type: ignore[arg-type]


def mode_change(node: Node) -> tuple[str, Any] | None:
    """What a node of Dynamo's graph does to torch's modes, as a word and a value.

    "grad" sets one, and "attention" the kernels allowed. "inference" and "autocast" begin a block, which "exit" ends.
    "none" is for a node that has no effect on us, and "other" for one that is not understood.
    """
    name = getattr(node.target, "__name__", "")
    args: tuple[Any, ...] = node.args
    if node.op != "call_function":
        return None
    if name == "_set_grad_enabled":
        return "grad", args[0]
    if name == "_enter_inference_mode":
        return "inference", args[0]
    if name == "_enter_autocast":
        return "autocast", (*args, None, True)[:3] if len(args) == 1 else (*args, True)[:3]
    if name in ("_exit_autocast", "_exit_inference_mode"):
        return "exit", None
    if name == "_sdpa_kernel":
        allowed = [int(getattr(torch.nn.attention.SDPBackend, backend.args[0])) for backend in args[0]]
        order = allowed if args[1:] == (True,) else torch._C._get_sdp_priority_order()
        return "attention", tuple(b for b in order if b in allowed and b in settings.ATTENTION)
    if name in ("_log_api_usage_once", "_backend_from_string"):
        return "none", None
    changes_state = not node.all_input_nodes and not torch.is_tensor(node.meta.get("example_value"))
    return ("other", None) if changes_state or name.endswith("_decrement_nesting") else None


def restore_checkpoints(graph: GraphModule) -> None:
    """Dynamo's stand-in for `checkpoint` counts on AOTAutograd: run as it is, it would draw new dropout masks."""
    for module in graph.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
                    node.target = checkpoint
                    module.recompile()


def checkpoint(body: GraphModule, *args: object, **options: Any) -> object:
    import torch.utils.checkpoint

    if context := body.meta.get("_checkpoint_context_fn"):
        options["context_fn"] = context
    return torch.utils.checkpoint.checkpoint(body, *args, **{**options, "use_reentrant": False})


def graph_break(graph: GraphModule) -> tuple[str, str, int] | None:
    """Why Dynamo ended a graph before its function's end, and at which file and line."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break or not reason.user_stack:
        return None
    return reason.reason.strip().splitlines()[0], reason.user_stack[-1].filename, reason.user_stack[-1].lineno


def never_trace(paths: Sequence[str]) -> None:
    """Extend Dynamo's skip list, which has no public setter: a call into these files or folders ends a graph."""
    from torch._dynamo import trace_rules

    trace_rules.SKIP_DIRS.extend(paths)
    trace_rules._recompile_re()


def dynamo(
    backend: Callable[..., object],
    ours: type[torch.Tensor],
    methods: Mapping[str, Callable[..., object]],
    skipped: Callable[[str], bool],
    failed: Callable[[CodeType, Exception], bool],
) -> Callable[[Callable[..., object]], Callable[..., Any]]:
    """Dynamo as a decorator of functions, with static shapes, that takes tensors of the class `ours` for plain ones.

    `methods` are traced in place of those of the same name. A frame whose file is `skipped` runs as it is, with
    all that it calls. `failed(code, error)` says whether never to try again a frame that Dynamo could not trace.
    """
    from torch._dynamo import config, convert_frame, optimize
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    context: Any = optimize(backend, dynamic=False)
    convert, patches = context.callback, _as_plain(ours, methods)
    convert.traces_ours = True  # see `higher_order.skip_compiling`

    def callback(frame: FrameType, *args: object, **kwargs: object) -> ConvertFrameReturn:
        if skipped(frame.f_code.co_filename):
            wholly = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
            return ConvertFrameReturn(wholly, apply_to_code=False)
        try:
            with convert_frame.compile_lock, patches(), config.patch(recompile_limit=32):
                return convert(frame, *args, **kwargs)
        except Exception as error:
            return ConvertFrameReturn(apply_to_code=failed(frame.f_code, error))

    callback._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    context.callback = callback
    return context


def _as_plain(
    ours: type[torch.Tensor], methods: Mapping[str, Callable[..., object]]
) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Patches under which Dynamo traces our tensors as plain ones, and stops where code could tell them apart."""
    from unittest.mock import patch

    from torch._dynamo import config, exc, side_effects
    from torch._dynamo.symbolic_convert import InstructionTranslator as Tracer
    from torch._dynamo.variables import ConstantVariable, TensorVariable, UserFunctionVariable, builder
    from torch._dynamo.variables.base import VariableTracker as Variable
    from torch._dynamo.variables.misc import LoggingLoggerVariable as Logger

    own_names = {name for name in dir(ours) if not hasattr(torch.Tensor, name)} - {*methods}
    wrap, wrap_float = builder.VariableBuilder._wrap, builder.VariableBuilder.wrap_symfloat
    infer = builder.infer_subclass_type
    call, has = TensorVariable.call_method, TensorVariable.call_obj_hasattr
    log, store = Logger.call_method, side_effects.SideEffects.store_attr

    def stop(what: str) -> None:
        end_graph = getattr(exc, "unimplemented_v2", None) or exc.unimplemented
        why = "Only a real tensor can tell."
        end_graph(gb_type=f"a use of {what}", context="", explanation=why, hints=[])

    def wrapped(self: builder.VariableBuilder, value: object) -> Variable:
        if value is ours:
            stop("om.Tensor")
        if not isinstance(value, ours):
            return wrap(self, value)
        traced.tensor = value
        return self.wrap_tensor(value)

    def wrapped_float(self: builder.VariableBuilder, value: float) -> Variable:
        # A float that has been seen to change, such as a learning rate, becomes an input of the graph.
        with config.patch(automatic_dynamic_shapes=True):
            return wrap_float(self, value)

    def called(
        self: TensorVariable, tx: Tracer, name: str, args: list[Variable], kwargs: dict[str, Variable]
    ) -> Variable:
        if name in methods:
            return UserFunctionVariable(methods[name]).call_function(tx, [self, *args], kwargs)  # type: ignore[arg-type]
        if name in own_names:
            stop(f".{name}()")
        return call(self, tx, name, args, kwargs)

    def had(self: TensorVariable, tx: Tracer, name: str) -> Variable:
        if name in own_names or name in methods:
            stop(f".{name}")
        return has(self, tx, name)

    def stored(self: side_effects.SideEffects, item: Variable, name: str, *args: Any, **kwargs: Any) -> None:
        # After `p -= step` Dynamo no longer knows that `p` came from outside, and would drop `p.grad = None`.
        if isinstance(item, TensorVariable) and item.source is None:
            stop(f".{name} =")
        store(self, item, name, *args, **kwargs)

    def logged(
        self: Logger, tx: Tracer, name: str, args: list[Variable], kwargs: dict[str, Variable]
    ) -> Variable:
        # A message that is logged once only, as libraries do with warnings, can be logged now.
        method = getattr(getattr(self, "value", None), name, None)
        if hasattr(method, "cache_info") and not kwargs and all(arg.is_python_constant() for arg in args):
            method(*(arg.as_python_constant() for arg in args))  # type: ignore[misc]
            return ConstantVariable.create(None)
        return log(self, tx, name, args, kwargs)

    @contextlib.contextmanager
    def patches() -> Iterator[None]:
        with (
            patch.multiple(builder.VariableBuilder, _wrap=wrapped, wrap_symfloat=wrapped_float),
            patch.object(traced, "tensor", None),
            # A plain tensor on a GPU mixes in with ours, which say `cpu`.
            torch._functorch.config.patch(fake_tensor_prefer_device_type="cpu"),
            patch.multiple(side_effects.SideEffects, store_attr=stored),
            patch.multiple(Logger, call_method=logged),
            patch.multiple(TensorVariable, call_method=called, call_obj_hasattr=had),
            patch.multiple(builder, infer_subclass_type=lambda x: None if isinstance(x, ours) else infer(x)),
        ):
            yield

    return patches


def trace_instead(wrapper: Callable[..., object], function: Callable[..., object]) -> None:
    """Where Dynamo meets a call of `wrapper`, it traces `function`."""
    wrapper._torchdynamo_inline = function  # type: ignore[attr-defined]

"""Every use of torch's private API, so that a new torch has one file to break."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
no_torch_function = torch._C._disabled_torch_function_impl
make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass

# Our tensors carry a dispatch key that lies above autograd and autocast and has no kernels in torch. It lets
# us catch a few ops whole, without the cost that `__torch_function__` adds to every op and attribute.
_CATCHING = "DeferredInit"
_catching_key = torch._C._dispatch_key_parse(_CATCHING)
CATCHING_KEYS = torch._C.DispatchKeySet(_catching_key)
_libraries: list[torch.library.Library] = []


def catch_whole(name: str, kernel: Callable[..., Any]) -> None:
    """Run `kernel(usual, *args)` for an aten op on our tensors. `usual(*args)` is torch's own way on."""
    if not _libraries:
        _libraries.extend(torch.library.Library(space, "IMPL") for space in ("_", "aten"))
        _libraries[0].fallback(torch.library.fallthrough_kernel, _CATCHING)
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def caught(keys: Any, *args: Any, **kwargs: Any) -> Any:
        below = keys.remove(_catching_key)
        return kernel(lambda *a, **k: op.redispatch(below, *a, **k), *args, **kwargs)

    _libraries[1].impl(name, caught, _CATCHING, with_keyset=True)


def schema(op: Any) -> Any:
    return op._schema


def is_dispatched(op: Any) -> bool:
    """False for the overloads that only TorchScript has."""
    return torch._C._dispatch_has_kernel(op.name())


def is_composite(op: Any) -> bool:
    """Whether torch defines the op only in terms of others."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return torch._C._dispatch_has_kernel(op.name()) and has(op.name(), "CompositeImplicitAutograd")


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a composite op's own definition, not the Python one that tracing may have put in its place."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decomposition(op: Any) -> Callable[..., Any] | None:
    """The op in terms of others: the definition that torch itself runs, or else the one for compilers."""
    from torch._decomp import decomposition_table

    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeExplicitAutograd"):
        return functools.partial(op._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)
    return decomposition_table.get(op)


def custom_op_function(op: Any) -> Callable[..., Any] | None:
    """The Python function behind an op made by `torch.library.custom_op`."""
    definition = torch._library.custom_ops._maybe_get_opdef(op)
    return definition and definition._init_fn


def custom_op_overload(op: Any) -> Any:
    return getattr(op, "_opoverload", op)


def lazy_bits(tensor: torch.Tensor) -> int:
    """1 for a pending conjugation, plus 2 for a pending negation."""
    return tensor.is_conj() + 2 * tensor.is_neg()


def set_lazy_bits(tensor: torch.Tensor, bits: int) -> None:
    torch._C._set_conj(tensor, bool(bits & 1))
    torch._C._set_neg(tensor, bool(bits & 2))


def gradient_hooks(tensor: torch.Tensor) -> Sequence[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: run `callback` when it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_id() -> int:
    """The running backward pass, or -1."""
    return torch._C._current_graph_task_id()


@contextlib.contextmanager
def usual_dispatch() -> Iterator[None]:
    """Inside `__torch_dispatch__`, let plain tensors have their lazy conjugation and negation again."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.Conjugate, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.Negative, False),
    ):
        yield


def print_options() -> Any:
    return torch._tensor_str.PRINT_OPTS


def summarised() -> contextlib.AbstractContextManager[Any]:
    """Print every tensor as torch prints a large one."""
    return torch._tensor_str.printoptions(threshold=0)


def catching() -> contextlib.AbstractContextManager[Any]:
    """Inside `__torch_dispatch__`, catch ops whole again."""
    return torch._C._SetExcludeDispatchKeyGuard(_catching_key, False)


def below_autograd(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Hand a composite op to `__torch_dispatch__` whole. For calls that need no gradient."""
    with torch._C._AutoDispatchBelowAutograd(), torch._C._SetExcludeDispatchKeyGuard(_catching_key, True):
        return op(*args, **kwargs)


def forward_ad_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def nccl_group(store: Any, rank: int, size: int, device: torch.device, timeout: Any) -> Any:
    """A connected NCCL (or RCCL) group, outside torch.distributed's registry."""
    options = torch.distributed.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout
    backend = torch.distributed.ProcessGroupNCCL(store, rank, size, options)
    backend.eager_connect_single_device(device)
    return wrap_backend(backend, store, device, torch.distributed.ProcessGroup.BackendType.NCCL)


def wrap_backend(backend: Any, store: Any, device: torch.device, kind: Any) -> Any:
    group = torch.distributed.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    return group


def grouped_transfers(group: Any, device: torch.device, transfers: Any) -> list[Any]:
    """Start `(sending, peer, tensor)` transfers together, as NCCL needs if they are not to deadlock."""
    coalesce = group._get_backend(device).supports_coalescing
    if coalesce:
        group._start_coalescing(device)
    works = [
        (group.send if sending else group.recv)([tensor], peer, 0) for sending, peer, tensor in transfers
    ]
    return [group._end_coalescing(device)] if coalesce else works


def flat_collective(group: Any, name: str) -> Any:
    """A group's all_gather or reduce_scatter on single tensors. They have public names from torch 2.13."""
    older = {"all_gather": "_allgather_base", "reduce_scatter": "_reduce_scatter_base"}[name]
    return getattr(group, f"{name}_single", None) or getattr(group, older)


def op_names() -> list[str]:
    """The name of every aten op, without overloads."""
    names = torch._C._dispatch_get_all_op_names()
    return sorted({name[6:].partition(".")[0] for name in names if name.startswith("aten::")})


class PythonWork:
    """The private name by which torch.distributed calls a call in flight."""

    def _source_rank(self: Any) -> int:
        return self.source_rank()


class PythonGroup:
    """The private names by which torch calls a process group, for one with no C++ backend inside."""

    _device_types = property(lambda _: [torch.device("cpu"), torch.device("cuda")])
    supports_splitting = supports_coalescing = False

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _allgather_base(self: Any, *arguments: Any) -> Any:
        return self.all_gather_single(*arguments)

    def _reduce_scatter_base(self: Any, *arguments: Any) -> Any:
        return self.reduce_scatter_single(*arguments)

    def _start_coalescing(self, device: torch.device) -> None:
        """Calls start one by one, as ever."""

    def _end_coalescing(self: Any, device: torch.device) -> Any:
        return self.calls_in_flight()


def swap(a: torch.Tensor, b: torch.Tensor) -> None:
    """As `torch.utils.swap_tensors`, but also while an old autograd graph still refers to `a`."""
    swap_natives(a, b)
    a.__class__, b.__class__ = b.__class__, a.__class__
    a.__dict__, b.__dict__ = b.__dict__, a.__dict__


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dictionaries of a module's own parameters and buffers. Entries may be None."""
    return module._parameters, module._buffers


def drop_forward_hooks(module: torch.nn.Module) -> None:
    module._forward_hooks.clear()
    module._forward_pre_hooks.clear()


def watching(watch: Callable[[Any, Sequence[Any], Any], None]) -> contextlib.AbstractContextManager[Any]:
    """Inside the block, call `watch(op, args, result)` after each op."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            watch(func, args, result)
            return result

    return Watching()


def suggested_format(tensor: torch.Tensor) -> torch.memory_format:
    """The order in memory that torch's kernels read off a tensor's strides."""
    return torch._prims_common.suggest_memory_format(tensor)


@contextlib.contextmanager
def without_onednn() -> Iterator[None]:
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)


def python_kernel(op: Any) -> Callable[..., Any] | None:
    """What calls an op's own kernel, past all other dispatch, if Python registered that kernel."""
    table = torch._C._dispatch_dump(op.name())
    for key in ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CUDA"):
        if line := re.search(rf"^{key}(\[alias\])?: .*", table, re.MULTILINE):
            compiled = re.search(r"\.(cpp|cc|cu|h):\d", line[0])
            return None if compiled else functools.partial(op._op_dk, torch._C._dispatch_key_parse(key))
    return None


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def inductor(function: Callable[..., Any], examples: Sequence[torch.Tensor]) -> Callable[..., Any]:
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


def keeps_graph() -> bool:
    """Inside a backward pass: whether it was given `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def saved_tensors_are_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def transforms_active() -> bool:
    """Whether a `torch.func` transform or forward-mode autograd is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad_active()


def mode_change(node: Any) -> tuple[str, Any] | None:
    """What a node of Dynamo's graph does to the thread's modes: ("grad", on), ("enter", changes), ("exit", None).

    ("none", None) is for a node that has no effect on us, and ("other", None) for one that is not understood.
    """
    name, args = getattr(node.target, "__name__", ""), node.args
    if node.op != "call_function":
        return None
    if name == "_set_grad_enabled":
        return "grad", args[0]
    if name == "_enter_inference_mode":
        return "enter", {"grad": not args[0]}
    if name == "_enter_autocast":
        device, dtype, enabled = (*args, None, True)[:3] if len(args) == 1 else (*args, True)[:3]
        return "enter", {"autocast": (enabled, dtype)} if device == "cpu" else {}
    if name in ("_exit_autocast", "_exit_inference_mode"):
        return "exit", None
    if name in ("_log_api_usage_once", "_backend_from_string", "_sdpa_kernel"):
        return "none", None
    changes_state = not node.all_input_nodes and not torch.is_tensor(node.meta.get("example_value"))
    return ("other", None) if changes_state or name.endswith("_decrement_nesting") else None


def restore_checkpoints(graph: Any) -> None:
    """Dynamo's stand-in for `checkpoint` counts on AOTAutograd: run as it is, it would draw new dropout masks."""
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
                    node.target = checkpoint
                    module.recompile()


def checkpoint(body: Any, *args: Any, **options: Any) -> Any:
    import torch.utils.checkpoint

    if context := body.meta.get("_checkpoint_context_fn"):
        options["context_fn"] = context
    return torch.utils.checkpoint.checkpoint(body, *args, **{**options, "use_reentrant": False})


def graph_break(graph: Any) -> tuple[str, str, int] | None:
    """Why Dynamo ended a graph before its function's end, and at which file and line."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break or not reason.user_stack:
        return None
    return reason.reason.strip().splitlines()[0], reason.user_stack[-1].filename, reason.user_stack[-1].lineno


def never_trace(paths: Sequence[str]) -> None:
    """Make Dynamo end its graph at a call of any function whose file's path starts with one of these."""
    from torch._dynamo import trace_rules

    trace_rules.SKIP_DIRS.extend(paths)
    trace_rules._recompile_re()


def dynamo(
    backend: Callable[..., Any],
    ours: type,
    methods: dict[str, Callable[..., Any]],
    skipped: Callable[[str], bool],
    failed: Callable[[Any, Exception], bool],
) -> Callable[[Any], Any]:
    """Dynamo as a decorator of functions, with static shapes, that takes tensors of the class `ours` for plain ones.

    `methods` are traced in place of those of the same name. A frame whose file is `skipped` runs as it is, with
    all that it calls. `failed(code, error)` says whether never to try again a frame that Dynamo could not trace.
    """
    import torch._dynamo
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    context: Any = torch._dynamo.optimize(backend, dynamic=False)
    convert, patches = context.callback, _as_plain(ours, methods)

    def callback(frame: Any, *args: Any, **kwargs: Any) -> Any:
        if skipped(frame.f_code.co_filename):
            wholly = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
            return ConvertFrameReturn(wholly, apply_to_code=False)
        try:
            with (
                torch._dynamo.convert_frame.compile_lock,
                patches(),
                torch._dynamo.config.patch(recompile_limit=32),
            ):
                return convert(frame, *args, **kwargs)
        except Exception as error:
            return ConvertFrameReturn(apply_to_code=failed(frame.f_code, error))

    callback._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    context.callback = callback
    return context


def _as_plain(ours: type, methods: dict[str, Callable[..., Any]]) -> Callable[[], Any]:
    """Patches under which Dynamo traces our tensors as plain ones, and stops where code could tell them apart."""
    from unittest.mock import patch

    from torch._dynamo import config, exc, side_effects
    from torch._dynamo.variables import ConstantVariable, TensorVariable, UserFunctionVariable, builder, misc

    own_names = {name for name in dir(ours) if not hasattr(torch.Tensor, name)} - {*methods}
    wrap, wrap_float = builder.VariableBuilder._wrap, builder.VariableBuilder.wrap_symfloat
    infer, call, has = (
        builder.infer_subclass_type,
        TensorVariable.call_method,
        TensorVariable.call_obj_hasattr,
    )

    log, store = misc.LoggingLoggerVariable.call_method, side_effects.SideEffects.store_attr

    def stop(what: str) -> None:
        end_graph = getattr(exc, "unimplemented_v2", None) or exc.unimplemented
        end_graph(
            gb_type=f"a use of {what}", context="", explanation="Only a real tensor can tell.", hints=[]
        )

    def wrapped(self: Any, value: Any) -> Any:
        if value is ours:
            stop("om.Tensor")
        return self.wrap_tensor(value) if type(value) is ours else wrap(self, value)

    def wrapped_float(self: Any, value: float) -> Any:
        # A float that has been seen to change, such as a learning rate, becomes an input of the graph.
        with config.patch(automatic_dynamic_shapes=True):
            return wrap_float(self, value)

    def called(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in methods:
            return UserFunctionVariable(methods[name]).call_function(tx, [self, *args], kwargs)  # type: ignore[arg-type]
        if name in own_names:
            stop(f".{name}()")
        return call(self, tx, name, args, kwargs)

    def had(self: Any, tx: Any, name: str) -> Any:
        if name in own_names or name in methods:
            stop(f".{name}")
        return has(self, tx, name)

    def stored(self: Any, item: Any, name: str, *args: Any, **kwargs: Any) -> None:
        # After `p -= step` Dynamo no longer knows that `p` came from outside, and would drop `p.grad = None`.
        if isinstance(item, TensorVariable) and item.source is None:
            stop(f".{name} =")
        store(self, item, name, *args, **kwargs)

    def logged(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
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
            patch.multiple(side_effects.SideEffects, store_attr=stored),
            patch.multiple(misc.LoggingLoggerVariable, call_method=logged),
            patch.multiple(TensorVariable, call_method=called, call_obj_hasattr=had),
            patch.object(
                builder, "infer_subclass_type", lambda value: None if type(value) is ours else infer(value)
            ),
        ):
            yield

    return patches


def with_lazy_bits(tensor: torch.Tensor, bits: int) -> torch.Tensor:
    """A view with a pending conjugation (1), negation (2), or both."""
    tensor = torch.ops.aten._conj(tensor) if bits & 1 else tensor
    return torch.ops.aten._neg_view(tensor) if bits & 2 else tensor


def tracing() -> bool:
    """Whether torch.compile is looking at tensors, for their metadata alone."""
    return torch._guards.TracingContext.try_get() is not None


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def trace_instead(wrapper: Callable[..., Any], function: Callable[..., Any]) -> None:
    """Where Dynamo meets a call of `wrapper`, it traces `function`."""
    wrapper._torchdynamo_inline = function  # type: ignore[attr-defined]


OVERRIDABLE_MODULE_METHODS = (
    "train",
    "to",
    "_apply",
    "state_dict",
    "load_state_dict",
    "_load_from_state_dict",
)


def unwrapped(function: Any) -> Any:
    """An op without its Python wrapper; any other function as it is."""
    return function._op if isinstance(function, OpOverload) else function


# Native code that asks such a tensor for its memory gets an error, rather than a null pointer.
forbid_memory_access: Callable[[torch.Tensor], None] = torch._C._set_throw_on_mutable_data_ptr


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether this is the wrapper that vmap, or another function transform, puts round a tensor."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_functorch_wrapped_tensor(tensor)


def holders(tensor: torch.Tensor) -> int:
    """How many native objects refer to a tensor: its views, nodes of autograd, a parameter whose gradient it is."""
    return tensor._use_count() - 1


def swap_natives(a: torch.Tensor, b: torch.Tensor) -> None:
    """Python's references to `a` and `b` change places. Native ones do not."""
    torch._C._swap_tensor_impl(a, b)

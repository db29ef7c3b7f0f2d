"""The private side of Dynamo and Inductor, and the patches under which Dynamo takes our tensors for plain ones."""

import contextlib
import functools
import math
import operator
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from onemesh.torch_compat import settings
from onemesh.torch_compat.step_tracing import StepTracer

if TYPE_CHECKING:  # To import Dynamo takes a second.
    from torch._dynamo.types import ConvertFrameReturn

T = TypeVar("T")

_MOST_TRACES = 32  # of one function
# Dynamo fails where a call's own arguments are bad, which says nothing of the next call.
_MOST_FAILURES = 3


_TORCH = os.path.dirname(torch.__file__) + os.sep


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
    gives_value = isinstance(node.meta.get("example_value"), torch.Tensor | torch.SymInt)
    changes_state = not node.all_input_nodes and not gives_value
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


def size_symbols(node: Node) -> set[Hashable]:
    """The symbols in the sizes and strides of a node's result, or in its value if that is an integer."""
    found: set[Hashable] = set()
    for value in tree_leaves(node.meta.get("example_value")):
        strides = value.stride() if isinstance(value, torch.Tensor) and value.layout == torch.strided else ()
        for number in (*value.shape, *strides) if isinstance(value, torch.Tensor) else (value,):
            if isinstance(number, torch.SymInt | torch.SymBool):
                found |= number.node.expr.free_symbols
    return found


def compute_sizes(graph: GraphModule) -> None:
    """Work symbolic sizes out from the graph's integer inputs, so that reading one waits for no tensor."""
    from torch.utils._sympy.printers import PythonPrinter

    def formula(node: Node) -> Any:
        value = node.meta.get("example_value")
        return value.node.expr if isinstance(value, torch.SymInt) else None

    nodes = list(graph.graph.nodes)
    given = {formula(node): node for node in nodes if node.op == "placeholder"}
    for node in nodes:
        source = node.args[0] if node.target is operator.getitem else node
        reads = getattr(source, "target", None) in ("size", "numel", torch.numel, torch.ops.aten.sym_size.int)
        if reads and (size := formula(node)) is not None and size.free_symbols <= given.keys():
            symbols = sorted(size.free_symbols, key=str)
            node.op, node.args, node.kwargs = "call_function", tuple(given[symbol] for symbol in symbols), {}
            node.target = _function(", ".join(map(str, symbols)), PythonPrinter().doprint(size))
    for node in reversed(nodes):
        computed = node.op == "call_function" and formula(node) is not None
        if (computed or (node.op, node.target) == ("call_method", "size")) and not node.users:
            graph.graph.erase_node(node)


@functools.cache
def _function(parameters: str, formula: str) -> Callable[..., int]:
    function = eval(f"lambda {parameters}: {formula}", {"math": math, "torch": torch})
    function.__name__ = "size"
    return function


def never_trace(paths: Sequence[str]) -> None:
    """Extend Dynamo's skip list, which has no public setter: a call into these files or folders ends a graph."""
    from torch._dynamo import trace_rules

    trace_rules.SKIP_DIRS.extend(paths)
    trace_rules._recompile_re()


class Dynamo:
    """A decorator of functions, which traces them and takes tensors of the class `ours` for plain ones.

    `methods` are traced in place of those of the same name. A frame whose file is `skipped` runs as it is, with
    all that it calls. `report` is told why, whenever a frame runs that has not been traced to its end.
    """

    def __init__(
        self,
        backend: Callable[..., object],
        ours: type[torch.Tensor],
        methods: Mapping[str, Callable[..., object]],
        steps: StepTracer,
        skipped: Callable[[str], bool],
        report: Callable[[str], None],
    ) -> None:
        from torch._dynamo import optimize
        from torch._dynamo.utils import ExactWeakKeyDictionary

        def checked(*graph: object) -> object:
            steps.check()
            return backend(*graph)

        context: Any = optimize(checked)
        self._context, self._convert, self._steps = context, context.callback, steps
        self._patches = _as_plain(ours, methods, steps.patch())
        self._skipped, self._report = skipped, report
        self._given_up, self._failures = ExactWeakKeyDictionary(), ExactWeakKeyDictionary()  # by code
        self._convert.traces_ours = True  # see `higher_order.redirect_compiling`
        context.callback = callback = functools.partial(self.convert)
        callback._torchdynamo_orig_backend = self._convert  # type: ignore[attr-defined]

    def __call__(self, function: Callable[..., T]) -> Callable[..., T]:
        return self._context(function)

    def convert(self, frame: FrameType, *args: object, **kwargs: object) -> "ConvertFrameReturn":
        """What Dynamo calls for a frame that no earlier trace fits."""
        from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

        code = frame.f_code
        if self._skipped(code.co_filename):
            wholly = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
            # torch's own files must stay open to a user's `torch.compile`.
            return ConvertFrameReturn(wholly, apply_to_code=not code.co_filename.startswith(_TORCH))
        # Left to Dynamo, such a frame would be skipped for good, and in silence.
        if known := self._given_up.get(code):
            self._report(known[1])
            return known[0]
        try:
            (result, reason), guard = self._steps.traced(lambda: self._trace(frame, args, kwargs))
        except Exception as error:
            result = ConvertFrameReturn(apply_to_code=False)
            cause = getattr(error, "inner_exception", error)  # of the backend's
            reason = f"{_named(code)}: Dynamo cannot trace it ({type(cause).__name__}: {_headline(cause)})"
            self._failures[code] = self._failures.get(code, 0) + 1
            if self._failures[code] >= _MOST_FAILURES:
                self._given_up[code] = result, reason
        else:
            if guard and result.guarded_code:
                _add_guard(result.guarded_code, guard)
            if reason and result.guarded_code:
                # As the last guard, it runs whenever this trace is chosen, though that may have no graph.
                _add_guard(result.guarded_code, functools.partial(self._reported, reason))
            elif reason:
                result.apply_to_code, self._given_up[code] = False, (result, reason)
        if reason:
            self._report(reason)
        return result

    def _reported(self, reason: str) -> bool:
        self._report(reason)
        return True

    def _trace(
        self, frame: FrameType, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple["ConvertFrameReturn", str | None]:
        """Also says why the trace does not cover the whole frame. Dynamo's own records have that."""
        from torch._dynamo import config, convert_frame, utils

        with convert_frame.compile_lock, self._patches(), config.patch(recompile_limit=_MOST_TRACES):
            breaks, before = len(utils.graph_break_reasons), utils.get_compilation_metrics()[-1:]
            result = self._convert(frame, *args, **kwargs)
            ends, after = utils.graph_break_reasons[breaks:], utils.get_compilation_metrics()[-1:]
        if ends and ends[-1].user_stack:
            line = ends[-1].user_stack[-1]
            return result, f"the graph ends at {line.filename}:{line.lineno}: {_headline(ends[-1].reason)}"
        if result.guarded_code:
            return result, None
        if result.frame_exec_strategy.cur_action.name == "RUN_ONLY":
            return result, f"{_named(frame.f_code)}: it has been traced {_MOST_TRACES} times already"
        record = after[0] if after and not (before and after[0] is before[0]) else None
        if record and (cause := record.fail_reason or min(record.restart_reasons or (), default=None)):
            file, number = record.fail_user_frame_filename, record.fail_user_frame_lineno
            where = f", at {file}:{number}" if file else ""
            return result, f"{_named(frame.f_code)}: Dynamo cannot trace it ({_headline(cause)}{where})"
        return result, None


def _named(code: CodeType) -> str:
    return f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}"


def _headline(cause: object) -> str:
    return str(cause).strip().partition("\n")[0]


def _add_guard(guarded: Any, holds: Callable[[], object]) -> None:
    """It comes after the trace's other guards."""
    add = guarded.guard_manager.root.add_epilogue_lambda_guard
    try:
        add(lambda scope: holds(), ["onemesh"], None)
    except TypeError:  # An older torch takes no stack.
        add(lambda scope: holds(), ["onemesh"])


def _as_plain(
    ours: type[torch.Tensor], methods: Mapping[str, Callable[..., object]], *more: tuple[object, str, object]
) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Patches under which Dynamo traces our tensors as plain ones, and stops where code could tell them apart.

    They hold only while it traces one of our frames, under its own lock. Its hook for subclasses,
    `__tensor_flatten__`, would trace through our dispatch and guard every parameter in Python. Its hook for
    loggers drops their messages.
    """
    from torch._dynamo import exc, side_effects
    from torch._dynamo.symbolic_convert import InstructionTranslator as Tracer
    from torch._dynamo.variables import ConstantVariable, TensorVariable, UserFunctionVariable, builder
    from torch._dynamo.variables.base import VariableTracker as Variable
    from torch._dynamo.variables.misc import LoggingLoggerVariable as Logger

    own_names = {name for name in dir(ours) if not hasattr(torch.Tensor, name)} - {*methods}
    wrap, infer = builder.VariableBuilder._wrap, builder.infer_subclass_type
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

    replacements = [
        (builder.VariableBuilder, "_wrap", wrapped),
        (builder, "infer_subclass_type", lambda x: None if isinstance(x, ours) else infer(x)),
        (TensorVariable, "call_method", called),
        (TensorVariable, "call_obj_hasattr", had),
        (side_effects.SideEffects, "store_attr", stored),
        (Logger, "call_method", logged),
        (traced, "tensor", None),
        *more,
    ]

    @contextlib.contextmanager
    def patches() -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            # A plain tensor on a GPU mixes in with ours, which say `cpu`.
            undo.enter_context(torch._functorch.config.patch(fake_tensor_prefer_device_type="cpu"))
            for owner, name, replacement in replacements:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, replacement)
            yield

    return patches


def trace_instead(wrapper: Callable[..., object], function: Callable[..., object]) -> None:
    """Where Dynamo meets a call of `wrapper`, it traces `function`."""
    wrapper._torchdynamo_inline = function  # type: ignore[attr-defined]

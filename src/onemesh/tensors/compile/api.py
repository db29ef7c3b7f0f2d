"""`compile`, and what it gives Dynamo as a backend."""

import builtins
import contextlib
import functools
import operator
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.fx import GraphModule, map_arg

from onemesh import torch_private
from onemesh.controller import profiling
from onemesh.controller.pool import Pool
from onemesh.controller.runtime import current_pool
from onemesh.controller.sites import user_site
from onemesh.errors import first_line
from onemesh.protocol.commands import CALL, FETCH, RUN, Command
from onemesh.tensors.compile import inlined
from onemesh.tensors.compile.lines import lines_of
from onemesh.tensors.compile.runs import note
from onemesh.tensors.compile.segments import Segment
from onemesh.tensors.tensor import Tensor
from onemesh.torch_private import capture

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = Path(inlined.__file__).parents[2]
# The files of ours that Dynamo may trace into: for placements, `om.autocast`, and the hooks of `parallelize`.
_TRACED = ("layout/placements.py", "tensors/factories.py", "tensors/compile/inlined.py", "nn/traced.py")
# An optimizer's step is few commands already, and tracing one takes longer than tracing its model.
_NEVER_COMPILED = (f"{_PACKAGE}{os.sep}", os.path.dirname(torch.optim.__file__) + os.sep)
# Dynamo fails where a call's own arguments are bad, which says nothing of the next call.
_MOST_FAILURES = 3

_failures: Counter[Any] = Counter()


def compile(fn: F) -> F:
    """A function or module that gives the same results as `fn`, run as whole graphs.

    What cannot be captured runs op by op, and `profile().not_captured` names it.
    """
    if isinstance(fn, CompiledModule):
        return fn
    if isinstance(fn, nn.Module):
        return CompiledModule(fn)  # type: ignore[return-value]
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"compile takes a function or a torch.nn.Module, not {fn!r}.")
    return functools.wraps(fn)(_compiled(fn))  # type: ignore[return-value]


class CompiledModule(nn.Module):
    """Shares all its state with the module, so names, modes and hooks are the same. Only a call differs."""

    __slots__ = ("_call", "_module")

    def __init__(self, module: nn.Module) -> None:
        for name, value in (("__dict__", module.__dict__), ("_module", module), ("_call", _compiled(module))):
            object.__setattr__(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return CompiledModule, (self._module,)

    def __repr__(self) -> str:
        return f"compiled {self._module!r}"


def _delegate(name: str) -> None:
    """The module's class may have its own version of this method."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._module, name)(*args, **kwargs)
        return self if result is self._module else result

    setattr(CompiledModule, name, method)


for _name in torch_private.OVERRIDABLE_MODULE_METHODS:
    _delegate(_name)


def _compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    traced = _dynamo()(fn if _is_users(fn) else _caller(fn))

    def call(*args: Any, **kwargs: Any) -> Any:
        if profiling.active:
            with _watched(current_pool()):
                return traced(*args, **kwargs)
        return traced(*args, **kwargs)

    capture.trace_instead(call, fn)
    return call


def _is_users(fn: Any) -> bool:
    """Whether Dynamo can start at `fn` itself."""
    code = getattr(fn, "__code__", None)
    return code is not None and not code.co_filename.startswith(
        (str(_PACKAGE), os.path.dirname(torch.__file__) + os.sep)
    )


def _caller(fn: Any) -> Callable[..., Any]:
    """Dynamo keeps its graphs with a function's code, so each module gets code of its own."""
    source = "lambda fn: lambda *args, **kwargs: fn(*args, **kwargs)"
    # `user_site` takes a name that starts so for a library's.
    return eval(builtins.compile(source, "<frozen onemesh call>", "eval"), {"__name__": "compiled"})(fn)


@functools.cache
def _dynamo() -> Callable[[Any], Any]:
    files = (path for path in _PACKAGE.rglob("*.py") if path.relative_to(_PACKAGE).as_posix() not in _TRACED)
    capture.never_trace([str(path) for path in files])
    torch.compiler.allow_in_graph(inlined.IN_GRAPH)
    # Dynamo cannot follow the lazy loading of these names.
    for name in ("Partial", "Replicate", "Shard", "Tensor", "autocast"):
        getattr(import_module("onemesh"), name)
    methods = {"redistribute": inlined.redistribute}
    return capture.dynamo(_backend, Tensor, methods, lambda file: file.startswith(_NEVER_COMPILED), _failed)


def _failed(code: Any, error: Exception) -> bool:
    cause = first_line(error)
    note(f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}: Dynamo cannot trace it ({cause})")
    _failures[code] += 1
    return _failures[code] >= _MOST_FAILURES


def _backend(graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    capture.restore_checkpoints(graph)
    nodes = graph.graph.nodes
    lines, grad = lines_of(graph)
    segment, inputs = Segment(lines), [node for node in nodes if node.op == "placeholder"]
    attributes = {node: operator.attrgetter(node.target)(graph) for node in nodes if node.op == "get_attr"}
    results = next(node for node in nodes if node.op == "output").args[0]
    ended = capture.graph_break(graph)

    def run(*args: Any) -> Any:
        env = dict(zip(inputs, args)) | attributes
        segment(env)
        if grad is not None:
            torch.set_grad_enabled(grad)
        if ended and profiling.active:
            note("the graph ends at {1}:{2}: {0}".format(*ended))
        return map_arg(results, env.__getitem__)

    return run


class _Watch:
    """Stands in for the stream during a profiled call, and names the ops that are given one by one."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._stream, self._thread = pool, pool.stream, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def emit(self, command: Command) -> None:
        self._note(command)
        self._stream.emit(command)

    def extend(self, commands: Sequence[Command]) -> None:
        for command in commands[:1]:
            self._note(command)
        self._stream.extend(commands)

    def _note(self, command: Command) -> None:
        code = command[1]
        if threading.get_ident() != self._thread or code not in (RUN, CALL, FETCH):
            return
        name = "reading a value" if code == FETCH else command[3].name if code == CALL else None
        if code == RUN:
            step = next(iter(self._pool.programs[command[2]].parts.values()))
            # Views, and carrying a write over to a view's base, follow a graph as they follow an op.
            computes = any(piece is None or piece.strides is not None for piece in step.outputs)
            name = step.name if computes else None
        if name:
            note("{} at {}:{}".format(name, *user_site()))


@contextlib.contextmanager
def _watched(pool: Pool) -> Iterator[None]:
    stream = pool.stream
    if isinstance(stream, _Watch):
        yield
        return
    pool.stream = _Watch(pool)  # type: ignore[assignment]
    try:
        yield
    finally:
        pool.stream = stream

"""Sets Dynamo up for onemesh tensors, and is the backend that gets its graphs."""

import builtins
import contextlib
import functools
import itertools
import operator
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import TypeVar

import torch
from torch.fx import GraphModule, map_arg

from onemesh.compiler import inlined, opaque
from onemesh.compiler.lines import Env, lines_of
from onemesh.compiler.steps import markers
from onemesh.compiler.steps.calls import as_one_step
from onemesh.compiler.steps.step import part_for
from onemesh.runtime.controller import profiling
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.controller.profiling import note_uncaptured
from onemesh.runtime.protocol.commands import Command, Fetch, Run, RunSpmd
from onemesh.runtime.protocol.sites import user_site
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat import capture, higher_order
from onemesh.torch_compat.step_tracing import StepTracer

T = TypeVar("T")

_PACKAGE = Path(inlined.__file__).parents[1]
# The files of ours that Dynamo may trace into: placements, `om.autocast`, what `parallelize` adds, stencils, the demo.
_TRACED = (
    "layout/placements.py",
    "tensors/autocast.py",
    "compiler/inlined.py",
    "parallel/traced_hooks.py",
    "parallel/static_caches.py",
    "science/stencil/calls.py",
    "cli/demo.py",
)
# An optimizer's step is few commands already, and tracing one takes longer than tracing its model.
_NEVER_COMPILED = (f"{_PACKAGE}{os.sep}", os.path.dirname(torch.optim.__file__) + os.sep)
_CALLS_THE_USER = str(_PACKAGE / "parallel" / "pipeline" / "schedule.py")

_callers = itertools.count()


def captured(fn: Callable[..., T]) -> Callable[..., T]:
    traced = _dynamo()(fn if _is_users(fn) else _caller(fn))

    def call(*args: object, **kwargs: object) -> T:
        opaque.notice_changes()
        if profiling.active:
            with _watched(current_pool()):
                return as_one_step(traced, *args, **kwargs)
        return as_one_step(traced, *args, **kwargs)

    capture.trace_instead(call, fn)
    return call


def take_over(marker: type) -> None:
    """Have `torch.compile` leave to us the functions that use a module with a hook of this class."""
    higher_order.redirect_compiling(marker, lambda *args, **kwargs: _dynamo().convert(*args, **kwargs))


def _is_users(fn: object) -> bool:
    """Whether Dynamo can start at `fn` itself."""
    code = getattr(fn, "__code__", None)
    libraries = (str(_PACKAGE), os.path.dirname(torch.__file__) + os.sep)
    return code is not None and not code.co_filename.startswith(libraries)


def _caller(fn: Callable[..., T]) -> Callable[..., T]:
    """Each module gets code of its own: Dynamo keeps graphs by code, and which sizes have changed by file name."""
    source = "lambda fn: lambda *args, **kwargs: fn(*args, **kwargs)"
    # `user_site` skips frames whose file starts with "<frozen".
    return eval(
        builtins.compile(source, f"<frozen onemesh call {next(_callers)}>", "eval"), {"__name__": "compiled"}
    )(fn)


@functools.cache
def _dynamo() -> capture.Dynamo:
    files = (path for path in _PACKAGE.rglob("*.py") if path.relative_to(_PACKAGE).as_posix() not in _TRACED)
    capture.never_trace([str(path) for path in files])
    torch.compiler.allow_in_graph([*inlined.IN_GRAPH, opaque.call])
    # Dynamo cannot follow the lazy loading of these names.
    for name in ("Partial", "Replicate", "Shard", "Tensor", "autocast"):
        getattr(import_module("onemesh"), name)
    methods = {"redistribute": inlined.redistribute}
    steps = StepTracer(Tensor, markers.backward, markers.marker_of, markers.containers_of, inlined.STAND_INS)
    return capture.Dynamo(_backend, Tensor, methods, steps, _is_never_compiled, note_uncaptured)


def _is_never_compiled(file: str) -> bool:
    return file.startswith(_NEVER_COMPILED) and file != _CALLS_THE_USER


def _backend(graph: GraphModule, examples: Sequence[object]) -> Callable[..., object]:
    inlined.use_placed(graph)
    capture.restore_checkpoints(graph)
    capture.compute_sizes(graph)
    nodes = graph.graph.nodes
    lines, grad = lines_of(graph)
    segment, inputs = part_for(lines), [node for node in nodes if node.op == "placeholder"]
    attributes = {node: operator.attrgetter(node.target)(graph) for node in nodes if node.op == "get_attr"}
    results = next(node for node in nodes if node.op == "output").args[0]

    def run(*args: object) -> object:
        env: Env = dict(zip(inputs, args)) | attributes
        segment(env)
        if grad is not None:
            torch.set_grad_enabled(grad)
        return map_arg(results, env.__getitem__)

    return run


class _Watch:
    """Stands in for the stream during a profiled call, and tells the profile which ops ran one by one."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._stream, self._thread = pool, pool.stream, threading.get_ident()

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def emit(self, command: Command) -> None:
        self._note(command)
        self._stream.emit(command)

    def extend(self, commands: Sequence[Command]) -> None:
        for command in commands[:1]:
            self._note(command)
        self._stream.extend(commands)

    def _note(self, command: Command) -> None:
        if threading.get_ident() != self._thread:
            return
        name = None
        if isinstance(command, Fetch):
            name = "reading a value"
        elif isinstance(command, RunSpmd):
            name = command.call.name
        elif isinstance(command, Run):
            step = self._pool.sent_plans[command.plan].parts.first
            # Views, and carrying a write over to a view's base, follow a graph as they follow an op.
            computes = any(piece is None or piece.strides is not None for piece in step.outputs)
            name = step.name if computes else None
        if name:
            note_uncaptured("{} at {}:{}".format(name, *user_site()))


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

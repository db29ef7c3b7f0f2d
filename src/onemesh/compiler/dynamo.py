"""Sets Dynamo up for our tensors, and is its backend."""

import builtins
import functools
import operator
import os
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, map_arg

from onemesh.compiler import inlined
from onemesh.compiler.lines import lines_of
from onemesh.compiler.segments import Segment
from onemesh.compiler.watching import watched
from onemesh.errors import first_line
from onemesh.runtime.controller import profiling
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.controller.profiling import note_uncaptured
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat import capture

_PACKAGE = Path(inlined.__file__).parents[1]


# The files of ours that Dynamo may trace into: for placements, `om.autocast`, and the hooks of `parallelize`.
_TRACED = ("layout/placements.py", "tensors/autocast.py", "compiler/inlined.py", "parallel/traced_hooks.py")


# An optimizer's step is few commands already, and tracing one takes longer than tracing its model.
_NEVER_COMPILED = (f"{_PACKAGE}{os.sep}", os.path.dirname(torch.optim.__file__) + os.sep)


# Dynamo fails where a call's own arguments are bad, which says nothing of the next call.
_MOST_FAILURES = 3


_failures: Counter[Any] = Counter()


def captured(fn: Callable[..., Any]) -> Callable[..., Any]:
    traced = _dynamo()(fn if _is_users(fn) else _caller(fn))

    def call(*args: Any, **kwargs: Any) -> Any:
        if profiling.active:
            with watched(current_pool()):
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
    note_uncaptured(
        f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}: Dynamo cannot trace it ({cause})"
    )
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
            note_uncaptured("the graph ends at {1}:{2}: {0}".format(*ended))
        return map_arg(results, env.__getitem__)

    return run

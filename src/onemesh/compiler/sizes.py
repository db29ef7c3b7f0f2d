"""Cuts a graph with symbolic sizes into runs of lines, so that a new size leaves most of them as they were.

In decoding only a few lines of each layer see the growing cache. The cuts are a matter of cost alone: each run is
recorded for the shapes that it really gets.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Node

from onemesh.compiler.lines import Line, inputs_of
from onemesh.nested import leaves
from onemesh.torch_compat import capture

# A size that fewer of the lines depend on than this is kept apart from the rest.
_LOCAL_SHARE = 1 / 3
_NUMBERED = re.compile(r"[.'\[]\d+['\])]*$")  # as Dynamo writes the path of a module in a list
_PLAIN_VALUES = (
    int,
    float,
    complex,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.memory_format,
)


def is_symbolic(lines: Sequence[Line]) -> bool:
    return any(map(_symbols, lines))


def _symbols(line: Line) -> set[Hashable]:
    return {
        symbol for node in (line.node, *line.node.all_input_nodes) for symbol in capture.size_symbols(node)
    }


def runs_of(lines: Sequence[Line]) -> list[list[Line]]:
    """A graph with gradients stays whole, so that its reductions overlap with all of its backward pass."""
    results = leaves([line.node.meta.get("example_value") for line in lines])
    if any(isinstance(result, torch.Tensor) and result.requires_grad for result in results):
        return [list(lines)]
    symbols = {line: _symbols(line) for line in lines}
    users = Counter(symbol for own in symbols.values() for symbol in own)
    local = {symbol for symbol, count in users.items() if count < _LOCAL_SHARE * len(lines)}
    runs = []
    for run in _grouped(lines, lambda line: local.isdisjoint(symbols[line])):
        layers = _grouped(run, _layer)
        runs += layers if len(layers) > 3 and is_symbolic(run) else [run]
    return runs


def _layer(line: Line) -> str | None:
    """The outermost of the line's modules that is one of a list."""
    paths = (path for path, _ in (line.node.meta.get("nn_module_stack") or {}).values())
    return next(filter(_NUMBERED.search, paths), None)


def _grouped(lines: Sequence[Line], key: Callable[[Line], Hashable]) -> list[list[Line]]:
    """The results of an op that has several stay with it."""
    keys: dict[object, Hashable] = {}
    for line in lines:
        keys[line.node] = keys.get(line.node.args[0], key(line)) if line.is_getitem else key(line)
    return [list(run) for _, run in itertools.groupby(lines, lambda line: keys[line.node])]


def outline(lines: Sequence[Line], *results: Sequence[Node]) -> Hashable:
    """Equal for runs that do the same to their inputs, as those of a model's layers do."""
    names = {node: place for place, node in enumerate([*inputs_of(lines), *(line.node for line in lines)])}

    def frozen(argument: Any) -> Any:
        if isinstance(argument, Node):
            return names[argument]
        if isinstance(argument, slice):
            return slice, frozen((argument.start, argument.stop, argument.step))
        if isinstance(argument, dict):
            return dict, frozen(list(argument.items()))
        if isinstance(argument, list | tuple):
            return type(argument), *map(frozen, argument)
        return type(argument), repr(argument) if isinstance(argument, _PLAIN_VALUES) else id(argument)

    calls = [(line.node.op, line.node.target, line.node.args, line.node.kwargs) for line in lines]
    modes = [(line.site, line.grad, line.autocasts, line.attention) for line in lines]
    return frozen([calls, modes, results])

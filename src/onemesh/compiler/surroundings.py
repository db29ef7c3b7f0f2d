"""The Python state that a function can reach by name. If a call changes it, the next call may do something else."""

import functools
import random
import sys
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from onemesh.runtime.protocol.sites import LIBRARIES
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat import internals

_MOST_THINGS, _MOST_ITEMS, _MOST_BYTES = 2000, 256, 1 << 16
_VALUES = (int, float, complex, str, bytes, type(None), np.generic)
# These change without showing it.
_OPAQUE = (Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class Surroundings:
    def __init__(self, function: object) -> None:
        self._generators, self._facts = (random.getstate(), _numpy_state()), list[object]()
        self._seen: dict[int, object] = {}  # It holds them, so that no `id` is used again.
        self._is_opaque = False
        waiting = deque([function])
        while waiting and len(self._seen) < _MOST_THINGS:
            thing = waiting.popleft()
            self._facts.append(repr(thing) if isinstance(thing, _VALUES) else id(thing))
            if not isinstance(thing, _VALUES) and id(thing) not in self._seen:
                self._seen[id(thing)] = thing
                waiting += self._inside(thing)

    def are_as(self, other: "Surroundings") -> bool:
        return not self._is_opaque and self._generators == other._generators and self.have_values_of(other)

    def have_values_of(self, other: "Surroundings") -> bool:
        return self._facts == other._facts

    def _inside(self, thing: Any) -> list[object]:
        if isinstance(thing, FunctionType):
            return [] if thing.__code__.co_filename.startswith(LIBRARIES) else _named_by(thing)
        if isinstance(thing, MethodType):
            return [thing.__self__, thing.__func__]
        if isinstance(thing, functools.partial):
            return [thing.func, thing.args, thing.keywords]
        if isinstance(thing, list | tuple | dict | deque | set):
            items = list(thing.values() if isinstance(thing, dict) else thing)
            return [len(items), *items[-_MOST_ITEMS:]]
        if isinstance(thing, torch.Tensor):  # A write to one of ours shows among the commands.
            return [] if isinstance(thing, Tensor) or thing.is_inference() else [internals.version(thing)]
        if isinstance(thing, np.ndarray):
            return [thing.tobytes()] if thing.nbytes <= _MOST_BYTES else []
        self._is_opaque |= isinstance(thing, _OPAQUE)
        if isinstance(thing, ModuleType | type) or not hasattr(thing, "__dict__"):
            return []
        file = getattr(sys.modules.get(type(thing).__module__), "__file__", None) or ""
        if file.startswith(LIBRARIES) and type(thing).__name__ != "Namespace":
            inner = thing.children() if isinstance(thing, torch.nn.Module) else ()
            reads = thing._reads() if hasattr(type(thing), "_reads") else None  # see `opaque.py`
            return [reads, vars(thing).get("__wrapped__"), *inner]
        return [
            *vars(thing).values(),
            *(x for x in vars(type(thing)).values() if isinstance(x, FunctionType)),
        ]


def _named_by(function: FunctionType) -> list[object]:
    cells = []
    for cell in function.__closure__ or ():
        try:
            cells.append(cell.cell_contents)
        except ValueError:  # not yet assigned
            cells.append(None)
    return [*cells, function.__defaults__, *map(function.__globals__.get, _names(function.__code__))]


def _names(code: CodeType) -> list[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]


def _numpy_state() -> object:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2:]

"""The module hooks that `parallelize` registers. Under `compile` Dynamo traces them, and they only mark tensors.

The rest of their work is to gather and release sharded parameters, which a compiled graph does itself. A call of
a `Hooks` method ends the graph, and the hook then runs as it does uncompiled.
"""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

from torch import nn
from torch.compiler import is_dynamo_compiling

from onemesh.compiler.inlined import Placer
from onemesh.layout.mesh import DeviceMesh
from onemesh.tensors.tensor import unplaced

Args = tuple[object, ...]
Kwargs = dict[str, object]
Arguments = tuple[Args, Kwargs]

IN_MODEL = "_in_parallelized_model"  # an attribute of each of its modules, which a copy of the model has too


class Depth(threading.local):
    def __init__(self) -> None:
        self.modules = 0  # how many of a model's modules are running, traced or not


class Role(NamedTuple):
    """What a module's hooks have to do."""

    takes_batch: bool = False  # A graph looks for the batch in no layer of a stack.
    mesh: DeviceMesh | None = None  # where its arguments are brought
    back: DeviceMesh | None = None  # for an expert: where its result is brought
    experts: int = 0  # how many it has in a list


class Untraced(Protocol):
    """The part of `hooks.Hooks` that is used here."""

    depth: Depth
    additions: int

    def enter(self, hook: "Enter", module: nn.Module, args: Args, kwargs: Kwargs) -> Arguments | None: ...
    def leave(self, hook: "Leave", module: nn.Module, result: object) -> object: ...


def in_models_only(hook: Callable[[nn.Module, str, Any], None]) -> Callable[[nn.Module, str, Any], None]:
    """A hook for registrations, which ends no graph when traced code makes a module, as a slice of layers does."""

    def traced(parent: nn.Module, name: str, child: object) -> None:
        if not is_dynamo_compiling() or hasattr(parent, IN_MODEL):
            hook(parent, name, child)

    return traced


class _Hook:
    def __init__(self, hooks: Untraced, role: Role, batch: Placer | None, to_mesh: Placer | None) -> None:
        self._hooks, self.role, self._batch, self._to_mesh = hooks, role, batch, to_mesh

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(vars(self), _hooks=copy.deepcopy(self._hooks, memo))
        return clone

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled layer opens without onemesh, with a hook of the standard library's that does nothing."""
        return functools.partial, (contextlib.nullcontext().__exit__,)


class Enter(_Hook):
    looked = True  # for the batch, at its last call outside a backward pass

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Arguments | None:
        hooks = self._hooks
        if not is_dynamo_compiling() or hooks.additions != unplaced.additions:
            return hooks.enter(self, module, args, kwargs)
        if self._batch is not None:
            hooks.depth.modules += 1
            if hooks.depth.modules == 1:
                self._batch((args, kwargs))
        if self._to_mesh is not None:
            self._to_mesh((args, kwargs))
        return None


class Leave(_Hook):
    def __call__(self, module: nn.Module, args: Args, result: object) -> object:
        if not is_dynamo_compiling():
            return self._hooks.leave(self, module, result)
        if self._batch is not None:
            self._hooks.depth.modules -= 1
        if self._to_mesh is not None:
            self._to_mesh(result)
        return None

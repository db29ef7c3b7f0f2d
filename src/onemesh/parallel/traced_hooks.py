"""The module hooks that `parallelize` registers. Under `compile` Dynamo traces them, and they only mark tensors.

The rest of their work is to gather and release sharded parameters, which a compiled graph does itself. A call of
a `Hooks` method ends the graph, and the hook then runs as it does uncompiled.
"""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol, Self

from torch import nn
from torch.compiler import is_dynamo_compiling

from onemesh.compiler.inlined import Placer
from onemesh.tensors.tensor import unplaced

Args = tuple[object, ...]
Kwargs = dict[str, object]
Arguments = tuple[Args, Kwargs]

IN_MODEL = "_in_parallelized_model"  # an attribute of each of its modules, which a copy of the model has too


class Depth(threading.local):
    def __init__(self) -> None:
        self.modules = 0  # how many of a model's modules are running, traced or not


class Untraced(Protocol):
    """The part of `hooks.Hooks` that is used here."""

    depth: Depth
    additions: int

    def enter(self, hook: "Enter", module: nn.Module, args: Args, kwargs: Kwargs) -> Arguments | None: ...
    def leave(self, module: nn.Module, result: object) -> None: ...


def in_models_only(hook: Callable[[nn.Module, str, Any], None]) -> Callable[[nn.Module, str, Any], None]:
    """A hook for registrations, which ends no graph when traced code makes a module, as a slice of layers does."""

    def traced(parent: nn.Module, name: str, child: object) -> None:
        if not is_dynamo_compiling() or hasattr(parent, IN_MODEL):
            hook(parent, name, child)

    return traced


class _Hook:
    def __init__(self, hooks: Untraced, batch: Placer | None) -> None:
        """`batch` is for the modules at which a graph looks for the batch. It looks in no layer of a stack."""
        self._hooks, self._batch = hooks, batch

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(vars(self), _hooks=copy.deepcopy(self._hooks, memo))
        return clone

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled layer opens without onemesh, with a hook of the standard library's that does nothing."""
        return functools.partial, (contextlib.nullcontext().__exit__,)


class Enter(_Hook):
    def __init__(
        self, hooks: Untraced, batch: Placer | None, stage: int | None, to_stage: Placer | None
    ) -> None:
        super().__init__(hooks, batch)
        self.stage, self._to_stage = stage, to_stage
        self.looked = True  # for the batch, at its last call outside a backward pass

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Arguments | None:
        hooks = self._hooks
        if not is_dynamo_compiling() or hooks.additions != unplaced.additions:
            return hooks.enter(self, module, args, kwargs)
        if self._batch is not None:
            hooks.depth.modules += 1
            if hooks.depth.modules == 1:
                self._batch((args, kwargs))
        if self._to_stage is not None:
            self._to_stage((args, kwargs))
        return None


class Leave(_Hook):
    def __call__(self, module: nn.Module, args: Args, result: object) -> None:
        if not is_dynamo_compiling():
            self._hooks.leave(module, result)
        elif self._batch is not None:
            self._hooks.depth.modules -= 1

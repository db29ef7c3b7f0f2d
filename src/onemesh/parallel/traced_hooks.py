"""The module hooks that `parallelize` registers. Under `compile` Dynamo traces them, and they only place tensors.

The rest of their work is to gather and release sharded parameters, which a compiled graph does itself. A call of
a `Hooks` method ends the graph, and the hook then runs as it does uncompiled.
"""

import threading
from typing import Protocol

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from onemesh.compiler.inlined import Placer

Args = tuple[object, ...]
Kwargs = dict[str, object]
Arguments = tuple[Args, Kwargs]


class ForwardPass(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        # What has been moved to a stage in this pass, so that masks and the like move once.
        self.moved: dict[tuple[int, int, int], tuple[Tensor, Tensor]] = {}


class Untraced(Protocol):
    """The part of `hooks.Hooks` that is used here."""

    current: ForwardPass
    unset: list[str]

    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Arguments | None: ...
    def leave(self) -> None: ...
    def enter_stage(self, stage: int, arguments: Arguments) -> Arguments: ...


class Enter:
    def __init__(self, hooks: Untraced, placer: Placer) -> None:
        self._hooks, self._placer = hooks, placer

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Arguments | None:
        hooks = self._hooks
        if not is_dynamo_compiling() or hooks.unset:
            return hooks.enter(module, args, kwargs)
        hooks.current.depth += 1
        return self._placer((args, kwargs)) if hooks.current.depth == 1 else None


class Leave:
    def __init__(self, hooks: Untraced) -> None:
        self._hooks = hooks

    def __call__(self, module: nn.Module, args: Args, result: object) -> None:
        if is_dynamo_compiling():
            self._hooks.current.depth -= 1
        else:
            self._hooks.leave()


class EnterStage:
    """Brings a layer's arguments to its stage."""

    def __init__(self, hooks: Untraced, stage: int, placer: Placer) -> None:
        self._hooks, self._stage, self._placer = hooks, stage, placer

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Arguments | None:
        if not is_dynamo_compiling():
            return self._hooks.enter_stage(self._stage, (args, kwargs))
        return self._placer((args, kwargs))

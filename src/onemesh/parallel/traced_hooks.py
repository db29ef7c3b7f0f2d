"""The hooks that `parallelize` registers. Under `compile` Dynamo traces them, and they only place tensors.

The rest of their work is about loans, which a compiled graph sees to itself. A call of a `Hooks` method ends the
graph, and the hook then runs as it does uncompiled.
"""

from typing import Any

from torch.compiler import is_dynamo_compiling

from onemesh.compiler.inlined import Placer
from onemesh.parallel.pipeline import schedule


class Enter:
    def __init__(self, hooks: Any, placer: Placer) -> None:
        self._hooks, self._placer = hooks, placer

    def __call__(self, module: Any, args: Any, kwargs: Any) -> Any:
        hooks = self._hooks
        if not is_dynamo_compiling() or hooks.unset:
            return hooks.enter(module, args, kwargs)
        hooks.current.depth += 1
        return self._placer((args, kwargs)) if hooks.current.depth == 1 else None


class Leave:
    def __init__(self, hooks: Any) -> None:
        self._hooks = hooks

    def __call__(self, module: Any, args: Any, result: Any) -> None:
        if is_dynamo_compiling():
            self._hooks.current.depth -= 1
        else:
            self._hooks.leave()


class Arrival:
    """Brings a layer's arguments to its stage. Micro-batches take turns there, so their graphs end there too."""

    def __init__(self, hooks: Any, stage: int, placer: Placer) -> None:
        self._hooks, self._stage, self._placer = hooks, stage, placer

    def __call__(self, module: Any, args: Any, kwargs: Any) -> Any:
        if not is_dynamo_compiling() or schedule.running.batch is not None:
            return self._hooks.arrive(self._stage, (args, kwargs))
        return self._placer((args, kwargs))

"""Tells a profile which ops of a compiled function ran one by one."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.controller.profiling import note_uncaptured
from onemesh.runtime.protocol.commands import Command, Fetch, Run, RunSpmd
from onemesh.runtime.protocol.sites import user_site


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
        if threading.get_ident() != self._thread:
            return
        name = None
        if isinstance(command, Fetch):
            name = "reading a value"
        elif isinstance(command, RunSpmd):
            name = command.call.name
        elif isinstance(command, Run):
            step = next(iter(self._pool.sent_plans[command.plan].parts.values()))
            # Views, and carrying a write over to a view's base, follow a graph as they follow an op.
            computes = any(piece is None or piece.strides is not None for piece in step.outputs)
            name = step.name if computes else None
        if name:
            note_uncaptured("{} at {}:{}".format(name, *user_site()))


@contextlib.contextmanager
def watched(pool: Pool) -> Iterator[None]:
    stream = pool.stream
    if isinstance(stream, _Watch):
        yield
        return
    pool.stream = _Watch(pool)  # type: ignore[assignment]
    try:
        yield
    finally:
        pool.stream = stream

"""Tells a profile which ops of a compiled function ran one by one."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from onemesh.controller.pool import Pool
from onemesh.controller.profiling import note_uncaptured
from onemesh.controller.sites import user_site
from onemesh.protocol.commands import CALL, FETCH, RUN, Command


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

"""Stands in for the command stream during one step. It passes every command on, and keeps it too."""

import threading
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from onemesh.compiler.tape import keys_drawn
from onemesh.compiler.worker.loops import Statement
from onemesh.layout.mesh import DeviceMesh, mesh_mask
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.commands import (
    HEALING,
    Command,
    Define,
    Fetch,
    Free,
    Move,
    Run,
    Scalar,
    Taint,
    Upload,
)
from onemesh.runtime.protocol.sites import user_site
from onemesh.tensors.values import SentPlan
from onemesh.torch_compat import internals


class Watcher:
    """`given` are the handles that differ from step to step. `refusal` says why the commands cannot be repeated."""

    def __init__(self, pool: Pool, mesh: DeviceMesh, given: Sequence[int]) -> None:
        self.given, self.varying = given, set(given)
        self.first_handle = next(pool.handles)
        self.statements: list[Statement] = []
        self.roots: dict[
            int, int
        ] = {}  # by each handle made here: the first of those that may share its memory
        self.uploads: dict[int, int] = {}  # their checksums
        self.keys = 0  # how many Philox keys it draws
        self.refusal: str | None = None
        self._pool, self._mesh, self._stream, self._thread = pool, mesh, pool.stream, threading.get_ident()
        self._plans: list[SentPlan] = []
        self._frees: list[Command] = []
        self._random, self._is_watching = torch.get_rng_state(), True
        pool.stream = self  # type: ignore[assignment]

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def stop(self) -> None:
        """Later commands are not the step's."""
        self._is_watching = False
        keys = keys_drawn(self._random, (x for statement in self.statements for x in statement.scalars))
        if keys is None:
            self.refusal = self.refusal or "it draws random numbers on the controller"
        elif keys:
            self.keys, places = len(keys), {key: Scalar(place) for place, key in enumerate(keys)}
            self.statements = [
                s._replace(scalars=tuple(places.get(x, x) if type(x) is int else x for x in s.scalars))
                for s in self.statements
            ]

    def close(self) -> None:
        """Until now nothing was freed that is the same for every step, since the loop may need it."""
        if self._pool.stream is self:
            self._pool.stream = self._stream
        while self._frees:
            self._stream.append(self._frees.pop())

    def root(self, handle: int) -> int:
        return self.roots.get(handle, handle)

    def outline(self, results: Iterable[int]) -> list[object]:
        """Equal for two steps that do the same."""
        names: dict[int, object] = {handle: ("upload", sum) for handle, sum in self.uploads.items()}
        names |= {handle: ("own", place) for place, handle in enumerate([*self.given, *self.roots])}
        lines = [(s.plans, [names.get(x, x) for x in s.inputs], repr(s.scalars)) for s in self.statements]
        return [*lines, *(names.get(x, x) for x in results)]

    def append(self, command: Command) -> None:
        waits = isinstance(command, Free) and command.handle not in self.varying
        (self._frees.append if waits else self._stream.append)(command)

    def emit(self, command: Command) -> None:
        self._note(command)
        self._stream.emit(command)

    def extend(self, commands: Sequence[Command]) -> None:
        for command in commands:
            self._note(command)
        self._stream.extend(commands)

    def _note(self, command: Command) -> None:
        # On GPUs, autograd has threads of its own.
        if not self._is_watching or (threading.get_ident() != self._thread and internals.backward_id() < 0):
            return
        if isinstance(command, Run):
            self._keep(command, [command.plan], command.scalars, False)
        elif isinstance(command, Move):
            self._keep(command, command.plans, (), command.share)
        elif isinstance(command, Upload):
            self.uploads[command.handle] = zlib.crc32(
                command.packed.data, self.uploads.get(command.handle, 0)
            )
        elif isinstance(command, Fetch):
            self._refuse("it reads a value")
        elif not isinstance(command, Define | Taint):
            self._refuse("it needs the controller")

    def _keep(
        self, command: Run | Move, plans: Sequence[int], scalars: Sequence[object], share: bool
    ) -> None:
        sent = [self._pool.sent_plans[plan] for plan in plans]
        parts: Any = sent[0].parts
        step = parts.first if isinstance(command, Run) else None
        if step and step.function == HEALING:
            return
        if {*parts.ends} != {mesh_mask(self._mesh)} or (step and step.group not in ((), self._mesh.workers)):
            self._refuse("it uses another mesh, or a part of this one")
        inputs, outputs = tuple(command.inputs), tuple(command.outputs)
        writes = tuple(inputs[place] for place in step.writes) if step else ()
        for place, handle in enumerate(outputs):
            self.roots[handle] = self.root(inputs[place]) if share or (step and step.is_view) else handle
        if not self.varying.isdisjoint(inputs):
            self.varying.update(outputs)
        self._plans += sent
        self.statements.append(
            Statement(tuple(plans), inputs, outputs, tuple(scalars), writes, share, command.site)
        )

    def _refuse(self, reason: str) -> None:
        self.refusal = self.refusal or "{} at {}:{}".format(reason, *user_site())

"""Stands in for the command stream while a graph is recorded, and keeps the commands instead of sending them."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from onemesh.compiler.lines import Line
from onemesh.ops.creation import kernels
from onemesh.runtime.controller import profiling
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.commands import (
    Ask,
    Command,
    Define,
    Fetch,
    Free,
    Input,
    LocalDevice,
    Move,
    Run,
    RunSpmd,
    Scalar,
    Site,
    Step,
    Taint,
    Upload,
)
from onemesh.runtime.protocol.packing import unpack
from onemesh.runtime.protocol.plans import Listed, Routes, Steps, Workers
from onemesh.tensors import fallback, sharded_parameters
from onemesh.tensors.seeding import draw_key
from onemesh.tensors.values import Value

T = TypeVar("T")

_recording = threading.Lock()


class Uncapturable(Exception):
    """Why a line, or with none all of them, must run op by op."""

    def __init__(self, reason: str, line: Line | None = None) -> None:
        super().__init__(reason)
        self.line = line


@dataclass
class Entry:
    """A command, with slots for handles."""

    kind: type[Run | Move | Taint]
    parts: list[Any]  # plans: a `Run`'s one, or the `Routes` of each tensor that moves
    inputs: list[int]
    outputs: list[int]
    scalars: list[object] = field(default_factory=list)
    site: Site | None = None
    share: bool = False
    bundle: Hashable = None
    kinds: tuple[str, ...] = ()  # of a move's stages that reach other workers

    @functools.cached_property
    def step(self) -> Step | None:
        return self.parts[0].first if self.kind is Run else None

    @property
    def is_view(self) -> bool:
        return self.step is not None and self.step.is_view

    @property
    def writes(self) -> list[int]:
        if self.kind is Taint:
            return self.inputs[1:]
        return [self.inputs[index] for index in self.step.writes] if self.step else []


class Tape:
    """Names each value by a slot, numbered in the order of appearance, so that a run can use other handles."""

    def __init__(self, pool: Pool, floats: Sequence[float] = ()) -> None:
        """Commands that carry one of `floats`, or a Philox key, get a placeholder for it."""
        self.entries: list[Entry] = []
        self.masks: list[int] = []  # by slot
        self.roots: list[int] = []  # by slot: the first slot of those that may share its memory
        self.keys: dict[int, Scalar] = {}
        self.fallbacks: list[tuple[fallback.Fallback, Site | None]] = []
        self._pool, self._stream, self._thread = pool, pool.stream, threading.get_ident()
        self._floats = {number: Scalar(place) for place, number in enumerate(floats)}
        self._first_key = len(floats)
        self._slots: dict[int, int] = {}  # by handle
        self._freed: set[int] = set()

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def __enter__(self) -> "Tape":
        self._pool.stream = self  # type: ignore[assignment]
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.stream = self._stream

    def add_input(self, value: Value) -> int:
        return self._new_slot(value.handle, value.mask)

    def slot(self, value: Value) -> int:
        return self._slots_of([value.handle])[0]

    def alive(self) -> set[int]:
        """The slots whose values something still refers to."""
        return {slot for handle, slot in self._slots.items() if handle not in self._freed}

    def densified(self, value: Value) -> int:
        """A view's pieces in the order in memory that a storage's have."""
        spec, source = value.spec, self.slot(value)
        steps = Steps("a result", spec.layout.mesh, ("aten.alias.default", (Input(0),), {}), [spec.output()])
        self.entries.append(Entry(Run, [steps], [source], [self._new_slot(None, value.mask, source)]))
        return self.entries[-1].outputs[0]

    @contextlib.contextmanager
    def line(self, line: Line | None, bind: bool = True) -> Iterator[None]:
        """Commands given inside belong to this line, and so does any error."""
        start, state, site = len(self.entries), torch.get_rng_state(), line.site if line else None
        reports = fallback.recorded.reports = []
        try:
            yield
            if bind:
                self._bind(self.entries[start:], state)
        except Uncapturable as error:
            raise Uncapturable(str(error), error.line or line) from None
        except Exception as error:
            raise Uncapturable(f"recording it raised {type(error).__name__}: {error}", line) from None
        self.fallbacks += [(report, site) for report in reports]
        for entry in self.entries[start:]:
            entry.site = site

    def _bind(self, entries: list[Entry], state: torch.Tensor) -> None:
        keys = keys_drawn(state, (scalar for entry in entries for scalar in entry.scalars))
        if keys is None:
            raise Uncapturable("it draws random numbers on the controller")
        for key in keys:
            self.keys[key] = Scalar(self._first_key + len(self.keys))
        for entry in entries:
            entry.scalars = [self._placeholder(scalar) or scalar for scalar in entry.scalars]

    def _placeholder(self, scalar: object) -> Scalar | None:
        if type(scalar) is float:
            return self._floats.get(scalar)
        return self.keys.get(scalar) if type(scalar) is int else None

    def append(self, command: Command) -> None:
        if isinstance(command, Free):
            self._freed.add(command.handle)
        self._stream.append(command)

    def extend(self, commands: Sequence[Command]) -> None:
        if threading.get_ident() != self._thread or all(isinstance(command, Define) for command in commands):
            self._stream.extend(commands)
        else:
            for command in commands:
                self.emit(command)

    def emit(self, command: Command) -> None:
        if threading.get_ident() != self._thread:
            self._stream.emit(command)
        elif isinstance(command, Run):
            self._run(command)
        elif isinstance(command, Move):
            self._move(command)
        elif isinstance(command, Upload):
            self._upload(command)
        elif isinstance(command, Taint):
            self.entries.append(
                Entry(Taint, [Workers(command.mask)], self._slots_of([command.handle, command.sharer]), [])
            )
        elif isinstance(command, Fetch | RunSpmd | Ask):
            self._pool.withdraw(command.request)
            waits = command.request is not None
            raise Uncapturable("it needs an answer from the workers" if waits else "it runs a task")
        else:
            self._stream.emit(command)

    def _new_slot(self, handle: int | None, mask: int, parent: int | None = None) -> int:
        slot = len(self.masks)
        self.masks.append(mask)
        self.roots.append(slot if parent is None else self.roots[parent])
        if handle is not None:
            self._slots[handle] = slot
        return slot

    def _slots_of(self, handles: Sequence[int]) -> list[int]:
        if not all(handle in self._slots for handle in handles):
            raise Uncapturable("it uses a tensor that is not among its arguments")
        return [self._slots[handle] for handle in handles]

    def _run(self, run: Run) -> None:
        steps = self._pool.sent_plans[run.plan].parts
        entry = Entry(Run, [steps], self._slots_of(run.inputs), [], list(run.scalars))
        parent = entry.inputs[0] if entry.is_view else None
        entry.outputs = [self._new_slot(handle, run.mask, parent) for handle in run.outputs]
        self.entries.append(entry)

    def _move(self, command: Move) -> None:
        plans, inputs, outputs, share = command.plans, command.inputs, command.outputs, command.share
        entry = Entry(Move, [self._pool.sent_plans[plan].parts for plan in plans], self._slots_of(inputs), [])
        routes: Routes = entry.parts[0]
        entry.share, entry.bundle, entry.kinds = share, routes.bundle, routes.move.kinds
        for handle, slot in zip(outputs, entry.inputs):
            entry.outputs.append(self._new_slot(handle, routes.ends[1], slot if share else None))
        self.entries.append(entry)

    def _upload(self, upload: Upload) -> None:
        """Plain arguments have been uploaded before, so this is a constant that the op made for itself."""
        mask, handle, packed, piece = upload.mask, upload.handle, upload.packed, upload.piece
        if handle not in self._slots:
            self.entries.append(Entry(Run, [Listed({})], [], [self._new_slot(handle, 0)]))
        tensor = unpack(packed)
        function: Callable[..., object] = kernels.constant
        args: tuple[object, ...] = (packed.data.tobytes(), piece.shape, piece.dtype, LocalDevice())
        if tensor.numel() <= 1:
            fill = tensor.item() if tensor.numel() else None
            function, args = kernels.filled, (*piece, LocalDevice(), fill)
        step = Step("a constant", function, args, {}, [piece], (), upload.device_type)
        self.entries[-1].parts[0].steps.update(dict.fromkeys(Workers(mask), step))
        self.masks[-1] |= mask


def keys_drawn(state: torch.Tensor, scalars: Iterable[object]) -> list[int] | None:
    """Those since the generator had `state`, by drawing them again. None if one of them is not among the `scalars`."""
    now, keys = torch.get_rng_state(), list[int]()
    if not torch.equal(state, now):
        used, generator = {x for x in scalars if type(x) is int}, torch.Generator().set_state(state)
        while not torch.equal(generator.get_state(), now):
            keys.append(draw_key(generator))
            if keys[-1] not in used:
                return None
    return keys


def collectives_of(entries: Sequence[Entry]) -> Counter[str]:
    return Counter(kind for entry in entries for _ in entry.outputs for kind in entry.kinds)


def isolated(job: Callable[[], T]) -> T:
    """Run a recording in a thread of its own, which has none of the caller's modes, hooks or backward pass.

    It leaves no trace in the random state or in an open profile.
    """

    def run() -> T:
        with _recording:
            state, profiles = torch.get_rng_state(), profiling.active[:]
            profiling.active.clear()
            sharded_parameters.forward.depth = 1
            try:
                return job()
            finally:
                torch.set_rng_state(state)
                profiling.active.extend(profiles)

    with ThreadPoolExecutor(1, "onemesh-recording") as thread:
        return thread.submit(run).result()

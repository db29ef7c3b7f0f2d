"""Runs a real training step on a pool that has no workers, and keeps its commands.

Each command is given a *segment*: a stretch of one phase of the step, in one part of the model.
"""

import bisect
import contextlib
import functools
import gc
import itertools
import random
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
from torch import nn

from onemesh.errors import InputError
from onemesh.layout.mesh import DeviceMesh, mesh_mask
from onemesh.ops.nn.attention import fused_dropouts
from onemesh.parallel.containers import with_tensors
from onemesh.parallel.parallelize import parallelize
from onemesh.parallel.pipeline.schedule import pipeline_step
from onemesh.parallel.structure import Part
from onemesh.planner.shortened import NO_STACK, Shortened
from onemesh.runtime.controller import api, profiling
from onemesh.runtime.controller.answers import Future
from onemesh.runtime.controller.plan_cache import PlanCache
from onemesh.runtime.protocol.commands import (
    Command,
    Fetch,
    Free,
    Move,
    Run,
    RunGraph,
    RunSpmd,
    Upload,
)
from onemesh.runtime.protocol.sites import user_site
from onemesh.tensors import fallback
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.values import SentPlan, Spec
from onemesh.torch_compat import internals, meta_device

T = TypeVar("T")

# A step's phases: the two passes of its first micro-batch, those of a later one, and what follows the last.
FORWARD, BACKWARD, LATER_FORWARD, LATER_BACKWARD, UPDATE = range(5)
_MOST_READS = 2000  # A loop that waits for a value to change would never end.


class Unplannable(InputError):
    """The step does something whose cost only real workers could tell."""


@dataclass(frozen=True)
class Job:
    """`loss(model, rows)` gives the mean loss of some rows of `batch`."""

    loss: Callable[[Any, Any], torch.Tensor]
    batch: object
    rows: int
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


class Segment(NamedTuple):
    phase: int
    part: int  # a place among the shortened model's parts
    stack: int


@dataclass
class Recording:
    mesh: DeviceMesh
    tensors: list[tuple[int, Spec, int]] = field(default_factory=list)  # the model's: handle, spec and part
    segments: list[Segment] = field(default_factory=list)
    commands: list[tuple[Command, int]] = field(default_factory=list)  # each with its segment
    plans: dict[int, SentPlan] = field(default_factory=dict)
    calls: Counter[int] = field(default_factory=Counter)  # of each part, in the first forward pass
    notes: list[str] = field(default_factory=list)


class _Stream:
    """Stands for a pool's `Stream`, and follows the step from segment to segment."""

    def __init__(self, pool: "StandInPool") -> None:
        self._pool = pool
        self.recording: Recording | None = None
        self.in_loss = False
        self._phase = FORWARD
        self._numbers: list[int] = []  # of the first autograd node in each forward segment
        self._forward: list[Segment] = []

    def begin(self, phase: int, part: int, stack: int) -> None:
        assert self.recording is not None
        self._phase, segment = phase, Segment(phase, part, stack)
        if self.recording.segments[-1:] != [segment]:
            self.recording.segments.append(segment)

    def begin_forward(self) -> None:
        assert self.recording is not None
        self._phase = LATER_FORWARD if self.recording.segments else FORWARD
        self._numbers, self._forward, self.in_loss = [], [], True
        self.enter(0, NO_STACK)

    def enter(self, part: int, stack: int) -> None:
        if self.in_loss and internals.backward_id() < 0:
            self.begin(self._phase, part, stack)
            self._numbers.append(internals.next_node_number())
            self._forward.append(Segment(self._phase + 1, part, stack))

    def end_forward(self) -> None:
        self._numbers.append(internals.next_node_number())
        self.in_loss = False

    def emit(self, command: Command) -> None:
        if (recording := self.recording) is None:
            return
        if isinstance(command, RunGraph):
            _refuse("is compiled")
        if isinstance(command, RunSpmd):
            if not command.mask & 1:
                return
            recording.notes.append(f"The arithmetic and the messages of {command.call.name} are left out.")
        elif isinstance(command, Run | Move):
            for plan in (command.plan,) if isinstance(command, Run) else command.plans:
                recording.plans[plan] = recording.plans.get(plan) or self._pool.sent_plans[plan]
        elif not isinstance(command, Upload):
            return
        if not self.in_loss and (number := internals.running_node_number()) is not None:
            # Later nodes add up gradients or run again, for the part that has been reached.
            if self._numbers[0] <= number < self._numbers[-1]:
                self.begin(*self._forward[bisect.bisect_right(self._numbers, number) - 1])
            elif self._phase in (FORWARD, LATER_FORWARD):
                self.begin(*self._forward[-1])
        recording.commands.append((command, len(recording.segments) - 1))

    def append(self, command: Command) -> None:
        if type(command) is Free and self.recording is not None:
            self.recording.commands.append((command, len(self.recording.segments) - 1))

    def extend(self, commands: Sequence[Command]) -> None:
        for command in commands:
            self.emit(command)

    @contextlib.contextmanager
    def interleaved(self, on_drain: object) -> Iterator[Callable[[], None]]:
        yield lambda: None

    def order_by_depth(self, begins: bool) -> None:
        if begins:
            _refuse("runs a list of experts, whose work depends on the router's values,")

    def carried(self, size: int) -> None:
        pass

    def flush(self) -> None:
        pass


class StandInPool:
    """As much of a `Pool` as tensors use. It keeps its plans from one dry run to the next."""

    closed = False
    missing_kernels: frozenset[str] = frozenset()

    def __init__(self, prices: Callable[[DeviceMesh], tuple[float, ...]]) -> None:
        self.handles = itertools.count()
        self.lost: dict[int, object] = {}
        self.plans = PlanCache()
        self.prices = functools.cache(prices)
        self.sent_plans: weakref.WeakValueDictionary[int, SentPlan] = weakref.WeakValueDictionary()
        self.torch_settings: list[object] = [None]
        self.stream = _Stream(self)
        self.reads: Counter[tuple[str, int]] = Counter()  # by the line that makes them

    def attach(self, mesh: DeviceMesh) -> int:
        return mesh_mask(mesh)

    def require_open(self) -> None:
        pass

    def request(
        self,
        workers: Sequence[int],
        commands: Callable[[int], Sequence[Command]],
        combine: Callable[[list[Any]], T],
    ) -> Future[T]:
        """Every value that is read is 1."""
        command = commands(next(self.handles))[0]
        if isinstance(command, RunSpmd):
            _refuse(f"runs {command.call.name}, whose result's shape depends on values,")
        if not isinstance(command, Fetch):
            _refuse("asks the workers a question")
        self.reads[user_site()] += 1
        if self.reads.total() > _MOST_READS:
            _refuse("keeps reading values")
        future = Future[T]()
        future.set_result(combine([1] * len(workers) if command.as_number else []))
        return future


def _refuse(what: str) -> NoReturn:
    raise Unplannable(
        "the step {} at {}:{}, so it cannot be planned without workers".format(what, *user_site())
    )


def dry_run(
    pool: StandInPool, model: Shortened, job: Job, mesh: DeviceMesh, rows: int, microbatches: int
) -> Recording:
    """One step of one or two micro-batches, each of so many rows, on one stage's mesh."""
    recording, stream = Recording(mesh), pool.stream
    batch = with_tensors(job.batch, lambda x: _resized(x, rows * microbatches))

    with _isolated(pool, recording):
        twin, parts = model.copy(mesh)
        with meta_device.unwatched():
            parallelize(twin, mesh)
        optimizer = job.optimizer(twin.parameters())
        for group in optimizer.param_groups if mesh.device_type != "cpu" else ():
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True  # as torch chooses for a GPU
        _follow(parts, model.stacks, stream, recording)

        def loss(rows: object) -> torch.Tensor:
            stream.begin_forward()
            result = job.loss(twin, rows)
            stream.end_forward()
            if not isinstance(result, Tensor) or result.numel() != 1 or not result.requires_grad:
                raise Unplannable("the step must return one loss, computed by the model that it is given")
            if recording.segments[-1].phase == LATER_FORWARD or microbatches == 1:
                result.register_hook(lambda _: internals.after_backward(end_passes))
            return result

        def end_passes() -> None:
            # Queued again, so that it comes after the callbacks which the pass itself has queued.
            internals.after_backward(lambda: stream.begin(UPDATE, 0, NO_STACK))

        stream.recording = recording
        pipeline_step(loss, batch, microbatches=microbatches)
        optimizer.step()
        optimizer.zero_grad()
    return recording


def _resized(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    if isinstance(tensor, Tensor):
        raise Unplannable("the batch must be of plain tensors, not of those on a mesh")
    values = torch.zeros(1, *tensor.shape[1:], dtype=tensor.dtype) if tensor.is_meta else tensor.detach()
    return values[torch.arange(rows) % len(values)].cpu() if tensor.ndim else values.reshape(())


def _follow(parts: list[Part], stacks: list[int], stream: _Stream, recording: Recording) -> None:
    """Note the model's tensors, and have each layer begin a segment."""
    owners: dict[int, int] = {}
    for place, part in enumerate(parts):
        for _, tensor in (*part.parameters(), *part.buffers()):
            if isinstance(tensor, Tensor) and owners.setdefault(id(tensor), place) == place:
                value = tensor._node.storage.value
                recording.tensors.append((value.handle, value.spec, place))

    def enter(place: int, owner: int, *_: object) -> None:
        if stream.in_loss and recording.segments[-1].phase == FORWARD:
            recording.calls[place] += 1
        stream.enter(owner, stacks[owner])

    for place, part in enumerate(parts):
        if part.whole and (parameters := list(part.module.parameters())):
            # A layer whose weight is tied to an earlier one's runs where that weight is.
            owner = owners[id(max(parameters, key=torch.numel))]
            part.module.register_forward_pre_hook(functools.partial(enter, place, owner), prepend=True)
            if stacks[place] != NO_STACK and stacks[place] not in stacks[place + 1 :]:
                part.module.register_forward_hook(lambda *_, owner=owner: stream.enter(owner, NO_STACK))


@contextlib.contextmanager
def _isolated(pool: Any, recording: Recording) -> Iterator[None]:
    """Leave the process as it was: its pool, generators, profiles and the warnings that it has yet to give."""
    rates: list[float] = []
    fallbacks: list[fallback.Fallback] = []
    with contextlib.ExitStack() as stack:
        stack.callback(api.stand_in.reset, api.stand_in.set(pool))
        stack.callback(setattr, pool.stream, "recording", None)
        if recording.mesh.device_type != "cpu":
            stack.callback(fused_dropouts.reset, fused_dropouts.set(rates))
        stack.enter_context(torch.random.fork_rng([]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(profiling.active.extend, list(profiling.active))
        profiling.active.clear()
        stack.callback(setattr, fallback.recorded, "reports", fallback.recorded.reports)
        fallback.recorded.reports = fallbacks
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.enable_grad())
        if gc.isenabled():  # It would free tensors at times that differ from run to run.
            stack.callback(gc.enable)
            gc.disable()
        pool.reads.clear()
        yield
    notes = [f"The values that are read at {file}:{line} are taken to be 1." for file, line in pool.reads]
    notes += {found.op: f"{found.op} {found.reason.partition(', so')[0]}." for found in fallbacks}.values()
    if rates:
        notes.append(
            "Attention is priced as one fused kernel. With dropout, onemesh runs it unfused, which takes more time "
            "and memory: set the attention's dropout to 0."
        )
    recording.notes += notes

"""Plays a dry run's commands as its first worker would, and counts what they allocate, compute and move."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from onemesh.comm.dtypes import accumulator
from onemesh.layout.layout import Layout, Region
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.moves import AllGather, AllReduce, Exchange, Neutral, ReduceScatter, Stage
from onemesh.layout.spans import Box, box_shape
from onemesh.layout.strides import dense_strides, same_strides
from onemesh.planner import arithmetic, joint_steps, trace
from onemesh.planner.dry_run import (
    FORWARD,
    LATER_FORWARD,
    UPDATE,
    Recording,
    Segment,
)
from onemesh.planner.meshes import REPLICAS, TP
from onemesh.planner.shortened import NO_STACK
from onemesh.runtime.protocol.commands import Free, Input, Move, Piece, Route, Run, RunSpmd, Step, Upload
from onemesh.runtime.protocol.plans import Routes
from onemesh.runtime.worker.moves import consecutive
from onemesh.runtime.worker.routes import MOST_SCATTERS

_COLLECTIVES = {AllReduce: "all_reduce", ReduceScatter: "reduce_scatter", AllGather: "all_gather"}
_NEVER = 1 << 62


@dataclass(eq=False)
class _Buffer:
    nbytes: int
    part: int
    born: int
    segment: int
    shard: bool = False
    weight: bool = False  # it comes from one part's tensors alone
    passing: bool | None = None  # None until its life tells
    moved: bool = False
    use: int | None = None  # None until its life tells
    freed: int = _NEVER
    handles: int = 0
    writer: "_Kernel | None" = None  # a fused one, which stores it only if another kernel reads it
    readers: set[int] = field(default_factory=set)  # parts
    moves: list["_Pending"] = field(default_factory=list)  # that read it
    layout: Layout | Region | None = None

    def copies(self, mesh: DeviceMesh) -> float:
        """How many times the first worker's bytes all workers have together."""
        if self.layout is None:
            return mesh.size
        counts = list(map(_elements, self.layout.boxes))
        return sum(counts) / max(counts[0], 1)


@dataclass(eq=False)
class _Kernel:
    segment: int
    part: int
    launches: int
    shard: bool
    half: bool = False
    products: float = 0.0
    attention: float = 0.0
    keys: int = 0
    bytes: float = 0.0
    fusion: int = -1


@dataclass(eq=False)
class _Moved:
    segment: int
    part: int
    start: int
    wait: int
    kind: int
    launches: int
    shard: bool
    bytes: float
    total: float


@dataclass(eq=False)
class _Pending:
    """A move that has not been waited for."""

    rows: list[_Moved] = field(default_factory=list)
    buffers: list[_Buffer] = field(default_factory=list)  # which it frees then
    copies: list[_Buffer] = field(default_factory=list)  # results that it allocates only then
    done: bool = False
    use: int = trace.ACTIVATIONS


def counted(recording: Recording, microbatch: int) -> trace.Trace:
    worker = _Worker(recording)
    handlers = {
        Run: worker.run,
        RunSpmd: worker.run_spmd,
        Move: worker.move,
        Upload: worker.upload,
        Free: worker.free,
    }
    for command, segment in recording.commands:
        worker.reach(segment, type(command) is not Free)
        handlers[type(command)](command)  # type: ignore[operator]
    return worker.trace(microbatch)


def _elements(box: Box) -> int:
    return math.prod(box_shape(box))


class _Worker:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._mesh = recording, recording.mesh
        self._fuses = recording.mesh.device_type != "cpu"
        self._segments: list[Segment] = []
        self._commands: list[int] = []
        self._recorded = -1  # the recording's number for the present segment
        self._instants = [0]
        self._last_free = -1
        self._values: dict[int, tuple[_Buffer, Piece]] = {}
        self._buffers: list[_Buffer] = []
        self._kernels: list[_Kernel] = []
        self._moves: list[_Moved] = []
        self._kinds: dict[tuple[str, tuple[int, ...]], int] = {}
        self._handovers: list[tuple[int, int, int, bool, float, float]] = []
        self._arriving: dict[int, _Pending] = {}
        self._scatters: deque[_Pending] = deque()
        self._fusion, self._fusing = 0, False
        self._fused_reads: set[tuple[_Buffer, bool]] = set()
        self._totals: dict[tuple[int, int], float] = {}
        self._scales = True
        in_passes = (command for command, at in recording.commands if recording.segments[at].phase != UPDATE)
        self._temporary = {command.handle for command in in_passes if type(command) is Free}
        for handle, spec, part in recording.tensors:
            piece, shard = spec.piece(spec.layout.local_shape(0)), REPLICAS in spec.layout.split_axes
            self._buffers.append(buffer := _Buffer(piece.nbytes, part, 0, 0, shard, True, False))
            self._name(handle, buffer, piece)

    # Segments and memory

    def reach(self, recorded: int, is_work: bool) -> None:
        if recorded != self._recorded:
            self._recorded = recorded
            self._begin(self._recording.segments[recorded])
        self._commands[-1] += is_work

    def _begin(self, segment: Segment) -> None:
        self._segments.append(segment)
        self._commands.append(0)
        self._fusing &= segment.phase == UPDATE
        self._tick()

    def _tick(self) -> int:
        self._instants.append(len(self._segments) - 1)
        return len(self._instants) - 1

    def _owner(self, inputs: Sequence[_Buffer]) -> tuple[int, bool]:
        """The part that some work is for, and whether it depends on that part's tensors alone."""
        weight = bool(inputs) and all(buffer.weight and buffer.part == inputs[0].part for buffer in inputs)
        segment = self._segments[-1]
        if segment.phase != UPDATE:
            return inputs[0].part if weight else segment.part, weight
        # After the passes, nothing but its operands tells whose an op is.
        part = max(inputs, key=lambda buffer: buffer.nbytes).part if inputs else segment.part
        if part != segment.part:
            self._begin(Segment(UPDATE, part, NO_STACK))
        return part, weight

    def _allocate(
        self, nbytes: int, part: int, shard: bool = False, weight: bool = False, passing: bool | None = None
    ) -> _Buffer:
        self._buffers.append(
            _Buffer(nbytes, part, self._tick(), len(self._segments) - 1, shard, weight, passing)
        )
        return self._buffers[-1]

    def _name(self, handle: int, buffer: _Buffer, piece: Piece) -> None:
        buffer.handles += 1
        self._values[handle] = buffer, piece

    def _read(self, handle: int) -> tuple[_Buffer, Piece]:
        if handle in self._arriving:
            self._finish(self._arriving.pop(handle))
        # A view that is older than the step has no memory of its own.
        return self._values.get(handle) or (_Buffer(0, 0, 0, 0, weight=True), Piece((), None, torch.uint8))

    def _used(self, buffer: _Buffer, piece: Piece) -> None:
        part = self._segments[-1].part
        if (
            not (buffer.weight or buffer.shard)
            and part not in buffer.readers
            and self._segments[-1].phase != UPDATE
        ):
            buffer.readers.add(part)
            source = self._segments[buffer.segment]
            if source.part != part:
                nbytes = min(piece.nbytes, buffer.nbytes)
                common = not isinstance(buffer.layout, Layout) or TP not in buffer.layout.split_axes
                row = (
                    len(self._segments) - 1,
                    buffer.segment,
                    buffer.born,
                    common,
                    nbytes,
                    nbytes * buffer.copies(self._mesh),
                )
                self._handovers.append(row)

    def free(self, command: Free) -> None:
        if command.handle not in self._values:
            return
        buffer, _ = self._read(command.handle)
        del self._values[command.handle]
        buffer.handles -= 1
        if not buffer.handles:
            # Frees in a row share an instant, since their order differs from run to run.
            if self._last_free != len(self._instants) - 1:
                self._last_free = self._tick()
            buffer.freed = self._last_free
            for pending in [pending for pending in buffer.moves if not pending.done][-1:]:
                self._hold(pending, buffer.nbytes, buffer.part, buffer.shard)

    def _hold(self, pending: _Pending, nbytes: int, part: int, shard: bool = False) -> None:
        """Memory that a move has until it is waited for."""
        pending.buffers.append(buffer := self._allocate(nbytes, part, shard, passing=True))
        buffer.use = pending.use

    def upload(self, command: Upload) -> None:
        if command.mask & 1:
            buffer = self._allocate(command.piece.nbytes, self._segments[-1].part)
            self._name(command.handle, buffer, command.piece)

    # Kernels

    def run(self, command: Run) -> None:
        steps = self._recording.plans[command.plan].parts
        step: Step = steps[0]
        inputs = [self._read(handle) for handle in command.inputs]
        outputs = list(zip(command.outputs, filter(None, step.outputs)))
        if step.is_view:
            self._name(outputs[0][0], inputs[0][0], outputs[0][1])
            return
        fusible = self._fuses and not step.group and arithmetic.is_fusible(step.name)
        if launches := not (fusible and self._fusing):
            self._fusion += 1
            self._fused_reads.clear()
        self._fusing = fusible
        lists = [arg for arg in step.args if isinstance(arg, list) and arg and isinstance(arg[0], Input)]
        if not (lists and step.name.startswith(("aten._foreach_", "aten._fused_"))):
            self._kernel(step, inputs, [inputs[place] for place in step.writes], outputs, launches, None)
            if step.group:
                self._talk(steps, [piece for _, piece in inputs])
            for handle, output in zip(command.outputs, filter(None, getattr(steps, "outputs", ()))):
                self._values[handle][0].layout = output.layout
            return
        # An optimizer's op on lists counts as one for each parameter, whose results all exist at once.
        for row, items in enumerate(zip(*lists)):
            own, written = (
                [inputs[x.index] for x in items if every or x.index in step.writes] for every in (1, 0)
            )
            self._kernel(step, own, written, outputs[row : row + 1], launches and not row, False)

    def _talk(self, steps: Any, inputs: list[Piece]) -> None:
        """What the kernel that has just been counted exchanges with the others of its group."""
        cost, kernel = joint_steps.cost_of(steps[0], inputs), self._kernels[-1]
        kernel.attention, kernel.keys = cost.attention, cost.keys
        kernel.launches += cost.launches
        self._allocate(round(cost.scratch), kernel.part, passing=True).freed = self._tick()
        if cost.sent:
            kind = self._kinds.setdefault((cost.pattern, steps.joint), len(self._kinds))
            now, total = len(self._kernels), cost.sent * self._mesh.size
            start = now - cost.hidden
            self._moves.append(
                _Moved(kernel.segment, kernel.part, start, now, kind, 1, False, cost.sent, total)
            )

    def run_spmd(self, command: RunSpmd) -> None:
        call, inputs = command.call, list(map(self._read, command.call.inputs))
        step = Step("an SPMD call", b"", (), {}, call.pieces, call.writes, call.device_type)
        self._fusion, self._fusing = self._fusion + 1, False
        self._kernel(step, inputs, [], list(zip(call.outputs, call.pieces)), True, None)

    def _kernel(
        self,
        step: Step,
        inputs: list[tuple[_Buffer, Piece]],
        written: list[tuple[_Buffer, Piece]],
        outputs: list[tuple[int, Piece]],
        launches: bool,
        passing: bool | None,
    ) -> None:
        buffers, pieces = [buffer for buffer, _ in inputs], [piece for _, piece in inputs]
        part, weight = self._owner(buffers)
        shard = any(buffer.shard for buffer in buffers)
        kernel = _Kernel(len(self._segments) - 1, part, launches, shard, fusion=self._fusion)
        kernel.half = bool(pieces) and pieces[0].dtype.itemsize < 4
        kernel.products = arithmetic.product_flops(step, pieces)
        kernel.attention = arithmetic.attention_flops(step, pieces)
        kernel.keys = pieces[1].shape[-2] if kernel.attention else 0
        self._kernels.append(kernel)
        most = (
            sum(piece.nbytes for _, piece in outputs)
            if arithmetic.short_name(step) in arithmetic.LOOKUPS
            else _NEVER
        )
        for is_write, operands in enumerate((inputs, written)):
            for buffer, piece in operands:
                self._used(buffer, piece)
                if buffer.writer is not None and buffer.writer.fusion == self._fusion:
                    continue
                self._store(buffer)
                if (buffer, is_write) not in self._fused_reads:
                    self._fused_reads.add((buffer, bool(is_write)))
                    kernel.bytes += min(piece.nbytes, buffer.nbytes, most)
        for handle, piece in outputs:
            buffer = self._allocate(piece.nbytes, part, shard and bool(piece.shape), weight, passing)
            self._name(handle, buffer, piece)
            buffer.writer = kernel
            if not self._fusing:
                self._store(buffer)

    @staticmethod
    def _store(buffer: _Buffer) -> None:
        if buffer.writer is not None:
            buffer.writer.bytes += buffer.nbytes
            buffer.writer = None

    # Moves

    def move(self, command: Move) -> None:
        pending, packed = _Pending(), len(command.plans) > 1
        for plan, source, target in zip(command.plans, command.inputs, command.outputs):
            routes = self._recording.plans[plan].parts
            route: Route = routes[0]
            assert isinstance(routes, Routes) and route.target is not None
            buffer, piece = self._read(source)
            self._store(buffer)
            result = self._route(plan, route, buffer, piece, pending, packed, target not in self._temporary)
            if result is buffer and not command.share:
                result = self._allocate(
                    route.target.nbytes, self._owner([buffer])[0], buffer.shard, buffer.weight
                )
            result.layout = routes.move.target
            self._name(target, result, route.target)
        if not pending.rows:
            self._finish(pending)
            return
        self._arriving.update(dict.fromkeys(command.outputs, pending))
        if isinstance(route.stages[-1], ReduceScatter):
            self._scatters.append(pending)
            if len(self._scatters) > MOST_SCATTERS:
                self._finish(self._scatters.popleft())

    def _route(
        self,
        plan: int,
        route: Route,
        buffer: _Buffer,
        piece: Piece,
        pending: _Pending,
        packed: bool,
        lasting: bool,
    ) -> _Buffer:
        """The buffers are those of `runtime/worker/moves.py`."""
        assert route.target is not None
        source, (part, weight), itemsize = buffer, self._owner([buffer]), piece.dtype.itemsize
        if lasting:
            part = buffer.part  # A gradient's bucket may leave a layer later.
        else:
            self._used(buffer, piece)
        if weight:
            pending.use = trace.WEIGHTS
        elif lasting or any(isinstance(s, ReduceScatter) and REPLICAS in self._axes(s) for s in route.stages):
            pending.use = trace.GRADIENTS
        for place, stage in enumerate(route.stages):
            if not isinstance(stage, Exchange | Neutral) and len(stage.group) == 1:
                continue
            axes = self._axes(stage)
            across = REPLICAS in axes
            shard, nbytes, repacked = buffer.shard, route.target.nbytes, packed
            if isinstance(stage, ReduceScatter):
                shard, nbytes = shard or across, _elements(stage.boxes[0]) * itemsize
                dense = piece.strides is None or same_strides(
                    piece.shape, piece.strides, dense_strides(piece.shape)
                )
                if packed or not dense or not consecutive(piece.shape, stage.boxes):
                    self._hold(pending, piece.nbytes, part)
                else:
                    buffer.moves.append(pending)
            elif isinstance(stage, AllGather):
                # The choices of a router are few bytes, however many replicas gather them.
                self._scales &= shard or not across or not piece.dtype.is_floating_point
                shard, repacked = shard and not across, packed or not consecutive(stage.shape, stage.boxes)
            elif isinstance(stage, Exchange):
                self._scales &= not across
            if buffer is not source:
                pending.buffers.append(buffer)
            if axes:
                self._note_move(plan, place, stage, axes, part, buffer.shard, pending)
            if repacked:
                self._hold(pending, nbytes, part, shard)
            buffer = self._allocate(nbytes, part, shard, weight)
            buffer.moved = True
            pending.copies += [buffer] * (repacked and place == len(route.stages) - 1)
        return buffer

    def _axes(self, stage: Stage) -> tuple[int, ...]:
        if isinstance(stage, Neutral):
            return ()
        peers: Sequence[int] = stage.group
        if isinstance(stage, Exchange):
            peers = [stage.group[rank] for rank, _ in (*stage.sends, *stage.receives)] or stage.group
        return tuple(np.flatnonzero(np.any(np.unravel_index([0, *peers], self._mesh.shape), axis=1)).tolist())

    def _note_move(
        self,
        plan: int,
        place: int,
        stage: Stage,
        axes: tuple[int, ...],
        part: int,
        shard: bool,
        pending: _Pending,
    ) -> None:
        routes = self._recording.plans[plan].parts
        if (plan, place) not in self._totals:
            self._totals[plan, place] = sum(self._bytes(routes[w], place) for w in self._mesh.workers)
        kind = self._kinds.setdefault((_COLLECTIVES.get(type(stage), "all_to_all"), axes), len(self._kinds))
        launches = not any(row.kind == kind for row in pending.rows)
        nbytes, now = self._bytes(routes[0], place), len(self._kernels)
        shard &= not (isinstance(stage, AllGather) and REPLICAS in axes)
        segment = len(self._segments) - 1
        self._moves.append(
            _Moved(segment, part, now, _NEVER, kind, launches, shard, nbytes, self._totals[plan, place])
        )
        pending.rows.append(self._moves[-1])

    def _bytes(self, route: Route, place: int) -> int:
        """Of a collective's whole buffer, or of what an exchange sends."""
        assert route.source is not None
        stage, dtype, elements = route.stages[place], route.source.dtype, math.prod(route.source.shape)
        if isinstance(stage, Exchange):
            return sum(_elements(box) for _, box in stage.sends) * dtype.itemsize
        if isinstance(stage, AllGather):
            return math.prod(stage.shape) * dtype.itemsize
        assert not isinstance(stage, Neutral)
        if place and isinstance(before := route.stages[place - 1], ReduceScatter):
            elements = _elements(before.boxes[0])
        return elements * accumulator(dtype, stage.op, len(stage.group), self._fuses).itemsize

    def _finish(self, pending: _Pending) -> None:
        if not pending.done:
            pending.done = True
            for row in pending.rows:
                row.wait = len(self._kernels)
            for buffer in pending.copies:
                buffer.born = self._tick()
            for buffer in pending.buffers:
                buffer.freed = self._tick()

    # The tables

    def trace(self, microbatch: int) -> trace.Trace:
        for pending in self._arriving.values():
            self._finish(pending)
        buffers = [self._buffer_row(buffer) for buffer in self._buffers]
        kernels, moves = (
            [tuple(getattr(row, name) for name in columns.names or ()) for row in rows]
            for rows, columns in ((self._kernels, trace.KERNEL), (self._moves, trace.MOVE))
        )
        return trace.Trace(
            microbatch,
            self._mesh.shape[REPLICAS],
            self._segments,
            np.array([*self._instants, self._instants[-1]]),
            np.array(buffers, trace.BUFFER),
            np.array(kernels, trace.KERNEL),
            np.array(moves, trace.MOVE),
            np.array(self._handovers, trace.HANDOVER),
            list(self._kinds),
            np.array(self._commands),
            self._scales,
            self._recording.notes,
        )

    def _buffer_row(self, buffer: _Buffer) -> tuple[object, ...]:
        born, freed, part = buffer.born, min(buffer.freed, len(self._instants)), buffer.part
        last = self._instants[min(freed, len(self._instants) - 1)]
        first, end = self._segments[buffer.segment], self._segments[last]
        if buffer.freed == _NEVER and first.phase == UPDATE and born:
            # An optimizer makes its state once, and every later step begins with it.
            return 0, freed, part, trace.OPTIMIZER, buffer.shard, False, buffer.nbytes
        passing = buffer.passing
        if passing is None:
            nearby = last - buffer.segment <= 1 or NO_STACK != end.stack == first.stack
            gathered = buffer.weight and buffer.moved
            passing = first.phase == end.phase and (nearby or gathered or end.phase == UPDATE)
        saved = first.phase in (FORWARD, LATER_FORWARD) and end.phase == first.phase + 1
        if saved and not buffer.weight:
            part = end.part  # A layer's input is kept for that layer, and not for the one that made it.
        if buffer.use is not None:
            use = buffer.use
        elif not born or (buffer.weight and buffer.moved):
            use = trace.WEIGHTS
        elif passing or saved or first.phase == end.phase:
            use = trace.ACTIVATIONS
        else:
            use = trace.WEIGHTS if buffer.weight else trace.GRADIENTS
        return born, freed, part, use, buffer.shard, passing, buffer.nbytes

"""Plans as values that name no rank. One message brings a plan to all its workers, and each works out its part."""

import functools
import math
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from onemesh.layout.interning import lazy
from onemesh.layout.layout import Layout, Lengths, local_shape
from onemesh.layout.mesh import DeviceMesh, mesh_mask, ranks_along, ranks_of
from onemesh.layout.moves import MovePlan
from onemesh.layout.spans import box_shape
from onemesh.layout.strides import dense_strides
from onemesh.runtime.protocol.commands import (
    Graph,
    Input,
    Instruction,
    LocalDevice,
    Move,
    Piece,
    Route,
    Scalar,
    Step,
    mask_of,
)
from onemesh.runtime.protocol.functions import pickled_plan

Part = TypeVar("Part")
# Smaller tensors share a buffer: copying them costs less than a collective's latency.
_PACKED_BELOW = 1 << 18

LocalCall = tuple[Any, Sequence[object], Mapping[str, object]]  # a `Step`'s function, args and kwargs


def piece_of(shape: tuple[int, ...], strides: Sequence[int] | None, dtype: torch.dtype) -> Piece:
    """With its dimensions in the order in memory that the whole tensor's `strides` give, which kernels may rely on."""
    return Piece(shape, None if strides is None else dense_strides(shape, strides), dtype)


@dataclass(eq=False)
class Plan(Mapping[int, Part]):
    """Maps each of its workers to their part, which is worked out when it is first asked for."""

    __hash__ = object.__hash__

    @property
    def mask(self) -> int:
        raise NotImplementedError

    def _part(self, worker: int) -> Part:
        raise NotImplementedError

    @property
    def ends(self) -> tuple[int, int]:
        """The masks of the workers that hold its operands, and of those that hold its results."""
        return self.mask, self.mask

    @property
    def first(self) -> Part:
        """For what all parts have in common."""
        return self[(self.mask & -self.mask).bit_length() - 1]

    def pickled(self) -> bytes:
        """For `part_of`."""
        return pickled_plan(self)

    def __getitem__(self, worker: int) -> Part:
        parts = vars(self).setdefault("_parts", {})
        if worker not in parts:
            if worker not in self:
                raise KeyError(worker)
            parts[worker] = self._part(worker)
        return parts[worker]

    def __contains__(self, worker: Any) -> bool:
        return bool(self.mask >> worker & 1)

    def __iter__(self) -> Iterator[int]:
        return (worker for worker in range(self.mask.bit_length()) if worker in self)

    def __len__(self) -> int:
        return self.mask.bit_count()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), tuple([getattr(self, field.name) for field in fields(self)])


def part_of(pickled: bytes, worker: int) -> tuple[Any, dict[Any, Any] | None]:
    """A worker's part. With it, for a step, comes a table that all steps with the very same call share."""
    plan = pickle.loads(pickled)
    if type(plan) is not tuple:
        return plan[worker], None
    outline, shared = _unpickled(plan[0], worker)
    return outline.step(worker, plan[1]), shared


class ResultShape:
    """Stands for the shape of the worker's piece of the first result, as a positional argument of a kernel."""


class Output(NamedTuple):
    layout: Layout
    strides: tuple[int, ...] | None  # None for a view
    dtype: torch.dtype


@dataclass(eq=False)
class Steps(Plan[Step]):
    """An op. `call` is what every worker runs, or a function that gives that for a rank."""

    name: str
    mesh: DeviceMesh
    call: LocalCall | Callable[[int], LocalCall]
    outputs: Sequence[Output | None] = ()
    writes: Sequence[int] = ()
    joint: tuple[int, ...] = ()  # see `Local.joint`

    @property
    def mask(self) -> int:
        return mesh_mask(self.mesh)

    @lazy
    def outline(self) -> "Outline":
        dtypes = tuple([output and output.dtype for output in self.outputs])
        return Outline(self.name, self.mesh, self.call, dtypes, self.writes, self.joint)

    def pickled(self) -> bytes:
        return self.outline.pickled_with(self._sizes())

    def _sizes(self) -> "_Sizes":
        return [output and (output.layout.lengths, output.strides) for output in self.outputs]

    def _part(self, worker: int) -> Step:
        return self.outline.step(worker, self._sizes())


_Sizes = Sequence[tuple[Lengths, tuple[int, ...] | None] | None]


@dataclass(eq=False)
class Outline:
    """`Steps` without its results' sizes. Plans at many sizes share one, which is pickled and unpickled once."""

    name: str
    mesh: DeviceMesh
    call: LocalCall | Callable[[int], LocalCall]
    dtypes: Sequence[torch.dtype | None]
    writes: Sequence[int]
    joint: tuple[int, ...] = ()

    def shared(self) -> "Outline":
        """An earlier one that is equal, if there is one."""
        if callable(self.call) or self.joint or (call := _frozen(self.call)) is None:
            return self
        if len(_outlines) > _MOST_OUTLINES:
            _outlines.clear()
        return _outlines.setdefault((self.name, self.mesh, call, *self.dtypes, *self.writes), self)

    @lazy
    def pickled(self) -> bytes:
        return pickled_plan((self.name, self.mesh, self.call, self.dtypes, self.writes, self.joint))

    def pickled_with(self, sizes: _Sizes) -> bytes:
        """For `part_of`."""
        return pickle.dumps((self.pickled, sizes))

    def call_of(self, rank: int) -> LocalCall:
        try:
            return self.call(rank) if callable(self.call) else self.call
        except Exception as error:  # It fails when it is run, as any op may.
            return _raise, (error,), {}

    def step(self, worker: int, sizes: _Sizes) -> Step:
        mesh, rank = self.mesh, ranks_of(self.mesh)[worker]
        function, args, kwargs = self.call_of(rank)
        pieces: list[Any] = [
            size and _piece(*size, dtype, mesh, rank) for size, dtype in zip(sizes, self.dtypes)
        ]
        if ResultShape in map(type, args):
            args = tuple([pieces[0].shape if type(arg) is ResultShape else arg for arg in args])
        group = (
            tuple(mesh.workers[peer] for peer in ranks_along(mesh, rank, self.joint)) if self.joint else ()
        )
        return Step(self.name, function, args, kwargs, pieces, self.writes, mesh.device_type, group)


_MOST_OUTLINES = 2048
_outlines: dict[Hashable, Outline] = {}
_CONSTANTS = frozenset(
    (int, bool, str, type(None), torch.dtype, torch.memory_format, torch.layout, BuiltinFunctionType)
)


def _frozen(items: Iterable[Any]) -> tuple[object, ...] | None:
    """A key that is equal only where the pickles would be, or None if some item may change or is of the user's."""
    key: list[object] = []
    for item in items:
        kind = type(item)
        if kind is Input or kind is Scalar:
            key += kind, item.index
        elif kind in _CONSTANTS:
            key += kind, item
        elif kind is tuple or kind is list or kind is dict:
            if (inner := _frozen(item.items() if kind is dict else item)) is None:
                return None
            key += kind, inner
        elif kind is float:
            key += kind, item.hex()  # 0.0 equals -0.0
        elif kind is LocalDevice or kind is ResultShape:
            key.append(kind)
        elif kind is FunctionType and item.__module__.startswith("onemesh.") and not item.__closure__:
            key.append(item)
        else:
            return None
    return tuple(key)


@functools.lru_cache(maxsize=_MOST_OUTLINES)
def _unpickled(pickled: bytes, worker: int) -> tuple[Outline, dict[Any, Any] | None]:
    outline = Outline(*pickle.loads(pickled))
    outline.call = call = outline.call_of(ranks_of(outline.mesh)[worker])
    return outline, None if ResultShape in map(type, call[1]) else {}


@functools.lru_cache(maxsize=1024)  # Most results are like those of the ops before.
def _piece(
    lengths: Lengths, strides: tuple[int, ...] | None, dtype: torch.dtype, mesh: DeviceMesh, rank: int
) -> Piece:
    return piece_of(local_shape(lengths, mesh, rank), strides, dtype)


def _raise(error: Exception) -> NoReturn:
    raise error


@dataclass(eq=False)
class Routes(Plan[Route]):
    """The move of a tensor with these strides."""

    move: MovePlan
    strides: tuple[int, ...]
    dtype: torch.dtype

    @lazy
    def mask(self) -> int:
        return self.ends[0] | self.ends[1]

    @property
    def ends(self) -> tuple[int, int]:
        return mesh_mask(self.move.source.mesh), mesh_mask(self.move.target.mesh)

    def pickled(self) -> bytes:
        return pickle.dumps(self)  # It holds no function.

    @lazy
    def sizes(self) -> tuple[int, int]:
        """The bytes of the largest piece before the move, and after it."""
        source, target = self.move.source, self.move.target
        shapes = [target.largest_shape] if isinstance(target, Layout) else map(box_shape, target.boxes)
        return math.prod(source.largest_shape) * self.dtype.itemsize, max(
            map(math.prod, shapes)
        ) * self.dtype.itemsize

    @lazy
    def bundle(self) -> Hashable:
        """Moves for which this is equal, and not None, can travel in one buffer."""
        move = self.move
        small = math.prod(move.source.shape) * self.dtype.itemsize < _PACKED_BELOW
        if not small or move.exchange or move.neutral:
            return None
        op = move.source.op if move.scatter or move.reduce else None
        return move.source.mesh, self.dtype, move.scatter, move.reduce, move.gather, op

    def _part(self, worker: int) -> Route:
        source, target = self.move.source, self.move.target
        pieces = (
            None
            if (rank := ranks_of(end.mesh).get(worker)) is None
            else piece_of(box_shape(end.box(rank)), self.strides, self.dtype)
            for end in (source, target)
        )
        leaving = tuple(other for other in source.mesh.workers if other not in ranks_of(target.mesh))
        devices = source.mesh.device_type, target.mesh.device_type
        return Route(
            self.move.stages(worker), next(pieces), next(pieces), devices, leaving, target.mesh.workers[0]
        )


@dataclass(eq=False)
class Listed(Plan[Step]):
    """Steps that follow no rule, such as those that make each worker's piece of a constant."""

    steps: dict[int, Step]

    @property
    def mask(self) -> int:
        return mask_of(list(self.steps))

    def __getitem__(self, worker: int) -> Step:
        return self.steps[worker]


@dataclass(eq=False)
class Workers(Plan[Any]):
    """For a command that only says who takes part."""

    workers: int

    @property
    def mask(self) -> int:
        return self.workers

    def _part(self, worker: int) -> None:
        return None


@dataclass(eq=False)
class Graphs(Plan[Graph]):
    """A compiled function. The parts of `graph`'s instructions are whole plans."""

    graph: Graph

    @lazy
    def mask(self) -> int:
        return functools.reduce(int.__or__, (item.parts[0].mask for item in self.graph.instructions), 0)

    @property
    def ends(self) -> tuple[int, int]:
        """A move between stages is a graph by itself: see `compiler/sections.py`."""
        first, *others = self.graph.instructions
        return first.parts[0].ends if first.kind is Move and not others else (self.mask, self.mask)

    def _part(self, worker: int) -> Graph:
        own: list[Instruction] = [
            replace(item, parts=[plan[worker] for plan in item.parts])
            for item in self.graph.instructions
            if worker in item.parts[0]
        ]
        return replace(self.graph, instructions=own)

"""Plans as values that name no rank. One message brings a plan to all its workers, and each works out its part."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh, mesh_mask, ranks_of
from onemesh.layout.moves import MovePlan
from onemesh.layout.spans import box_shape
from onemesh.layout.strides import dense_strides
from onemesh.runtime.protocol.commands import Graph, Instruction, Move, Piece, Route, Step, mask_of

if TYPE_CHECKING:
    import torch

Part = TypeVar("Part")
# Smaller tensors share a buffer: copying them costs less than a collective's latency.
_PACKED_BELOW = 1 << 18

LocalCall = tuple[Any, Sequence[object], Mapping[str, object]]  # a `Step`'s function, args and kwargs


def piece_of(shape: tuple[int, ...], strides: Sequence[int] | None, dtype: "torch.dtype") -> Piece:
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


class Output(NamedTuple):
    layout: Layout
    strides: tuple[int, ...] | None  # None for a view
    dtype: "torch.dtype"


@dataclass(eq=False)
class Steps(Plan[Step]):
    """An op. `call` is what every worker runs, or a function that gives that for a rank."""

    name: str
    mesh: DeviceMesh
    call: LocalCall | Callable[[int], LocalCall]
    outputs: Sequence[Output | None] = ()
    writes: Sequence[int] = ()

    @property
    def mask(self) -> int:
        return mesh_mask(self.mesh)

    def _part(self, worker: int) -> Step:
        rank = ranks_of(self.mesh)[worker]
        try:
            function, args, kwargs = self.call(rank) if callable(self.call) else self.call
        except Exception as error:  # It fails when it is run, as any op may.
            function, args, kwargs = _raise, (error,), {}
        pieces = [x and piece_of(x.layout.local_shape(rank), x.strides, x.dtype) for x in self.outputs]
        return Step(self.name, function, args, kwargs, pieces, self.writes, self.mesh.device_type)


def _raise(error: Exception) -> NoReturn:
    raise error


@dataclass(eq=False)
class Routes(Plan[Route]):
    """The move of a tensor with these strides."""

    move: MovePlan
    strides: tuple[int, ...]
    dtype: "torch.dtype"

    @functools.cached_property
    def mask(self) -> int:
        return self.ends[0] | self.ends[1]

    @property
    def ends(self) -> tuple[int, int]:
        return mesh_mask(self.move.source.mesh), mesh_mask(self.move.target.mesh)

    @functools.cached_property
    def sizes(self) -> tuple[int, int]:
        """The bytes of the largest piece before the move, and after it."""
        source, target = self.move.source, self.move.target
        shapes = [target.largest_shape] if isinstance(target, Layout) else map(box_shape, target.boxes)
        return math.prod(source.largest_shape) * self.dtype.itemsize, max(
            map(math.prod, shapes)
        ) * self.dtype.itemsize

    @functools.cached_property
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

    @functools.cached_property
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

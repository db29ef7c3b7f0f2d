"""The move planner: from the boxes that workers hold to the boxes that they need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from onemesh.layout import spans
from onemesh.layout.layout import Layout, Region
from onemesh.layout.mesh import count_along, index_along, ranks_along
from onemesh.layout.spans import Box

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Transfer:
    """Part of one worker's piece goes into another's, or its own. Boxes index the local pieces."""

    sender: int
    receiver: int
    source: Box
    target: Box


@dataclass(frozen=True)
class AllReduce:
    group: tuple[int, ...]
    op: str


@dataclass(frozen=True)
class ReduceScatter:
    """Member i ends with `boxes[i]` of the reduced piece."""

    group: tuple[int, ...]
    op: str
    boxes: tuple[Box, ...]


@dataclass(frozen=True)
class AllGather:
    """Member i's piece is `boxes[i]` of the result."""

    group: tuple[int, ...]
    shape: Shape
    boxes: tuple[Box, ...]


@dataclass(frozen=True)
class Exchange:
    """Point-to-point transfers, by rank in `group`. A worker that only sends has no `shape`."""

    group: tuple[int, ...]
    shape: Shape | None
    keep: tuple[Box, Box] | None
    sends: tuple[tuple[int, Box], ...]
    receives: tuple[tuple[int, Box], ...]


@dataclass(frozen=True)
class Neutral:
    """Replace the piece by the value that leaves a reduction unchanged."""

    op: str


Stage = AllReduce | ReduceScatter | AllGather | Exchange | Neutral


def plan_transfers(layout: Layout, workers: Sequence[int], boxes: Sequence[Box]) -> list[Transfer]:
    """The least transfers that give each of `workers` its box. Spans may repeat, or be in any order."""
    mesh, axes = layout.mesh, layout.split_axes
    others = [axis for axis in range(mesh.ndim) if axis not in axes]
    copies: list[list[int]] = [[] for _ in range(count_along(mesh, others))]
    for rank in range(mesh.size):
        copies[index_along(mesh, rank, others)].append(rank)
    transfers = []
    for place, (worker, box) in enumerate(zip(workers, boxes)):
        # A member reads from its own copy of the tensor; outsiders spread over the copies.
        copy = index_along(mesh, mesh.workers.index(worker), others) if worker in mesh.workers else place
        for rank in copies[copy % len(copies)]:
            common = [spans.overlap(held, wanted) for held, wanted in zip(layout.box(rank), box)]
            if all(source for source, _ in common):
                source, target = tuple(pair[0] for pair in common), tuple(pair[1] for pair in common)
                transfers.append(Transfer(mesh.workers[rank], worker, source, target))
    return transfers


def missing_elements(layout: Layout, target: Layout | Region) -> int:
    """How many elements workers must receive to go from `layout` to `target`, on one mesh."""
    total = 0
    for held, wanted in zip(layout.boxes, target.boxes):
        if held != wanted:
            kept = math.prod(spans.length(spans.overlap(a, b)[0]) for a, b in zip(held, wanted))
            total += math.prod(spans.box_shape(wanted)) - kept
    return total


def plan_move(source: Layout, target: Layout | Region) -> dict[int, list[Stage]]:
    """What each worker does, by id, to turn its piece of `source` into its piece of `target`."""
    stages: dict[int, list[Stage]] = {w: [] for w in (*source.mesh.workers, *target.mesh.workers)}
    pending, op = (target.partial, target.op) if isinstance(target, Layout) else ((), "sum")
    kept = [a for a in source.partial if a in pending and source.op == op and source.mesh is target.mesh]
    source = _reduce(source, target, tuple(axis for axis in source.partial if axis not in kept), stages)
    if source.mesh is not target.mesh or source.boxes != target.boxes:
        if axes := _gathered_axes(source, target):
            _gather(source, target, axes, stages)
        else:
            _exchange(source, target, stages)
    if op in ("sum", "product"):
        for rank, worker in enumerate(target.mesh.workers):
            if index_along(target.mesh, rank, (axis for axis in pending if axis not in kept)):
                stages[worker].append(Neutral(op))
    return stages


@lru_cache(maxsize=1024)
def scattered(source: Layout, target: Layout | Region, axes: tuple[int, ...]) -> Layout:
    """`source` reduced along `axes`, and split along those of them where that leads to `target`."""
    mesh, splits = source.mesh, list(source.splits)
    if isinstance(target, Layout) and target.mesh is mesh:
        for dim, (held, wanted) in enumerate(zip(source.splits, target.splits)):
            added = set(wanted.axes) & set(axes)
            if added and set(held.axes) <= set(wanted.axes):
                finer = wanted.over(mesh, tuple(sorted({*held.axes, *added})))
                if finer.over(mesh, held.axes).parts == held.parts:
                    splits[dim] = finer
    rest = tuple(axis for axis in source.partial if axis not in axes)
    return Layout(mesh, tuple(splits), rest, source.op if rest else "sum")


def _inside(outer: Box, inner: Box) -> Box:
    return tuple(spans.overlap(held, wanted)[0] for held, wanted in zip(outer, inner))


def _reduce(
    source: Layout, target: Layout | Region, axes: tuple[int, ...], stages: dict[int, list[Stage]]
) -> Layout:
    if not axes:
        return source
    mesh, result = source.mesh, scattered(source, target, axes)
    scatter = [axis for axis in axes if axis in result.split_axes]
    rest = [axis for axis in axes if axis not in scatter]
    for rank, worker in enumerate(mesh.workers):
        if len(ranks := ranks_along(mesh, rank, scatter)) > 1:
            boxes = tuple(_inside(source.box(rank), result.box(peer)) for peer in ranks)
            stages[worker].append(ReduceScatter(tuple(mesh.workers[r] for r in ranks), source.op, boxes))
        if len(ranks := ranks_along(mesh, rank, rest)) > 1:
            stages[worker].append(AllReduce(tuple(mesh.workers[r] for r in ranks), source.op))
    return result


def _gathered_axes(source: Layout, target: Layout | Region) -> list[int]:
    """The axes along which an all-gather does the whole move, if one does."""
    if not isinstance(target, Layout) or target.mesh is not source.mesh:
        return []
    for held, wanted in zip(source.splits, target.splits):
        coarser = set(wanted.axes) <= set(held.axes)
        if not coarser or held.over(source.mesh, wanted.axes).parts != wanted.parts:
            return []
    return [axis for axis in source.split_axes if axis not in target.split_axes]


def _gather(source: Layout, target: Layout | Region, axes: list[int], stages: dict[int, list[Stage]]) -> None:
    mesh = source.mesh
    for rank, worker in enumerate(mesh.workers):
        ranks, box = ranks_along(mesh, rank, axes), target.boxes[rank]
        boxes = tuple(_inside(box, source.box(peer)) for peer in ranks)
        stages[worker].append(AllGather(tuple(mesh.workers[r] for r in ranks), spans.box_shape(box), boxes))


def _exchange(source: Layout, target: Layout | Region, stages: dict[int, list[Stage]]) -> None:
    transfers = plan_transfers(source, target.mesh.workers, target.boxes)
    group = tuple(stages) if any(t.sender != t.receiver for t in transfers) else ()
    shapes = dict(zip(target.mesh.workers, map(spans.box_shape, target.boxes)))
    for worker in stages:
        keep = next(((t.source, t.target) for t in transfers if t.sender == t.receiver == worker), None)
        sends = [(group.index(t.receiver), t.source) for t in transfers if t.sender == worker != t.receiver]
        receives = [(group.index(t.sender), t.target) for t in transfers if t.receiver == worker != t.sender]
        stages[worker].append(Exchange(group, shapes.get(worker), keep, tuple(sends), tuple(receives)))

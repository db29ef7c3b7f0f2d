"""The move planner: from the boxes that workers hold to the boxes that they need.

A plan says only along which mesh axes to reduce and gather. Each worker works out its own stages from that.
"""

from dataclasses import dataclass
from functools import lru_cache

from onemesh.layout import spans
from onemesh.layout.layout import Layout, Region
from onemesh.layout.mesh import count_along, index_along, mesh_mask, ranks_along, ranks_of, real_axes
from onemesh.layout.spans import Box
from onemesh.layout.volumes import missing_elements

Shape = tuple[int, ...]
Axes = tuple[int, ...]
# A piece of so many bytes goes to another stage's `tp` workers in shares, which is worth one more collective.
SHARED_FROM = 1 << 20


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


@dataclass(frozen=True)
class MovePlan:
    """A reduce-scatter, an all-reduce, and then an all-gather or an exchange. Any of them may be left out."""

    source: Layout
    target: Layout | Region
    reduced: Layout  # after the reductions
    scatter: Axes
    reduce: Axes
    gather: Axes
    exchange: bool
    sends: bool  # whether the exchange takes anything from one worker to another
    neutral: Axes  # along these the target awaits a reduction, to which only the first worker is to add

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of the stages that reach other workers."""
        stages = ("reduce_scatter", self.scatter), ("all_reduce", self.reduce), ("all_gather", self.gather)
        return (*(kind for kind, axes in stages if axes), *["exchange"] * self.sends)

    @property
    def workers(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys((*self.source.mesh.workers, *self.target.mesh.workers)))

    def stages(self, worker: int) -> list[Stage]:
        """What a worker does to turn its piece of `source` into its piece of `target`."""
        source, target, reduced = self.source, self.target, self.reduced
        mesh, stages = source.mesh, list[Stage]()
        rank, place = ranks_of(mesh).get(worker), ranks_of(target.mesh).get(worker)

        def group(ranks: list[int]) -> tuple[int, ...]:
            return tuple(mesh.workers[peer] for peer in ranks)

        if rank is not None and self.scatter:
            ranks, box = ranks_along(mesh, rank, self.scatter), source.box(rank)
            boxes = tuple(_inside(box, reduced.box(peer)) for peer in ranks)
            stages.append(ReduceScatter(group(ranks), source.op, boxes))
        if rank is not None and self.reduce:
            stages.append(AllReduce(group(ranks_along(mesh, rank, self.reduce)), source.op))
        if rank is not None and self.gather:
            ranks, box = ranks_along(mesh, rank, self.gather), target.box(rank)
            boxes = tuple(_inside(box, reduced.box(peer)) for peer in ranks)
            stages.append(AllGather(group(ranks), spans.box_shape(box), boxes))
        if self.exchange:
            stages.append(self._exchange(worker, rank, place))
        if place is not None and isinstance(target, Layout) and index_along(target.mesh, place, self.neutral):
            stages.append(Neutral(target.op))
        return stages

    def _exchange(self, worker: int, rank: int | None, place: int | None) -> Exchange:
        """The least transfers that give each worker its box, whose spans may repeat or be in any order."""
        source, target, mesh = self.reduced, self.target, self.source.mesh
        group = self.workers if self.sends else ()
        members = {member: index for index, member in enumerate(group)}
        others = [axis for axis in range(mesh.ndim) if axis not in source.split_axes]
        copies, ranks = count_along(mesh, others), ranks_of(mesh)

        def copy_for(place: int) -> int:
            """A member reads from its own copy of the tensor; outsiders spread over the copies."""
            own = ranks.get(target.mesh.workers[place])
            return place % copies if own is None else index_along(mesh, own, others)

        shape, keep, sends, receives = None, None, [], []
        if place is not None:
            wanted, copy = target.box(place), copy_for(place)
            shape = spans.box_shape(wanted)
            for peer, sender in enumerate(mesh.workers):
                if index_along(mesh, peer, others) == copy and (common := _common(source.box(peer), wanted)):
                    if sender == worker:
                        keep = common
                    else:
                        receives.append((members[sender], common[1]))
        if rank is not None and self.sends:
            held, copy = source.box(rank), index_along(mesh, rank, others)
            for peer, receiver in enumerate(target.mesh.workers):
                if (
                    receiver != worker
                    and copy_for(peer) == copy
                    and (common := _common(held, target.box(peer)))
                ):
                    sends.append((members[receiver], common[0]))
        return Exchange(group, shape, keep, tuple(sends), tuple(receives))


def plan_move(source: Layout, target: Layout | Region) -> MovePlan:
    mesh = source.mesh
    pending, op = (target.partial, target.op) if isinstance(target, Layout) else ((), "sum")
    kept = [a for a in source.partial if a in pending and source.op == op and mesh is target.mesh]
    axes = tuple(axis for axis in source.partial if axis not in kept)
    reduced = scattered(source, target, axes) if axes else source
    scatter = real_axes(mesh, (axis for axis in axes if axis in reduced.split_axes))
    reduce = real_axes(mesh, (axis for axis in axes if axis not in scatter))
    arrived = mesh is target.mesh and reduced.has_boxes_of(target)
    gather = () if arrived else _gathered_axes(reduced, target)
    exchange = not (arrived or gather)
    neutral = tuple(axis for axis in pending if axis not in kept) if op in ("sum", "product") else ()
    sends = exchange and _needs_others(reduced, target)
    return MovePlan(source, target, reduced, scatter, reduce, gather, exchange, sends, neutral)


@lru_cache(maxsize=1024)
def scattered(source: Layout, target: Layout | Region, axes: tuple[int, ...]) -> Layout:
    """`source` reduced along `axes`, and split along those of them where that leads to `target`."""
    mesh, splits = source.mesh, list(source.splits)
    if isinstance(target, Layout) and target.mesh is mesh:
        for dim, (held, wanted) in enumerate(zip(source.splits, target.splits)):
            added = set(wanted.axes) & set(axes)
            if added and set(held.axes) <= set(wanted.axes):
                finer = wanted.over(mesh, tuple(sorted({*held.axes, *added})))
                if finer.over(mesh, held.axes).cuts_as(held):
                    splits[dim] = finer
    rest = tuple(axis for axis in source.partial if axis not in axes)
    return Layout(mesh, tuple(splits), rest, source.op if rest else "sum")


def _inside(outer: Box, inner: Box) -> Box:
    return tuple(spans.overlap(held, wanted)[0] for held, wanted in zip(outer, inner))


def _common(held: Box, wanted: Box) -> tuple[Box, Box] | None:
    """Where the elements that both have lie in each."""
    pairs = [spans.overlap(a, b) for a, b in zip(held, wanted)]
    if not all(in_held for in_held, _ in pairs):
        return None
    return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)


def _gathered_axes(source: Layout, target: Layout | Region) -> Axes:
    """The axes along which an all-gather does the whole move, if one does."""
    if not isinstance(target, Layout) or target.mesh is not source.mesh:
        return ()
    for held, wanted in zip(source.splits, target.splits):
        coarser = set(wanted.axes) <= set(held.axes)
        if not coarser or not held.over(source.mesh, wanted.axes).cuts_as(wanted):
            return ()
    return real_axes(source.mesh, (axis for axis in source.split_axes if axis not in target.split_axes))


def _needs_others(source: Layout, target: Layout | Region) -> bool:
    """Whether any worker lacks a part of its box."""
    if source.mesh is target.mesh:
        return missing_elements(source, target) > 0
    if isinstance(target, Layout) and not mesh_mask(source.mesh) & mesh_mask(target.mesh):
        return 0 not in source.shape
    for place, worker in enumerate(target.mesh.workers):
        rank, wanted = ranks_of(source.mesh).get(worker), target.box(place)
        common = None if rank is None else _common(source.box(rank), wanted)
        if all(wanted) and (common is None or spans.box_shape(common[1]) != spans.box_shape(wanted)):
            return True
    return False

"""Which indices of a tensor each worker holds."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from onemesh.layout import runs, spans
from onemesh.layout.interning import Interned, lazy
from onemesh.layout.mesh import DeviceMesh, count_along, index_along, present, real_axes, successors
from onemesh.layout.placements import Partial, Placement, Replicate, Shard
from onemesh.layout.runs import Runs
from onemesh.layout.spans import Box, Span


class Split:
    """One tensor dimension dealt out along mesh axes: a sorted span for each coordinate, row-major.

    With no axes there is one part, the whole dimension. Parts that are in order are kept as `runs`, so that planning
    costs the same for any number of workers. Only others need a table. A split is never changed, and equal ones are
    one object.
    """

    axes: tuple[int, ...]
    runs: Runs | None
    lengths: Runs  # of the parts, whether or not they are in order
    # How far off centre slicing has left this split. Where moves cost the same, the centred split wins,
    # so that the terms of a stencil all meet in one layout.
    skew: int
    size: int
    count: int  # of parts
    extremes: tuple[int, int]  # the lengths of the shortest part and of the longest
    _table: tuple[Span, ...] | None

    def __new__(cls, axes: tuple[int, ...], parts: Sequence[Span], skew: int = 0) -> "Split":
        lengths = runs.compressed((1, spans.length(part)) for part in parts)
        size = sum([count * length for count, length in lengths])
        if spans.joined(pair for part in parts for pair in part) == spans.between(0, size):
            return Split.of_runs(axes, lengths, skew)
        key = (axes, lengths, skew, tuple(parts))
        return _splits[key]() or _splits.add(key, Split._new(*key))

    @staticmethod
    def of_runs(axes: tuple[int, ...], own: Runs, skew: int = 0) -> "Split":
        key = (axes, own, skew)
        return _splits[key]() or _splits.add(key, Split._new(*key))

    @staticmethod
    def _new(
        axes: tuple[int, ...], lengths: Runs, skew: int, table: tuple[Span, ...] | None = None
    ) -> "Split":
        split = object.__new__(Split)
        split.axes, split.skew, split._table, split.lengths = axes, skew, table, lengths
        split.runs = None if table else lengths
        split.size = sum([count * length for count, length in lengths])
        counts, each = zip(*lengths)
        split.count, split.extremes = sum(counts), (min(each), max(each))
        return split

    @staticmethod
    @lru_cache(maxsize=4096)
    def whole(size: int) -> "Split":
        return Split.of_runs((), ((1, size),))

    @staticmethod
    def cut_at(axes: tuple[int, ...], edges: Sequence[int], skew: int = 0) -> "Split":
        """Parts in order, each from one edge to the next."""
        return Split(axes, tuple(map(spans.between, edges, edges[1:])), skew)

    @staticmethod
    def of_lengths(axes: tuple[int, ...], lengths: Iterable[int]) -> "Split":
        return Split.of_runs(axes, runs.compressed((1, length) for length in lengths))

    def __reduce__(self) -> tuple[object, ...]:
        return (Split.of_runs if self.runs else Split), (self.axes, self.runs or self._table, self.skew)

    def __repr__(self) -> str:
        return f"Split({self.axes}, {self.parts}, {self.skew})"

    def cuts_as(self, other: "Split") -> bool:
        """Whether the parts are the same."""
        return self.runs == other.runs and (self._table is other._table or self._table == other._table)

    @lazy
    def parts(self) -> tuple[Span, ...]:
        """Every part. This takes time in proportion to the workers."""
        return self._table or tuple(map(spans.between, edges := self.edges, edges[1:]))

    @property
    def in_order(self) -> bool:
        """Whether each part is one range, and the parts follow one another."""
        return self.runs is not None

    @property
    def edges(self) -> list[int]:
        """Where the parts begin, and the last one ends, if they are in order."""
        return [0, *itertools.accumulate(runs.lengths(self.lengths))]

    def in_units(self, unit: int) -> "Split":
        """The nearest split that cuts only between whole units. This one must be in order."""
        if self.runs and not self.skew and not any(length % unit for _, length in self.runs):
            return self
        return Split.cut_at(self.axes, [(edge + unit // 2) // unit * unit for edge in self.edges])

    def over(self, mesh: DeviceMesh, axes: tuple[int, ...], unit: int = 1) -> "Split":
        """The nearest split along other axes: merged along the axes that go, balanced along the new."""
        if axes == self.axes:
            return self
        old, new = real_axes(mesh, self.axes), real_axes(mesh, axes)
        kept = tuple([axis for axis in old if axis in new])
        own = self.runs
        # Parts stay in order if only the last axes come and go.
        if own is None or old[: len(kept)] != kept or new[: len(kept)] != kept:
            return _tabled(self, mesh, axes, unit)
        own = runs.merged(own, count_along(mesh, old[len(kept) :]))
        for axis in new[len(kept) :]:
            own = runs.divided(own, mesh.shape[axis], unit)
        return Split.of_runs(axes, own)

    def ordered(self, mesh: DeviceMesh) -> "Split":
        """This split if it is in order, or else a balanced one along the same axes."""
        return self if self.in_order else Split.whole(self.size).over(mesh, self.axes)

    def span(self, mesh: DeviceMesh, rank: int) -> Span:
        index = index_along(mesh, rank, self.axes)
        return (
            spans.between(*runs.bounds(self.runs, index))
            if self.runs and len(self.runs) < 8
            else self.parts[index]
        )

    def deals_as(self, other: "Split", mesh: DeviceMesh) -> bool:
        """Whether every rank gets the same span from both."""
        if not self.size:
            return not other.size
        return self.cuts_as(other) and real_axes(mesh, self.axes) == real_axes(mesh, other.axes)


_splits: Interned[Split] = Interned()


@lru_cache(maxsize=1024)
def _tabled(split: Split, mesh: DeviceMesh, axes: tuple[int, ...], unit: int) -> Split:
    """`Split.over`, part by part."""
    kept = tuple(axis for axis in split.axes if axis in axes)
    merged: dict[tuple[int, ...], list[Span]] = {}
    for place, part in zip(places(mesh, split.axes), split.parts):
        merged.setdefault(tuple(place[split.axes.index(axis)] for axis in kept), []).append(part)
    parts = {place: spans.union(group) for place, group in merged.items()}
    order = list(kept)
    for axis in axes:
        if axis not in kept:
            order.append(axis)
            parts = {
                (*place, index): piece
                for place, part in parts.items()
                for index, piece in enumerate(spans.balanced(part, mesh.shape[axis], unit))
            }
    columns = [axes.index(axis) for axis in order]
    return Split(axes, tuple(parts[tuple(place[c] for c in columns)] for place in places(mesh, axes)))


def places(mesh: DeviceMesh, axes: Sequence[int]) -> list[tuple[int, ...]]:
    """Every coordinate along some axes of a mesh, row-major."""
    return list(itertools.product(*(range(mesh.shape[axis]) for axis in axes)))


# The shapes of a layout's pieces in plain numbers. For each dimension: the length of all its parts, or else its axes
# and its parts' lengths.
Lengths = tuple[int | tuple[tuple[int, ...], Runs], ...]


def local_shape(lengths: Lengths, mesh: DeviceMesh, rank: int) -> tuple[int, ...]:
    return tuple(
        [n if isinstance(n, int) else runs.length_of(n[1], index_along(mesh, rank, n[0])) for n in lengths]
    )


@dataclass(frozen=True)
class Region:
    """What each worker of a mesh needs of a tensor. Boxes may overlap, and spans repeat or be unsorted."""

    mesh: DeviceMesh
    boxes: tuple[Box, ...]

    def box(self, rank: int) -> Box:
        return self.boxes[rank]


class Layout:
    """A split for each dimension. Along the `partial` axes pieces await reduction; along others they repeat.

    A layout is never changed, and equal ones are one object.
    """

    mesh: DeviceMesh
    splits: tuple[Split, ...]
    partial: tuple[int, ...]
    op: str
    shape: tuple[int, ...]

    def __new__(
        cls, mesh: DeviceMesh, splits: tuple[Split, ...], partial: tuple[int, ...] = (), op: str = "sum"
    ) -> "Layout":
        key = (mesh, splits, partial, op)
        if (layout := _layouts[key]()) is not None:
            return layout
        layout = object.__new__(Layout)
        layout.mesh, layout.splits, layout.partial, layout.op = key
        layout.shape = tuple([split.size for split in splits])
        return _layouts.add(key, layout)

    @staticmethod
    def replicated(mesh: DeviceMesh, shape: Sequence[int]) -> "Layout":
        return Layout(mesh, tuple(map(Split.whole, shape)))

    @staticmethod
    def of(mesh: DeviceMesh, shape: Sequence[int], placements: Sequence[Placement] | None) -> "Layout":
        """The balanced layout that a user's placements ask for."""
        return Layout.replicated(mesh, shape).placed(placements)

    def placed(self, placements: Sequence[Placement] | None) -> "Layout":
        """A balanced layout of this mesh and shape."""
        mesh, ndim = self.mesh, len(self.splits)
        placements = _checked(placements, mesh, self.shape)
        splits = []
        for dim, size in enumerate(self.shape):
            axes = (i for i, p in enumerate(placements) if isinstance(p, Shard) and p.dim % ndim == dim)
            splits.append(Split.whole(size).over(mesh, tuple(axes)))
        ops = {axis: p.op for axis, p in enumerate(placements) if isinstance(p, Partial)}
        if len(set(ops.values())) > 1:
            raise ValueError(f"placements {list(placements)} mixes reductions: use one op for every Partial.")
        return Layout(mesh, tuple(splits), tuple(ops), next(iter(ops.values()), "sum"))

    def __reduce__(self) -> tuple[object, ...]:
        return Layout, (self.mesh, self.splits, self.partial, self.op)  # without what is cached

    def __repr__(self) -> str:
        return f"Layout({self.mesh!r}, {self.splits}, {self.partial}, {self.op!r})"

    @lazy
    def boxes(self) -> tuple[Box, ...]:
        """Every rank's. Like `local_shapes`, it takes time in proportion to the workers, so planning avoids it."""
        return tuple(map(self.box, range(self.mesh.size)))

    @lazy
    def local_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(map(self.local_shape, range(self.mesh.size)))

    @lazy
    def split_axes(self) -> tuple[int, ...]:
        return tuple(sorted([axis for split in self.splits for axis in split.axes]))

    @property
    def placements(self) -> tuple[Placement, ...]:
        placements: list[Placement] = [Replicate()] * self.mesh.ndim
        for axis in self.partial:
            placements[axis] = Partial(self.op)
        for dim, split in enumerate(self.splits):
            for axis in split.axes:
                placements[axis] = Shard(dim)
        return tuple(placements)

    def box(self, rank: int) -> Box:
        return tuple([split.span(self.mesh, rank) for split in self.splits])

    def local_shape(self, rank: int) -> tuple[int, ...]:
        return local_shape(self.lengths, self.mesh, rank)

    @lazy
    def lengths(self) -> "Lengths":
        return tuple([s.lengths[0][1] if len(s.lengths) == 1 else (s.axes, s.lengths) for s in self.splits])

    @lazy
    def largest_shape(self) -> tuple[int, ...]:
        return tuple([split.extremes[1] for split in self.splits])

    @property
    def has_empty_piece(self) -> bool:
        return any(not split.extremes[0] for split in self.splits)

    def has_boxes_of(self, other: "Layout | Region") -> bool:
        """For one on the same mesh."""
        if self is other:
            return True
        if isinstance(other, Region):
            return self.boxes == other.boxes
        pairs = zip(self.splits, other.splits)
        return len(self.splits) == len(other.splits) and all(
            a is b or a.deals_as(b, self.mesh) for a, b in pairs
        )

    def owners(self) -> list[int]:
        """One rank for each distinct piece."""
        axes = self.split_axes
        others = [axis for axis in range(self.mesh.ndim) if axis not in axes]
        return [rank for rank in range(self.mesh.size) if index_along(self.mesh, rank, others) == 0]

    def with_splits(self, splits: Sequence[Split]) -> "Layout":
        return Layout(self.mesh, tuple(splits), self.partial, self.op)

    def with_split(self, dim: int, split: Split) -> "Layout":
        splits = list(self.splits)
        splits[dim] = split
        return self.with_splits(splits)

    def gathered(self, *dims: int) -> "Layout":
        """This layout with some dimensions whole on every worker."""
        layout = self
        for dim in dims:
            layout = layout.with_split(dim, Split.whole(self.shape[dim]))
        return layout

    def reduced(self) -> "Layout":
        return self._reduced if self.partial else self

    @lazy
    def _reduced(self) -> "Layout":
        return Layout(self.mesh, self.splits)

    def ordered(self) -> "Layout":
        """The nearest layout in which each worker holds one range of each dimension, in rank order."""
        return self.with_splits([split.ordered(self.mesh) for split in self.splits])

    def on(self, mesh: DeviceMesh) -> "Layout":
        """The same splits on a mesh of the same shape; replicated on any other."""
        if mesh.shape == self.mesh.shape:
            return Layout(mesh, self.splits)
        return Layout.replicated(mesh, self.shape)

    def carried_to(self, mesh: DeviceMesh) -> "Layout":
        """The like on a mesh with the same axes, some of which may be shorter. No sum is pending in it."""
        old = self.mesh
        same = (tuple(axis for axis in s.axes if old.shape[axis] == mesh.shape[axis]) for s in self.splits)
        return Layout(mesh, tuple(s.over(old, kept).over(mesh, s.axes) for s, kept in zip(self.splits, same)))

    def present(self) -> "Layout":
        """On the mesh that has taken the place of its own, if a recovery has replaced that."""
        return self.carried_to(present(self.mesh)) if successors and self.mesh in successors else self

    def holds(self, target: "Layout | Region") -> bool:
        """Whether the pieces are already what `target` asks for."""
        if self is target:
            return True
        pending = (target.partial, target.op) if isinstance(target, Layout) and target.partial else None
        own = (self.partial, self.op) if self.partial else None
        return self.mesh is target.mesh and own == pending and self.has_boxes_of(target)


_layouts: Interned[Layout] = Interned()


def _checked(
    placements: Sequence[Placement] | None, mesh: DeviceMesh, shape: tuple[int, ...]
) -> Sequence[Placement]:
    if placements is None:
        return [Replicate()] * mesh.ndim
    if not isinstance(placements, list | tuple) or not all(isinstance(p, Placement) for p in placements):
        raise TypeError(f"placements must be a list of Shard, Replicate or Partial, not {placements!r}.")
    if len(placements) != mesh.ndim:
        raise ValueError(
            f"placements has {len(placements)} {'entry' if len(placements) == 1 else 'entries'}, but "
            f"{mesh.label()} has {mesh.ndim} dimension{'s' * (mesh.ndim != 1)}: give one placement for each."
        )
    for placement in placements:
        if isinstance(placement, Shard) and not -len(shape) <= placement.dim < len(shape):
            raise ValueError(f"{placement} names a dimension that a tensor of shape {shape} does not have.")
    return placements

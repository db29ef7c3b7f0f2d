"""What slicing and reshaping do to a layout."""

import itertools
import math
from collections.abc import Iterator, Sequence

from onemesh.layout import runs, spans
from onemesh.layout.layout import Layout, Split, places
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.spans import Span

# Merging a split dimension with those before it gives one range for each of their indices. Past this many,
# planning costs more than moving the data to an outer dimension.
MOST_RANGES = 4096


def sliced(split: Split, start: int, stop: int, step: int) -> Split:
    """The split of `x[start:stop:step]`, where each worker keeps what it has."""

    def rank_of(index: int) -> int:
        return -((start - min(max(index, start), stop)) // step)

    skew = split.skew + start - (split.size - stop) if split.axes and step == 1 else 0
    if split.runs and step == 1:
        return Split.of_runs(split.axes, runs.clipped(split.runs, start, stop), skew)
    parts = tuple(spans.joined((rank_of(low), rank_of(high)) for low, high in part) for part in split.parts)
    return Split(split.axes, parts, skew)


def reshaped(layout: Layout, shape: Sequence[int]) -> tuple[Layout, Layout]:
    """The layout that a reshape needs of its input, and the one it gives. Mostly the first is `layout`."""
    mesh = layout.mesh
    if not shape or not layout.splits or 0 in shape:
        whole = layout.gathered(*range(len(layout.splits)))
        return whole, layout.with_splits([Split.whole(size) for size in shape])
    before: list[Split] = []
    after: list[Split] = []
    for old, new in _groups(layout.shape, shape):
        splits, sizes = list(layout.splits[old]), shape[new]
        if len(splits) == len(sizes) == 1:
            result: list[Split] | None = splits
        elif not any(split.axes for split in splits):
            result = list(map(Split.whole, sizes))
        else:
            flat = _merged(mesh, splits)
            result = _divided(mesh, flat, sizes) if flat else None
        if result is None:
            splits, result = _aligned(mesh, splits, sizes)
        before += splits
        after += result
    return layout.with_splits(before), layout.with_splits(after)


def common_shape(old: Sequence[int], new: Sequence[int]) -> tuple[int, ...]:
    """The finest shape that both can be flattened to."""
    if math.prod(old) <= 1:
        return tuple(old)
    return tuple(math.prod(old[run]) for run, _ in _groups(old, new))


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of dimensions that hold the same elements. Ones join the run after them."""
    i = j = 0
    while i < len(old):
        first = i, j
        left = right = 1
        while (left == 1 and i < len(old)) or left != right:
            if left <= right and i < len(old):
                left, i = left * old[i], i + 1
            else:
                right, j = right * new[j], j + 1
        if math.prod(old[i:]) == 1:
            i, j = len(old), len(new)
        yield slice(first[0], i), slice(first[1], j)


def _merged(mesh: DeviceMesh, splits: Sequence[Split]) -> Split | None:
    axes = tuple(sorted(axis for split in splits for axis in split.axes))
    first = next((split for split in splits if split.axes or split.size > 1), splits[0])
    if first.runs and first.axes == axes:
        width = math.prod(split.size for split in splits) // first.size
        return Split.of_runs(axes, tuple([(count, length * width) for count, length in first.runs]))
    lookups = [dict(zip(places(mesh, split.axes), split.parts)) for split in splits]
    sizes = [split.size for split in splits]
    parts = []
    for place in places(mesh, axes):
        flat: Span = ((0, 1),)
        for split, lookup, size in zip(splits, lookups, sizes):
            inner = lookup[tuple(place[axes.index(axis)] for axis in split.axes)]
            if inner == ((0, size),):
                flat = tuple((start * size, stop * size) for start, stop in flat)
            elif spans.length(flat) * len(inner) > MOST_RANGES:
                return None
            else:
                rows = (row * size for start, stop in flat for row in range(start, stop))
                flat = spans.joined((row + start, row + stop) for row in rows for start, stop in inner)
        parts.append(flat)
    return Split(axes, tuple(parts))


def _divided(mesh: DeviceMesh, flat: Split, sizes: Sequence[int]) -> list[Split] | None:
    """Splits of `sizes` whose product is `flat`, if there are any."""
    if not flat.axes:
        return [Split.whole(size) for size in sizes]
    if len(sizes) == 1:
        return [flat]
    width = math.prod(sizes[1:])
    if flat.runs and not any(length % width for _, length in flat.runs):
        whole_rows = tuple([(count, length // width) for count, length in flat.runs])
        return [Split.of_runs(flat.axes, whole_rows), *map(Split.whole, sizes[1:])]
    rows = [spans.union([((a // width, -(-b // width)),) for a, b in part]) for part in flat.parts]
    columns = [spans.union(_columns(start, stop, width) for start, stop in part) for part in flat.parts]
    for count in range(len(flat.axes), -1, -1):
        for outer_axes in itertools.combinations(flat.axes, count):
            inner_axes = tuple(axis for axis in flat.axes if axis not in outer_axes)
            outer = Split(flat.axes, tuple(rows)).over(mesh, outer_axes)
            inner = Split(flat.axes, tuple(columns)).over(mesh, inner_axes)
            # Each part lies inside its rows times its columns, so equal totals mean equal sets.
            if (outer.size, inner.size) == (sizes[0], width) and (rest := _divided(mesh, inner, sizes[1:])):
                return [outer, *rest]
    return None


def _columns(start: int, stop: int, width: int) -> Span:
    if stop - start >= width:
        return ((0, width),)
    first, last = start % width, (stop - 1) % width + 1
    return ((first, last),) if first < last else ((0, last), (first, width))


def _aligned(mesh: DeviceMesh, splits: list[Split], sizes: Sequence[int]) -> tuple[list[Split], list[Split]]:
    """Splits before and after a reshape that cut only between whole rows of both."""
    old = [split.size for split in splits]
    total = math.prod(old)
    unit = math.lcm(*(total // next((size for size in shape if size > 1), 1) for shape in (old, sizes)))
    axes = tuple(sorted(axis for split in splits for axis in split.axes)) if unit < total else ()
    flat = Split.whole(total).over(mesh, axes, unit)
    before, after = _divided(mesh, flat, old), _divided(mesh, flat, sizes)
    assert before and after
    return before, after

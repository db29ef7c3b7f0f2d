"""Spans and boxes: the sets of indices that a worker holds, along one dimension and along all.

A span is a tuple of (start, stop) ranges, none empty. A worker keeps a span's indices side by side, in
the span's order. A box has one span for each dimension of a tensor.
"""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

Span = tuple[tuple[int, int], ...]
Box = tuple[Span, ...]


def between(start: int, stop: int) -> Span:
    return ((start, stop),) if start < stop else ()


def length(span: Span) -> int:
    return sum(stop - start for start, stop in span)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(map(length, box))


def whole_box(shape: Iterable[int]) -> Box:
    return tuple(between(0, size) for size in shape)


def joined(ranges: Iterable[tuple[int, int]]) -> Span:
    """The ranges in the order given, with neighbours that touch made one."""
    span: list[tuple[int, int]] = []
    for start, stop in ranges:
        if start >= stop:
            continue
        if span and span[-1][1] == start:
            start = span.pop()[0]
        span.append((start, stop))
    return tuple(span)


def union(spans: Iterable[Span]) -> Span:
    """The sorted span of every index in any of `spans`."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(pair for span in spans for pair in span):
        if merged and start <= merged[-1][1]:
            start, end = merged.pop()
            stop = max(stop, end)
        merged.append((start, stop))
    return tuple(merged)


def shifted(span: Span, offset: int) -> Span:
    return tuple((start + offset, stop + offset) for start, stop in span)


def rolled_back(span: Span, shift: int, size: int) -> Span:
    """Where a span's indices come from in a roll by `shift`, from 0 up to `size`. The result is not sorted."""
    ranges = []
    for start, stop in shifted(span, -shift):
        ranges += [(start + size, min(stop, 0) + size), (max(start, 0), stop)]
    return joined(ranges)


def count_below(span: Span, index: int) -> int:
    return sum(min(stop, index) - start for start, stop in span if start < index)


def portion(span: Span, first: int, last: int) -> Span:
    """The indices at the places `first` to `last` of a span."""
    ranges = []
    for start, stop in span:
        ranges.append((start + max(first, 0), min(stop, start + last)))
        first -= stop - start
        last -= stop - start
    return joined(ranges)


def balanced(span: Span, parts: int, unit: int = 1) -> list[Span]:
    """Deal a span out evenly, in whole units."""
    edges = [unit * edge for edge in accumulate(even_counts(length(span) // unit, parts), initial=0)]
    return [portion(span, edges[part], edges[part + 1]) for part in range(parts)]


def overlap(held: Span, wanted: Span) -> tuple[Span, Span]:
    """Where the common indices lie in each span, in `wanted`'s order. Only `held` must be sorted."""
    stops = [stop for _, stop in held]
    offsets = [0, *accumulate(stop - start for start, stop in held)]
    in_held, in_wanted = [], []
    place = 0
    for start, stop in wanted:
        for i in range(bisect_right(stops, start), len(held)):
            low, high = max(start, held[i][0]), min(stop, held[i][1])
            if low >= high:
                break
            base = offsets[i] - held[i][0]
            in_held.append((base + low, base + high))
            in_wanted.append((place + low - start, place + high - start))
        place += stop - start
    return joined(in_held), joined(in_wanted)


def ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)


def even_counts(size: int, parts: int) -> tuple[int, ...]:
    """Larger parts first: 10 over 4 is 3, 3, 2, 2."""
    return tuple(size // parts + (rank < size % parts) for rank in range(parts))

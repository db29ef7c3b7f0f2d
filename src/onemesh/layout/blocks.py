"""Blocks: boxes with one range on each axis, which may reach outside their grid."""

import itertools
import math
from collections.abc import Iterator, Sequence

from onemesh.layout.spans import even_counts

Block = tuple[tuple[int, int], ...]
# How far something reaches below and above, on each axis.
Margins = tuple[tuple[int, int], ...]


def whole(shape: Sequence[int]) -> Block:
    return tuple((0, size) for size in shape)


def shape_of(block: Block) -> tuple[int, ...]:
    return tuple(max(stop - start, 0) for start, stop in block)


def volume(block: Block) -> int:
    return math.prod(shape_of(block))


def grown(block: Block, margins: Margins) -> Block:
    return tuple((start - low, stop + high) for (start, stop), (low, high) in zip(block, margins))


def shrunk(block: Block, margins: Margins) -> Block:
    return grown(block, tuple((-low, -high) for low, high in margins))


def shifted(block: Block, shift: Sequence[int]) -> Block:
    return tuple((start + by, stop + by) for (start, stop), by in zip(block, shift))


def overlap(a: Block, b: Block) -> Block:
    return tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b))


def widest(*margins: Margins) -> Margins:
    return tuple((max(low for low, _ in axis), max(high for _, high in axis)) for axis in zip(*margins))


def with_range(block: Block, axis: int, start: int, stop: int) -> Block:
    return (*block[:axis], (start, stop), *block[axis + 1 :])


def shell(outer: Block, inner: Block) -> list[Block]:
    """Disjoint blocks that cover `outer` without `inner`. Earlier axes get the edges, so rows stay long."""
    inner = overlap(outer, inner)
    if not volume(inner):
        return [outer] if volume(outer) else []
    slabs = []
    for axis, (start, stop) in enumerate(inner):
        low, high = outer[axis]
        slabs += [with_range(outer, axis, low, start), with_range(outer, axis, stop, high)]
        outer = with_range(outer, axis, start, stop)
    return [slab for slab in slabs if volume(slab)]


def cut(block: Block, counts: Sequence[int]) -> list[Block]:
    """Balanced parts, row-major, the larger first. Some are empty if there are more parts than cells."""
    axes = []
    for (start, stop), count in zip(block, counts):
        edges = itertools.accumulate(even_counts(stop - start, count), initial=start)
        axes.append(list(itertools.pairwise(edges)))
    return list(itertools.product(*axes))


def images(block: Block, wanted: Block, shape: Sequence[int]) -> Iterator[tuple[Block, Block]]:
    """Where `wanted` meets `block` and its periodic repeats, as (cells of `block`, cells of `wanted`)."""
    turns = [
        range((low - stop) // size + 1, (high - start - 1) // size + 1)
        for (start, stop), (low, high), size in zip(block, wanted, shape)
    ]
    for turn in itertools.product(*turns):
        shift = [count * size for count, size in zip(turn, shape)]
        if volume(target := overlap(shifted(block, shift), wanted)):
            yield shifted(target, [-by for by in shift]), target


def factorings(count: int, ndim: int) -> Iterator[tuple[int, ...]]:
    """Every way to write `count` as a product of `ndim` ordered factors, large early ones first."""
    if ndim == 1:
        yield (count,)
        return
    small = [factor for factor in range(1, math.isqrt(count) + 1) if count % factor == 0]
    for first in sorted({*small, *(count // factor for factor in small)}, reverse=True):
        for rest in factorings(count // first, ndim - 1):
            yield (first, *rest)

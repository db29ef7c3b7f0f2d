"""What shapes and strides say about the memory that a view covers."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


@functools.lru_cache(maxsize=1024)
def may_overlap(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether two indices of a view may name one element."""
    covered = 1
    for stride, size in sorted(zip(strides, shape)):
        if size > 1 and stride < covered:
            return True
        covered += (size - 1) * stride
    return False


class Nesting(NamedTuple):
    """A view as a block of its storage, once that is reshaped to `frame`."""

    # The view's dimension for each of the frame's, but for the last, of which it takes one index.
    dims: list[int]
    frame: list[int]
    starts: list[int]


def nesting(shape: Sequence[int], strides: Sequence[int], offset: int, total: int) -> Nesting | None:
    """How a view lies in a storage of `total` elements, if reshaping, slicing and expanding can give it."""
    dims = sorted((d for d, size in enumerate(shape) if size > 1 and strides[d]), key=lambda d: -strides[d])
    steps = [total, *(strides[dim] for dim in dims), 1]
    if 0 in shape or any(outer % inner for outer, inner in itertools.pairwise(steps)):
        return None
    frame = [outer // inner for outer, inner in itertools.pairwise(steps)]
    starts = [offset % outer // inner for outer, inner in itertools.pairwise(steps)]
    fits = all(start + shape[dim] <= room for dim, start, room in zip(dims, starts, frame))
    return Nesting(dims, frame, starts) if fits else None


def dense_strides(shape: Sequence[int], like: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides with no gaps, with the dimensions in the order of the strides `like`, or else row-major."""
    dims = list(range(len(shape)))
    if like is not None and 0 not in like:
        dims.sort(key=lambda dim: -like[dim])
    strides, step = [0] * len(shape), 1
    for dim in reversed(dims):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def viewed_strides(shape: Sequence[int], strides: Sequence[int], new: Sequence[int]) -> list[int] | None:
    """The strides that `view` gives to one or more elements, or None if they do not lie as it needs.

    Dimensions that step through memory as one are a block, and each block must be made up of whole new dimensions.
    """
    steps: list[int] = []  # of the new dimensions, from the last
    unit, block, made = strides[-1], 1, 1
    for dim in reversed(range(len(shape))):
        block *= shape[dim]
        if dim and (shape[dim - 1] == 1 or strides[dim - 1] == block * unit):
            continue
        while len(steps) < len(new) and (made < block or new[~len(steps)] == 1):
            steps.append(made * unit)
            made *= new[-len(steps)]
        if made != block:
            return None
        unit, block, made = strides[dim - 1], 1, 1
    return steps[::-1]


def fresh_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The strides of a new result: those given, unless they leave gaps or overlap."""
    dense = dense_strides(shape, strides)
    return tuple(strides) if same_strides(shape, dense, strides) else dense


def same_strides(shape: Sequence[int], one: Sequence[int], other: Sequence[int]) -> bool:
    """The stride of a dimension of size 1 means nothing."""
    return all(size == 1 or a == b for size, a, b in zip(shape, one, other))

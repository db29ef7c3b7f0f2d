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

    dims: list[
        int
    ]  # the view's dimension for each of the frame's, but for the last, of which it takes one index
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

"""How many elements a move brings to workers, and what that costs over links of different speeds."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from onemesh.layout import spans
from onemesh.layout.layout import Layout, Region, Split
from onemesh.layout.mesh import DeviceMesh, count_along


def missing_elements(layout: Layout, target: Layout | Region) -> int:
    """How many elements workers must receive to go from `layout` to `target`, on one mesh."""
    if isinstance(target, Region):
        return sum(map(_missing, layout.boxes, target.boxes))
    mesh, pairs = layout.mesh, list(zip(layout.splits, target.splits))
    if all(not held.axes or held.deals_as(wanted, mesh) for held, wanted in pairs):
        return 0
    kept = np.asarray(math.prod(_common(mesh, held, wanted) for held, wanted in pairs))
    wanted = math.prod(target.shape) * mesh.size // count_along(mesh, target.split_axes)
    return wanted - int(kept.sum()) * (mesh.size // kept.size)


def _missing(held: spans.Box, wanted: spans.Box) -> int:
    kept = math.prod(spans.length(spans.overlap(a, b)[0]) for a, b in zip(held, wanted))
    return math.prod(spans.box_shape(wanted)) - kept


def _spread(mesh: DeviceMesh, split: Split, values: np.ndarray) -> np.ndarray:
    """A value for each part, in a shape that broadcasts to the mesh's."""
    return values.reshape([size if axis in split.axes else 1 for axis, size in enumerate(mesh.shape)])


def _lengths(mesh: DeviceMesh, split: Split) -> np.ndarray:
    counts, lengths = zip(*split.lengths)
    return _spread(mesh, split, np.repeat(lengths, counts))


@lru_cache(maxsize=256)
def _common(mesh: DeviceMesh, a: Split, b: Split) -> np.ndarray | int:
    """How many indices each rank has in both splits."""
    if not a.axes or not b.axes or a.deals_as(b, mesh):
        return _lengths(mesh, a if a.axes else b) if a.axes or b.axes else a.size
    if a.runs and b.runs:
        lengths = _lengths(mesh, a), _lengths(mesh, b)
        stops = [own.cumsum().reshape(own.shape) for own in lengths]
        return np.maximum(np.minimum(*stops) - np.maximum(stops[0] - lengths[0], stops[1] - lengths[1]), 0)
    # Between two neighbouring starts, all indices lie in one part of each split.
    tables = [
        np.array(sorted((start, i) for i, part in enumerate(s.parts) for start, _ in part)) for s in (a, b)
    ]
    starts = np.union1d(tables[0][:, 0], tables[1][:, 0])
    in_a, in_b = (table[np.searchsorted(table[:, 0], starts, "right") - 1, 1] for table in tables)
    pairs, which = np.unique(in_a * b.count + in_b, return_inverse=True)
    shared = np.bincount(which, np.diff(starts, append=a.size)).astype(np.int64)
    wanted = _spread(mesh, a, np.arange(a.count)) * b.count + _spread(mesh, b, np.arange(b.count))
    found = np.minimum(np.searchsorted(pairs, wanted), len(pairs) - 1)
    return np.where(pairs[found] == wanted, shared[found], 0)


def priced_elements(layout: Layout, target: Layout, prices: Sequence[float]) -> float:
    """The missing elements, each at the price of the dearest mesh axis that it must cross. No prices are all 1."""
    mesh, total, paid = layout.mesh, 0.0, 0.0
    for price in sorted(set(prices)) or [1]:
        # What the neighbours along cheaper axes have is paid for already.
        splits = (s.over(mesh, tuple(a for a in s.axes if prices[a] >= price)) for s in layout.splits)
        if not (missing := missing_elements(layout.with_splits(list(splits)) if paid else layout, target)):
            break
        total, paid = total + missing * (price - paid), price
    return total

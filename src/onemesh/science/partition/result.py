"""A partition, its measures, and the checks on what partitioners are given."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from onemesh.errors import InputError
from onemesh.science.partition.graphs import CsrArray, Graph, row_of_each_entry, sparse


@dataclass(frozen=True, eq=False, repr=False)
class Partition:
    """`labels[i]` is the part of item i. `moved` counts the items to which `rebalance` gave another part."""

    labels: np.ndarray
    parts: int
    _weights: np.ndarray
    _source: Graph | np.ndarray  # the graph, or the points
    _method: Callable[..., np.ndarray]  # (source, parts, weights) -> fresh labels
    moved: int = 0

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=self.parts)

    @cached_property
    def imbalance(self) -> float:
        """The heaviest part's weight over the mean; of several constraints, the worst."""
        return imbalance(self.labels, self.parts, self._weights)

    @cached_property
    def edge_cut(self) -> int | float:
        """The weight of the edges between parts."""
        return edge_cut(self._graph, self.labels)

    @cached_property
    def ghosts(self) -> int:
        """The values that one exchange moves: each vertex, once for each other part that it borders."""
        return int(ghost_counts(self._graph.adjacency, self.labels, self.labels, self.parts).sum())

    @cached_property
    def neighbours(self) -> np.ndarray:
        """For each part, the number of parts that it borders."""
        return np.diff(ghost_counts(self._graph.adjacency, self.labels, self.labels, self.parts).indptr)

    @property
    def _graph(self) -> Graph:
        if not isinstance(self._source, Graph):
            raise AttributeError("a partition of points has no edges: use partition.graph for a graph.")
        return self._source

    def __repr__(self) -> str:
        text = f"{len(self.labels)} items, {self.parts} parts, imbalance={self.imbalance:.3f}"
        if isinstance(self._source, Graph):
            text += f", edge_cut={self.edge_cut}, ghosts={self.ghosts}"
        return f"Partition({text})"


def imbalance(labels: np.ndarray, parts: int, weights: np.ndarray) -> float:
    loads = [np.bincount(labels, column, parts) for column in weights.T]
    return max((float(load.max() / load.mean()) for load in loads if load.any()), default=1.0)


def edge_cut(graph: Graph, labels: np.ndarray) -> int | float:
    links = graph.adjacency
    return links.data[np.repeat(labels, np.diff(links.indptr)) < labels[links.indices]].sum().item()


def ghost_counts(matrix: CsrArray, row_labels: np.ndarray, column_labels: np.ndarray, parts: int) -> CsrArray:
    """A sparse array: entry (i, j) counts the distinct columns of part j that the rows of part i read."""
    readers = row_labels[row_of_each_entry(matrix)]
    foreign = readers != column_labels[matrix.indices]
    pairs = np.unique(matrix.indices[foreign] * np.int64(parts) + readers[foreign])
    columns, readers = np.divmod(pairs, parts)
    ones = np.ones(len(columns), np.int64)
    return sparse.csr_array((ones, (readers, column_labels[columns])), shape=(parts, parts))


def checked_parts(parts: int, items: int, noun: str) -> int:
    if not 1 <= operator.index(parts) <= items:
        raise InputError(f"cannot split {items} {noun} into {parts} parts: each part needs at least one.")
    return int(parts)


def checked_labels(partition: Partition | ArrayLike, items: int, workers: int) -> np.ndarray:
    """The labels of a partitioner's result, or labels as they are given."""
    if isinstance(partition, Partition):
        if (len(partition.labels), partition.parts) != (items, workers):
            raise InputError(
                f"the partition has {len(partition.labels)} items in {partition.parts} parts, "
                f"but there are {items} items and {workers} workers."
            )
        return partition.labels
    labels = _real_array(partition, "the labels of a partition")
    if labels.shape != (items,) or not np.isin(labels, np.arange(workers)).all():
        raise InputError(f"a partition needs {items} labels, each a whole number from 0 to {workers - 1}.")
    return labels.astype(np.int64)


def checked_weights(weights: ArrayLike | None, items: int, several: bool = False) -> np.ndarray:
    """Items by constraints."""
    if weights is None:
        return np.ones((items, 1))
    array = _real_array(weights, "weights")
    too_many = array.ndim > 2 or (array.size > items and not several)
    if array.shape[:1] != (items,) or not array.size or too_many:
        raise InputError(f"weights has shape {array.shape}, but there are {items} items: give one for each.")
    array = array.reshape(items, -1)
    if (bad := np.argwhere(~(np.isfinite(array) & (array >= 0)))).size:
        raise InputError(f"weight {bad[0, 0]} is {array[tuple(bad[0])]}: it must be finite and not negative.")
    return array if array.any() else np.ones((items, 1))


def checked_points(points: ArrayLike) -> np.ndarray:
    array = _real_array(points, "points")
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or not array.shape[1]:
        raise InputError(f"points has shape {array.shape}: give one row of coordinates for each point.")
    if (bad := np.flatnonzero(~np.isfinite(array).all(1))).size:
        raise InputError(f"point {bad[0]} is {array[bad[0]].tolist()}: coordinates must be finite.")
    return array


def _real_array(values: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be real numbers, not {array.dtype}.")
    return array.astype(np.float64)

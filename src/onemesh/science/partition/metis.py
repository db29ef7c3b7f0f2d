"""Partitions of graphs, by the METIS library."""

import contextlib
import ctypes
import operator
import os
import sys
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from onemesh.errors import InputError, MissingExtra, require
from onemesh.science.partition.geometric import chain_labels
from onemesh.science.partition.graphs import Graph, MatrixLike, of_matrix
from onemesh.science.partition.readers import read_graph
from onemesh.science.partition.repair import fill_empty_parts, shed_excess
from onemesh.science.partition.result import Partition, checked_parts, checked_weights, edge_cut, imbalance

TOLERANCE = 1.03  # METIS's own, for k-way partitions
# Small graphs get several tries, since one seed's cut is often a fifth above the best: this many edges in all.
_EFFORT = 2_000_000


def graph(
    graph: "Graph | MatrixLike", parts: int, weights: ArrayLike | None = None, *, edge_weights: bool = False
) -> Partition:
    """Split a graph so that the parts weigh the same and few edges are cut.

    `graph` is a SciPy matrix, or the path of a METIS graph, a Matrix Market file or a mesh, whose cells are
    then the vertices. `weights` has one value for each vertex, or one row of several constraints.
    With `edge_weights`, a matrix's values are the weights of its edges; otherwise every edge counts as 1.
    """
    if isinstance(graph, str | os.PathLike):
        source = read_graph(graph, edge_weights)
        if not 1 <= operator.index(parts) <= source.size:
            raise InputError(f"{os.fspath(graph)}: cannot split {source.size} vertices into {parts} parts.")
    else:
        source = graph if isinstance(graph, Graph) else of_matrix(graph, edge_weights)
    parts = checked_parts(parts, source.size, "vertices")
    weights = checked_weights(source.weights if weights is None else weights, source.size, several=True)
    source = replace(source, weights=None)
    return Partition(metis_labels(source, parts, weights), parts, weights, source, metis_labels)


def metis_labels(graph: Graph, parts: int, weights: np.ndarray) -> np.ndarray:
    if parts in (1, graph.size):
        return np.arange(graph.size) % parts
    weights = weights[:, weights.any(0)]

    def candidates() -> Iterator[np.ndarray]:
        # The given order is hard to beat for a banded matrix, and costs nothing to try.
        yield chain_labels(weights[:, 0], parts)
        if graph.adjacency.nnz:
            most = 16 if weights.shape[1] == 1 else 48  # several constraints scatter the cuts more widely
            for attempt in range(min(max(_EFFORT // (graph.adjacency.nnz + 200 * parts), 1), most)):
                yield _call_metis(graph, parts, weights, recursive=attempt % 2 == 1, seed=1 + attempt // 2)

    # Where items are coarse, even a perfect partition may exceed the tolerance.
    enough = max(TOLERANCE, float((weights.max(0) / weights.sum(0)).max() * parts))
    scored = []
    for labels in candidates():
        fill_empty_parts(graph, labels, parts, weights)
        if weights.shape[1] == 1:
            shed_excess(graph, labels, parts, weights[:, 0], enough)
        scored.append((round(imbalance(labels, parts, weights), 9), edge_cut(graph, labels), labels))
    # A sliver of balance is not worth a much larger cut.
    limit = max(enough + 1e-9, min(score[0] for score in scored) + 0.01)
    return min((score for score in scored if score[0] <= limit), key=lambda score: score[1::-1])[2]


def _call_metis(graph: Graph, parts: int, weights: np.ndarray, recursive: bool, seed: int) -> np.ndarray:
    # pymetis's own wrapper takes a single constraint, so the library inside it is called directly.
    pymetis = require("pymetis", "sparse")
    library = ctypes.CDLL(sys.modules[pymetis.OptionKey.__module__].__file__)
    if not hasattr(library, "METIS_PartGraphKway"):
        raise MissingExtra("this build of pymetis hides METIS's functions: install the wheel from PyPI.")
    index = np.dtype(pymetis.zero_copy_dtype())
    options = np.full(40, -1, index)
    options[int(pymetis.OptionKey.SEED)] = seed
    options[int(pymetis.OptionKey.UFACTOR)] = max(30 // (parts - 1).bit_length(), 8) if recursive else 30
    links, labels = graph.adjacency, np.empty(graph.size, index)
    vertex_weights = np.stack([_whole_numbers(column, 0) for column in weights.T], axis=1)
    inputs = [graph.size, weights.shape[1], links.indptr, links.indices, vertex_weights, None]
    inputs += [_whole_numbers(links.data, 1), parts, None, None, options, 0, labels]
    arrays = [None if x is None else np.ascontiguousarray(x, index) for x in inputs]
    function = library.METIS_PartGraphRecursive if recursive else library.METIS_PartGraphKway
    with _muted() if graph.size < 100_000 else contextlib.nullcontext():
        status = function(*(None if x is None else ctypes.c_void_p(x.ctypes.data) for x in arrays))
    if status != 1:
        raise MemoryError("METIS ran out of memory.") if status == -3 else RuntimeError("METIS failed.")
    return labels.astype(np.int64)


def _whole_numbers(values: np.ndarray, least: int) -> np.ndarray:
    """METIS takes integers, and sums them in what may be 32 bits."""
    total = values.sum(dtype=np.float64)
    if total < 2**30 and (values.dtype.kind == "i" or (values % 1 == 0).all()):
        return values
    return np.maximum(np.rint(values * (2**29 / total)), least)


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """METIS prints a complaint when a bisection has no vertices left. We fill such parts afterwards."""
    flush = ctypes.CDLL(None).fflush
    flush(None)
    saved = os.dup(1)
    try:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), 1)
        yield
    finally:
        flush(None)
        os.dup2(saved, 1)
        os.close(saved)

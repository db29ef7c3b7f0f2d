"""Fills a partition's empty parts and lightens its heaviest, in place, one vertex at a time."""

import numpy as np

from onemesh.science.partition.graphs import Graph

_MOST_STEPS = 200  # a step reads the whole partition; larger faults are for diffusion or METIS to mend


def fill_empty_parts(graph: Graph, labels: np.ndarray, parts: int, weights: np.ndarray) -> None:
    sizes = np.bincount(labels, minlength=parts)
    if sizes.all():
        return
    share = (weights / weights.sum(0)).max(1)
    loads, degrees = np.bincount(labels, share, parts), np.diff(graph.adjacency.indptr)
    for empty in np.flatnonzero(sizes == 0):
        donor = np.where(sizes > 1, loads, -1).argmax()
        members = np.flatnonzero(labels == donor)
        vertex = members[np.lexsort((degrees[members], -share[members]))[0]]
        labels[vertex] = empty
        sizes[donor] -= 1
        loads[donor] -= share[vertex]


def shed_excess(graph: Graph, labels: np.ndarray, parts: int, weights: np.ndarray, tolerance: float) -> None:
    """While the heaviest part is too heavy, give away the vertex that adds least to the cut."""
    loads = np.bincount(labels, weights, parts)
    limit = tolerance * loads.mean() * (1 + 1e-12)
    for _ in range(min(_MOST_STEPS + parts, 10**8 // len(labels) + 1)):
        donor = loads.argmax()
        if loads[donor] <= limit:
            return
        members = np.flatnonzero((labels == donor) & (weights > 0))
        rows = graph.adjacency[members]
        ties = type(rows)((rows.data, labels[rows.indices], rows.indptr), shape=(len(members), parts))
        takers = np.union1d(ties.indices, loads.argmin())
        ties.sum_duplicates()
        gains = ties[:, takers].toarray() - ties[:, [donor]].toarray()
        after = loads[takers] + weights[members, None]
        # A move that leaves the taker too heavy is a last resort, and must still lower the greater load.
        allowed = after <= limit if (after <= limit).any() else after < loads[donor] * (1 - 1e-12)
        if not allowed.any():
            return
        member, taker = np.unravel_index(np.where(allowed, gains, -np.inf).argmax(), gains.shape)
        labels[members[member]] = takers[taker]
        loads[donor] -= weights[members[member]]
        loads[takers[taker]] += weights[members[member]]

"""Restores a partition's balance while moving few items."""

from dataclasses import replace
from graphlib import TopologicalSorter

import numpy as np
from numpy.typing import ArrayLike

from onemesh.errors import InputError, require
from onemesh.science.partition.graphs import Graph, of_points, sparse
from onemesh.science.partition.repair import shed_excess
from onemesh.science.partition.result import (
    Partition,
    checked_points,
    checked_weights,
    edge_cut,
    ghost_counts,
    imbalance,
)

_ROUNDS = 6
_FEW = 0.15  # when more than this share of the items must move anyway, a fresh partition is tried too


def rebalance(
    result: Partition, weights: ArrayLike | None, *, points: ArrayLike | None = None, tolerance: float = 1.05
) -> Partition:
    """A partition near `result` whose imbalance under the new `weights` is at most `tolerance`.

    `points` gives the new coordinates, if the partition is of points and they have moved. Items that are too
    heavy can put the tolerance out of reach: look at the result's `imbalance`.
    """
    if not isinstance(result, Partition):
        raise TypeError(f"rebalance starts from a partitioner's result, not from {type(result).__name__}.")
    if not tolerance >= 1:
        raise InputError(f"tolerance is {tolerance}, but an imbalance is never below 1.")
    old, parts, source = result.labels, result.parts, result._source
    weights = checked_weights(weights, len(old), several=isinstance(source, Graph))
    if points is not None:
        if isinstance(source, Graph):
            raise InputError("points were given, but this is a partition of a graph.")
        if len(source := checked_points(points)) != len(old):
            raise InputError(f"there are {len(source)} points, but the partition has {len(old)}.")

    def excess(labels: np.ndarray) -> float:
        return max(imbalance(labels, parts, weights) - tolerance - 1e-9, 0)

    labels = old.copy()
    if excess(old):
        graph = source if isinstance(source, Graph) else of_points(source)
        if weights.shape[1] == 1:
            labels = _diffused(graph, old, parts, weights[:, 0], tolerance)
        if excess(labels) or (labels != old).mean() > _FEW:
            fresh = result._method(source, parts, weights)
            if weights.shape[1] == 1:
                shed_excess(graph, fresh, parts, weights[:, 0], tolerance)
            labels = min(
                (labels, renamed_to_match(fresh, old, parts)),
                key=lambda new: (excess(new), (new != old).sum() * edge_cut(graph, new), (new != old).sum()),
            )
    return replace(result, labels=labels, _weights=weights, _source=source, moved=int((labels != old).sum()))


def renamed_to_match(labels: np.ndarray, old: np.ndarray, parts: int) -> np.ndarray:
    """The same parts, named so that as many items as possible keep their label."""
    overlap = np.bincount(labels * parts + old, minlength=parts * parts).reshape(parts, parts)
    return require("scipy.optimize", "sparse").linear_sum_assignment(overlap, maximize=True)[1][labels]


def _diffused(graph: Graph, old: np.ndarray, parts: int, weights: np.ndarray, tolerance: float) -> np.ndarray:
    weights = weights * (parts / weights.sum())
    labels, best, least = old.copy(), old.copy(), np.bincount(old, weights).max()
    for _ in range(_ROUNDS):
        # Aiming a little under the tolerance leaves room for rounding to whole items.
        for giver, taker, amount in _flows(graph, labels, parts, weights, 1 + 0.9 * (tolerance - 1)):
            _hand_over(graph, labels, weights, giver, taker, amount)
        if (heaviest := np.bincount(labels, weights).max()) < least:
            best, least = labels.copy(), heaviest
        if least <= tolerance:
            return best
    shed_excess(graph, best, parts, weights, tolerance)
    return best


def _flows(
    graph: Graph, labels: np.ndarray, parts: int, weights: np.ndarray, limit: float
) -> list[tuple[int, int, float]]:
    """The least traffic between bordering parts that brings every load down to `limit`, upstream first."""
    givers, takers = ghost_counts(graph.adjacency, labels, labels, parts).nonzero()
    # A chain through all the parts, too dear to be used otherwise, serves graphs that are in pieces.
    chain, costs = np.arange(parts - 1), np.repeat([1, parts], [len(givers), 2 * (parts - 1)])
    givers, takers = np.concatenate([givers, chain, chain + 1]), np.concatenate([takers, chain + 1, chain])
    routes = np.arange(len(givers))
    signs, places = np.repeat([1, -1], len(routes)), (np.concatenate([takers, givers]), np.tile(routes, 2))
    gains = sparse.csr_array((signs, places), shape=(parts, len(routes)))
    room = limit + 1e-9 - np.bincount(labels, weights, parts)
    amounts = require("scipy.optimize", "sparse").linprog(costs, A_ub=gains, b_ub=room).x
    used = routes[:0] if amounts is None else routes[amounts > 1e-7]
    order: TopologicalSorter[int] = TopologicalSorter()
    for route in used:
        order.add(takers[route], givers[route])
    place = {part: at for at, part in enumerate(order.static_order())}
    return sorted(((givers[r], takers[r], amounts[r]) for r in used), key=lambda flow: place[flow[0]])


def _hand_over(
    graph: Graph, labels: np.ndarray, weights: np.ndarray, giver: int, taker: int, amount: float
) -> None:
    """Grow the taker into the giver by `amount`, a layer at a time, the best-tied vertices first."""
    members = np.flatnonzero(labels == giver)
    rows = graph.adjacency[members]
    inner, weights = rows[:, members], weights[members]
    to_taker = (rows @ (labels == taker).astype(np.float64)).astype(np.float64)
    to_giver = inner @ np.ones(len(members))
    free, left = np.ones(len(members), bool), len(members)
    border, seeds = np.flatnonzero(to_taker), 1
    while left > 1:
        border = border[free[border] & (weights[border] < 2 * amount)]
        if not border.size:
            # No common border is left: start anew where the ties are weakest, in ever more places.
            loose = np.flatnonzero(free & (weights > 0) & (weights < 2 * amount))
            if not loose.size:
                return
            border = loose[np.argsort(to_giver[loose], kind="stable")[:seeds]]
            seeds *= 2
        ranked = border[np.lexsort((-weights[border], to_giver[border] - to_taker[border]))]
        ranked = ranked[: min((len(ranked) + 1) // 2, left - 1)]
        chosen = ranked[np.cumsum(weights[ranked]) - weights[ranked] / 2 <= amount]
        labels[members[chosen]], free[chosen] = taker, False
        amount, left = amount - weights[chosen].sum(), left - len(chosen)
        touched = inner[chosen]
        np.add.at(to_taker, touched.indices, touched.data)
        np.subtract.at(to_giver, touched.indices, touched.data)
        border = np.union1d(border, touched.indices)

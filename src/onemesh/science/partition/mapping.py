"""Gives each part a worker, so that parts that exchange much are close in the network."""

import numpy as np


def ranks_of_parts(traffic: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """A permutation that makes the sum of traffic times distance small: greedy growth, then swaps."""
    size = len(traffic)
    traffic = (traffic + traffic.T) * (1.0 - np.eye(size))
    if len(np.unique(distances[~np.eye(size, dtype=bool)])) <= 1:
        return np.arange(size)
    starts = (np.arange(size), _grown(traffic, distances))
    improved = [_swapped(start, traffic, distances) for start in starts]
    return min(improved, key=lambda ranks: (traffic * distances[np.ix_(ranks, ranks)]).sum())


def _grown(traffic: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Fill the ranks in order, each with the part that is most tied to those already placed nearby."""
    nearness = distances.max() - distances
    placed = [int(traffic.sum(1).argmin())]
    for rank in range(1, len(traffic)):
        pull = traffic[:, placed] @ (nearness[rank, :rank] + 1e-6 * distances.max())
        pull[placed] = -1
        placed.append(int(pull.argmax()))
    return np.argsort(placed)


def _swapped(ranks: np.ndarray, traffic: np.ndarray, distances: np.ndarray) -> np.ndarray:
    apart = distances[np.ix_(ranks, ranks)].astype(np.float64)
    cost = traffic @ apart  # of part i, if it sat where part j does
    for _ in range(4 * len(ranks)):
        own = cost.diagonal()
        change = cost + cost.T - own[:, None] - own + 2 * traffic * apart
        i, j = np.unravel_index(change.argmin(), change.shape)
        if change[i, j] >= -1e-9 * own.max():
            break
        cost += np.outer(traffic[:, i] - traffic[:, j], apart[j] - apart[i])
        for array in (ranks, apart, apart.T, cost.T):
            array[[i, j]] = array[[j, i]]
    return ranks

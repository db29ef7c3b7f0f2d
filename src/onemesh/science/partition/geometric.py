"""Partitions of points: recursive coordinate bisection, and cuts along the Hilbert curve."""

import numpy as np
from numpy.typing import ArrayLike

from onemesh.science.partition.result import Partition, checked_parts, checked_points, checked_weights


def rcb(points: ArrayLike, parts: int, weights: ArrayLike | None = None) -> Partition:
    """Halve the points' weight across their longest extent, again and again. The parts are boxes."""
    points = checked_points(points)
    parts, weights = checked_parts(parts, len(points), "points"), checked_weights(weights, len(points))
    return Partition(bisection_labels(points, parts, weights), parts, weights, points, bisection_labels)


def hilbert(points: ArrayLike, parts: int, weights: ArrayLike | None = None) -> Partition:
    """Order the points along a Hilbert curve, and cut it into segments of equal weight."""
    points = checked_points(points)
    parts, weights = checked_parts(parts, len(points), "points"), checked_weights(weights, len(points))
    return Partition(curve_labels(points, parts, weights), parts, weights, points, curve_labels)


def bisection_labels(points: np.ndarray, parts: int, weights: np.ndarray) -> np.ndarray:
    labels = np.empty(len(points), np.int64)
    pending = [(np.arange(len(points)), 0, parts)]
    while pending:
        members, first, count = pending.pop()
        if count == 1:
            labels[members] = first
            continue
        own, left = points[members], count // 2
        members = members[np.argsort(own[:, np.ptp(own, axis=0).argmax()], kind="stable")]
        cut = _nearest_cut(_running_total(weights[members, 0]), 0, left / count)
        cut = min(max(cut, left), len(members) - (count - left))
        pending += [(members[:cut], first, left), (members[cut:], first + left, count - left)]
    return labels


def curve_labels(points: np.ndarray, parts: int, weights: np.ndarray) -> np.ndarray:
    order = hilbert_order(points)
    labels = np.empty(len(points), np.int64)
    labels[order] = chain_labels(weights[order, 0], parts)
    return labels


def chain_labels(weights: np.ndarray, parts: int) -> np.ndarray:
    """Cuts a sequence into segments, none empty, so that the heaviest is as light as it can be."""
    total, size = _running_total(weights), len(weights)

    def earliest_cuts(limit: float) -> list[int]:
        cuts = [size]
        for _ in range(parts):
            cuts.append(int(total.searchsorted(total[cuts[-1]] - limit)))
        return cuts[::-1]

    low = total[-1] / parts
    high = (low + np.diff(total).max()) * (1 + 1e-9)
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (low, middle) if earliest_cuts(middle)[0] == 0 else (middle, high)
    # Of the cuts that keep to this limit, take those that share out the rest most evenly.
    cuts = [0]
    for part, earliest in enumerate(earliest_cuts(high)[1:-1], 1):
        even = _nearest_cut(total, cuts[-1], 1 / (parts - part + 1))
        latest = int(total.searchsorted(total[cuts[-1]] + high, "right")) - 1
        cuts.append(min(max(min(even, latest), earliest, cuts[-1] + 1), size - (parts - part)))
    return np.repeat(np.arange(parts), np.diff([*cuts, size]))


def hilbert_order(points: np.ndarray) -> np.ndarray:
    """By Skilling's transform ("Programming the Hilbert curve", 2004), in any number of dimensions."""
    extents = np.ptp(points, axis=0)
    if not extents.any():
        return np.arange(len(points))
    # Flat axes go: a plane through a solid curve would be visited in scattered pieces.
    points, bits = points[:, extents > 0], 30
    scaled = (points - points.min(0)) / extents.max() * 2**bits
    x = np.ascontiguousarray(np.minimum(scaled, 2**bits - 1).astype(np.int32).T)
    for bit in range(bits - 1, 0, -1):
        lower = np.int32((1 << bit) - 1)
        for axis in x:
            inverted = (axis >> bit & 1) * lower
            swapped = (x[0] ^ axis) & (lower ^ inverted)
            axis ^= swapped
            x[0] ^= swapped | inverted
    x = np.bitwise_xor.accumulate(x)
    parity = x[-1] >> 1
    for shift in (1, 2, 4, 8, 16):
        parity ^= parity >> shift
    x ^= parity
    # The place on the curve has the axes' bits in turn, and may need several words.
    words = np.zeros((-(-bits * len(x) // 63), len(points)), np.int64)
    for place in range(bits * len(x)):
        word = words[place // 63]
        word <<= 1
        word |= x[place % len(x)] >> (bits - 1 - place // len(x)) & 1
    return np.lexsort(words[::-1])


def _running_total(weights: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(weights if weights.any() else np.ones(len(weights)))])


def _nearest_cut(total: np.ndarray, start: int, share: float) -> int:
    target = total[start] + share * (total[-1] - total[start])
    cut = min(max(int(total.searchsorted(target)), 1), len(total) - 1)
    return cut - int(target - total[cut - 1] < total[cut] - target)

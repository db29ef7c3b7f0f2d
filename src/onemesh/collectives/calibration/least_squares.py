"""Robust least squares over positive parameters, each held loosely to a prior value.

SciPy would do, but it is an extra, and `calibrate` must work without any.
"""

from collections.abc import Callable

import numpy as np

from onemesh.collectives.cost.network import Floats

_NOISE = 0.08  # a timing further than this from the model, as a log ratio, counts less and less
_STEP = 1e-4


def fit(
    predict: Callable[[Floats], Floats], measured: Floats, prior: Floats, spread: Floats, starts: int
) -> Floats:
    """`predict` maps rows of parameters to rows of times. `spread` is the factor by which each prior may be
    off. The search begins at the prior, and at seeded points round it, for a minimum of times has ridges."""
    centre, width = np.log(prior), np.log(spread)

    def errors(points: Floats) -> Floats:
        return np.log(predict(np.exp(centre + points * width)) / measured) / _NOISE

    def losses(points: Floats) -> Floats:
        return 2 * np.log1p(errors(points) ** 2 / 2).sum(axis=1) + (points**2).sum(axis=1)

    def descend(point: Floats) -> Floats:
        unit, loss = np.eye(len(point)), losses(point[None])[0]
        for _ in range(40):
            around = errors(np.vstack([point, point + _STEP * unit]))
            slopes = (around[1:] - around[0]) / _STEP
            weighted = slopes / (1 + around[0] ** 2 / 2)
            curvature, gradient = weighted @ slopes.T, weighted @ around[0] + point
            steps = [np.linalg.solve(curvature + damping * unit, gradient) for damping in (1, 10, 100, 1e4)]
            tried = np.clip(point - np.array([*steps, 2 * steps[0]]), -8, 8)
            reached = losses(tried)
            if reached.min() > loss - 1e-3:
                break
            point, loss = tried[reached.argmin()], reached.min()
        return point

    points = np.random.default_rng(0).normal(size=(starts, len(prior)))
    points[0] = 0
    found = np.array([descend(point) for point in points])
    return np.exp(centre + found[losses(found).argmin()] * width)

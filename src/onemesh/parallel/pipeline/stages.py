"""Assigns a model's layers to the stages of a pipeline."""

import itertools
import math
from collections.abc import Sequence

from torch import nn

from onemesh.parallel.structure import Part


def staged(parts: Sequence[Part], count: int) -> dict[str, int]:
    """Consecutive parts for each stage, with the most that any stage computes as small as can be."""
    costs = _costs(parts)
    if count > max(len(costs), 1):
        raise ValueError(
            f"The mesh has {count} pipeline stages, but the model has only {len(costs)} layers with parameters."
        )
    stages = dict(zip(costs, _runs(list(costs.values()), count)))
    return {part.name: stages.get(part.name, 0) for part in parts}


def _costs(parts: Sequence[Part]) -> dict[str, int]:
    """The parameters that each part multiplies by, for those that bring new ones."""
    held = {part: {id(p): p.numel() for _, p in part.parameters()} for part in parts}
    layers = [part for part in parts if not isinstance(part.module, nn.Embedding)]
    seen: set[int] = set()
    costs = {}
    for part, own in held.items():
        if own.keys() - seen:
            # A table is looked up, not multiplied. Tied to an output layer it is, and that layer follows it.
            tables = {id(m.weight) for m in part.module.modules() if isinstance(m, nn.Embedding)}
            others = [held[other] for other in layers if other is not part] if tables else []
            free = tables.difference(*others)

            costs[part.name] = 1 + sum(size for key, size in own.items() if key not in free)
        seen.update(own)
    return costs


def _runs(costs: Sequence[int], count: int) -> list[int]:
    totals = [0, *itertools.accumulate(costs)]
    # best[n]: the least (largest cost, sum of squares) of the first n parts on the stages so far, and its runs.
    best: dict[int, tuple[float, float, list[int]]] = {0: (0, 0, [])}
    for stage in range(count):
        before, best = best, {}
        for end in range(stage + 1, len(totals)) if stage < count - 1 else [len(costs)]:
            options = []
            for start, (worst, squares, runs) in before.items():
                if start < end:
                    cost = totals[end] - totals[start]
                    options.append((max(worst, cost), squares + cost**2, runs + [stage] * (end - start)))
            best[end] = min(options, default=(math.inf, math.inf, []))
    return best[len(costs)][2]

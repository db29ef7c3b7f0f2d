"""How long a pipeline takes in the order of `runtime/controller/interleaving.py`, and how full its stages get."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Visit(NamedTuple):
    """A micro-batch's work on one stage, before it goes on to another."""

    stage: int
    seconds: float
    arrival: float  # the seconds that its inputs travel


@functools.lru_cache(maxsize=256)
def order(stages: tuple[int, ...], microbatches: int) -> list[tuple[int, int]]:
    """Every (micro-batch, depth), by turn. `stages` has the stage of each depth."""
    count, starts = len(set(stages)) + 1, [0]
    for number in range(1, microbatches):
        oldest_end = starts[number - count] + len(stages) - 1 if number >= count else 0
        starts.append(max(starts[-1], oldest_end) + 2)
    turns = ((start + depth, depth, n) for n, start in enumerate(starts) for depth in range(len(stages)))
    return [(number, depth) for _, depth, number in sorted(turns)]


def finishes(visits: Sequence[Visit], microbatches: int) -> dict[int, float]:
    """When each stage is done. Once the pipeline is full, every round of micro-batches takes as long as the last."""
    count = len({visit.stage for visit in visits}) + 1
    if microbatches <= 4 * count:
        return _played(visits, microbatches)
    fewer = 2 * count + microbatches % count
    early, late = _played(visits, fewer), _played(visits, fewer + count)
    return {stage: end + (late[stage] - end) * (microbatches - fewer) / count for stage, end in early.items()}


def _played(visits: Sequence[Visit], microbatches: int) -> dict[int, float]:
    free, ready = dict.fromkeys((visit.stage for visit in visits), 0.0), [0.0] * microbatches
    for number, depth in order(tuple(visit.stage for visit in visits), microbatches):
        stage, seconds, arrival = visits[depth]
        free[stage] = ready[number] = max(free[stage], ready[number] + arrival) + seconds
    return free


@functools.lru_cache(maxsize=256)
def under_way(stages: tuple[int, ...], microbatches: int) -> dict[int, int]:
    """The most micro-batches that each stage has begun and not ended."""
    changes: dict[int, list[int]] = {stage: [] for stage in stages}
    first = {stage: stages.index(stage) for stage in changes}
    last = {stage: depth for depth, stage in enumerate(stages)}
    for _, depth in order(stages, min(microbatches, 2 * len(changes) + 2)):
        stage = stages[depth]
        changes[stage] += [1] * (depth == first[stage]) + [-1] * (depth == last[stage])
    return {stage: max(itertools.accumulate(own)) for stage, own in changes.items()}

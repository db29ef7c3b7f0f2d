"""The algorithms, each written once: as the half of an all-reduce that reduces.

That half is a reduce-scatter or a reduce. Played backwards it is an all-gather or a broadcast, and the
two together are an all-reduce. Each sum is thus formed on one rank and copied, so all get the same bits.
"""

from dataclasses import dataclass

import numpy as np

from onemesh.collectives.group import Group
from onemesh.collectives.patterns import AllPairs, Ints, Rings, Stage, edges, end_of, mirrored
from onemesh.collectives.schedule import BLOCKED, Schedule


@dataclass(frozen=True)
class Half:
    stages: list[Stage]
    owners: Ints  # the rank that ends with each cell


def build(collective: str, algorithm: str, group: Group, root: int = 0, segments: int = 1) -> Schedule:
    ranks = np.arange(group.size)
    pattern = Rings if algorithm == "ring" and collective != "all_to_all" else AllPairs
    order = ranks if pattern is AllPairs else group.order
    stages, cells = [Stage(pattern(order[None], np.arange(group.size + 1)[None]))], group.size
    if collective in ("reduce", "broadcast"):
        stages, cells = [Stage(edges(ranks, root, 0, 1))], 1
    if collective in ("gather", "scatter"):
        stages, order = [Stage(edges(root, ranks, ranks, ranks + 1), reduce=False)], ranks
    if collective == "all_to_all":
        stages = [Stage(stages[0].pattern, reduce=False)]
    if collective == "all_reduce":
        stages += mirrored(stages, end_of(stages))
    if collective in ("all_gather", "broadcast", "gather"):
        stages = mirrored(stages)
    owners = tuple(order.tolist()) if collective in BLOCKED else None
    return Schedule(collective, algorithm, group.size, tuple(stages), cells, 1, segments, root, owners)

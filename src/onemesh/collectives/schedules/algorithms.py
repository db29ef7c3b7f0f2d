"""Builds the schedule of each collective, under each algorithm, from that algorithm's reduction.

A reduction followed by one delivery is a reduce-scatter or a reduce. Played backwards, those are an
all-gather and a broadcast. A reduction and its own mirror image are an all-reduce, in which each sum is
formed on one rank and then copied, so that all ranks get the same bits.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onemesh.collectives.schedules import reductions
from onemesh.collectives.schedules.group import Group
from onemesh.collectives.schedules.patterns import Edges, Stage, edges, end_of, mirrored
from onemesh.collectives.schedules.reductions import Reduction
from onemesh.collectives.schedules.schedule import BLOCKED, Schedule
from onemesh.errors import InputError

ALGORITHMS = ("ring", "direct", "tree", "hierarchical", "halving_doubling", "naive")  # the first wins a tie
PIPELINED = ("tree", "hierarchical")

_NO_TREE = tuple(name for name in ALGORITHMS if name != "tree")
COLLECTIVES = {
    "all_reduce": ALGORITHMS,
    "reduce_scatter": _NO_TREE,
    "all_gather": _NO_TREE,
    "broadcast": ALGORITHMS,
    "reduce": ALGORITHMS,
    # Nothing is combined on the way, so a detour would only add traffic.
    "gather": ("direct",),
    "scatter": ("direct",),
    "all_to_all": ("direct",),
}


def check_algorithm(name: str) -> str:
    if (algorithm := name.strip().lower().replace("-", "_")) not in ALGORITHMS:
        raise InputError(f"{name!r} is not an algorithm: choose from {', '.join(ALGORITHMS)}")
    return algorithm


def variants(collective: str, algorithm: str, group: Group, root: int = 0) -> Iterator[Schedule]:
    """The forms of an algorithm that are worth pricing, the textbook's first, each with one segment."""
    rooted = collective in ("broadcast", "reduce")
    match algorithm:
        case "naive":
            forms = [reductions.naive(group, root)]
        case "direct":
            forms = [reductions.direct(group), *([reductions.naive(group, root)] if rooted else [])]
        case "ring":
            nics = len(machine.nics or ()) if (machine := group.machine) else 1
            channels = min(nics, group.size // group.hosts, 8) if group.hosts > 1 else 1
            forms = [reductions.ring(group, count) for count in sorted({1, max(channels, 1)})]
        case "halving_doubling":
            forms = [reductions.halving(group)]
        case "hierarchical":
            forms = [reductions.hierarchical(group, rings) for rings in (True, False)]
        case _:
            forms = [reductions.tree(group, arity, root if rooted else None) for arity in (2, 4, 8)]
            if len(group.levels) > 1:
                # A rack's root works at several levels. Where its own link is the limit, rather than the
                # uplinks, one tree over all hosts in ring order is faster.
                forms.append(reductions.tree(replace(group, levels=group.levels[:1]), 2))
    return (assemble(collective, algorithm, form, root) for form in forms)


def assemble(collective: str, algorithm: str, reduction: Reduction, root: int = 0) -> Schedule:
    stages, holders = reduction.stages, reduction.holders
    size, (channels, cells) = len(reduction.nearest), holders.shape
    ranks, end = np.arange(size), end_of(stages)
    owners = np.argsort(reduction.nearest, kind="stable")
    if collective == "all_to_all":
        stages = [replace(stage, reduce=False) for stage in stages]
    elif collective in ("gather", "scatter"):
        stages = [Stage(edges(root, ranks, ranks, ranks + 1), reduce=False)]
    elif collective in ("reduce", "broadcast"):
        each = np.arange(cells)
        to_root = [Stage(edges(h, root, each, each + 1), end, False, c) for c, h in enumerate(holders)]
        stages = stages + to_root
    elif collective in ("reduce_scatter", "all_gather"):
        # Cells must be ranks' blocks: each of the reduction's stands for those of the ranks nearest to it.
        cell = reduction.nearest[owners]
        bounds, cells = np.searchsorted(cell, np.arange(cells + 1)), size
        stages = [
            replace(s, pattern=replace(s.pattern, first=bounds[s.pattern.first], last=bounds[s.pattern.last]))
            for s in stages
        ] + [Stage(edges(h[cell], owners, ranks, ranks + 1), end, False, c) for c, h in enumerate(holders)]
    stages = [s for s in stages if size > 1 and (not isinstance(s.pattern, Edges) or len(s.pattern.source))]
    if collective == "all_reduce":
        stages += mirrored(stages, end)
    elif collective in ("all_gather", "broadcast", "gather"):
        stages = mirrored(stages)
    blocks = tuple(owners.tolist()) if collective in BLOCKED else None
    return Schedule(collective, algorithm, size, tuple(stages), cells, channels, 1, root, blocks)

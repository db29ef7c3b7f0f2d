"""Adds up what a schedule puts on each link, round by round, without listing its messages."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from onemesh.collectives.cost.network import Floats
from onemesh.collectives.schedules.group import Group
from onemesh.collectives.schedules.patterns import AllPairs, Edges, Ints, Pattern, Rings, Stage
from onemesh.collectives.schedules.schedule import Schedule


@dataclass(frozen=True)
class Load:
    """Parts of the whole buffer. The numbers are those of the busiest rank, in its busier direction."""

    local: float
    remote: float
    reduced: float
    messages: float  # to or from other hosts
    far: float  # the part of the remote traffic that is not between neighbouring hosts
    links: list[Floats]  # for each level, [up or down, unit]


@dataclass(frozen=True)
class Traffic:
    """`spans` are runs of rounds that look alike: their number, and one round's load."""

    spans: list[tuple[int, Load]]
    total: Load


class _Sum:
    """Loads for each rank and link, as [out or in, index]."""

    def __init__(self, group: Group) -> None:
        self.ranks = np.zeros((4, 2, group.size), np.float32)  # local, remote, reduced, messages
        self.links = [np.zeros((2, len(level.names))) for level in group.levels]
        self.far = 0.0

    def add(self, other: "_Sum", stage: Stage, weight: float) -> None:
        way = slice(None, None, -1 if stage.backwards else 1)
        part = other.ranks[:, way] * np.float32(weight)
        if stage.reduce:
            part[2, 1] = part[0, 1] + part[1, 1]
        self.ranks += part
        self.links = [mine + theirs[way] * weight for mine, theirs in zip(self.links, other.links)]
        self.far += other.far * weight

    def load(self, cells: int) -> Load:
        local, remote, reduced, messages = self.ranks.max(axis=(1, 2)).tolist()
        far = self.far / max(self.links[0][0].sum(), 1e-9)
        links = [level / cells for level in self.links]
        return Load(local / cells, remote / cells, reduced / cells, messages, far, links)


def traffic_of(schedule: Schedule, group: Group) -> Traffic:
    sums: dict[Pattern, _Sum] = {}
    cells, total, spans = schedule.cells * schedule.channels, _Sum(group), []
    for stage in schedule.stages:
        if stage.pattern not in sums:
            sums[stage.pattern] = _measure(stage.pattern, group, schedule.owners is not None)
        total.add(sums[stage.pattern], stage, 1)
    changes = sorted({when for stage in schedule.stages for when in (stage.start, stage.end)})
    for start, end in pairwise(changes):
        one_round = _Sum(group)
        for stage in schedule.stages:
            if stage.start <= start < stage.end:
                one_round.add(sums[stage.pattern], stage, _peak(stage.pattern))
        spans.append((end - start, one_round.load(cells)))
    return Traffic(spans, total.load(cells))


def uplink_bytes(traffic: Traffic, group: Group, nbytes: int) -> dict[str, tuple[int, int]]:
    """The bytes up and down the link above each switch."""
    return {
        name: (round(up * nbytes), round(down * nbytes))
        for level, links in zip(group.levels[1:], traffic.total.links[1:])
        for name, up, down in zip(level.names, *links.tolist())
        if name
    }


def _peak(pattern: Pattern) -> float:
    """The part of a link's total that its fullest round carries."""
    if not isinstance(pattern, Rings):
        return 1.0
    widths = pattern.last - pattern.first
    return widths.max() / (widths.sum(1) - widths.min(1)).max()


def _measure(pattern: Pattern, group: Group, blocked: bool) -> _Sum:
    result, hosts, widths = _Sum(group), group.units[0], pattern.last - pattern.first
    crossing = [_crossing(pattern, widths, units) for units in group.units]
    result.ranks[0] = _crossing(pattern, widths, np.arange(group.size)) - crossing[0]
    result.ranks[1] = crossing[0]
    # The blocks of several ranks are seldom side by side in the buffer, so each travels alone.
    result.ranks[3] = crossing[0] if blocked else _crossing(pattern, np.minimum(widths, 1), hosts)
    levels = zip(group.units, crossing)
    result.links = [np.array([np.bincount(units, way) for way in both]) for units, both in levels]
    if isinstance(pattern, AllPairs):
        spread = len(set(hosts[pattern.members[0]].tolist()))
        result.far = crossing[0][0].sum() * max(spread - 3, 0) / max(spread - 1, 1)
    else:
        source, target, amounts = flows(pattern)
        result.far = amounts[is_far(hosts[source], hosts[target], group.hosts)].sum()
    return result


def is_far(source: Ints, target: Ints, hosts: int) -> np.ndarray:
    return (target - source + 1) % hosts > 2


def flows(pattern: Edges | Rings) -> tuple[Ints, Ints, Ints]:
    """Who sends to whom, and how many cells in all."""
    widths = pattern.last - pattern.first
    if isinstance(pattern, Edges):
        return pattern.source, pattern.target, widths
    # A member passes on every part but its own.
    passed = widths.sum(1, keepdims=True) - widths
    return pattern.members.ravel(), np.roll(pattern.members, -1, 1).ravel(), passed.ravel()


def _crossing(pattern: Pattern, widths: Ints, units: Ints) -> Floats:
    """What each rank sends to, and receives from, ranks outside its unit."""
    if isinstance(pattern, AllPairs):
        rows, size = pattern.members.shape
        source = target = pattern.members.ravel()
        row = np.repeat(np.arange(rows), size)
        _, mates = np.unique(row * len(units) + units[source], return_inverse=True)
        sent = np.repeat(widths.sum(1), size) - np.bincount(mates, widths.ravel())[mates]
        received = widths.ravel() * (size - np.bincount(mates)[mates])
    else:
        source, target, amounts = flows(pattern)
        sent = received = amounts * (units[source] != units[target])
    return np.array([np.bincount(source, sent, len(units)), np.bincount(target, received, len(units))])

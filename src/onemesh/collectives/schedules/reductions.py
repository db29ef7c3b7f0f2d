"""Ring, tree and the other algorithms, each written once: as the half of an all-reduce that forms the sums."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from onemesh.collectives.schedules.group import Group
from onemesh.collectives.schedules.patterns import AllPairs, Ints, Rings, Stage, edges, end_of


@dataclass(frozen=True)
class Reduction:
    """Stages after which rank `holders[channel, cell]` has that cell's sum.

    `nearest[rank]` is a cell whose holder is that rank, or is close to it.
    """

    stages: list[Stage]
    holders: Ints
    nearest: Ints


def naive(group: Group, root: int) -> Reduction:
    """Everyone sends everything to the root."""
    ranks = np.arange(group.size)
    return Reduction([Stage(edges(ranks, root, 0, 1))], np.array([[root]]), np.zeros_like(ranks))


def direct(group: Group) -> Reduction:
    """Everyone sends cell r to rank r."""
    ranks = np.arange(group.size)[None]
    return Reduction([Stage(AllPairs(ranks, ranks, ranks + 1))], ranks, ranks[0])


def ring(group: Group, channels: int) -> Reduction:
    """Each channel enters and leaves a host by other ranks, and so by other NICs."""
    starts = group.levels[0].starts
    sizes = np.diff(starts)
    first, size = np.repeat(starts[:-1], sizes), np.repeat(sizes, sizes)
    stages = []
    for channel in range(channels):
        places = first + (np.arange(group.size) - first + channel * size // channels) % size
        members = group.order[places][None]
        stages.append(Stage(Rings(members, members, members + 1), channel=channel))
    ranks = np.arange(group.size)
    return Reduction(stages, np.tile(ranks, (channels, 1)), ranks)


def halving(group: Group) -> Reduction:
    """Partners swap halves, the nearest first. Ranks beyond a power of two first join a neighbour."""
    cells = 1 << group.size.bit_length() - 1
    extra = np.arange(1, 2 * (group.size - cells), 2)
    members = np.delete(group.order, extra)
    stages = [Stage(edges(group.order[extra], group.order[extra - 1], 0, cells))] if len(extra) else []
    places, first = np.arange(cells), np.zeros(cells, np.int64)
    for bit in range(cells.bit_length() - 1):
        partners, width = places ^ 1 << bit, cells >> bit + 1
        first = first + (places >> bit & 1) * width
        swap = edges(members, members[partners], first[partners], first[partners] + width)
        stages.append(Stage(swap, len(stages)))
    nearest = np.empty(group.size, np.int64)
    nearest[members] = first
    nearest[group.order[extra]] = nearest[group.order[extra - 1]]
    return Reduction(stages, members[np.argsort(first)][None], nearest)


def hierarchical(group: Group, rings: bool) -> Reduction:
    """A reduce-scatter in each host, then among a rack's hosts, then among racks, each on what is left.

    Where units of a level differ in size, the smallest sets the number of parts, so that all line up.
    """
    ways = [min(size for size, _, _ in families) for families in _families(group)]
    cells = width = int(np.prod(ways))
    holders = group.order[:, None]  # for each unit of this level, who holds each part of the buffer
    cut, nearest = np.arange(group.size + 1), np.zeros(group.size, np.int64)
    stages: list[Stage] = []
    for families, way, above in zip(_families(group), ways, group.cuts()[1:]):
        parts, width, start = holders.shape[1], width // way, end_of(stages)
        kind = Rings if rings and len(above) <= group.hosts else AllPairs
        merged = np.empty((len(above) - 1, parts * way), np.int64)
        child = np.empty(len(holders), np.int64)
        for size, parents, children in families:
            members = holders[children].transpose(0, 2, 1)  # parent, part, child
            bounds = (np.arange(parts)[:, None] * way + np.minimum(np.arange(size + 1), way)) * width
            bounds = np.tile(bounds, (len(parents), 1))
            if size > 1:
                stages.append(Stage(kind(members.reshape(-1, size), bounds[:, :-1], bounds[:, 1:]), start))
            merged[parents] = members[:, :, :way].reshape(len(parents), -1)
            child[children] = np.arange(size) % way
        nearest[group.order] += np.repeat(child, np.diff(cut)) * width
        holders, cut = merged, above
    return Reduction(stages, holders.reshape(1, cells), nearest)


def tree(group: Group, arity: int, root: int | None = None) -> Reduction:
    """A tree in each host, then one over the roots of a rack's hosts, and so on up.

    Binary trees come in pairs that carry half the data each: a leaf of one is inside the other. A wider
    tree has fewer levels, which is what a small message needs. It ends at `root`, if that is given.
    """
    stages: list[Stage] = []
    tops = []
    for channel in range(2 if arity == 2 else 1):
        leaders, start = group.order, 0
        for families in _families(group):
            above = np.empty(sum(len(parents) for _, parents, _ in families), np.int64)
            level = []
            for size, parents, children in families:
                members = leaders[children]
                middle, rounds = _tree_shape(size, arity)
                if channel:
                    members = np.roll(members, 1, axis=1) if size % 2 else members[:, ::-1]
                if arity > 2 and root is not None:
                    for row, place in np.argwhere(members == root):
                        members[row] = np.roll(members[row], middle - place)
                for height, (lower, upper) in enumerate(rounds):
                    climb = edges(members[:, lower].ravel(), members[:, upper].ravel(), 0, 1)
                    level.append(Stage(climb, start + height, channel=channel))
                above[parents] = members[:, middle]
            stages += level
            leaders, start = above, end_of(level)
        tops.append(leaders)
    return Reduction(stages, np.array(tops), np.zeros(group.size, np.int64))


def _families(group: Group) -> Iterator[list[tuple[int, Ints, Ints]]]:
    """For each level, its units grouped by their number of children: that number, the units, the children."""
    for below, above in pairwise(group.cuts()):
        firsts = np.searchsorted(below, above)
        sizes = np.diff(firsts)
        alike = [(size, np.flatnonzero(sizes == size)) for size in sorted(set(sizes.tolist()))]
        yield [(size, units, firsts[units, None] + np.arange(size)) for size, units in alike]


@lru_cache(maxsize=256)
def _tree_shape(size: int, arity: int) -> tuple[int, list[tuple[Ints, Ints]]]:
    """The central root of a tree over places 0 to `size`, and by height the children and their parents."""
    rounds: list[list[tuple[int, int]]] = []

    def grow(places: list[int]) -> tuple[int, int]:
        if len(places) == 1:
            return places[0], 0
        # In a binary tree only odd places have children, so the even ones are free for the other tree.
        middle = (len(places) - 1) // 2 | 1 if arity == 2 else len(places) // 2
        rest = places[:middle] + places[middle + 1 :]
        cuts = [0, middle, len(rest)] if arity == 2 else [len(rest) * i // arity for i in range(arity + 1)]
        subtrees = [grow(rest[a:b]) for a, b in pairwise(cuts) if a < b]
        height = max(height for _, height in subtrees)
        rounds.extend([] for _ in range(height + 1 - len(rounds)))
        rounds[height] += [(child, places[middle]) for child, _ in subtrees]
        return places[middle], height + 1

    top, _ = grow(list(range(size)))
    return top, [(np.array(pairs)[:, 0], np.array(pairs)[:, 1]) for pairs in rounds]

"""Where the ranks of one group sit: their ring order, and which of them share a host, rack or switch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from onemesh.collectives.schedules.patterns import Ints
from onemesh.topology.machine import Machine
from onemesh.topology.model import Topology
from onemesh.topology.ordering import order_hosts

MAX_RANKS = 1 << 18  # in a group that is priced


@dataclass(frozen=True, eq=False)
class Level:
    """A cut of the ring into runs of ranks that share a host or a switch.

    `starts` has each run's first place in the ring, then the ring's length. A name is None where the
    hosts have no switch at this level, and the run only repeats one of the level below.
    """

    starts: Ints
    names: Sequence[str | None]


@dataclass(frozen=True, eq=False)
class Group:
    """`order` lists the ranks round the ring. `levels` go up from hosts, and stop below the shared switch."""

    order: Ints
    levels: tuple[Level, ...]
    topology: Topology

    @property
    def size(self) -> int:
        return len(self.order)

    @property
    def hosts(self) -> int:
        return len(self.levels[0].names)

    @property
    def machine(self) -> Machine | None:
        return self.topology.machine_of(self.levels[0].names[0] or "")

    @property
    def rank_hosts(self) -> list[str]:
        return [self.levels[0].names[host] or "" for host in self.units[0].tolist()]

    @cached_property
    def units(self) -> list[Ints]:
        """For each level, the unit that each rank is in."""
        place = np.argsort(self.order)
        return [np.searchsorted(level.starts, place, side="right") - 1 for level in self.levels]

    def cuts(self) -> list[Ints]:
        """The distinct ways to cut the ring, from single ranks up to the whole group."""
        cuts = [np.arange(self.size + 1), *(level.starts for level in self.levels), np.array([0, self.size])]
        return [cuts[0], *(cut for below, cut in pairwise(cuts) if len(cut) != len(below))]


def locate(hosts: Sequence[str], topology: Topology | None = None) -> Group:
    """The group whose rank r is on `hosts[r]`."""
    topology = topology or Topology()
    names = order_hosts(hosts, topology)
    index = {name: place for place, name in enumerate(names)}
    host_of = np.array([index[host] for host in hosts])
    starts = np.concatenate([[0], np.cumsum(np.bincount(host_of))])
    levels = [Level(starts, names)]
    paths = [topology.path(name) for name in names]
    for depth in range(max(map(len, paths)), 0, -1):
        # A host that is nearer the top stays with the others of its switch.
        keys = [path[:depth] for path in paths]
        firsts = [i for i, key in enumerate(keys) if i == 0 or key != keys[i - 1]]
        if len(firsts) == 1:
            break
        switches = [paths[i][depth - 1] if len(paths[i]) >= depth else None for i in firsts]
        levels.append(Level(starts[[*firsts, len(names)]], switches))
    return Group(np.argsort(host_of, kind="stable"), tuple(levels), topology)

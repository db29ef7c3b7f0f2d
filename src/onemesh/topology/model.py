"""A cluster: hosts under a tree of switches. A rack is a switch that has hosts."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from onemesh.topology.machine import Machine


@dataclass(frozen=True)
class Node:
    """A host or a switch, with its link to the switch above: bytes a second each way, and seconds."""

    parent: str | None = None
    bandwidth: float | None = None
    latency: float | None = None


@dataclass(frozen=True)
class Host(Node):
    slots: int | None = None
    machine: Machine | None = None


@dataclass(frozen=True, eq=False)
class Topology:
    """`machine` describes every host that has no description of its own."""

    hosts: Mapping[str, Host] = field(default_factory=dict)
    switches: Mapping[str, Node] = field(default_factory=dict)
    machine: Machine | None = None

    def find(self, name: str) -> str | None:
        """This topology's name for a host. Letter case and a domain on one side alone do not matter."""
        if name in self.hosts:
            return name
        name = name.lower()
        if name in self._aliases:
            return self._aliases[name]
        found = self._aliases.get(short_name(name))
        return found if found and "." not in found else None

    def path(self, name: str) -> tuple[str, ...]:
        """The switches from the top down to a host; none if the host is unknown."""
        found = self.find(name)
        return () if found is None else self._paths[self.hosts[found].parent]

    def only(self, names: Iterable[str]) -> "Topology":
        """These hosts alone, with the switches above them."""
        hosts = {name: self.hosts[name] for name in names}
        used = {switch for name in hosts for switch in self.path(name)}
        switches = {name: node for name, node in self.switches.items() if name in used}
        return Topology(hosts, switches, self.machine)

    def machine_of(self, name: str) -> Machine | None:
        found = self.find(name)
        return (self.hosts[found].machine if found else None) or self.machine

    @cached_property
    def census(self) -> dict[str, tuple[int, int]]:
        """The number of hosts, and of racks, under each switch."""
        census = dict.fromkeys(self.switches, (0, 0))
        for rack, hosts in Counter(host.parent for host in self.hosts.values()).items():
            for switch in self._paths[rack]:
                census[switch] = census[switch][0] + hosts, census[switch][1] + 1
        return census

    @cached_property
    def _aliases(self) -> dict[str, str | None]:
        aliases: dict[str, str | None] = {}
        for name in self.hosts:
            short = short_name(name.lower())
            aliases[short] = None if short in aliases else name
        return aliases | {name.lower(): name for name in self.hosts}

    @cached_property
    def _paths(self) -> dict[str | None, tuple[str, ...]]:
        paths: dict[str | None, tuple[str, ...]] = {None: ()}

        def visit(switch: str | None) -> tuple[str, ...]:
            if switch is not None and switch not in paths:
                paths[switch] = (*visit(self.switches[switch].parent), switch)
            return paths[switch]

        for switch in self.switches:
            visit(switch)
        return paths


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts node7 before node66."""
    parts = re.split("([0-9]+)", name)
    return [int(part) if i % 2 else part.lower() for i, part in enumerate(parts)], name


def short_name(name: str) -> str:
    """A host's name without its domain. An IP address has no domain."""
    return name if name.replace(".", "").isdigit() else name.partition(".")[0]


LEVELS = "\t"  # No switch has it in its name.


def with_racks(topology: Topology | None, racks: Mapping[str, str | None]) -> Topology:
    """Add each host's RACK_ID. A host that the topology already has under a switch stays there.

    A rack's name may follow those of the switches above it, each with `LEVELS` behind it.
    """
    topology = topology or Topology()
    hosts, switches = dict(topology.hosts), dict(topology.switches)
    for name, rack in sorted(racks.items(), key=lambda item: natural_key(item[1] or "")):
        if rack and not topology.path(name):
            name = topology.find(name) or name
            path = list(dict.fromkeys(rack.split(LEVELS)))
            hosts[name] = replace(hosts.get(name, Host()), parent=path[-1])
            for parent, switch in zip([None, *path], path):
                switches.setdefault(switch, Node(parent))
    return Topology(hosts, switches, topology.machine)

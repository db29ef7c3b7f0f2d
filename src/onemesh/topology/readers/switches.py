"""Turns a file's list of switches into a tree."""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from onemesh.errors import InputError
from onemesh.topology.model import Host, Node, Topology

MAX_DEPTH = 16


@dataclass(frozen=True)
class Switch:
    name: str
    line: int
    hosts: list[str]
    switches: list[str]
    uplink: tuple[float | None, float | None] = (None, None)  # bandwidth and latency
    host_link: tuple[float | None, float | None] = (None, None)
    is_empty: bool = False  # whether the file says in so many words that nothing is under it


def build_tree(declared: list[Switch]) -> Topology:
    """What has several parents, as in a fat tree, goes under the first of the lowest ones."""
    switches: dict[str, Switch] = {}
    # Slurm allows a leaf with no nodes. As the last line, and under no other switch, it is more likely cut off.
    for last in declared[-1:]:
        if not (
            last.hosts or last.switches or last.is_empty or any(last.name in s.switches for s in declared)
        ):
            raise InputError(f"line {last.line}: {last.name!r} has nothing under it: is the file cut off?")
    for switch in declared:
        if (first := switches.setdefault(switch.name, switch)) is not switch:
            raise InputError(f"line {switch.line}: {switch.name!r} is already defined on line {first.line}")
    heights = _heights(switches)
    parents: dict[str, str] = {}
    hosts: dict[str, Host] = {}
    for switch in sorted(declared, key=lambda switch: heights[switch.name]):
        host = Host(switch.name, *switch.host_link)
        for name in switch.switches:
            parents.setdefault(name, switch.name)
        for name in switch.hosts:
            hosts.setdefault(name, host)
    nodes = {name: Node(parents.get(name), *switch.uplink) for name, switch in switches.items()}
    return Topology(hosts, nodes)


def _heights(switches: dict[str, Switch]) -> dict[str, int]:
    for switch in switches.values():
        for name in switch.switches:
            if name not in switches:
                raise InputError(f"line {switch.line}: {switch.name!r} lists {name!r}, which is not defined")
    try:
        order = list(TopologicalSorter({name: s.switches for name, s in switches.items()}).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        shown = " -> ".join(cycle if len(cycle) < 8 else [*cycle[:6], "...", cycle[-1]])
        raise InputError(f"line {switches[cycle[0]].line}: the switches form a cycle: {shown}") from None
    heights: dict[str, int] = {}
    for name in order:
        heights[name] = 1 + max((heights[child] for child in switches[name].switches), default=0)
        if heights[name] > MAX_DEPTH:
            raise InputError(f"line {switches[name].line}: {name!r} is past the limit of {MAX_DEPTH} levels")
    return heights

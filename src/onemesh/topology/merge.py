"""Joins the topologies of several files."""

from dataclasses import fields, replace
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from onemesh.errors import InputError
from onemesh.topology.machine import combine
from onemesh.topology.model import Host, Node, Topology

N = TypeVar("N", bound=Node)


def merge(parts: list[tuple[str, Topology]]) -> Topology:
    """Facts add up, and files must agree on what is under what. Host files pick the hosts that are kept."""
    hosts: dict[str, Host] = {}
    switches: dict[str, Node] = {}
    picked: set[str] = set()
    # Host files come last, so that their spelling of a name is the one kept: it is the one that resolves.
    for file, part in sorted(parts, key=lambda part: not part[1].switches):
        known = Topology(dict(hosts))
        for name, switch in part.switches.items():
            switches[name] = _joined(switches.get(name), switch, name, file)
        for name, host in part.hosts.items():
            hosts[name] = _joined(hosts.pop(known.find(name) or name, None), host, name, file)
        if not part.switches:
            picked |= part.hosts.keys()
        try:
            TopologicalSorter({name: [switch.parent] for name, switch in switches.items()}).prepare()
        except CycleError as error:
            raise InputError(f"{file}: with the earlier files, {error.args[1][0]!r} is in a cycle") from None
    machines = [part.machine for _, part in parts if part.machine]
    topology = Topology(hosts, switches, combine(machines) if machines else None)
    return topology.only([name for name in hosts if name in picked]) if picked else topology


def _joined(old: N | None, new: N, name: str, file: str) -> N:
    if old is None:
        return new
    if old.parent and new.parent and old.parent != new.parent:
        raise InputError(
            f"{file}: {name!r} is under {new.parent!r}, but under {old.parent!r} in an earlier file"
        )
    return replace(old, **{f.name: v for f in fields(new) if (v := getattr(new, f.name)) is not None})

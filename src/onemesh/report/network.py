"""The report's cluster section: a ring and the trees over the hosts, ordered by name and by topology."""

import numpy as np

from onemesh.collectives.choice import Pricer, cheapest
from onemesh.collectives.cost.network import Costs
from onemesh.collectives.cost.traffic import flows, uplink_bytes
from onemesh.collectives.schedules.algorithms import variants
from onemesh.collectives.schedules.group import Group, locate
from onemesh.collectives.schedules.patterns import AllPairs
from onemesh.collectives.schedules.schedule import Schedule
from onemesh.topology.model import Host, Node, Topology


def example_group() -> Group:
    """Four racks, to which a scheduler has dealt the hosts in turn."""
    hosts = {f"node{n + 1:02}": Host(f"rack-{'abcd'[n % 4]}", 12.5e9) for n in range(16)}
    racks = {f"rack-{letter}": Node("spine", 12.5e9) for letter in "abcd"}
    return locate(list(hosts), Topology(hosts, {"spine": Node(), **racks}))


def network_section(group: Group, costs: Costs | None, nbytes: int) -> dict[str, object]:
    topology, hosts = group.topology, [name or "" for name in group.levels[0].names]
    paths = [topology.path(host) for host in hosts]
    switches = {name: index for index, name in enumerate(dict.fromkeys(s for path in paths for s in path))}
    pricer = Pricer("all_reduce", group, costs)
    blind = locate(group.rank_hosts, Topology(machine=group.machine))

    def overlay(algorithm: str, ordered: Group) -> dict[str, object]:
        forms = variants("all_reduce", algorithm, ordered)
        quote = cheapest([pricer.priced(s) for s in forms if algorithm == "ring" or s.channels == 2], nbytes)
        uplinks = uplink_bytes(quote.traffic, group, nbytes)
        return {
            # A ring's channels differ only inside the hosts.
            "links": _links(quote.schedule, group)[: 1 if algorithm == "ring" else 2],
            "uplinks": [max(uplinks[name]) if name in uplinks else None for name in switches],
            "seconds": quote.seconds,
            "latency": quote.latency,
        }

    return {
        "bytes": nbytes,
        "ranks": group.size,
        "hosts": [[host, switches[path[-1]] if path else None] for host, path in zip(hosts, paths)],
        "switches": [
            [name, switches.get(topology.switches[name].parent or ""), topology.switches[name].bandwidth]
            for name in switches
        ],
        "overlays": {
            algorithm: {"name": overlay(algorithm, blind), "ours": overlay(algorithm, group)}
            for algorithm in ("ring", "tree")
        },
    }


def _links(schedule: Schedule, group: Group) -> list[list[list[int]]]:
    """For each channel, the hosts that send partial sums to each other."""
    channels: list[list[list[int]]] = [[] for _ in range(schedule.channels)]
    for stage in schedule.stages:
        if stage.reduce and not isinstance(stage.pattern, AllPairs):
            source, target, _ = flows(stage.pattern)
            pairs = group.units[0][np.column_stack([source, target])]
            channels[stage.channel] += pairs[pairs[:, 0] != pairs[:, 1]].tolist()
    return channels

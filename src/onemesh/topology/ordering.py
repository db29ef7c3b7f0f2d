"""Orders hosts and workers so that neighbours share a host, then a rack, then a switch."""

from collections.abc import Iterable, Sequence

from onemesh.topology.model import Topology, natural_key, with_racks


def order_hosts(hosts: Iterable[str], topology: Topology | None = None) -> list[str]:
    """Distinct hosts in ring order: the ring enters and leaves each switch's hosts once."""
    under: dict[tuple[str, ...], list[str]] = {}
    for host in dict.fromkeys(hosts):
        under.setdefault(topology.path(host) if topology else (), []).append(host)
    # Switches keep the file's order: that of Slurm's blocks says which are near each other.
    place = {switch: index for index, switch in enumerate(topology.switches if topology else ())}
    paths = sorted(under, key=lambda path: (not path, [place[switch] for switch in path]))
    return [host for path in paths for host in sorted(under[path], key=natural_key)]


def order_workers(
    hosts: Sequence[str], racks: Sequence[str | None] | None = None, topology: Topology | None = None
) -> list[int]:
    """Indices into `hosts`, in ring order. `racks` are RACK_IDs. Workers of one host keep their order."""
    if racks is not None:
        topology = with_racks(topology, {host: rack for host, rack in zip(hosts, racks) if rack})
    place = {host: index for index, host in enumerate(order_hosts(hosts, topology))}
    return sorted(range(len(hosts)), key=lambda worker: place[hosts[worker]])


def distance(first: str, second: str, topology: Topology | None = None) -> int:
    """Links between two hosts: 0 on one host, 2 in one rack, 4 between racks under one switch."""
    if first == second:
        return 0
    if topology is None:
        return 2
    one, other = topology.path(first), topology.path(second)
    shared = sum(a == b for a, b in zip(one, other))
    return 2 + len(one) + len(other) - 2 * shared

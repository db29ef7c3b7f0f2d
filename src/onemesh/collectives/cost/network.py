"""The speeds and latencies that a group's messages meet: from the topology, a calibration or defaults."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from onemesh.collectives.schedules.group import Group
from onemesh.collectives.schedules.schedule import Schedule
from onemesh.topology.model import Host

Floats = NDArray[np.float64]

OVERSUBSCRIPTION = 4  # an uplink of unknown speed carries a quarter of what the hosts under it can send
_NVLINK, _PCIE = 25e9, 20e9


@dataclass(frozen=True)
class Costs:
    """Seconds, and bytes a second each way. The defaults are for CPU workers on 10 Gb/s Ethernet."""

    call: float = 3e-6
    direct_latency: float = 1e-6  # `direct` on one host has its own path, which reduces as it copies
    direct_bandwidth: float = 8e9
    local_latency: float = 5e-6  # a round within a host
    local_bandwidth: float = 4e9
    reduce_bandwidth: float = 8e9
    network_latency: float = 30e-6  # a round between hosts of one rack
    message: float = 4e-6  # each message that a rank exchanges with another host in a round
    host_bandwidth: float = 1.25e9
    uplink_latency: float = 1e-6
    uplink_bandwidth: float | None = None  # of a rack; a higher switch has the sum of its racks'
    efficiency: float = 0.95  # the part of a stated link speed that is left for data
    collision: float = 0.25  # extra load between hosts that are not neighbours: they share unseen links


@dataclass(frozen=True)
class Network:
    """`bandwidths` and `latencies` have an array for each of the group's levels, with each unit's link up."""

    costs: Costs
    bandwidths: list[Floats]
    latencies: list[Floats]
    rank_bandwidth: float  # a rank sends through one NIC, however many its host has

    def costs_of(self, schedule: Schedule) -> Costs:
        costs = self.costs
        if schedule.algorithm != "direct" or len(self.bandwidths[0]) > 1:
            return costs
        latency, bandwidth = costs.direct_latency, costs.direct_bandwidth
        return replace(costs, local_latency=latency, local_bandwidth=bandwidth, reduce_bandwidth=np.inf)


def network_of(group: Group, costs: Costs | None = None) -> Network:
    """A speed that the topology states for a link comes first, then `costs`, then the hosts' hardware."""
    topology, machine = group.topology, group.machine
    nics = [nic.bandwidth or 12.5e9 for nic in machine.nics or ()] if machine and machine.gpus else []
    if costs is None:
        costs = Costs()
        if machine and machine.gpus:
            direct = sum(count for pair, count in machine.links.items() if 0 in pair)
            links = machine.switch_links.get(0, direct) if len(machine.islands()) == 1 else 0
            local = links * _NVLINK or _PCIE
            costs = replace(costs, direct_bandwidth=local, local_bandwidth=local, reduce_bandwidth=500e9)
            costs = replace(costs, host_bandwidth=sum(nics) * costs.efficiency or costs.host_bandwidth)

    def speed(stated: float | None, otherwise: float) -> float:
        return stated * costs.efficiency if stated else otherwise

    def uplink(name: str | None, typical: float) -> tuple[float, float]:
        if name is None:
            return np.inf, 0.0
        switch, (under, racks) = topology.switches[name], topology.census[name]
        guess = (costs.uplink_bandwidth or 0) * racks or under * typical / OVERSUBSCRIPTION
        latency = costs.uplink_latency if switch.latency is None else switch.latency
        return speed(switch.bandwidth, guess), latency

    hosts = [topology.hosts.get(topology.find(name or "") or "", Host()) for name in group.levels[0].names]
    bandwidths = [np.array([speed(host.bandwidth, costs.host_bandwidth) for host in hosts])]
    latencies = [np.array([costs.network_latency / 2 if h.latency is None else h.latency for h in hosts])]
    typical = float(np.median(bandwidths[0]))
    for level in group.levels[1:]:
        speeds, delays = np.array([uplink(name, typical) for name in level.names]).T
        bandwidths.append(speeds)
        latencies.append(delays)
    return Network(costs, bandwidths, latencies, bandwidths[0].max() * (max(nics) / sum(nics) if nics else 1))

"""The time of NCCL's own collectives: its ring and its double binary tree, each under three protocols.

LL has the least latency and spends half of each store on flags. LL128 spends a sixteenth. Simple has the
full bandwidth, and a memory fence at each step. NCCL runs the pair that it expects to be fastest.
"""

from collections.abc import Mapping

import numpy as np

from onemesh.collectives.cost.model import Numbers, bus_factor
from onemesh.collectives.schedules.algorithms import COLLECTIVES

Parameters = Mapping[str, Numbers]
PROTOCOLS = ("ll", "ll128", "simple")
NCCL_COLLECTIVES = (*COLLECTIVES, "send_recv")

# Each parameter's typical value in seconds, bytes or bytes a second, and the factor by which machines differ.
PRIORS = {
    "launch": (8e-6, 4.0),
    "local_bandwidth": (150e9, 4.0),  # bus bandwidth within a host
    "network_bandwidth": (20e9, 4.0),  # of one GPU alone on its host
    "nic_scaling": (0.95, 1.3),  # a host's bandwidth grows as this power of its GPUs
    "network_latency": (1.0, 3.0),  # scales the hops of all three protocols
    "ring_hop": (0.6, 1.6),  # a ring's network hop, over a tree's
    "tree_efficiency": (0.85, 1.3),
    "ll_setup": (0.5e-6, 2.0),
    "ll_local_hop": (0.6e-6, 2.0),
    "ll_network_hop": (6e-6, 1.5),
    "ll_local_efficiency": (0.25, 2.0),
    "ll_network_efficiency": (0.15, 2.5),
    "ll_chunk_time": (15e-6, 2.5),  # what a hop adds once it stores and forwards full chunks
    "ll_chunk": (16e3, 3.0),  # the size at which half of that is reached
    "ll128_setup": (7e-6, 2.0),
    "ll128_local_hop": (1.6e-6, 2.0),
    "ll128_network_hop": (10e-6, 1.5),
    "ll128_local_efficiency": (0.75, 1.3),
    "ll128_network_efficiency": (0.75, 1.3),
    "ll128_chunk_time": (40e-6, 2.5),
    "ll128_chunk": (1e6, 3.0),
    "simple_setup": (4e-6, 3.0),
    "simple_local_hop": (4e-6, 2.0),
    "simple_network_hop": (16e-6, 1.5),
    "simple_chunk_time": (80e-6, 2.5),
    "simple_chunk": (4e6, 3.0),
}


def times(
    collective: str, p: Parameters, hosts: Numbers, ranks: Numbers, nbytes: Numbers
) -> dict[str, Numbers]:
    """Seconds for each of NCCL's algorithms, under its best protocol. Arguments may be arrays."""
    gpus, several = ranks / hosts, hosts > 1
    network = p["network_bandwidth"] * gpus ** p["nic_scaling"]
    if collective in ("gather", "scatter", "all_to_all", "send_recv"):
        return {"direct": _point_to_point(collective, p, hosts, ranks, nbytes, network)}
    rings, trees = [], []
    for protocol in PROTOCOLS:
        start, local_hop = p["launch"] + p[f"{protocol}_setup"], p[f"{protocol}_local_hop"]
        network_hop = p[f"{protocol}_network_hop"] * p["network_latency"]
        local = p["local_bandwidth"] * np.minimum(p.get(f"{protocol}_local_efficiency", 1), 1)
        remote = network * np.minimum(p.get(f"{protocol}_network_efficiency", 1), 1)
        bus = np.where(several, np.minimum(remote, np.where(gpus > 1, local, np.inf)), local)

        # A chunk goes round the ring once or twice, and meets the network once for each host.
        laps = 2 if collective == "all_reduce" else 1
        hops = (ranks - hosts) * local_hop + (hosts - 1) * network_hop * p["ring_hop"]
        rings.append(start + laps * hops + nbytes * bus_factor(collective, ranks) / bus)

        # Up and down a chain in each host and a binary tree of hosts. With the two trees a host sends the
        # buffer twice, but one of only two hosts sends it once.
        forwarding = p[f"{protocol}_chunk_time"] * nbytes / (nbytes + p[f"{protocol}_chunk"])
        hops = (gpus - 1) * local_hop + np.log2(hosts) * (network_hop + forwarding)
        sending = np.maximum(np.minimum(hosts - 1, 2) / remote, np.where(gpus > 1, 2 / local, 0))
        trees.append(start + 2 * hops + nbytes * sending / np.minimum(p["tree_efficiency"], 1))
    found = {"ring": np.min(rings, axis=0), "tree": np.min(trees, axis=0)}
    return found if collective == "all_reduce" else {"ring": found["ring"]}


def _point_to_point(
    collective: str, p: Parameters, hosts: Numbers, ranks: Numbers, nbytes: Numbers, network: Numbers
) -> Numbers:
    """Grouped sends and receives: all at once, each rank through its own share of the host's NICs."""
    gpus = ranks / hosts
    ring = collective == "send_recv"
    peers = 1 if ring else ranks - 1
    local, remote = (gpus > 1, hosts > 1) if ring else ((gpus - 1) / ranks, (ranks - gpus) / ranks)
    latency = peers * p["simple_local_hop"] + (hosts > 1) * p["simple_network_hop"] * p["network_latency"]
    return p["launch"] + latency + nbytes * np.maximum(local / p["local_bandwidth"], remote * gpus / network)

"""What a byte costs along each dimension of a mesh, for choosing between layouts."""

from collections.abc import Sequence

import numpy as np

from onemesh.collectives.cost.network import Costs, network_of
from onemesh.collectives.schedules.group import locate
from onemesh.topology.model import Topology


def axis_prices(
    shape: Sequence[int], hosts: Sequence[str], topology: Topology, costs: Costs | None = None
) -> tuple[float, ...]:
    """As multiples of the time within a host, where all ranks pass bytes round rings along the dimension at once.

    Rank r is on `hosts[r]`.
    """
    group = locate(hosts, topology)
    network, prices = network_of(group, costs), []
    for axis in range(len(shape)):
        seconds = 1 / network.costs.local_bandwidth
        for units, bandwidths in zip(group.units, network.bandwidths):
            grid = units.reshape(shape)
            senders = np.bincount(grid[grid != np.roll(grid, 1, axis)], minlength=len(bandwidths))
            seconds = max(seconds, float((senders / bandwidths).max()))
        prices.append(round(seconds * network.costs.local_bandwidth, 3))
    return tuple(prices)

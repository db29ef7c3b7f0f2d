"""Prices the moves of a mesh on a cluster, with the cost model of collectives."""

import functools
from dataclasses import replace

import numpy as np

from onemesh.collectives.calibration.file import Calibration
from onemesh.collectives.choice import Pricer
from onemesh.collectives.cost.axes import axis_prices
from onemesh.collectives.cost.network import Costs
from onemesh.collectives.schedules.group import Group, locate
from onemesh.layout.mesh import DeviceMesh, real_axes
from onemesh.layout.moves import SHARED_FROM
from onemesh.planner.cards import Card
from onemesh.planner.meshes import REPLICAS, TP, MeshShape

Ranks = tuple[int, ...]


class Links:
    def __init__(self, cluster: Group, calibration: Calibration, card: Card, network: float | None) -> None:
        """`network` is each host's link, over whatever the topology and the calibration say."""
        self._cluster, self._calibration, self._network = cluster, calibration, network
        self._hosts = cluster.rank_hosts
        self.devices, self.per_host = cluster.size, int(cluster.levels[0].starts[1])
        self._by_nccl = bool(calibration.nccl) and card.device_type != "cpu"
        self._costs = calibration.costs
        if card.device_type != "cpu":  # A calibration's `costs` are of CPU workers.
            self._costs = Costs(
                call=10e-6,
                direct_latency=5e-6,
                direct_bandwidth=card.link,
                local_latency=2e-6,
                local_bandwidth=card.link,
                reduce_bandwidth=np.inf,  # NCCL adds as it copies
                network_latency=10e-6,
                message=1e-6,
                host_bandwidth=card.network * self.per_host * Costs.efficiency,
            )
        self._pricer = functools.cache(self._make_pricer)
        self.seconds = functools.cache(self._seconds)
        self.ranks = functools.cache(self._ranks)

    def prices(self, mesh: DeviceMesh) -> tuple[float, ...]:
        """What the solver is told of a dry run's mesh, whose replicas stand for all the rest of the cluster."""
        shape = tuple(
            size * self.devices // mesh.size if axis == REPLICAS else size
            for axis, size in enumerate(mesh.shape)
        )
        prices = axis_prices(shape, self._hosts, self._cluster.topology, self._calibration.costs)
        return prices if len({prices[axis] for axis in real_axes(mesh, range(mesh.ndim))}) > 1 else ()

    def _ranks(self, shape: MeshShape, axes: tuple[int, ...]) -> Ranks:
        """The last worker's group along some axes of its stage. If any group spans hosts, that one mostly does."""
        stage = np.arange(self.devices).reshape(shape[:5])[-1]
        return tuple(stage[tuple(slice(None) if axis in axes else -1 for axis in range(4))].ravel().tolist())

    def between_stages(
        self, shape: MeshShape, source: int, target: int, nbytes: float, common: bool
    ) -> float:
        """Each worker of a stage needs this much from its counterpart. What is `common` to `tp` travels in shares."""
        if common and shape.tp > 1 and nbytes >= SHARED_FROM:
            gathering = self.seconds("all_gather", self.ranks(shape, (TP,)), nbytes)
            return self.between_stages(shape, source, target, nbytes / shape.tp, False) + gathering
        size = self.devices // shape.pp
        pair = (
            (0, 1)
            if self._hosts[source * size] == self._hosts[target * size]
            else (source * size, target * size)
        )
        # Of the workers on a host, only those of the one stage send.
        crowd = min(size / self.per_host, 1) if pair != (0, 1) else 1
        return self.seconds("broadcast", pair, nbytes * crowd)

    def _seconds(self, collective: str, ranks: Ranks, nbytes: float) -> float:
        """While every other group of this kind does the same."""
        if len(ranks) == 1:
            return 0.0
        if self._by_nccl and not self._network:
            hosts = len({self._hosts[rank] for rank in ranks})
            fit = self._calibration.nccl_fit(collective)
            return min(fit.predict(collective, hosts, len(ranks), nbytes).values())
        return next(iter(self._pricer(collective, ranks).quotes(nbytes).values())).seconds

    def _make_pricer(self, collective: str, ranks: Ranks) -> Pricer:
        group = locate([self._hosts[rank] for rank in ranks], self._cluster.topology)
        pricer = Pricer(collective, group, self._costs)
        bandwidths = list(pricer.network.bandwidths)
        if self._network:
            bandwidths[0] = np.full_like(bandwidths[0], self._network * Costs.efficiency)
        # A group gets the share of a host's link, or of a switch's, that it has of the workers below it.
        for depth, (own, every) in enumerate(zip(group.levels, self._cluster.levels)):
            bandwidths[depth] = bandwidths[depth] * min(np.diff(own.starts).max() / every.starts[1], 1)
        pricer.network = replace(pricer.network, bandwidths=bandwidths, rank_bandwidth=np.inf)
        return pricer

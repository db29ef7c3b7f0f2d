"""The cost model: a round takes its latency, plus the time of its busiest link, plus its additions."""

from dataclasses import dataclass
from typing import TypeVar

from onemesh.collectives.cost.network import Costs, Floats, Network
from onemesh.collectives.cost.traffic import Load, Traffic
from onemesh.collectives.schedules.schedule import Schedule

Numbers = float | Floats
_Ranks = TypeVar("_Ranks", float, Numbers)


@dataclass(frozen=True)
class Price:
    """Seconds, and seconds a byte: for one segment to pass through, and for each that follows it."""

    call: float
    first: tuple[float, float]
    following: tuple[float, float]

    def seconds(self, nbytes: float, segments: int = 1) -> float:
        first, following = (fixed + rate * nbytes / segments for fixed, rate in (self.first, self.following))
        return self.call + first + (segments - 1) * following


def price_of(schedule: Schedule, traffic: Traffic, network: Network) -> Price:
    costs = network.costs_of(schedule)
    rounds = [(count, *_round(load, network, costs)) for count, load in traffic.spans]
    first = sum(count * fixed for count, fixed, _ in rounds), sum(count * rate for count, _, rate in rounds)
    # In a full pipeline every stage works in every round, each on another segment.
    return Price(costs.call, first, _round(traffic.total, network, costs))


def _round(load: Load, network: Network, costs: Costs) -> tuple[float, float]:
    latency, slowest = 0.0, max(load.local / costs.local_bandwidth, load.remote / network.rank_bandwidth)
    for level, links in enumerate(load.links):
        latency += float(((links > 0) * network.latencies[level]).max(axis=1).sum())
        crowding = 1 if level else 1 + costs.collision * load.far
        slowest = max(slowest, float((links / network.bandwidths[level]).max()) * crowding)
    fixed = (latency if load.remote else costs.local_latency) + load.messages * costs.message
    return fixed, float(slowest + load.reduced / costs.reduce_bandwidth)


def bus_factor(collective: str, ranks: _Ranks) -> _Ranks:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines them."""
    if collective in ("broadcast", "reduce", "send_recv"):
        return 1.0
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks

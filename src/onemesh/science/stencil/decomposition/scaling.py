"""Predicts what a grid's halos cost on a cluster, and how a stencil scales there. Needs no torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onemesh.collectives.cost.network import Costs, network_of
from onemesh.collectives.schedules.group import locate
from onemesh.errors import InputError
from onemesh.science.stencil.decomposition.choice import KINDS, Decomposition, arrange, best_decomposition
from onemesh.topology.model import Topology
from onemesh.topology.ordering import order_hosts

EFFICIENT = 0.8
# The curves look this far for the count at which efficiency falls.
_FURTHEST = 1 << 14


@dataclass(frozen=True)
class Problem:
    """One field under a star-shaped stencil. `rate` is the cells that one worker updates in a second."""

    shape: tuple[int, ...]
    halo: int = 1
    itemsize: int = 8
    periodic: bool = False
    rate: float = 2e9


@dataclass(frozen=True)
class Cluster:
    """Workers fill the hosts in ring order. A topology with no hosts stands for any number, in one rack."""

    topology: Topology = field(default_factory=Topology)
    devices_per_host: int = 1
    costs: Costs | None = None

    @property
    def capacity(self) -> float:
        return len(self.topology.hosts) * self.devices_per_host or math.inf

    def hosts(self, workers: int) -> list[str]:
        needed = -(-workers // self.devices_per_host)
        names = order_hosts(self.topology.hosts, self.topology) or [f"host{n}" for n in range(needed)]
        if needed > len(names):
            raise InputError(
                f"{workers} workers need {needed} hosts of {self.devices_per_host}, "
                f"but the topology has {len(names)}"
            )
        return [names[worker // self.devices_per_host] for worker in range(workers)]


@dataclass(frozen=True)
class Step:
    """One step with one exchange. `halo_bytes` and `neighbours` are the most that any worker has."""

    kind: str
    counts: tuple[int, ...]
    halo_bytes: int
    total_bytes: int
    neighbours: int
    compute_seconds: float
    communication_seconds: float
    communication_over_compute: float
    seconds: float


@dataclass(frozen=True)
class Point:
    """`law` is the speed-up by Amdahl's law on a strong curve, and by Gustafson's on a weak one."""

    workers: int
    shape: tuple[int, ...]
    seconds: float
    speedup: float
    efficiency: float
    law: float
    simulated: bool


@dataclass(frozen=True)
class Curve:
    points: list[Point]
    serial_fraction: float
    # The first count of workers on the curve with an efficiency below 80%, if there is one.
    inefficient_from: int | None


@dataclass(frozen=True)
class Study:
    problem: Problem
    workers: int
    decompositions: list[Step]
    strong: Curve
    weak: Curve


class _Timing(NamedTuple):
    cut: Decomposition
    seconds: float
    simulated: bool


# The seconds of a step for a grid's shape on some workers, or None where that cannot be measured.
Measure = Callable[[tuple[int, ...], int], float | None]


def study(
    problem: Problem, workers: int, cluster: Cluster | None = None, measure: Measure | None = None
) -> Study:
    """Each kind of decomposition on `workers`, and the curves up to there.

    On the weak curve each worker keeps the piece that it has on `workers`, so the two curves meet there.
    While the strong one is still efficient, both go on doubling as far as the cluster allows.
    """
    cluster = cluster or Cluster()

    def best(count: int, kind: str = "auto") -> Decomposition:
        return best_decomposition(problem.shape, count, problem.halo, kind, problem.periodic)

    def timed(cut: Decomposition) -> _Timing:
        measured = measure(cut.shape, math.prod(cut.counts)) if measure else None
        return _Timing(cut, measured or predict_step(problem, cut, cluster).seconds, measured is None)

    kinds = dict.fromkeys(best(workers, kind) for kind in KINDS)
    steps = [predict_step(problem, cut, cluster) for cut in kinds]
    strong = [timed(best(n)) for n in sorted({workers, *(1 << k for k in range(workers.bit_length()))})]
    piece, count = strong[-1].cut.piece, 2 * workers
    while count <= min(cluster.capacity, _FURTHEST) and not _curve(strong, weak=False).inefficient_from:
        strong.append(timed(best(count)))
        count *= 2
    weak = [timed(cut._replace(shape=tuple(map(math.prod, zip(piece, cut.counts))))) for cut, _, _ in strong]
    return Study(problem, workers, steps, _curve(strong, weak=False), _curve(weak, weak=True))


def predict_step(problem: Problem, cut: Decomposition, cluster: Cluster) -> Step:
    """After packing, the interior hides the exchange as far as it can; the rim follows both."""
    hosts = cluster.hosts(math.prod(cut.counts))
    group = locate(hosts, cluster.topology)
    network = network_of(group, cluster.costs)
    places = arrange(cut, [(*cluster.topology.path(host), host) for host in hosts])
    sizes = np.meshgrid(*map(cut.sizes, range(len(cut.shape))), indexing="ij")
    places = places[tuple(map(slice, sizes[0].shape))]

    local, remote, neighbours, messages = np.zeros((4, *places.shape))
    loads = [np.zeros(len(bandwidths)) for bandwidths in network.bandwidths]
    latency = 0.0
    for axis in range(len(cut.shape)):
        face = math.prod(size for other, size in enumerate(sizes) if other != axis)
        for shift, layers in cut.received(axis).items():
            along = layers.reshape([-1 if other == axis else 1 for other in range(len(sizes))])
            nbytes, peers = along * face * problem.itemsize, np.roll(places, -shift, axis)
            crossings = [(units[places] != units[peers]) & (nbytes > 0) for units in group.units]
            for load, units, crossing in zip(loads, group.units, crossings):
                load += np.bincount(units[places].ravel(), (nbytes * crossing).ravel(), len(load))
            delays = sum(
                (seconds[units[places]] + seconds[units[peers]]) * crossing
                for seconds, units, crossing in zip(network.latencies, group.units, crossings)
            )
            latency = max(latency, float(np.max(delays)))
            local += nbytes * ~crossings[0]
            remote += nbytes * crossings[0]
            neighbours += nbytes > 0
            messages += crossings[0]

    costs, received = network.costs, local + remote
    within = (costs.local_latency + local.max() / costs.local_bandwidth) * local.any()
    links = [(load / bandwidths).max() for load, bandwidths in zip(loads, network.bandwidths)]
    between = latency + messages.max() * costs.message + max(remote.max() / network.rank_bandwidth, *links)
    communication, compute = float(max(within, between)), math.prod(cut.piece) / problem.rate
    rim = min(float(received.max()) / problem.itemsize / problem.rate, compute)
    packing = float(neighbours.max() * costs.call + received.max() / costs.reduce_bandwidth)
    return Step(
        *(cut.kind, cut.counts, int(received.max()), int(received.sum()), int(neighbours.max())),
        *(compute, communication, communication / compute, packing + max(compute - rim, communication) + rim),
    )


def _curve(timings: Sequence[_Timing], weak: bool) -> Curve:
    cuts, seconds, simulated = zip(*timings)
    workers = np.array([math.prod(cut.counts) for cut in cuts])
    speedups = seconds[0] / np.array(seconds) * (workers if weak else 1)
    # Both laws are linear in the serial fraction s: S = n - s(n - 1), and n/S = 1 + s(n - 1).
    lost, others = workers - speedups if weak else workers / speedups - 1, workers - 1.0
    serial = float(np.clip(lost @ others / max(others @ others, 1), 0, 1))
    laws = workers - serial * others if weak else workers / (1 + serial * others)
    points = [
        Point(int(count), cut.shape, time, float(speedup), float(speedup / count), float(law), guess)
        for count, cut, time, speedup, law, guess in zip(workers, cuts, seconds, speedups, laws, simulated)
    ]
    return Curve(points, serial, next((p.workers for p in points if p.efficiency < EFFICIENT), None))

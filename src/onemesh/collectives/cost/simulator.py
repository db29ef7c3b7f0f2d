"""Plays a schedule's steps on a model of the network, in which messages share links fairly."""

import heapq
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from onemesh.collectives.cost.network import Costs, Network, network_of
from onemesh.collectives.cost.traffic import is_far
from onemesh.collectives.schedules.group import Group
from onemesh.collectives.schedules.schedule import Schedule

Link = tuple[int, int, int]  # level, unit, up (0) or down (1). Levels -1 and -2 are a rank's own two ports


@dataclass(frozen=True)
class Simulation:
    """`hosts` and `uplinks` give the bytes up and down the link above each host and switch."""

    seconds: float
    hosts: dict[str, tuple[int, int]]
    uplinks: dict[str, tuple[int, int]]


@dataclass(eq=False)
class _Flow:
    ranks: tuple[int, int]
    left: float
    weights: dict[Link, float] = field(default_factory=dict)
    rate: float = 0.0


def simulate(schedule: Schedule, group: Group, nbytes: int, costs: Costs | None = None) -> Simulation:
    """Unlike the cost model, this lets each rank go on as soon as its own step ends. It follows every
    message, so it suits groups of up to a few hundred ranks."""
    run = _Run(schedule, group, network_of(group, costs), nbytes)
    seconds = run.play()
    hosts: dict[str, tuple[int, int]] = {}
    uplinks: dict[str, tuple[int, int]] = {}
    for depth, level in enumerate(group.levels):
        for unit, name in enumerate(level.names):
            if name:
                (uplinks if depth else hosts)[name] = run.carried[depth, unit, 0], run.carried[depth, unit, 1]
    return Simulation(seconds, hosts, uplinks)


class _Run:
    def __init__(self, schedule: Schedule, group: Group, network: Network, nbytes: int) -> None:
        self.group, self.network, self.costs = group, network, network.costs_of(schedule)
        self.offsets = schedule.offsets(nbytes)
        self.programs = [deque(schedule.steps(rank)) for rank in range(group.size)]
        self.open = [0] * group.size  # transfers of the present step that have not ended
        self.adding = [0.0] * group.size  # the time that its additions will take
        self.posted: Counter[tuple[int, int]] = Counter()  # for a pair, sends less receives
        self.carried: Counter[Link] = Counter()
        self.flows: list[_Flow] = []
        self.timers: list[tuple[float, int, int | _Flow]] = [(0.0, rank, rank) for rank in range(group.size)]
        self.now, self.tickets = 0.0, group.size

    def play(self) -> float:
        while self.timers or self.flows:
            self._share()
            ends = [self.now + flow.left / flow.rate for flow in self.flows]
            then = min(ends + [timer[0] for timer in self.timers[:1]])
            ended = [flow for flow, end in zip(self.flows, ends) if end <= then + 1e-12]
            self.flows = [flow for flow, end in zip(self.flows, ends) if end > then + 1e-12]
            for flow in self.flows:
                flow.left -= flow.rate * (then - self.now)
            self.now = then
            for rank in (rank for flow in ended for rank in flow.ranks):
                self.open[rank] -= 1
                if not self.open[rank]:
                    self._after(self.adding[rank], rank)
            while self.timers and self.timers[0][0] <= self.now + 1e-12:
                due = heapq.heappop(self.timers)[2]
                if isinstance(due, _Flow):
                    self.flows.append(due)
                elif self.programs[due]:
                    self._start_step(due)
        return self.now + self.costs.call

    def _after(self, delay: float, due: int | _Flow) -> None:
        self.tickets += 1
        heapq.heappush(self.timers, (self.now + delay, self.tickets, due))

    def _start_step(self, rank: int) -> None:
        step, hosts = self.programs[rank].popleft(), self.group.units[0]
        self.open[rank] = len(step.sends) + len(step.receives)
        remote = max(sum(hosts[t.peer] != hosts[rank] for t in transfers) for transfers in step)
        self.adding[rank] = remote * self.costs.message
        for sign, transfers in ((1, step.sends), (-1, step.receives)):
            for peer, start, stop, reduce in transfers:
                pair = (rank, peer) if sign > 0 else (peer, rank)
                size = self.offsets[stop] - self.offsets[start]
                if reduce and sign < 0:
                    self.adding[rank] += size / self.costs.reduce_bandwidth
                if self.posted[pair] * sign < 0:
                    self._launch(pair, size)
                self.posted[pair] += sign

    def _launch(self, pair: tuple[int, int], size: int) -> None:
        flow, latency, hosts = _Flow(pair, size), 0.0, self.group.units[0]
        remote = hosts[pair[0]] != hosts[pair[1]]
        far = is_far(hosts[pair[0]], hosts[pair[1]], self.group.hosts)
        for way, rank in enumerate(pair):
            flow.weights[-1 if remote else -2, rank, way] = 1.0
            for level, units in enumerate(self.group.units):
                if units[pair[0]] != units[pair[1]]:
                    link = level, int(units[rank]), way
                    flow.weights[link] = 1 + self.costs.collision if far and not level else 1.0
                    self.carried[link] += size
                    latency += self.network.latencies[level][units[rank]]
        self._after(latency if remote else self.costs.local_latency, flow)

    def _share(self) -> None:
        """Max-min fairness: fix the rates at the tightest link, then share what is left of the others."""
        users: dict[Link, set[_Flow]] = defaultdict(set)
        weight: dict[Link, float] = defaultdict(float)
        for flow in self.flows:
            for link, share in flow.weights.items():
                users[link].add(flow)
                weight[link] += share
        ports = {-1: self.network.rank_bandwidth, -2: self.costs.local_bandwidth}
        bandwidths = self.network.bandwidths
        room = {link: ports.get(link[0]) or float(bandwidths[link[0]][link[1]]) for link in users}
        while users:
            rate = min(room[link] / weight[link] for link in users)
            full = [link for link in users if room[link] / weight[link] <= rate * (1 + 1e-9)]
            for flow in {flow for link in full for flow in users[link]}:
                flow.rate = rate
                for link, share in flow.weights.items():
                    room[link] -= rate * share
                    weight[link] -= share
                    users[link].remove(flow)
                    if not users[link]:
                        del users[link]

"""Picks the cheapest schedule for a collective."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from onemesh.collectives.calibration.file import Calibration
from onemesh.collectives.cost.model import Price, price_of
from onemesh.collectives.cost.network import Costs, network_of
from onemesh.collectives.cost.traffic import Traffic, traffic_of
from onemesh.collectives.schedules.algorithms import COLLECTIVES, PIPELINED, check_algorithm, variants
from onemesh.collectives.schedules.group import Group, locate
from onemesh.collectives.schedules.schedule import Schedule
from onemesh.topology.model import Topology

_SEGMENTS = (1, 2, 4, 8, 16, 32, 64)

Form = tuple[Schedule, Traffic, Price]


@dataclass(frozen=True)
class Quote:
    schedule: Schedule
    seconds: float
    latency: float  # the part of `seconds` that an empty buffer would take too
    traffic: Traffic


class Pricer:
    """Prices one collective on one group, at any size."""

    def __init__(self, collective: str, group: Group, costs: Costs | None = None, root: int = 0) -> None:
        self.collective, self.group, self.root = collective, group, root
        self.network = network_of(group, costs)
        self._forms: dict[str, list[Form]] = {}

    def priced(self, schedule: Schedule) -> Form:
        traffic = traffic_of(schedule, self.group)
        return schedule, traffic, price_of(schedule, traffic, self.network)

    def forms(self, algorithm: str) -> list[Form]:
        if algorithm not in self._forms:
            schedules = variants(self.collective, algorithm, self.group, self.root)
            self._forms[algorithm] = [self.priced(schedule) for schedule in schedules]
        return self._forms[algorithm]

    def quote(self, algorithm: str, nbytes: float) -> Quote:
        """An algorithm in its best form, with its best number of segments."""
        return cheapest(self.forms(algorithm), nbytes)

    def quotes(self, nbytes: float) -> dict[str, Quote]:
        """Every algorithm, the cheapest first."""
        # With one level, hierarchical is only another name for ring or direct.
        flat = len(self.group.cuts()) <= 2
        names = [name for name in COLLECTIVES[self.collective] if not (flat and name == "hierarchical")]
        quotes = {name: self.quote(name, nbytes) for name in names}
        return dict(sorted(quotes.items(), key=lambda item: item[1].seconds))


def cheapest(forms: Sequence[Form], nbytes: float) -> Quote:
    options = [(*form, n) for form in forms for n in (_SEGMENTS if form[0].algorithm in PIPELINED else (1,))]
    schedule, traffic, price, segments = min(options, key=lambda o: _rounded(o[2].seconds(nbytes, o[3])))
    seconds = _rounded(price.seconds(nbytes, segments))
    return Quote(replace(schedule, segments=segments), seconds, price.seconds(0, segments), traffic)


def _rounded(seconds: float) -> float:
    """Equal prices must tie, and break the tie alike on every rank's processor."""
    return float(f"{seconds:.5g}")


@lru_cache(maxsize=64)
def _pricer(
    collective: str, hosts: tuple[str, ...], topology: Topology | None, costs: Costs | None, root: int
) -> Pricer:
    return Pricer(collective, locate(hosts, topology), costs, root)


def choose(
    collective: str,
    hosts: Sequence[str],
    nbytes: int,
    *,
    topology: Topology | None = None,
    calibration: Calibration | None = None,
    algorithm: str | None = None,
    root: int = 0,
) -> Schedule:
    """The cheapest schedule for ranks on `hosts`, whose full buffer has `nbytes`.

    `algorithm` forces one, for the collectives that have it.
    """
    pricer = _pricer(collective, tuple(hosts), topology, calibration and calibration.costs, root)
    if algorithm and check_algorithm(algorithm) in COLLECTIVES[collective]:
        return pricer.quote(check_algorithm(algorithm), nbytes).schedule
    return next(iter(pricer.quotes(nbytes).values())).schedule

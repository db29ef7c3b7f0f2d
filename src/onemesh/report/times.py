"""Predicted time against size for each algorithm, with the crossovers, and with what was measured."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

from onemesh.collectives.calibration.file import Calibration
from onemesh.collectives.calibration.sample import Sample
from onemesh.collectives.choice import Pricer
from onemesh.collectives.cost.model import bus_factor
from onemesh.collectives.schedules.group import Group, locate
from onemesh.report.player import SIDE_BY_SIDE
from onemesh.topology.model import with_racks

_SIZES = [round(2 ** (half / 2)) for half in range(6, 69)]  # 8 B to 16 GiB

Prices = Callable[[float], dict[str, float]]  # from bytes to each algorithm's seconds, the cheapest first


def times_section(
    group: Group, calibration: Calibration, measured: Sequence[Sample]
) -> list[dict[str, object]]:
    """A chart for each collective on this group, and one for each measured run on a group of another shape."""
    here = group.hosts, group.size
    runs: dict[tuple[str, int, int], list[Sample]] = defaultdict(list)
    for sample in (*calibration.samples, *measured):
        runs[sample.collective, len(set(sample.hosts)), len(sample.hosts)].append(sample)
    usual = [(collective, *here) for collective in dict.fromkeys(("all_reduce", *SIDE_BY_SIDE))]
    charts = _nccl_charts(usual, calibration) if calibration.nccl else []
    for key in dict.fromkeys([*([] if calibration.nccl else usual), *runs]):
        samples = runs.get(key, [])
        pricer = Pricer(key[0], group if key[1:] == here else _group_of(samples[0], group), calibration.costs)
        points = [(sample.nbytes, sample.seconds, sample.algorithm) for sample in samples]
        basis = "calibrated" if calibration.costs else "default"
        charts.append(_chart(key, basis, _prices(pricer), points))
    return charts


def _prices(pricer: Pricer) -> Prices:
    return lambda nbytes: {name: quote.seconds for name, quote in pricer.quotes(nbytes).items()}


def _group_of(sample: Sample, cluster: Group) -> Group:
    return locate(sample.hosts, with_racks(cluster.topology, dict(zip(sample.hosts, sample.racks))))


def _nccl_charts(usual: list[tuple[str, int, int]], calibration: Calibration) -> list[dict[str, object]]:
    def chart(key: tuple[str, int, int]) -> dict[str, object]:
        fit = calibration.nccl_fit(key[0])
        points = [(*point[2:], None) for point in fit.points if point[:2] == key[1:]]
        # A prediction is corrected by the measurements, so beside them only the bare model says anything.
        times = fit.model if points else fit.predict

        def prices(nbytes: float) -> dict[str, float]:
            return dict(sorted(times(*key, nbytes).items(), key=lambda item: item[1]))

        return _chart(key, "nccl", prices, points)

    logged = [(name, *point[:2]) for name, fit in calibration.nccl.items() for point in fit.points]
    return [chart(key) for key in dict.fromkeys([*usual, *logged])]


def _chart(
    key: tuple[str, int, int], basis: str, prices: Prices, points: Sequence[object]
) -> dict[str, object]:
    def best(nbytes: float) -> str:
        return next(iter(prices(nbytes)))

    def ring_or_tree(nbytes: float) -> str:
        return next((name for name in prices(nbytes) if name in ("ring", "tree")), "")

    rows = [prices(size) for size in _SIZES]
    return {
        **dict(zip(("collective", "hosts", "ranks"), key)),
        "basis": basis,
        "bus_factor": bus_factor(key[0], key[2]),
        "sizes": _SIZES,
        "seconds": {name: [float(f"{row[name]:.4g}") for row in rows] for name in rows[0]},
        "winners": _winners(best),
        "ring_or_tree": _winners(ring_or_tree),
        "points": points,
    }


def _winners(winner: Callable[[float], str]) -> list[tuple[int, str]]:
    """Each winner, with the size from which it wins."""
    winners = [(_SIZES[0], winner(_SIZES[0]))]
    for low, end in pairwise(_SIZES):
        while winner(end) != winners[-1][1]:
            high = end
            while high - low > max(1, low // 1000):
                middle = (low + high) // 2
                low, high = (middle, high) if winner(middle) == winners[-1][1] else (low, middle)
            winners.append((high, winner(high)))
            low = high
    return winners

"""Fits the model of NCCL to measured times, and predicts with it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from statistics import median

import numpy as np

from onemesh.collectives.calibration import least_squares
from onemesh.collectives.calibration.sample import Sample
from onemesh.collectives.cost.model import bus_factor
from onemesh.collectives.cost.nccl_model import PRIORS, times
from onemesh.collectives.cost.network import Floats

Point = tuple[int, int, int, float]  # hosts, ranks, bytes, seconds


@dataclass(frozen=True)
class NcclFit:
    """The parameters for one collective, and the points that they were fitted to."""

    parameters: Mapping[str, float]
    points: Sequence[Point] = ()

    def model(self, collective: str, hosts: int, ranks: int, nbytes: float) -> dict[str, float]:
        found = times(collective, self.parameters, hosts, ranks, nbytes)
        return {name: float(time) for name, time in found.items()}

    def predict(self, collective: str, hosts: int, ranks: int, nbytes: float) -> dict[str, float]:
        """The model, corrected by how far it was off at this size in the most similar runs.

        A machine has sizes at which NCCL picks a poor protocol, and they tend to stay poor on more hosts.
        An excess is part fixed and part per hop, so half is carried over as seconds and half as a factor.
        """
        candidates = self.model(collective, hosts, ranks, nbytes)
        runs = sorted(
            {point[:2] for point in self.points if (point[0] > 1) == (hosts > 1)},
            key=lambda r: (abs(np.log(r[0] / hosts)) + 2 * abs(np.log(r[1] / r[0] * hosts / ranks)), r),
        )
        if not runs:
            return candidates
        excess = self._excess(collective, runs[0], nbytes)
        if runs[0] != (hosts, ranks):
            # What a second run does not bear out may belong to that one group, so it counts half.
            second = self._excess(collective, runs[1], nbytes) if len(runs) > 1 else 0.0
            excess = (excess + median([0.0, excess, second])) / 2
        share = min(min(self.model(collective, *runs[0], nbytes).values()) / min(candidates.values()), 1)
        factor = np.sqrt(np.exp(excess) * (1 + np.expm1(excess) * share))
        return {name: float(seconds * factor) for name, seconds in candidates.items()}

    def _excess(self, collective: str, run: tuple[int, int], nbytes: float) -> float:
        """The log of measured over modelled time. Outside the run's sizes it fades within a factor of 8."""
        sizes, measured = np.array(sorted(point[2:] for point in self.points if point[:2] == run)).T
        modelled = reduce(np.minimum, times(collective, self.parameters, *run, sizes).values())
        places = np.log([sizes[0] / 8, *sizes, sizes[-1] * 8])
        return float(np.interp(np.log(max(nbytes, 1)), places, [0, *np.log(measured / modelled), 0]))


def fit_nccl(samples: Sequence[Sample]) -> dict[str, NcclFit]:
    repeats: dict[str, dict[tuple[int, int, int], list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        key = len(set(sample.hosts)), len(sample.hosts), sample.nbytes
        repeats[sample.collective][key].append(sample.seconds)
    return {
        collective: _fit(collective, [(*key, median(seconds)) for key, seconds in sorted(found.items())])
        for collective, found in repeats.items()
    }


def _fit(collective: str, points: list[Point]) -> NcclFit:
    hosts, ranks, nbytes, seconds = np.array(points, float).T

    def predict(rows: Floats) -> Floats:
        parameters = dict(zip(PRIORS, rows.T[:, :, None]))
        return np.asarray(reduce(np.minimum, times(collective, parameters, hosts, ranks, nbytes).values()))

    # The fastest bus bandwidths seen say more about this machine than any typical value.
    priors, bus = dict(PRIORS), nbytes * bus_factor(collective, ranks) / seconds
    large = nbytes >= 1 << 24
    if (within := large & (hosts == 1)).any():
        priors["local_bandwidth"] = bus[within].max(), 2.0
    if (across := large & (hosts > 1)).any():
        priors["network_bandwidth"] = (bus * hosts / ranks)[across].max(), 2.0
        if not within.any():
            priors["local_bandwidth"] = max(2 * bus.max(), PRIORS["local_bandwidth"][0]), 2.0
    prior, spread = np.array(list(priors.values())).T
    return NcclFit(dict(zip(PRIORS, least_squares.fit(predict, seconds, prior, spread, 24).tolist())), points)

"""Fits the cost model to timings of our own schedules."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from onemesh.collectives.calibration import least_squares
from onemesh.collectives.calibration.sample import Sample
from onemesh.collectives.choice import Pricer
from onemesh.collectives.cost.model import price_of
from onemesh.collectives.cost.network import OVERSUBSCRIPTION, Costs, Floats, network_of
from onemesh.collectives.schedules.group import locate
from onemesh.topology.model import Topology, with_racks

_SPREADS = {"efficiency": 1.1, "collision": 2.0}  # any other default may be off by a factor of 10


def fit_costs(samples: Sequence[Sample], topology: Topology | None = None) -> tuple[Costs, Floats]:
    """The costs, and the time that they give each sample. The samples ran what the default costs pick."""
    topology = with_racks(topology, {host: rack for s in samples for host, rack in zip(s.hosts, s.racks)})
    groups = {sample.hosts: locate(sample.hosts, topology) for sample in samples}
    pricers = {(s.collective, s.hosts): Pricer(s.collective, groups[s.hosts]) for s in samples}
    quotes = []
    for sample in samples:
        pricer = pricers[sample.collective, sample.hosts]
        algorithm = sample.algorithm or next(iter(pricer.quotes(sample.nbytes)))
        quotes.append(pricer.quote(algorithm, sample.nbytes))

    # Each cost starts from its default, scaled so that the smallest and the largest samples are met.
    ratios = np.array([sample.seconds / quote.seconds for sample, quote in zip(samples, quotes)])
    by_size = ratios[np.argsort([sample.nbytes for sample in samples])]
    few = len(samples) // 4 + 1
    slower, narrower = float(np.median(by_size[:few])), float(np.median(by_size[-few:]))
    defaults = Costs()
    if any(len(group.levels) > 1 for group in groups.values()):
        racks = [hosts for hosts, racks in topology.census.values() if racks == 1]
        defaults = replace(defaults, uplink_bandwidth=min(racks) * defaults.host_bandwidth / OVERSUBSCRIPTION)
    across = any(group.hosts > 1 for group in groups.values())
    priors = {}
    for name, value in asdict(defaults).items():
        if value and (across or name.startswith(("call", "direct", "local", "reduce"))):
            scale = 1 if name in _SPREADS else 1 / narrower if name.endswith("bandwidth") else slower
            priors[name] = value * scale if name != "reduce_bandwidth" else value

    def predict(rows: Floats) -> Floats:
        seconds = np.empty((len(rows), len(samples)))
        for row, values in enumerate(rows.tolist()):
            costs = Costs(**dict(zip(priors, values)))
            networks = {hosts: network_of(group, costs) for hosts, group in groups.items()}
            prices = {}
            for column, (sample, quote) in enumerate(zip(samples, quotes)):
                if (key := id(quote.traffic)) not in prices:
                    prices[key] = price_of(quote.schedule, quote.traffic, networks[sample.hosts])
                seconds[row, column] = prices[key].seconds(sample.nbytes, quote.schedule.segments)
        return seconds

    measured = np.array([sample.seconds for sample in samples])
    spread = np.array([_SPREADS.get(name, 10.0) for name in priors])
    best = least_squares.fit(predict, measured, np.array(list(priors.values())), spread, starts=6)
    return Costs(**dict(zip(priors, best.tolist()))), predict(best[None])[0]

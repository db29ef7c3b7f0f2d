"""`onemesh predict`: the time of a collective under each algorithm, and why the cheapest wins."""

import argparse
import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, TypedDict

from onemesh.cli.cluster_options import Cluster, add_cluster_options, read_cluster
from onemesh.collectives.choice import Pricer
from onemesh.collectives.cost.model import bus_factor
from onemesh.collectives.cost.nccl_model import NCCL_COLLECTIVES
from onemesh.collectives.cost.simulator import simulate
from onemesh.collectives.cost.traffic import uplink_bytes
from onemesh.collectives.schedules.algorithms import COLLECTIVES, check_algorithm
from onemesh.errors import InputError
from onemesh.topology.units import format_duration, format_size, parse_size

_NAMES = {name.replace("_", ""): name for name in (*NCCL_COLLECTIVES, "barrier")}
_MOST_SIMULATED = 64  # ranks: the simulator follows every message, and `direct` has one for each pair


class _Prediction(TypedDict, total=False):
    """What --json prints. The tables are by algorithm, the cheapest first, but `uplinks` is by switch."""

    algorithm: str
    seconds: float
    collective: str
    bytes: int
    hosts: int
    ranks: int
    candidates: dict[str, float]
    latencies: dict[str, float]
    segments: dict[str, int]
    busiest_uplink: dict[str, int]
    uplinks: dict[str, tuple[int, int]]
    basis: str
    simulation: dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("collective", help=", ".join(_NAMES.values()))
    parser.add_argument("--size", default="64MiB", help="of the full buffer (default: 64MiB)")
    add_cluster_options(parser)
    parser.add_argument("--algorithm", metavar="NAME", help="report on this one, rather than the cheapest")
    parser.add_argument("--simulate", action="store_true", help="also play its schedule, message by message")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    collective = _NAMES.get(arguments.collective.lower().replace("_", "").replace("-", ""))
    if collective is None:
        choices = ", ".join(_NAMES.values())
        raise InputError(f"{arguments.collective!r} is not a collective: choose from {choices}")
    nbytes = 1 if collective == "barrier" else parse_size(arguments.size)
    cluster = read_cluster(arguments, otherwise=(1, max(os.cpu_count() or 2, 2)))
    priced = "all_reduce" if collective == "barrier" else collective
    forced = arguments.algorithm and check_algorithm(arguments.algorithm)
    if not cluster.calibration.nccl:
        result = _price_schedules(priced, nbytes, cluster, forced, arguments.simulate)
    elif arguments.simulate:
        raise InputError("--simulate plays onemesh's schedules, but this calibration is of NCCL's")
    else:
        result = _price_nccl(priced, nbytes, cluster)
    algorithm = _pick(result["candidates"], forced)
    seconds = result["candidates"][algorithm]
    hosts, ranks = cluster.group.hosts, cluster.group.size
    call = _Prediction(collective=collective, bytes=nbytes, hosts=hosts, ranks=ranks)
    result = {"algorithm": algorithm, "seconds": seconds, **call, **result}
    print(json.dumps(result) if arguments.json else _describe(result))


def _pick(candidates: Mapping[str, object], forced: str | None) -> str:
    if forced and forced not in candidates:
        raise InputError(f"--algorithm {forced} does not apply here: choose from {', '.join(candidates)}")
    return forced or next(iter(candidates))


def _price_nccl(collective: str, nbytes: int, cluster: Cluster) -> _Prediction:
    fit, shape = cluster.calibration.nccl_fit(collective), (cluster.group.hosts, cluster.group.size)
    times, empty = fit.predict(collective, *shape, nbytes), fit.model(collective, *shape, 0)
    basis = "NCCL's algorithms, as fitted to nccl-tests logs"
    timed = {point[0] for point in fit.points if (point[0] > 1) == (shape[0] > 1)}
    if not timed:
        where = "several hosts" if shape[0] > 1 else "one host"
        basis += f"; none timed {collective} on {where}, so this is rough"
    elif timed == {2} and shape[0] > 2:
        basis += "; on 2 hosts a ring and a tree look alike, so add a log of 4 or more"
    return {
        "candidates": dict(sorted(times.items(), key=lambda item: item[1])),
        "latencies": {name: min(time, times[name]) for name, time in empty.items()},
        "basis": basis,
    }


def _price_schedules(
    collective: str, nbytes: int, cluster: Cluster, forced: str | None, simulated: bool
) -> _Prediction:
    if collective not in COLLECTIVES:
        raise InputError(f"{collective} has no schedule to choose: it is priced only from nccl-tests logs")
    costs = cluster.calibration.costs
    quotes = Pricer(collective, cluster.group, costs).quotes(nbytes)
    uplinks = {name: uplink_bytes(quote.traffic, cluster.group, nbytes) for name, quote in quotes.items()}
    algorithm = _pick(quotes, forced)
    result: _Prediction = {
        "candidates": {name: quote.seconds for name, quote in quotes.items()},
        "latencies": {name: quote.latency for name, quote in quotes.items()},
        "segments": {name: quote.schedule.segments for name, quote in quotes.items()},
        "busiest_uplink": {name: max(map(max, links.values()), default=0) for name, links in uplinks.items()},
        "uplinks": uplinks[algorithm],
        "basis": "calibrated costs" if costs else "default costs; `onemesh calibrate` measures the real ones",
    }
    if simulated:
        if (ranks := cluster.group.size) > _MOST_SIMULATED:
            raise InputError(f"--simulate has a limit of {_MOST_SIMULATED} ranks, and there are {ranks:,}")
        result["simulation"] = asdict(simulate(quotes[algorithm].schedule, cluster.group, nbytes, costs))
    return result


def _describe(result: _Prediction) -> str:
    racked = bool(result.get("uplinks"))
    lines = [
        f"{result['collective']} of {format_size(result['bytes'])} on "
        f"{result['ranks']:,} rank{'s' * (result['ranks'] > 1)}, "
        f"{result['hosts']:,} host{'s' * (result['hosts'] > 1)}",
        f"{'algorithm':<17}{'time':>11}{'latency':>11}{'transfer':>11}{'busbw GB/s':>12}"
        + "  busiest uplink" * racked,
    ]
    for name, seconds in result["candidates"].items():
        latency = result["latencies"][name]
        times = "".join(f"{format_duration(t):>11}" for t in (seconds, latency, max(seconds - latency, 0)))
        bus = result["bytes"] * bus_factor(result["collective"], result["ranks"]) / seconds / 1e9
        uplink = f"{format_size(result['busiest_uplink'][name]):>16}" if racked else ""
        lines.append(f"{name:<17}{times}{bus:>12.3f}{uplink}")
    lines.append(_reason(result))
    if played := result.get("simulation"):
        taken = format_duration(played["seconds"])
        lines.append(f"Played message by message, {result['algorithm']} takes {taken}.")
    return "\n".join([*lines, f"Predicted with {result['basis']}."])


def _reason(result: _Prediction) -> str:
    (best, seconds), *others = result["candidates"].items()
    if best != result["algorithm"]:
        ratio = result["seconds"] / seconds
        return f"{result['algorithm']} was asked for: it takes {ratio:.3g} times as long as {best}."
    if not others:
        return f"{best} is the only algorithm for this collective."
    second, slower = others[0]
    if slower < 1.01 * seconds:
        return f"{best} is chosen; {second} is within 1% of it here."
    saved = result["latencies"][second] - result["latencies"][best]
    by_latency = saved > (slower - seconds) / 2
    cause = "waits for fewer messages in a row" if by_latency else "keeps its busiest link busy for less time"
    return f"{best} is chosen: it {cause} than {second}, which takes {slower / seconds:.3g} times as long."

"""`onemesh scaling`: what each decomposition of a grid costs, and how a stencil on it scales."""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path

from onemesh.cli.cluster_options import add_file_options, count, devices_of, read_files
from onemesh.cli.grid_options import add_grid_options, read_problem
from onemesh.cli.output_file import check_picture
from onemesh.collectives.schedules.group import MAX_RANKS
from onemesh.errors import InputError
from onemesh.science.stencil.decomposition.drawing import draw
from onemesh.science.stencil.decomposition.scaling import Cluster, Curve, Step, Study, study
from onemesh.topology.units import format_duration, format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_grid_options(parser, "16384x16384")
    add("--workers", type=count, metavar="N", help="default: all in the topology, or 64")
    add_file_options(parser)
    add("--devices-per-host", type=count, metavar="N", help="default: the host's GPUs or slots, or 1")
    add("--measure", nargs="?", const="cpu", choices=["cpu", "cuda"], help="time what this host can run")
    add("--plot", metavar="FILE", help="draw the curves, as PNG, SVG or PDF")
    add("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    topology, calibration = read_files(arguments)
    # Where hosts differ, each runs as many workers as the smallest.
    names = topology.hosts or [""]
    devices = arguments.devices_per_host or min(devices_of(topology, name) or 1 for name in names)
    cluster = Cluster(topology, devices, calibration.costs)
    workers = arguments.workers or len(topology.hosts) * devices or 64
    if workers > MAX_RANKS:
        raise InputError(f"{workers:,} workers are past the limit of {MAX_RANKS:,}")
    cluster.hosts(workers)
    if arguments.plot:
        check_picture(Path(arguments.plot))

    problem = read_problem(arguments, (16384, 16384))
    measure = None
    if arguments.measure:
        from onemesh.science.stencil.measuring import Stopwatch  # imports torch, which takes seconds

        measure = Stopwatch(problem, workers, arguments.measure)
        problem = replace(problem, rate=measure.rate())
    result = study(replace(problem, rate=arguments.rate or problem.rate), workers, cluster, measure)
    if arguments.plot:
        draw(result, arguments.plot)
    print(json.dumps(asdict(result)) if arguments.json else _describe(result, arguments.dtype))


def _describe(result: Study, dtype: str) -> str:
    problem = result.problem
    lines = [
        f"{_times(problem.shape)} in {dtype}, halo {problem.halo}, on {result.workers:,} worker(s) "
        f"at {problem.rate / 1e9:.3g} Gcell/s each",
        "",
        "One step; bytes and neighbours are those of the busiest worker, and times are simulated",
        f"{'kind':<7}{'pieces':>12}{'halo':>12}{'all halos':>12}{'neighbours':>12}{'compute':>11}"
        f"{'exchange':>11}{'ratio':>9}",
        *map(_step_row, result.decompositions),
        *_curve_rows("Strong", "Amdahl", result.strong),
        *_curve_rows("Weak", "Gustafson", result.weak),
    ]
    return "\n".join(lines)


def _step_row(step: Step) -> str:
    sizes = "".join(f"{format_size(size):>12}" for size in (step.halo_bytes, step.total_bytes))
    times = "".join(f"{format_duration(t):>11}" for t in (step.compute_seconds, step.communication_seconds))
    ratio = step.communication_over_compute
    return f"{step.kind:<7}{_times(step.counts):>12}{sizes}{step.neighbours:>12}{times}{ratio:>9.3g}"


def _curve_rows(kind: str, law: str, curve: Curve) -> list[str]:
    rows = ["", f"{kind} scaling"]
    rows.append(f"{'workers':>7}{'grid':>20}{'step':>11}{'speed-up':>10}{law:>11}{'efficiency':>12}")
    for point in curve.points:
        rows.append(
            f"{point.workers:>7}{_times(point.shape):>20}{format_duration(point.seconds):>11}"
            f"{point.speedup:>10.2f}{point.law:>11.2f}{point.efficiency:>12.0%}"
            f"  {'simulated' if point.simulated else 'measured'}"
        )
    limit, counts = curve.inefficient_from, [point.workers for point in curve.points]
    verdict = f"stays at 80% or more on these counts, up to {counts[-1]:,} workers"
    if limit:
        verdict = f"falls below 80% between {counts[counts.index(limit) - 1]:,} and {limit:,} workers"
    return [*rows, f"The fitted serial fraction is {curve.serial_fraction:.2g}. Efficiency {verdict}."]


def _times(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))

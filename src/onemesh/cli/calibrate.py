"""`onemesh calibrate`: fits the cost model, and saves it."""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from onemesh.cli.cluster_options import count
from onemesh.cli.output_file import check_output
from onemesh.collectives.calibration.file import Calibration
from onemesh.collectives.calibration.nccl_fit import fit_nccl
from onemesh.collectives.calibration.nccl_log import read_nccl_log
from onemesh.collectives.fitting import fit_costs
from onemesh.errors import InputError
from onemesh.topology.readers import read_topology, topology_files

Fitted = tuple[Calibration, dict[str, list[float]]]  # with each collective's modelled over measured times


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logs", nargs="*", metavar="NCCL_TESTS_LOG", help="with none, time this machine, or torchrun's ranks")
    add("-o", "--output", required=True, type=Path, metavar="FILE", help="the calibration to write")
    add("--workers", type=count, default=2, metavar="N", help="local workers to time (default: 2)")
    add("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    output: Path = arguments.output
    check_output(output, arguments.logs)
    fitted = _from_logs(arguments.logs) if arguments.logs else _from_workers(arguments.workers)
    if fitted is None:
        return
    calibration, ratios = fitted
    output.write_text(calibration.to_json())
    fits = {
        name: {"points": len(found), "median_error": median(abs(ratio - 1) for ratio in found)}
        for name, found in ratios.items()
    }
    if arguments.json:
        print(json.dumps({"output": str(output), "collectives": fits}))
        return
    for name, fit in fits.items():
        print(f"{name}: {fit['points']} points, median error of the model {fit['median_error']:.1%}")
    print(f"Wrote {output}. Give it to `onemesh predict --calibration`, or name it in ONEMESH_CALIBRATION.")


def _from_logs(logs: Sequence[str]) -> Fitted:
    fits = fit_nccl([sample for log in logs for sample in read_nccl_log(log)])
    ratios = {
        name: [min(fit.model(name, *point[:3]).values()) / point[3] for point in fit.points]
        for name, fit in fits.items()
    }
    return Calibration(nccl=fits), ratios


def _from_workers(workers: int) -> Fitted | None:
    if int(os.environ.get("WORLD_SIZE") or workers) < 2:
        raise InputError("a collective needs at least 2 workers to be timed")
    topology = read_topology(topology_files())
    from onemesh.comm.bench.sweeps import measure  # imports torch, which fitting to logs does not need

    os.environ.pop("ONEMESH_CALIBRATION", None)  # the fit must know which schedules ran
    if (samples := measure(workers)) is None:
        return None
    costs, modelled = fit_costs(samples, topology)
    ratios = [float(time / sample.seconds) for time, sample in zip(modelled, samples)]
    return Calibration(costs, samples), {"all_reduce": ratios}

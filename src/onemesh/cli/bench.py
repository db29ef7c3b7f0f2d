"""`onemesh bench`: times a collective on real workers, and prints nccl-tests' columns."""

import argparse
import json
import os
import sys
from typing import Any

from onemesh.collectives.cost.model import bus_factor
from onemesh.collectives.schedules.algorithms import COLLECTIVES, check_algorithm
from onemesh.errors import InputError, WorkerError
from onemesh.topology.detect import memory_bytes
from onemesh.topology.units import format_size, parse_size

_DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64")
_MOST_WORKERS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("collective", choices=list(COLLECTIVES), metavar="COLLECTIVE", help=", ".join(COLLECTIVES))
    add("--workers", type=int, help="local workers to start (2); under torchrun, its ranks")
    add("--sizes", default="8,1KiB,64KiB,1MiB,16MiB", help="bytes of the whole buffer (%(default)s)")
    add("--algorithm", metavar="NAME", help="force this one, rather than the cheapest")
    add("--dtype", choices=list(_DTYPES), default="float32")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--json", action="store_true", help="print JSON: seconds, and GB/s")


def run(arguments: argparse.Namespace) -> None:
    workers, sizes = _checked(arguments)

    import torch

    from onemesh.comm.bench.ranks import is_launched
    from onemesh.comm.bench.sweeps import sweep

    if is_launched() and arguments.workers not in (None, started := int(os.environ["WORLD_SIZE"])):
        raise InputError(f"--workers is {workers}, but the launcher started {started} ranks.")
    dtype = getattr(torch, arguments.dtype)
    result = sweep(arguments.collective, sizes, workers, arguments.algorithm, dtype, arguments.device)
    if result is None:
        return
    ranks = len(result.hosts)
    rows: list[dict[str, Any]] = []
    for algorithm, (nbytes, seconds, wrong) in result.rows:
        algbw = nbytes / seconds / 1e9
        busbw = algbw * bus_factor(arguments.collective, ranks)
        utilisation = result.peak and busbw * 1e9 / result.peak
        row = {"bytes": nbytes, "count": nbytes // dtype.itemsize, "algorithm": algorithm, "seconds": seconds}
        rows.append({**row, "algbw": algbw, "busbw": busbw, "wrong": wrong, "utilisation": utilisation})
    summary = {
        "collective": arguments.collective,
        "workers": ranks,
        "hosts": len(set(result.hosts)),
        "device": arguments.device,
        "dtype": arguments.dtype,
        "peak": result.peak and result.peak / 1e9,
        "rows": rows,
    }
    print(json.dumps(summary, indent=2) if arguments.json else _table(summary))
    if wrong := sum(row["wrong"] for row in rows):
        raise WorkerError(f"{wrong} elements were wrong.")


def _checked(arguments: argparse.Namespace) -> tuple[int, list[int]]:
    workers = 2 if arguments.workers is None else arguments.workers
    if not 1 <= workers <= _MOST_WORKERS:
        raise InputError(f"--workers is {workers}: give 1 to {_MOST_WORKERS}.")
    try:
        sizes = [parse_size(text) for text in arguments.sizes.split(",")]
    except ValueError as error:
        raise InputError(f"--sizes: {error}") from None
    memory = memory_bytes()
    # Each worker holds an input, an output, and what that should be.
    if arguments.device == "cpu" and 3 * workers * max(sizes) > memory:
        raise InputError(
            f"--sizes: {format_size(max(sizes))} on {workers} workers needs more than "
            f"this host's {format_size(memory)} of memory."
        )
    known = COLLECTIVES[arguments.collective]
    if arguments.algorithm is not None and check_algorithm(arguments.algorithm) not in known:
        print(f"{arguments.collective} has no {arguments.algorithm}, so the cheapest runs.", file=sys.stderr)
    return workers, sizes


def _table(summary: dict[str, Any]) -> str:
    name, rows = summary["collective"], summary["rows"]
    op = "sum" if "reduce" in name else "none"
    root = 0 if name in ("broadcast", "reduce", "gather", "scatter") else -1
    line = "{:1}{:>11} {:>11} {:>9} {:>6} {:>5} {:>10} {:>7} {:>7} {:>7} {:>6}  {}".format
    peak = f"; the slowest link carries {summary['peak']:.3g} GB/s" if summary["peak"] else ""
    lines = [
        f"# {name}, {summary['workers']} {summary['device']} workers on {summary['hosts']} host(s){peak}",
        line("#", *"size count type redop root time algbw busbw #wrong link algorithm".split()),  # noqa: SIM905
        line("#", "(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", "(use)", "").rstrip(),
    ]
    for row in rows:
        use = "-" if row["utilisation"] is None else f"{row['utilisation']:.0%}"
        figures = (f"{value:.2f}" for value in (row["seconds"] * 1e6, row["algbw"], row["busbw"]))
        call = (row["bytes"], row["count"], summary["dtype"], op, root)
        lines.append(line("", *call, *figures, row["wrong"], use, row["algorithm"]))
    return "\n".join([*lines, f"# Avg bus bandwidth : {sum(row['busbw'] for row in rows) / len(rows):.3f}"])

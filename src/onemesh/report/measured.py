"""Reads measured times for the report, from the JSON that `onemesh bench` prints."""

import json
import os

from onemesh.collectives.calibration.sample import Sample
from onemesh.collectives.schedules.algorithms import COLLECTIVES
from onemesh.collectives.schedules.group import MAX_RANKS
from onemesh.errors import InputError
from onemesh.text_files import at, read_lines


def read_bench(path: str | os.PathLike[str]) -> list[Sample]:
    """The rows of `onemesh bench --json`. It counts hosts but does not name them."""
    with at(os.fspath(path)):
        text = "\n".join(read_lines(path))
        try:
            data = json.loads(text)
            collective, ranks, hosts = data["collective"], data["workers"], data["hosts"]
            rows = [(str(row["algorithm"]), int(row["bytes"]), float(row["seconds"])) for row in data["rows"]]
            if collective in COLLECTIVES and 1 <= hosts <= ranks <= MAX_RANKS:
                names = tuple(f"host{rank * hosts // ranks + 1}" for rank in range(ranks))
                return [Sample(collective, name, names, n, s) for name, n, s in rows if n > 0 and 0 < s < 1e9]
        except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
            pass
        raise InputError(
            "this is not what `onemesh bench --json` prints; NCCL's logs go to `onemesh calibrate`"
        )

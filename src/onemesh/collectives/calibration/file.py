"""What `onemesh calibrate` found, and the file that holds it."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from onemesh.collectives.calibration.nccl_fit import NcclFit, Point
from onemesh.collectives.calibration.sample import Sample
from onemesh.collectives.cost.nccl_model import NCCL_COLLECTIVES, PRIORS
from onemesh.collectives.cost.network import Costs
from onemesh.collectives.schedules.algorithms import COLLECTIVES
from onemesh.errors import InputError
from onemesh.text_files import at, read_lines

VERSION = 1


@dataclass(frozen=True)
class Calibration:
    """`costs` price our schedules, and were fitted to `samples`. `nccl` prices NCCL's, by collective."""

    costs: Costs | None = None
    samples: Sequence[Sample] = ()
    nccl: Mapping[str, NcclFit] = field(default_factory=dict)

    def nccl_fit(self, collective: str) -> NcclFit:
        """A collective that no log had takes the hardware's parameters from one that was measured."""
        if collective in self.nccl:
            return self.nccl[collective]
        return NcclFit(self.nccl[next(name for name in NCCL_COLLECTIVES if name in self.nccl)].parameters)

    def largest_run(self) -> tuple[int, int] | None:
        """The hosts and ranks of the largest group that was measured."""
        runs = [(len(set(sample.hosts)), len(sample.hosts)) for sample in self.samples]
        return max(runs + [point[:2] for fit in self.nccl.values() for point in fit.points], default=None)

    def to_json(self) -> str:
        return json.dumps({"onemesh_calibration": VERSION, **asdict(self)}, indent=1) + "\n"


def calibration_file() -> str | None:
    return os.environ.get("ONEMESH_CALIBRATION") or None


def load_calibration(path: str | os.PathLike[str]) -> Calibration:
    with at(os.fspath(path)):
        try:
            data = json.loads("\n".join(read_lines(path)))
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno}: bad JSON: did `onemesh calibrate` write this?") from None
        except RecursionError:
            data = None
        if not isinstance(data, dict) or "onemesh_calibration" not in data:
            raise InputError("this is not a calibration: make one with `onemesh calibrate`")
        if (version := data["onemesh_calibration"]) != VERSION:
            raise InputError(f"version {version!r:.20} is not {VERSION}: upgrade onemesh, or calibrate again")
        try:
            return _parse(data)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = error if isinstance(error, InputError) else f"an entry is missing or misshapen ({error})"
            raise InputError(f"{cause}: calibrate again") from None


def _parse(data: dict[str, Any]) -> Calibration:
    costs = data.get("costs") and Costs(**_numbers(data["costs"], [f.name for f in fields(Costs)]))
    samples = [_sample(entry) for entry in data.get("samples", ())]
    nccl = {}
    for collective, fit in data.get("nccl", {}).items():
        if collective not in NCCL_COLLECTIVES:
            raise InputError(f"{collective!r:.40} is not a collective")
        points: list[Point] = [_positive(point, 0, 1, 2, 3) for point in fit["points"]]
        if not all(type(hosts) is type(ranks) is int and hosts <= ranks for hosts, ranks, _, _ in points):
            raise InputError(f"a point of {collective} does not begin with its hosts and ranks")
        nccl[collective] = NcclFit(dict(zip(PRIORS, _positive(fit["parameters"], *PRIORS))), points)
    return Calibration(costs or None, samples, nccl)


def _sample(entry: dict[str, Any]) -> Sample:
    collective, algorithm, hosts = entry["collective"], entry["algorithm"], tuple(entry["hosts"])
    racks = tuple(entry.get("racks", ()))
    if algorithm not in (None, *COLLECTIVES[collective]):
        raise InputError(f"{algorithm!r:.40} is not an algorithm of {collective}")
    if not hosts or not all(isinstance(name, str) for name in (*hosts, *filter(None, racks))):
        raise InputError("a sample does not name its hosts")
    nbytes, seconds = _positive(entry, "nbytes", "seconds")
    return Sample(collective, algorithm, hosts, nbytes, seconds, racks)


def _numbers(values: dict[str, object], known: Collection[str]) -> dict[str, float]:
    if unknown := values.keys() - set(known):
        raise InputError(f"{min(unknown)!r:.40} is not a cost")
    names = [name for name, value in values.items() if value is not None]
    return dict(zip(names, _positive(values, *names)))


def _positive(values: Any, *keys: str | int) -> Any:
    for key in keys:
        if not isinstance(values[key], int | float) or not 1e-30 < values[key] < 1e30:
            raise InputError(f"{key!r} is {values[key]!r:.20}, not a positive number")
    return tuple(values[key] for key in keys)

"""The measurements behind `onemesh bench`, and `onemesh calibrate` without logs."""

from dataclasses import dataclass
from functools import partial

import torch

from onemesh import devices
from onemesh.collectives.calibration.sample import Sample
from onemesh.comm.bench.ranks import run_on_ranks
from onemesh.comm.bench.timing import Timing, peak_rate, time_collective
from onemesh.comm.endpoint import Endpoint

_CALIBRATION_SIZES = tuple(8 << shift for shift in range(0, 22, 3))  # 8 B to 16 MiB
_SLOW_SECONDS = 0.25  # a larger size would only take longer to say the same


@dataclass(frozen=True)
class Sweep:
    hosts: tuple[str, ...]  # by rank
    peak: float | None  # bytes a second of the slowest link; None on one rank
    rows: list[tuple[str, Timing]]  # each with the algorithm that ran


def sweep(
    collective: str,
    sizes: list[int],
    workers: int,
    algorithm: str | None,
    dtype: torch.dtype,
    device_type: str,
) -> Sweep | None:
    """None on a launcher's ranks other than 0."""
    return run_on_ranks(partial(_sweep, collective, sizes, algorithm, dtype), workers, device_type)


def measure(workers: int, device_type: str = "cpu") -> list[Sample] | None:
    """Samples to fit the cost model to, from local workers or from the launcher's ranks (None but on 0)."""
    return run_on_ranks(_samples, workers, device_type)


def _sweep(
    collective: str,
    sizes: list[int],
    algorithm: str | None,
    dtype: torch.dtype,
    endpoint: Endpoint,
    size: int,
    device: torch.device,
) -> Sweep:
    comm, side = endpoint.group(tuple(range(size)), device), endpoint.group(tuple(range(size)), tag="side")
    comm.algorithm, side.algorithm = algorithm or comm.algorithm, None
    planner, rows = endpoint.transports()[0].planner, []
    for nbytes in sizes:
        timing = time_collective(comm, side, collective, nbytes, dtype, 0.2)
        if not devices.get(device).is_host and comm.algorithm is None:
            rows.append(("nccl", timing))
        else:
            rows.append((planner.schedule(collective, timing.nbytes, 0, comm.algorithm).algorithm, timing))
    peak = peak_rate(comm, side, planner.ring(), max(sizes), 0.1) if size > 1 else None
    return Sweep(planner.hosts, peak, rows)


def _samples(endpoint: Endpoint, size: int, device: torch.device) -> list[Sample]:
    comm, side = endpoint.group(tuple(range(size)), device), endpoint.group(tuple(range(size)), tag="side")
    side.algorithm = None
    planner, samples = endpoint.transports()[0].planner, []
    hosts = planner.hosts
    for algorithm in ("ring", "tree", "direct" if len(set(hosts)) == 1 else "hierarchical"):
        comm.algorithm = algorithm
        for nbytes in _CALIBRATION_SIZES:
            timing = time_collective(comm, side, "all_reduce", nbytes, torch.float32, 0.05)
            if timing.wrong:
                raise RuntimeError(f"{algorithm} gave {timing.wrong} wrong elements at {nbytes} bytes")
            ran = planner.schedule("all_reduce", nbytes, 0, algorithm).algorithm
            samples.append(Sample("all_reduce", ran, hosts, timing.nbytes, timing.seconds, planner.racks))
            if timing.seconds > _SLOW_SECONDS:
                break
    return samples

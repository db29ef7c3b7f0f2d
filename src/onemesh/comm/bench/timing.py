"""Times one collective on a group, and counts wrong results, as nccl-tests does."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from onemesh import devices
from onemesh.collectives.schedules.schedule import BLOCKED
from onemesh.comm.communicator import Communicator
from onemesh.comm.transports.cpu import CPU

_PERIOD = 61  # a prime, so that a misplaced chunk shows


class Timing(NamedTuple):
    nbytes: int  # of the whole buffer, rounded down to whole elements and equal parts
    seconds: float
    wrong: int


def median_seconds(
    call: Callable[[], object], side: Communicator, device: torch.device, budget: float
) -> float:
    """One call's time on the slowest rank: the median of batches that take about `budget` seconds in all."""

    def batch(calls: int) -> float:
        side.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        devices.get(device).synchronize()
        seconds = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64, device=CPU)
        side.all_reduce(seconds, "max")  # so that all ranks also decide alike
        return seconds.item()

    calls, seconds = 1, batch(1)
    while seconds * calls < budget / 100:
        calls *= 4
        seconds = batch(calls)
    batches = max(3, min(25, int(budget / (seconds * calls))))
    return statistics.median(batch(calls) for _ in range(batches))


def time_collective(
    comm: Communicator, side: Communicator, collective: str, nbytes: int, dtype: torch.dtype, budget: float
) -> Timing:
    """`side` is a CPU group of the same ranks. Reductions are sums, and the root is rank 0."""
    count = nbytes // dtype.itemsize
    count = count // comm.size * comm.size if collective in BLOCKED else count
    call, output, expected = _case(comm, collective, count, dtype)
    call()
    wrong = torch.tensor(0 if expected is None else int((output != expected).sum()), device=CPU)
    side.all_reduce(wrong)
    del expected
    return Timing(count * dtype.itemsize, median_seconds(call, side, comm.device, budget), int(wrong))


def peak_rate(comm: Communicator, side: Communicator, order: list[int], largest: int, budget: float) -> float:
    """Bytes a second of the slowest link round the ring `order`, with all of them busy."""
    place, rates = order.index(comm.rank), []
    for nbytes in sorted({min(size, max(largest, 1 << 20)) for size in (1 << 20, 1 << 24)}):
        out, into = (torch.ones(nbytes, dtype=torch.uint8, device=comm.device) for _ in range(2))
        shift = partial(comm.exchange, [(order[(place + 1) % comm.size], out)], [(order[place - 1], into)])
        rates.append(nbytes / median_seconds(shift, side, comm.device, budget))
    return max(rates)


def _case(
    comm: Communicator, collective: str, count: int, dtype: torch.dtype
) -> tuple[Callable[[], object], Tensor, Tensor | None]:
    rank, size, share = comm.rank, comm.size, count // comm.size

    def period(of: int) -> Tensor:
        return (torch.arange(_PERIOD, device=comm.device) * (of % 7 + 1) + of) % _PERIOD

    def tiled(values: Tensor, start: int = 0, length: int = count) -> Tensor:
        return values.to(dtype).roll(-start).repeat(length // _PERIOD + 1)[:length]

    own, total = tiled(period(rank)), torch.stack([period(r) for r in range(size)]).sum(0)
    if collective == "all_reduce":
        return partial(comm.all_reduce, own), own, tiled(total)
    if collective == "reduce":
        return partial(comm.reduce, own), own, tiled(total) if rank == 0 else None
    if collective == "broadcast":
        return partial(comm.broadcast, own), own, tiled(period(0))
    if collective in ("reduce_scatter", "scatter"):
        part, source = torch.zeros_like(own[:share]), total if collective == "reduce_scatter" else period(0)
        return partial(getattr(comm, collective), part, own), part, tiled(source, rank * share, share)
    whole = torch.zeros_like(own)
    start = rank * share if collective == "all_to_all" else 0
    expected = torch.cat([tiled(period(r), start, share) for r in range(size)])
    if collective == "all_to_all":
        return partial(comm.all_to_all, whole.tensor_split(size), own.tensor_split(size)), whole, expected
    receives = collective == "all_gather" or rank == 0
    return partial(getattr(comm, collective), whole, own[:share]), whole, expected if receives else None

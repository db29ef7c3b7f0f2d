"""Runs a benchmark's function on every rank: those of a launcher such as torchrun, or new local processes."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from onemesh import devices
from onemesh.comm.backend.rendezvous import meet
from onemesh.comm.backend.watchdog import Watchdog
from onemesh.comm.endpoint import Endpoint
from onemesh.comm.failure import CommError
from onemesh.comm.settings import complete
from onemesh.errors import InputError, WorkerError, WorkerLost

Result = TypeVar("Result")
Job = Callable[[Endpoint, int, torch.device], Result]  # gets the number of ranks too


def is_launched() -> bool:
    """Whether torchrun, or a launcher like it, started this process as one of several."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def run_on_ranks(job: Job[Result], workers: int, device_type: str = "cpu") -> Result | None:
    """Rank 0's result. The ranks are the launcher's, of which the others get None; or else new local ones."""
    complete()  # a bad setting is reported once, before anything starts
    if not devices.get(device_type).count():
        raise InputError(f"the device {device_type!r} was asked for, but torch sees no GPU.")
    return _run_launched(job, device_type) if is_launched() else _run_local(job, workers, device_type)


def _device(device_type: str, local_rank: int) -> torch.device:
    torch.set_num_threads(1)
    return devices.get(torch.device(device_type, local_rank % devices.get(device_type).count())).select()


def _run_launched(job: Job[Result], device_type: str) -> Result | None:
    store, rank, size = next(dist.rendezvous("env://"))
    try:
        endpoint = meet(dist.PrefixStore("bench", store), rank, tuple(range(size)))
    except CommError as error:
        raise WorkerError(str(error)) from error
    watchdog = Watchdog(endpoint)
    try:
        result = job(endpoint, size, _device(device_type, int(os.environ.get("LOCAL_RANK", 0))))
        endpoint.group(tuple(range(size))).barrier()
    except CommError as error:
        raise WorkerError(str(error)) from error
    finally:
        watchdog.stop()
        endpoint.close(grace=5)
    return result if rank == 0 else None


def _work(job: Job[object], rank: int, size: int, device_type: str, pipe: Connection) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) >= size:  # or the kernel may leave two ranks on one core for much of a short run
        os.sched_setaffinity(0, cores[rank * len(cores) // size : (rank + 1) * len(cores) // size])
    try:
        endpoint = Endpoint(rank)
        pipe.send((None, endpoint.address))
        endpoint.add_peers(pipe.recv())
        pipe.send((None, job(endpoint, size, _device(device_type, rank))))
        pipe.recv()  # stay, as others may still need this process
    except Exception as error:
        pipe.send((f"{type(error).__name__}: {error}", None))
    except KeyboardInterrupt:
        pass


def _run_local(job: Job[Result], size: int, device_type: str) -> Result:
    # A fork starts at once, but is safe only before there are threads or a GPU context.
    fresh = threading.active_count() == 1 and devices.get(device_type).is_host
    context = multiprocessing.get_context("fork") if fresh else multiprocessing.get_context("spawn")
    pipes: list[Connection] = []
    processes = []
    try:
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(job, rank, size, device_type, theirs), daemon=True)
            process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)
        addresses = _replies(pipes)
        for pipe in pipes:
            pipe.send(addresses)
        return _replies(pipes)[0]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _replies(pipes: list[Connection]) -> dict[int, Any]:
    replies: dict[int, Any] = {}
    while len(replies) < len(pipes):
        for pipe in wait(pipes):
            rank = pipes.index(pipe)  # type: ignore[arg-type]
            try:
                error, replies[rank] = pipes[rank].recv()
            except (EOFError, ConnectionError):
                raise WorkerLost(f"worker {rank} ended unexpectedly.", rank) from None
            if error is not None:
                raise WorkerError(f"worker {rank} failed: {error.splitlines()[0]}")
    return replies

"""This process's one pool of workers, and the public functions on it: `init`, `init_device_mesh`, `shutdown`."""

import atexit
import contextlib
import ctypes
import math
import numbers
import operator
import os
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from onemesh.comm.settings import complete
from onemesh.errors import WorkerError, WorkerLost
from onemesh.layout.mesh import DeviceMesh
from onemesh.runtime.controller.failures import Failures
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.launchers.launcher import Launcher
from onemesh.runtime.launchers.local import LocalLauncher

_File = str | os.PathLike[str]
_DEFAULT_TIMEOUT = 30.0
_LEAST_JOIN_TIMEOUT = 20.0
_LAST_WAIT = 2.0  # for work whose results nobody wants, but whose failures the user does
_pool: Pool | None = None
# While the planner runs a step, its thread has a pool without workers.
stand_in: ContextVar[Pool | None] = ContextVar("stand_in", default=None)


def current_pool() -> Pool:
    global _pool
    if (pool := stand_in.get()) is not None:
        return pool
    if _pool is None:
        settings = complete()  # first, since it may raise
        _pool = Pool(LocalLauncher(), _DEFAULT_TIMEOUT, settings)
    return _pool


def init(
    *,
    ray: str | None = None,
    listen: str | None = None,
    num_workers: int | None = None,
    topology: _File | Sequence[_File] | None = None,
    timeout: float = _DEFAULT_TIMEOUT,
    join_timeout: float | None = None,
    cpus_per_worker: int | None = None,
) -> None:
    """Optional: say where the workers are to run. Without it they run on this host.

    `ray` is a Ray cluster's address, or "auto"; each worker reserves `cpus_per_worker` there. `listen` is
    the "host:port" at which `num_workers` join with `onemesh worker`. `topology` is a file, or a list of them.
    `timeout` is the seconds without a heartbeat after which a worker counts as lost, and `join_timeout` the
    seconds to wait for the next worker to join: by default twice `timeout`, and at least 20.
    """
    global _pool
    if not isinstance(timeout, numbers.Real) or not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    join_timeout = max(_LEAST_JOIN_TIMEOUT, 2 * timeout) if join_timeout is None else join_timeout
    if not isinstance(join_timeout, numbers.Real) or not join_timeout > 0:
        raise ValueError(f"join_timeout must be a positive number of seconds, not {join_timeout!r}.")
    for name, count in (("num_workers", num_workers), ("cpus_per_worker", cpus_per_worker)):
        if count is not None and not (isinstance(count, numbers.Integral) and count > 0):
            raise ValueError(f"{name} must be an integer of at least 1, not {count!r}.")
    if ray is not None and listen is not None:
        raise ValueError("Give ray= or listen=, not both: workers are started either by Ray or by you.")
    if ray is not None and not isinstance(ray, str):
        raise ValueError(f'ray must be an address, such as "head:6379", or "auto", not {ray!r}.')
    if listen is not None and num_workers is None:
        raise ValueError("listen= needs num_workers=, the number of workers to wait for.")
    if cpus_per_worker is not None and ray is None:
        raise ValueError("cpus_per_worker is what Ray reserves, so it needs ray=.")
    if _pool is not None and _pool.links:
        raise RuntimeError("Workers are already running: call om.init first, or after om.shutdown().")
    from onemesh.topology.readers import read_topology

    settings = complete(None if topology is None else read_topology(topology))
    shutdown()
    _pool = Pool(_launcher(ray, listen, cpus_per_worker, timeout, join_timeout), float(timeout), settings)
    try:
        _pool.grow(num_workers or 0)
    except BaseException:
        _end(waits=False)
        raise


def _launcher(
    ray: str | None, listen: str | None, cpus: int | None, timeout: float, join_timeout: float
) -> Launcher:
    if ray is not None:
        from onemesh.runtime.launchers.ray import RayLauncher

        return RayLauncher(ray, cpus, float(timeout), join_timeout)
    if listen is not None:
        from onemesh.runtime.launchers.control_port import ControlPort, JoinLauncher
        from onemesh.runtime.protocol.joining import parse_address, token

        return JoinLauncher(ControlPort(*parse_address(listen), token(), float(timeout)), join_timeout)
    return LocalLauncher()


def init_device_mesh(
    device_type: str, mesh_shape: Sequence[int], mesh_dim_names: Sequence[str] | None = None
) -> DeviceMesh:
    """A mesh of the first workers, which are started as needed. The last dimension gets the fastest links."""
    try:
        shape = tuple(map(operator.index, mesh_shape))
    except TypeError:
        message = f"mesh_shape must be a tuple of integers, such as (4,), not {mesh_shape!r}."
        raise TypeError(message) from None
    if not shape or min(shape) < 1:
        raise ValueError(f"mesh_shape must have one or more sizes of at least 1, not {shape}.")
    count = math.prod(shape)
    DeviceMesh(device_type, np.zeros([1] * len(shape), int), mesh_dim_names)  # Refuse before starting any.
    current_pool().for_gpus = device_type != "cpu"
    mesh = DeviceMesh(device_type, np.reshape(current_pool().first(count), shape), mesh_dim_names)
    current_pool().attach(mesh)
    return mesh


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    host: str
    pid: int
    device: str
    memory_bytes: int
    rack: str | None = None


def workers() -> list[WorkerInfo]:
    """The live workers, by id. `memory_bytes` counts their tensors' storage once all work so far is done."""
    while (pool := _pool) is not None:
        with contextlib.suppress(WorkerLost):  # Then there is one fewer to ask.
            alive = pool.alive
            return [_describe(pool, *answer) for answer in zip(alive, pool.ask(alive, "memory").result())]
    return []


def _describe(pool: Pool, worker: int, memory: int) -> WorkerInfo:
    link, (*switches, host) = pool.links[worker], pool.path(worker)
    rack = switches[-1] if switches else None
    return WorkerInfo(worker, host, link.hello.result().pid, link.device, memory, rack)


def synchronize() -> None:
    """Wait for all work. Raises `WorkerError` for all failed ops that no read has reported yet."""
    if _pool is not None:
        try:
            _pool.synchronize()
        except WorkerError:
            Failures.ever_read = True
            raise


def shutdown() -> None:
    """End the workers. Their tensors go with them; a new mesh can be made afterwards."""
    _end(waits=True)


@atexit.register
def _at_exit() -> None:
    """A script that has handled none of its failures ends as it would have with plain PyTorch."""
    handled = Failures.ever_read
    if _end(waits=not hasattr(sys, "last_value")) and not (handled or hasattr(sys, "last_value")):
        # Python's own handlers can set no status. The C library's come after them all.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], 1, None)


def _end(waits: bool) -> bool:
    """Says whether it has printed failures that nobody had read."""
    global _pool
    pool = _pool
    try:
        while pool is not None and pool.in_background:
            with contextlib.suppress(Exception):  # It has been reported.
                pool.in_background.pop().result()
        if pool is not None and pool.links:
            pool.synchronize(_LAST_WAIT if waits else 0)
    except WorkerLost:
        pass
    except WorkerError as error:
        print(f"onemesh: nothing has read the result of an op that failed.\n{error}", file=sys.stderr)
        return True
    finally:
        _pool = None
        if pool is not None:
            pool.close()
    return False


def _disown() -> None:
    """A forked child, such as a data loader's, has none of the pool's threads and must not use its sockets."""
    global _pool
    pool, _pool = _pool, None
    if pool is not None:
        pool.disown()


os.register_at_fork(after_in_child=_disown)

"""The one pool of this process, and the functions that users call on it."""

import atexit
import math
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onemesh.controller.local import LocalLauncher
from onemesh.controller.pool import Pool
from onemesh.layout.mesh import DeviceMesh

_DEFAULT_TIMEOUT = 30.0
_pool: Pool | None = None


def current_pool() -> Pool:
    global _pool
    if _pool is None:
        _pool = Pool(LocalLauncher(), _DEFAULT_TIMEOUT)
    return _pool


def init(*, timeout: float = _DEFAULT_TIMEOUT) -> None:
    """Optional. `timeout` is the seconds without a heartbeat after which a worker counts as lost."""
    global _pool
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if _pool is not None:
        raise RuntimeError("Workers are already running: call om.init first, or after om.shutdown().")
    _pool = Pool(LocalLauncher(), timeout)


def init_device_mesh(
    device_type: str, mesh_shape: Sequence[int], mesh_dim_names: Sequence[str] | None = None
) -> DeviceMesh:
    """A mesh of the first workers, which are started as needed. The last dimension gets the fastest links."""
    try:
        shape = tuple(map(operator.index, mesh_shape))
    except TypeError:
        raise TypeError(
            f"mesh_shape must be a tuple of integers, such as (4,), not {mesh_shape!r}."
        ) from None
    if not shape or min(shape) < 1:
        raise ValueError(f"mesh_shape must have one or more sizes of at least 1, not {shape}.")
    count = math.prod(shape)
    lost = _pool.lost if _pool else {}
    ids = np.setdiff1d(np.arange(count + len(lost)), list(lost))[:count]
    mesh = DeviceMesh(device_type, ids.reshape(shape), mesh_dim_names)
    current_pool().attach(mesh)
    return mesh


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    host: str
    pid: int
    device: str
    memory_bytes: int


def workers() -> list[WorkerInfo]:
    """The live workers, by id. `memory_bytes` counts their tensors' storage once all work so far is done."""
    if _pool is None:
        return []
    links = [_pool.links[worker] for worker in _pool.alive]
    memory = _pool.ask([link.id for link in links], "memory").result()
    return [
        WorkerInfo(link.id, link.hello.result().host, link.hello.result().pid, link.device, size)
        for link, size in zip(links, memory)
    ]


def synchronize() -> None:
    """Wait for all work. Raises `WorkerError` for a failed op that no read has reported yet."""
    if _pool is not None:
        _pool.synchronize()


@atexit.register
def shutdown() -> None:
    """End the workers. Their tensors go with them; a new mesh can be made afterwards."""
    global _pool
    pool, _pool = _pool, None
    if pool is not None:
        pool.close()


def _disown() -> None:
    """A forked child, such as a data loader's, has none of the pool's threads and must not use its sockets."""
    global _pool
    pool, _pool = _pool, None
    if pool is not None:
        pool.closed = True
        pool.plans.clear()
        pool.launcher.disown()


os.register_at_fork(after_in_child=_disown)

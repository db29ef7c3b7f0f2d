"""A snapshot is a move: each piece of a state is copied on its own worker, and from there to a distant one.

Both copies lie in the hosts' memory, also those of a GPU's pieces.
"""

import copy
import functools
from collections.abc import Collection, Mapping

import numpy as np

from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.succession import keepers
from onemesh.parallel.recovery.objects import Remembered
from onemesh.runtime.controller.pool import Pool
from onemesh.tensors import rescue
from onemesh.tensors.storage import Storage, fully_reduced, lock
from onemesh.tensors.transfers import move_all
from onemesh.tensors.unset import Unset
from onemesh.tensors.values import Spec, Value


class Snapshot:
    """Until it is `copied`, the tensors themselves are all that it has."""

    def __init__(self, pool: Pool, state: object) -> None:
        self._pool, self.objects = pool, Remembered(state)
        storages = dict.fromkeys(node.storage for _, node in self.objects.tensors)
        self.storages = [s for s in storages if type(s) is Storage and type(s.value) is not Unset]
        self._copies = [[rescue.whole_copy(storage, pool.lost) or storage.value] for storage in self.storages]
        self._specs = [storage.value.spec for storage in self.storages]

    @property
    def meshes(self) -> list[DeviceMesh]:
        return list(dict.fromkeys(spec.layout.mesh for spec in self._specs))

    def copied(self) -> "Snapshot":
        """One that holds when the tensors change. Its copies are under way."""
        result = copy.copy(self)
        with lock:
            values = [fully_reduced(storage) for storage in self.storages]
            result._specs = [value.spec for value in values]
            result._copies = self._doubled(move_all(values, [_on_hosts(v.spec.layout) for v in values]))
        return result

    def is_sound(self) -> bool:
        """Waits for the copies."""
        return not rescue.failed(self._pool, (x for copies in self._copies for x in copies))

    def is_whole(self) -> bool:
        """Whether the live workers have every piece. Copies that have failed are dropped."""
        pool = self._pool
        failed = rescue.failed(pool, (x for copies in self._copies for x in copies))
        self._copies = [[x for x in copies if x.handle not in failed] for copies in self._copies]
        return all(copies and rescue.holders(copies, pool.lost) is not None for copies in self._copies)

    def restore(self) -> None:
        """Onto the meshes that are present. It may be cut short by another loss, and then be called again."""
        pool, specs = self._pool, [rescue.carried(spec, spec.layout.present()) for spec in self._specs]
        near = rescue.rebuilt(pool, self._copies, [_unmarked_on_hosts(spec) for spec in specs])
        copies = self._doubled(near)
        pool.synchronize()
        self._copies, self._specs = copies, specs
        with lock:
            for storage, spec, value in zip(
                self.storages, specs, move_all(near, [spec.layout for spec in specs])
            ):
                value.spec = spec
                rescue.settle(storage, value)

    def _doubled(self, near: list[Value]) -> list[list[Value]]:
        keeper = _keepers(self._pool, {worker for value in near for worker in value.spec.layout.mesh.workers})
        shifted = functools.cache(lambda mesh: _renamed(mesh, keeper))
        far = move_all(near, [value.spec.layout.on(shifted(value.spec.layout.mesh)) for value in near])
        return [list(pair) for pair in zip(near, far)]


def _keepers(pool: Pool, workers: Collection[int]) -> Mapping[int, int]:
    """Workers outside the state help where those inside it are all on one host, or are only one."""
    if len(workers) == len(pool.alive) == 1:
        pool.spares(1)
    elsewhere = len({*map(pool.host, workers)}) < min(len({*map(pool.host, pool.alive)}), 2)
    ring = {*workers, *pool.alive} if elsewhere or len(workers) == 1 else workers
    return keepers({worker: pool.path(worker) for worker in ring})


def _renamed(mesh: DeviceMesh, names: Mapping[int, int]) -> DeviceMesh:
    return DeviceMesh("cpu", np.reshape([names.get(w, w) for w in mesh.workers], mesh.shape))


@functools.lru_cache(maxsize=1024)
def _on_hosts(layout: Layout) -> Layout:
    return layout.on(_renamed(layout.mesh, {}))


def _unmarked_on_hosts(spec: Spec) -> Spec:
    return rescue.carried(spec.unmarked(), _on_hosts(spec.layout))

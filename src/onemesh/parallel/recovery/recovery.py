"""`om.Recovery`: takes snapshots as a loop goes round, and after a loss goes back to the last on the workers left."""

import contextlib
import gc
import os
import time
import warnings
from collections.abc import MutableMapping
from pathlib import Path
from types import TracebackType

import torch
from torch import nn

from onemesh.checkpoint import index, trees
from onemesh.checkpoint.loading import load
from onemesh.errors import WorkerError, WorkerLost
from onemesh.layout.mesh import DeviceMesh, present, successors
from onemesh.layout.succession import successors_of
from onemesh.nested import leaves
from onemesh.parallel.recovery.snapshots import Snapshot
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.controller.pool import Pool
from onemesh.tensors import rescue
from onemesh.tensors.storage import Storage, lock
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.unset import Unset
from onemesh.tensors.values import Value


class Recovery:
    """Each `with` block is a pass of a loop. If a worker is lost in one, `state` is put back to the last snapshot.

    `state` is as for `om.save`. A snapshot is taken at the first pass, and then at one in `every`. If all copies of
    some piece are gone, `state` is loaded from the folder `checkpoint`, which the loop must keep with `om.save`.
    """

    def __init__(
        self, state: object, every: int = 10, checkpoint: str | os.PathLike[str] | None = None
    ) -> None:
        if not (isinstance(state, MutableMapping) or trees.is_stateful(state)):
            raise TypeError(
                f"Recovery takes a dict of modules, optimizers, tensors and plain values, not {type(state).__name__}."
            )
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"every must be an integer of at least 1, not {every!r}.")
        self._state, self._every = state, every
        self._checkpoint = None if checkpoint is None else Path(checkpoint).expanduser().absolute()
        self._pool: Pool | None = None
        self._snapshots: list[tuple[Snapshot, int]] = []  # with their passes. The second may be under way.
        self._passes = 0
        self._handled: set[int] = set()  # the lost workers
        self._unsaved: list[tuple[Tensor, torch.Tensor]] = []  # what a checkpoint lacks, with its values

    def __enter__(self) -> "Recovery":
        if (pool := current_pool()) is not self._pool:
            self._pool, self._snapshots, self._handled = pool, [], set()
        if pool in rescue.recovering:
            raise RuntimeError(
                "A pass of a Recovery cannot begin inside another: put all the state into one."
            )
        rescue.recovering.add(pool)
        try:
            self._begin(pool)
        except BaseException:
            rescue.recovering.discard(pool)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        pool = self._pool
        assert pool is not None
        try:
            if error is None or isinstance(error, WorkerError | WorkerLost):
                found = self._settled(pool)
                error = error or found
            if isinstance(error, Exception | None) and self._news(pool):
                self._recover(pool)
                return True
            if isinstance(error, Exception | None):
                self._confirm(pool)
            if isinstance(error, WorkerLost):
                error.add_note(
                    "A tensor that was split over that worker is gone, since it is not in the state."
                )
            if kind is None and error is not None:
                raise error
            self._passes += error is None
            return False
        finally:
            rescue.recovering.discard(pool)

    def _begin(self, pool: Pool) -> None:
        if not self._snapshots:
            self._take_first(pool)
        elif self._passes - self._snapshots[0][1] >= self._every and not self._news(pool):
            with contextlib.suppress(WorkerLost):  # Its copies travel behind the pass.
                self._snapshots[1:] = [(Snapshot(pool, self._state).copied(), self._passes)]
                self._keep_unsaved()
        if self._news(pool):
            self._recover(pool)

    def _take_first(self, pool: Pool) -> None:
        """Nothing may change before there is one."""
        own = Snapshot(pool, self._state)
        self._snapshots = [(own, self._passes)]
        self._handled = set(pool.lost).difference(*(mesh.workers for mesh in own.meshes))
        with contextlib.suppress(WorkerLost):
            self._keep_unsaved()
            self._snapshots.append((own.copied(), self._passes))
        error = self._settled(pool)
        if isinstance(error, WorkerError) and not self._news(pool):
            self._snapshots.clear()
            raise error
        if not self._news(pool):
            del self._snapshots[0]

    def _news(self, pool: Pool) -> list[int]:
        """The losses that have not been dealt with."""
        return [worker for worker in list(pool.lost) if worker not in self._handled]

    @staticmethod
    def _settled(pool: Pool) -> Exception | None:
        """Waits for all live workers, and gives what that has raised first."""
        first: Exception | None = None
        while True:
            try:
                pool.synchronize()
                return first
            except WorkerError as error:
                return first or error
            except WorkerLost as error:
                first = first or error

    def _confirm(self, pool: Pool) -> None:
        """The snapshot that was under way takes the place of the one before, unless something in it has failed."""
        with contextlib.suppress(WorkerLost):  # The next pass deals with that.
            if len(self._snapshots) > 1:
                del self._snapshots[not self._snapshots[1][0].is_sound()]

    def _keep_unsaved(self) -> None:
        """Buffers that are not persistent are in no checkpoint, and would go with the last copy."""
        modules = [thing for thing in leaves(self._state) if isinstance(thing, nn.Module)]
        unsaved = []
        for module in modules if self._checkpoint else ():
            saved = set(map(id, module.state_dict(keep_vars=True).values()))
            others = (x for inner in module.modules() for x in vars(inner).values())
            unsaved += [
                (x, x.to_torch())
                for x in (*module.buffers(), *others)
                if isinstance(x, Tensor) and id(x) not in saved and x.is_leaf
            ]
        self._unsaved = unsaved

    def _recover(self, pool: Pool) -> None:
        start, known = time.monotonic(), set(self._handled)
        meshes = [present(mesh) for mesh in self._snapshots[0][0].meshes]
        while True:
            self._settled(pool)
            try:
                self._handled = set(pool.lost)
                outcome = self._go_back(pool)
                pool.synchronize()
                break
            except (WorkerLost, WorkerError):
                self._settled(pool)
                if not self._news(pool):
                    self._handled = known
                    raise
        causes = " ".join(
            f"{pool.lost[worker].splitlines()[0].rstrip('.')}." for worker in self._handled - known
        )
        now = ", ".join(dict.fromkeys(present(mesh).label() for mesh in meshes)) or "no worker"
        seconds = time.monotonic() - start
        warnings.warn(
            f"{causes} The run goes on {outcome}, on {now}, after {seconds:.1f} s.", RuntimeWarning, 3
        )

    def _go_back(self, pool: Pool) -> str:
        """Says where to."""
        snapshot, passes = next(((s, n) for s, n in self._snapshots[::-1] if s.is_whole()), (None, 0))
        if snapshot is None and not (self._checkpoint and (self._checkpoint / index.NAME).exists()):
            worker = next(reversed(pool.lost))
            cure = f"{self._checkpoint} has none" if self._checkpoint else "Recovery was given none"
            raise WorkerLost(
                f"{pool.lost[worker]}. No whole snapshot is left. Of checkpoints, {cure}.", worker
            )
        own = snapshot or self._snapshots[0][0]
        _replace_meshes(pool, [present(mesh) for mesh in own.meshes])
        if snapshot is not None:
            self._snapshots = [(snapshot, passes)]
            snapshot.restore()
        _rescue_others(pool, own.storages)
        if snapshot is None:
            self._load(own)
            return f"from the checkpoint {self._checkpoint}"
        snapshot.objects.restore()
        back, self._passes = self._passes - passes, passes
        return f"from the snapshot of {back} {'pass' if back == 1 else 'passes'} before"

    def _load(self, stale: Snapshot) -> None:
        assert self._checkpoint is not None and self._pool is not None
        message = "This tensor was lost with its worker, and the checkpoint does not have it."
        for storage in stale.storages:
            spec = storage.value.spec
            rescue.settle(storage, Unset(rescue.carried(spec, spec.layout.reduced().present()), message))
        stale.objects.restore_objects()
        with torch.no_grad():
            for tensor, values in self._unsaved:
                tensor.copy_(values)
        load(self._state, self._checkpoint)
        fresh = Snapshot(self._pool, self._state).copied()
        self._pool.synchronize()
        self._snapshots = [(fresh, self._passes)]


def _replace_meshes(pool: Pool, own: list[DeviceMesh]) -> None:
    """Every mesh that has a lost worker gets a successor. Those of the state decide who stands in for whom."""
    used = {worker for mesh in own for worker in mesh.workers}
    related = [mesh for mesh in pool.attached if mesh not in successors and {*mesh.workers} <= used]
    lost: set[int] = set()
    spares: list[int] = []
    while lost != (lost := set(pool.lost)):  # More may be lost while replacements start.
        spares = pool.spares(len(used & lost), used)
    if not pool.alive:
        worker = next(reversed(pool.lost))
        raise WorkerLost(f"{pool.lost[worker]}. No worker is left, and none can be started.", worker)
    successors.update(successors_of(dict.fromkeys([*own, *related]), lost, spares, pool.alive))
    pool.plans.clear()


def _rescue_others(pool: Pool, own: list[Storage]) -> None:
    """Tensors outside the state follow their meshes, if they are still whole."""
    with lock:
        others = {s for s in gc.get_objects() if type(s) is Storage and s.value.pool is pool}.difference(own)
        moving = (s for s in others if type(s.value) is Value and s.value.spec.layout.mesh in successors)
        wholes = {s: whole for s in moving if (whole := rescue.whole_copy(s, pool.lost))}
        failed = rescue.failed(pool, wholes.values())
        wholes = {storage: whole for storage, whole in wholes.items() if whole.handle not in failed}
        specs = [rescue.carried(s.value.spec, s.value.spec.layout.reduced().present()) for s in wholes]
        values = rescue.rebuilt(pool, [[whole] for whole in wholes.values()], specs) if wholes else []
        pool.synchronize()
        for storage, value in zip(wholes, values):
            rescue.settle(storage, value)

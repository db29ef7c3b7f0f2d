"""FSDP: parameters are stored sharded, so that no worker repeats another's update, and gathered for use.

An op that computes with such a parameter gets a gathered view of it. An op that only updates it, as an
optimizer's do, gets the stored pieces. Either gives the right answer; the choice is about cost alone.
`Unit.gather` gathers a layer, and `PrefetchOrder` decides when.
"""

import contextlib
import copy
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence

import torch

from onemesh.layout.layout import Layout
from onemesh.tensors.storage import Node, Storage, View, lock
from onemesh.tensors.transfers import move_all
from onemesh.tensors.values import spec_of
from onemesh.torch_compat import internals


class _Forward(threading.local):
    depth = 0  # of the parallelized modules that are running
    passes = 0  # how often one has been called from outside


forward = _Forward()
# Units to release. They wait for the start of an op, when no operand has been looked up yet.
pending_release: list["Unit"] = []


def computing(tensors: Sequence[torch.Tensor]) -> bool:
    differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return differentiated or forward.depth > 0 or internals.backward_id() >= 0


class ShardedParameter:
    """Marks a storage as a sharded parameter, and says in which layout ops get it.

    It must not own the storage, or a dropped model would wait for the collector.
    """

    def __init__(self, storage: Storage, layout: Layout, unit: "Unit") -> None:
        self.layout, self.unit = layout, unit
        unit.parameters.append(self)
        spec = storage.value.spec
        storage.drop_views()
        storage.value.spec = spec_of(spec.pool, spec.layout, spec.dtype, spec.strides, gathered_on_use=True)
        storage.parameter, self.storage = self, weakref.ref(storage)

    def is_current(self) -> bool:
        storage = self.storage()
        return storage is not None and storage.value.spec.gathered_on_use and storage.parameter is self

    def pass_to(self, node: Node) -> None:
        """The parameter has new data, as after `model.to(dtype)`."""
        old = self.storage()
        fits = old is not None and node.current().spec.layout.holds(old.value.spec.layout)
        if fits and isinstance(node, Storage) and not node.value.spec.gathered_on_use:
            ShardedParameter(node, self.layout, self.unit)


def gathered_view(storage: Node) -> View:
    return View(storage, _gather)


def _gather(view: View) -> None:
    storage = view.storage
    storage.parameter.unit.use()
    if storage.gathered is None:
        storage.parameter.unit.gather()
    view.value = view.moved = storage.gathered


class Unit:
    """Parameters that are gathered together. With `kept` they stay gathered until they change."""

    def __init__(self, order: "PrefetchOrder", kept: bool) -> None:
        self.parameters: list[ShardedParameter] = []
        self.order, self.kept = order, kept
        self.place = len(order.units)
        order.units.append(self)

    def __deepcopy__(self, memo: dict[int, object]) -> "Unit":
        return copy.deepcopy(self.order, memo).units[self.place]

    def _storages(self) -> list[Storage]:
        self.parameters = [parameter for parameter in self.parameters if parameter.is_current()]
        return [storage for parameter in self.parameters if (storage := parameter.storage()) is not None]

    def gather(self) -> None:
        if stale := [storage for storage in self._storages() if storage.gathered is None]:
            values = move_all([s.value for s in stale], [s.parameter.layout for s in stale], share=True)
            for storage, value in zip(stale, values):
                storage.gathered = value

    def use(self) -> None:
        if not self.kept:
            self.order.reach(self)

    def release(self) -> None:
        for storage in self._storages():
            storage.drop_views()


class PrefetchOrder:
    """A model's units in the order of their use: the next is gathered early, and those behind are released."""

    def __init__(self) -> None:
        self.units: list[Unit] = []
        self._recent: deque[Unit | None] = deque([None, None], maxlen=2)
        self._after: dict[tuple[object, ...], Unit | None] = {}  # what followed two units the last time
        self._backward = False
        self.held: set[Unit] = set()

    def __deepcopy__(self, memo: dict[int, object]) -> "PrefetchOrder":
        """Empty units: each parameter joins its own as it is copied."""
        order = PrefetchOrder()
        for unit in self.units:
            Unit(order, unit.kept)
        return order

    def reach(self, unit: Unit) -> None:
        backward = internals.backward_id() >= 0
        if backward and not self._backward:
            self._backward = True
            internals.after_backward(self.end_pass)
        last = self._recent[-1]
        if unit is last:
            return
        self._after[backward, *self._recent] = unit
        self._recent.append(unit)
        place = unit.place + (-1 if backward else 1)
        neighbour = self.units[place] if 0 <= place < len(self.units) else None
        coming = self._after.get((backward, *self._recent), neighbour)
        wanted = [other for other in (unit, coming) if other is not None]
        pending_release.extend(self.held.difference(wanted))
        self.held = set(wanted)
        for other in wanted:
            other.gather()

    def begin_pass(self) -> None:
        """Before a forward pass: what stays gathered sets off at once, and is waited for at first use."""
        with lock:
            for unit in self.units:
                if unit.kept:
                    unit.gather()

    def end_pass(self) -> None:
        """After a pass, forward or backward."""
        with lock:
            self._after[self._backward, *self._recent] = None
            self._recent.extend((None, None))
            pending_release.extend(self.held)
            self.held, self._backward = set(), False
            release_pending()


@contextlib.contextmanager
def passing(storages: Sequence[Storage]) -> Iterator[None]:
    """Ops inside are a forward pass of the models whose parameters are among `storages`."""
    outermost = not forward.depth and internals.backward_id() < 0
    orders = dict.fromkeys(
        s.parameter.unit.order for s in storages if outermost and s.value.spec.gathered_on_use
    )
    for order in orders:
        order.begin_pass()
    forward.depth += 1
    try:
        yield
    finally:
        forward.depth -= 1
        for order in orders:
            order.end_pass()


def release_pending() -> None:
    with lock:
        while pending_release:
            unit = pending_release.pop()
            if unit not in unit.order.held:
                unit.release()

"""Parameters that are stored split, so that no worker repeats another's update, and lent out whole for use.

An op that computes with such a parameter gets a gathered view of it. An op that only looks after it, as an
optimizer's do, gets the stored pieces. Either gives the right answer; the choice is about cost alone.
"""

import copy
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onemesh import torch_private
from onemesh.layout.layout import Layout
from onemesh.tensors.calls import Call
from onemesh.tensors.storage import Node, Storage, View
from onemesh.tensors.transfers import move_all
from onemesh.tensors.values import spec_of


class _Forward(threading.local):
    depth = 0  # of the parallelized modules that are running


forward = _Forward()
# Units to free. They wait for the start of an op, when no operand has been looked up yet.
overdue: list["Unit"] = []


def computing(tensors: Sequence[torch.Tensor]) -> bool:
    differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return differentiated or forward.depth > 0 or torch_private.backward_id() >= 0


@dataclass
class Fork:
    """Stands in the plan cache for a call with lent operands."""

    call: Call
    upkeep: bool  # whether the shapes are those of an update
    stay: Any = None  # the plan for the stored pieces

    def borrows(self, tensors: Sequence[torch.Tensor]) -> bool:
        return not self.upkeep or computing(tensors)


def fork(call: Call) -> Fork | None:
    lent = [x for x in call.operands if x.spec is not None and x.spec.lent]
    if not lent or call.op.is_view or call.written or call.op.name.startswith("aten._foreach"):
        return None
    return Fork(call, len({x.shape for x in call.operands if x.ndim}) == 1)


class Loan:
    """How one storage is lent. It must not own the storage, or a dropped model would wait for the collector."""

    def __init__(self, storage: Storage, layout: Layout, unit: "Unit") -> None:
        self.layout, self.unit = layout, unit
        unit.loans.append(self)
        spec = storage.value.spec
        storage.drop_views()
        storage.value.spec = spec_of(spec.pool, spec.layout, spec.dtype, spec.strides, lent=True)
        storage.loan, self.storage = self, weakref.ref(storage)

    def pass_to(self, node: Node) -> None:
        """The parameter has new data, as after `model.to(dtype)`."""
        old = self.storage()
        fits = old is not None and node.current().spec.layout.holds(old.value.spec.layout)
        if fits and isinstance(node, Storage) and not node.value.spec.lent:
            Loan(node, self.layout, self.unit)


def borrow(storage: Any) -> View:
    return View(storage, _lend)


def _lend(view: View) -> None:
    storage = view.storage
    storage.loan.unit.use()
    if storage.whole is None:
        storage.loan.unit.gather()
    view.value = view.moved = storage.whole


class Unit:
    """Parameters that are gathered together. With `kept` they stay gathered until they change."""

    def __init__(self, order: "Order", kept: bool) -> None:
        self.loans: list[Loan] = []
        self.order, self.kept = order, kept
        self.place = len(order.units)
        order.units.append(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unit":
        return copy.deepcopy(self.order, memo).units[self.place]

    def _storages(self) -> list[Storage]:
        self.loans = [loan for loan in self.loans if loan.storage() is not None]
        return [storage for loan in self.loans if (storage := loan.storage()) is not None]

    def gather(self) -> None:
        if stale := [storage for storage in self._storages() if storage.whole is None]:
            values = move_all([s.value for s in stale], [s.loan.layout for s in stale], share=True)
            for storage, value in zip(stale, values):
                storage.whole = value

    def use(self) -> None:
        if not self.kept:
            self.order.reach(self)

    def free(self) -> None:
        for storage in self._storages():
            storage.drop_views()


class Order:
    """A model's units in the order of their use: the next is gathered early, and those behind are freed."""

    def __init__(self) -> None:
        self.units: list[Unit] = []
        self._recent: deque[Unit | None] = deque([None, None], maxlen=2)
        self._after: dict[Any, Unit | None] = {}  # what followed two units the last time
        self._backward = False
        self.held: set[Unit] = set()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Order":
        """Empty units: each parameter joins its own as it is copied."""
        order = Order()
        for unit in self.units:
            Unit(order, unit.kept)
        return order

    def reach(self, unit: Unit) -> None:
        backward = torch_private.backward_id() >= 0
        if backward and not self._backward:
            self._backward = True
            torch_private.after_backward(self.rest)
        last = self._recent[-1]
        if unit is last:
            return
        self._after[backward, *self._recent] = unit
        self._recent.append(unit)
        place = unit.place + (-1 if backward else 1)
        neighbour = self.units[place] if 0 <= place < len(self.units) else None
        coming = self._after.get((backward, *self._recent), neighbour)
        wanted = [other for other in (unit, coming) if other is not None]
        overdue.extend(self.held.difference(wanted))
        self.held = set(wanted)
        for other in wanted:
            other.gather()

    def start(self) -> None:
        """Before a forward pass: what stays gathered sets off at once, and is waited for at first use."""
        for unit in self.units:
            if unit.kept:
                unit.gather()

    def rest(self) -> None:
        """After a pass, forward or backward."""
        self._after[self._backward, *self._recent] = None
        self._recent.extend((None, None))
        overdue.extend(self.held)
        self.held, self._backward = set(), False
        call_in()


def call_in() -> None:
    while overdue:
        unit = overdue.pop()
        if unit not in unit.order.held:
            unit.free()

"""FSDP: parameters are stored sharded, so that no worker repeats another's update, and gathered for use.

An op that computes with such a parameter gets a gathered view of it. An op that only updates it, as an
optimizer's do, gets the stored pieces. Either gives the right answer; the choice is about cost alone.
`Unit.gather` gathers a layer, and `PrefetchOrder` decides when. Under autocast, pieces are cast before they travel.
"""

import contextlib
import copy
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence

import torch

from onemesh.layout.layout import Layout
from onemesh.runtime.protocol.commands import Input
from onemesh.runtime.protocol.plans import Steps
from onemesh.tensors.storage import Node, Storage, View, lock
from onemesh.tensors.transfers import move_all
from onemesh.tensors.values import Value, run_plan, spec_of
from onemesh.torch_compat import internals


class _Forward(threading.local):
    depth = 0  # of the parallelized modules that are running
    passes = 0  # how often one has been called from outside
    experts = 0  # how many the running mixture has, if they are a list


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

    def __init__(self, storage: Storage, layout: Layout, unit: "Unit", is_table: bool = False) -> None:
        self.layout, self.unit = layout, unit
        self.castable = len(layout.shape) > 1 and not is_table  # whether autocast is expected to cast it
        self.passes = BackwardPasses()
        self._mark(storage)
        unit.parameters.append(self)

    def _mark(self, storage: Storage) -> None:
        spec = storage.value.spec
        storage.drop_views()
        storage.value.spec = spec_of(spec.pool, spec.layout, spec.dtype, spec.strides, gathered_on_use=True)
        storage.parameter, self.storage = self, weakref.ref(storage)

    def wanted(self, storage: Storage) -> "Storage | Cast":
        """What is gathered ahead of its use: the parameter, or its cast."""
        dtype = self.unit.order.precision
        if dtype and self.castable and not self.unit.kept and storage.value.spec.dtype is torch.float32:
            return cast_of(storage, dtype)
        return storage

    def is_current(self) -> bool:
        storage = self.storage()
        return storage is not None and storage.value.spec.gathered_on_use and storage.parameter is self

    def pass_to(self, node: Node) -> None:
        """The parameter has new data, as after `model.to(dtype)`."""
        old = self.storage()
        fits = old is not None and node.current().spec.layout.holds(old.value.spec.layout)
        if fits and isinstance(node, Storage) and not node.value.spec.gathered_on_use:
            ShardedParameter(node, self.layout, self.unit, not self.castable)


class BackwardPasses:
    """Counts those that add to a parameter's gradient between two updates."""

    def __init__(self) -> None:
        self.count, self.expected, self._weights = 0, 1, -1

    def begin(self, is_first: bool, gathered: Value | None) -> None:
        """As many are expected as there were the last time. After an update, the parameter is gathered anew."""
        weights = gathered.handle if gathered else self._weights
        if is_first or weights != self._weights:
            self.count, self.expected, self._weights = 0, self.count or 1, weights
        self.count += 1

    @property
    def has_more(self) -> bool:
        return self.count < self.expected

    @property
    def are_several(self) -> bool:
        return max(self.count, self.expected) > 1


def passes_of(tensor: object) -> BackwardPasses | None:
    """For a parameter that stays gathered, as under `dp`, so that a worker has room for its whole gradient."""
    node = getattr(tensor, "_node", None)
    kept = type(node) is Storage and node.value.spec.gathered_on_use and node.parameter.unit.kept
    return node.parameter.passes if kept else None  # type: ignore[union-attr]


class Cast:
    """A parameter's present values in a lower precision. Its pieces are made when they are to be gathered."""

    def __init__(self, storage: Storage, dtype: torch.dtype) -> None:
        self.dtype, self.parameter = dtype, storage.parameter
        self.gathered: Value | None = None

    @property
    def value(self) -> Value:
        return cast_pieces(self.parameter.storage().value, self.dtype)


def cast_of(storage: Storage, dtype: torch.dtype) -> Cast:
    if storage.cast is None or storage.cast.dtype is not dtype:
        storage.cast = Cast(storage, dtype)
    return storage.cast


def cast_pieces(value: Value, dtype: torch.dtype) -> Value:
    spec = spec_of(value.pool, value.spec.layout, dtype, value.spec.strides)
    call, result = ("aten._to_copy.default", (Input(0),), {"dtype": dtype}), Value(spec)
    run_plan((Cast, spec), lambda: Steps(call[0], spec.layout.mesh, call, [spec.output()]), [value], [result])
    return result


class CastCopy(ShardedParameter):
    """What autocast has made of a parameter. It is stored sharded too, so that a backward pass keeps no more of it.

    For as long as neither has changed, it is gathered with the parameter's unit.
    """

    def __init__(self, storage: Storage, original: Storage) -> None:
        of = original.parameter
        self.layout, self.unit, self.castable, self.passes = of.layout, of.unit, False, BackwardPasses()
        self._mark(storage)
        dtype = of.unit.order.precision = storage.value.spec.dtype
        storage.cast = cast_of(original, dtype)


def gathered_view(storage: Node) -> View:
    return View(storage, _gather)


def _gather(view: View) -> None:
    storage = view.storage
    storage.parameter.unit.use()
    if type(storage.parameter) is CastCopy:
        storage.parameter.unit.copies.add(storage)
    elif storage.parameter.unit.order.precision:
        storage.parameter.castable = False
    view.value = view.moved = gathered_pieces(storage)


def gathered_pieces(storage: Storage) -> Value:
    if storage.gathered is None:
        cast = storage.cast if type(storage.parameter) is CastCopy else None
        original = cast and cast.parameter.storage()
        if original is None or original.cast is not cast:
            storage.parameter.unit.gather(storage)
        else:
            storage.gathered = _gathered_cast(original, cast)
    assert storage.gathered is not None
    return storage.gathered


def _gathered_cast(original: Storage, cast: Cast) -> Value | None:
    if cast.gathered is None and original.gathered is not None:
        cast.gathered = cast_pieces(original.gathered, cast.dtype)
    elif cast.gathered is None:
        original.parameter.unit.gather(cast)
    return cast.gathered


class Unit:
    """Parameters that are gathered together. With `kept` they stay gathered until they change."""

    def __init__(self, order: "PrefetchOrder", kept: bool) -> None:
        self.parameters: list[ShardedParameter] = []
        self.copies: weakref.WeakSet[Storage] = weakref.WeakSet()  # autocast's, that have been gathered
        self.order, self.kept = order, kept
        self.place = len(order.units)
        order.units.append(self)

    def __deepcopy__(self, memo: dict[int, object]) -> "Unit":
        return copy.deepcopy(self.order, memo).units[self.place]

    def _storages(self) -> list[Storage]:
        self.parameters = [parameter for parameter in self.parameters if parameter.is_current()]
        return [storage for parameter in self.parameters if (storage := parameter.storage()) is not None]

    def gather(self, *needed: Storage | Cast) -> None:
        """What is `needed` now, and all that the unit is expected to need."""
        wanted = dict.fromkeys(
            [*needed, *(storage.parameter.wanted(storage) for storage in self._storages())]
        )
        if stale := [item for item in wanted if item.gathered is None]:
            values = move_all([s.value for s in stale], [s.parameter.layout for s in stale], share=True)
            for item, value in zip(stale, values):
                item.gathered = value

    def use(self) -> None:
        if not self.kept:
            self.order.reach(self)

    def release(self) -> None:
        for storage in (*self._storages(), *self.copies):
            storage.drop_views(changed=False)
            if storage.cast is not None:
                storage.cast.gathered = None
        self.copies.clear()


class PrefetchOrder:
    """A model's units in the order of their use: the next is gathered early, and those behind are released."""

    def __init__(self) -> None:
        self.units: list[Unit] = []
        self._recent: deque[Unit | None] = deque([None, None], maxlen=2)
        self._after: dict[tuple[object, ...], Unit | None] = {}  # what followed two units the last time
        self._backward = False
        self.held: set[Unit] = set()
        self.precision: torch.dtype | None = None  # autocast's, in the last forward pass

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
        self.precision = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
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

"""Reduces gradients into their parameters' layouts while backward runs, small ones together in buckets.

Under `dp`, where the last step had several passes, workers add up their own gradients until as many have come. Until
then a gradient is a pending sum, which is reduced for whoever reads it.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import torch
from torch.utils.hooks import unserializable_hook

from onemesh.layout.layout import Layout
from onemesh.ops.shares import as_pending
from onemesh.tensors.sharded_parameters import passes_of
from onemesh.tensors.storage import Storage, lock
from onemesh.tensors.tensor import Tensor, layout_of, redistributed
from onemesh.tensors.transfers import move_all
from onemesh.torch_compat import internals

# Enough to pay for a collective's latency on a fast network.
BUCKET_BYTES = 1 << 20


def watch(parameter: Tensor) -> None:
    """Also a frozen one, which may be unfrozen later. The user's hooks run as if ours were not there."""
    if not (parameter.is_floating_point() or parameter.is_complex()):
        return
    reference = weakref.ref(parameter)

    @unserializable_hook
    def computed(gradient: torch.Tensor | None) -> torch.Tensor | None:
        owner = reference()
        if gradient is None or owner is None or internals.is_transformed(gradient):
            return gradient
        if gradient.shape != owner.shape:
            return gradient
        layout, passes, total = layout_of(owner), passes_of(owner), owner.grad
        if passes:
            passes.begin(total is None, owner._node.storage.gathered)
        _bucket.unplaced.pop(id(owner), None)
        if isinstance(gradient, Tensor):
            if passes and passes.count == 1 and (passes.has_more or _bucket.deferred is not None):
                _make_pending(total, layout_of(gradient))
            if total is None or (passes and _is_pending(total)):
                _bucket.unplaced[id(owner)] = total is None
                if total is not None or gradient.stride() == owner.stride():
                    return gradient
            if layout_of(gradient).holds(layout):
                return gradient
        return redistributed(gradient, layout, owner._node.storage.value.pool)

    def accumulated(owner: Tensor) -> None:
        # Any other gradient may be a view of the user's, and has been added to in place.
        if (is_first := _bucket.unplaced.pop(id(owner), None)) is None or not isinstance(owner.grad, Tensor):
            return
        total, passes = _with_own_storage(owner.grad) if is_first else owner.grad, passes_of(owner)
        if not (passes and _is_pending(total)):
            _bucket.add(total, layout_of(owner))
        elif _bucket.deferred is not None:
            _bucket.deferred[id(owner)] = owner
        elif not passes.has_more:
            _bucket.add(total, layout_of(owner))

    internals.set_own_gradient_hooks(parameter, computed, accumulated)


def _with_own_storage(gradient: Tensor) -> Tensor:
    """Nothing else has seen a first gradient yet. From here on it has a storage of its own, which its views follow."""
    with lock:
        gradient._node = Storage(gradient._node.current())
    return gradient


def _is_pending(total: object) -> bool:
    return isinstance(total, Tensor) and type(total._node) is Storage and bool(layout_of(total).partial)


def _make_pending(total: object, wanted: Layout) -> None:
    """A gradient that was zeroed, not dropped, becomes a pending sum again. Nothing moves."""
    if isinstance(total, Tensor) and type(total._node) is Storage and wanted.partial and wanted.op == "sum":
        own = layout_of(total)
        if own.mesh is wanted.mesh and not own.partial and {*wanted.partial} <= {*own.split_axes}:
            with lock:
                total._node.replace(as_pending(total, wanted.partial)._node.current())


@contextlib.contextmanager
def accumulating(deferring: bool) -> Iterator[None]:
    """For passes that are known to be several, so that the first step too reduces its gradients only at the end."""
    if not deferring or _bucket.deferred is not None:
        yield
        return
    deferred = _bucket.deferred = {}
    try:
        yield
    finally:
        _bucket.deferred = None
        for parameter in deferred.values():
            passes = passes_of(parameter)
            if _is_pending(parameter.grad) and not (passes and passes.has_more):
                _bucket.add(parameter.grad, layout_of(parameter))  # type: ignore[arg-type]
        _bucket.send()


class _Bucket(threading.local):
    def __init__(self) -> None:
        # By `id`, the parameters whose `grad` autograd is about to leave in any layout: whether it is their first.
        self.unplaced: dict[int, bool] = {}
        # While `accumulating`: the parameters, by `id`, whose gradients are yet to be reduced.
        self.deferred: dict[int, Tensor] | None = None
        self._waiting: list[tuple[Storage, Layout]] = []
        self._bytes = 0
        self._backward = -1

    def add(self, gradient: Tensor, layout: Layout) -> None:
        if layout_of(gradient).holds(layout):
            return
        if self._backward != (backward := internals.backward_id()) and backward >= 0:
            self._backward = backward
            internals.after_backward(self.send)
        self._waiting.append((gradient._node.storage, layout))
        self._bytes += gradient.numel() * gradient.element_size()
        if self._bytes >= BUCKET_BYTES:
            self.send()

    def send(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        # A backward pass that a loss has cut short leaves its gradients here.
        waiting = [(s, layout) for s, layout in waiting if not s.value.spec.has_lost_a_worker]
        with lock:
            moved = move_all(
                [s.value for s, _ in waiting], [layout.present() for _, layout in waiting], share=True
            )
            for (storage, _), value in zip(waiting, moved):
                storage.replace(value)


_bucket = _Bucket()

"""Reduces gradients into their parameters' layouts while backward runs, small ones together in buckets."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import torch
from torch.utils.hooks import unserializable_hook

from onemesh.layout.layout import Layout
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
        layout = layout_of(owner)
        is_first = isinstance(gradient, Tensor) and owner.grad is None
        (_bucket.firsts.add if is_first else _bucket.firsts.discard)(id(owner))
        taken_as_it_is = is_first and gradient.stride() == owner.stride()
        if taken_as_it_is or _adds_unreduced(owner, gradient):
            return gradient
        if isinstance(gradient, Tensor) and layout_of(gradient).holds(layout):
            return gradient
        return redistributed(gradient, layout, owner._node.storage.value.pool)

    def accumulated(owner: Tensor) -> None:
        # A gradient that was there before may be a view of the user's, and has been added to in place.
        if id(owner) in _bucket.firsts and isinstance(owner.grad, Tensor):
            _bucket.firsts.discard(id(owner))
            if _bucket.deferred is not None and _stays_gathered(owner):
                _bucket.deferred[id(owner)] = owner, _with_own_storage(owner.grad)
            else:
                _bucket.add(owner.grad, layout_of(owner))

    internals.set_own_gradient_hooks(parameter, computed, accumulated)


def _with_own_storage(gradient: Tensor) -> Tensor:
    """Nothing else has seen a first gradient yet. From here on it has a storage of its own, which its views follow."""
    if type(gradient._node) is not Storage or internals.backward_id() >= 0:
        with lock:
            gradient._node = Storage(gradient._node.current())
    return gradient


def _stays_gathered(parameter: Tensor) -> bool:
    node = parameter._node
    return node.current().spec.gathered_on_use and node.storage.parameter.unit.kept


def _adds_unreduced(parameter: Tensor, gradient: torch.Tensor) -> bool:
    _, total = (_bucket.deferred or {}).get(id(parameter), (None, None))
    return total is not None and total is parameter.grad and isinstance(gradient, Tensor)


@contextlib.contextmanager
def accumulating(deferring: bool) -> Iterator[None]:
    """For several backward passes. Under `dp`, workers add up their own gradients, and reduce them at the end."""
    if not deferring or _bucket.deferred is not None:
        yield
        return
    deferred = _bucket.deferred = {}
    try:
        yield
    finally:
        _bucket.deferred = None
        for parameter, total in deferred.values():
            if total is parameter.grad:
                _bucket.add(total, layout_of(parameter))
        _bucket.send()


class _Bucket(threading.local):
    def __init__(self) -> None:
        self.firsts: set[int] = set()  # the parameters whose `grad` autograd is about to set
        # While `accumulating`: parameters, by `id`, with their gradients that are yet to be reduced.
        self.deferred: dict[int, tuple[Tensor, Tensor]] | None = None
        self._waiting: list[tuple[Storage, Layout]] = []
        self._bytes = 0
        self._backward = -1

    def add(self, gradient: Tensor, layout: Layout) -> None:
        if type(gradient._node) is Storage and layout_of(gradient).holds(layout):
            return
        if self._backward != (backward := internals.backward_id()) and backward >= 0:
            self._backward = backward
            internals.after_backward(self.send)
        self._waiting.append((_with_own_storage(gradient)._node.storage, layout))
        self._bytes += gradient.numel() * gradient.element_size()
        if self._bytes >= BUCKET_BYTES:
            self.send()

    def send(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        with lock:
            moved = move_all([s.value for s, _ in waiting], [layout for _, layout in waiting], share=True)
            for (storage, _), value in zip(waiting, moved):
                storage.replace(value)


_bucket = _Bucket()

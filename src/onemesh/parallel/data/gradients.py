"""Reduces gradients into their parameters' layouts while backward runs, small ones together in buckets."""

import threading
import weakref

import torch
from torch.utils.hooks import unserializable_hook

from onemesh.layout.layout import Layout
from onemesh.tensors.storage import Storage, lock
from onemesh.tensors.tensor import Tensor, layout_of, redistributed
from onemesh.tensors.transfers import move_all
from onemesh.torch_compat import internals

# Enough to pay for a collective's latency on a fast network.
_BUCKET_BYTES = 1 << 20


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
        if taken_as_it_is or (isinstance(gradient, Tensor) and layout_of(gradient).holds(layout)):
            return gradient
        return redistributed(gradient, layout, owner._node.storage.value.pool)

    def accumulated(owner: Tensor) -> None:
        # A gradient that was there before may be a view of the user's, and has been added to in place.
        if id(owner) in _bucket.firsts and isinstance(owner.grad, Tensor):
            _bucket.firsts.discard(id(owner))
            _bucket.add(owner.grad, layout_of(owner))

    internals.set_own_gradient_hooks(parameter, computed, accumulated)


class _Bucket(threading.local):
    def __init__(self) -> None:
        self.firsts: set[int] = set()  # the parameters whose `grad` autograd is about to set
        self._waiting: list[tuple[Storage, Layout]] = []
        self._bytes = 0
        self._backward = -1

    def add(self, gradient: Tensor, layout: Layout) -> None:
        if type(gradient._node) is Storage and layout_of(gradient).holds(layout):
            return
        if self._backward != (backward := internals.backward_id()):
            self._backward = backward
            internals.after_backward(self._send)
        # Nothing else has seen it yet. From here on it has a storage of its own, which its views follow.
        with lock:
            storage = gradient._node = Storage(gradient._node.current())
        self._waiting.append((storage, layout))
        self._bytes += gradient.numel() * gradient.element_size()
        if self._bytes >= _BUCKET_BYTES:
            self._send()

    def _send(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        with lock:
            moved = move_all([s.value for s, _ in waiting], [layout for _, layout in waiting], share=True)
            for (storage, _), value in zip(waiting, moved):
                storage.replace(value)


_bucket = _Bucket()

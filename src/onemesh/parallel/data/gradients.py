"""Reduces gradients into their parameters' layouts while backward runs, small ones together in buckets."""

import weakref

import torch
from torch.utils.hooks import unserializable_hook

from onemesh.layout.layout import Layout
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, layout_of, redistributed
from onemesh.tensors.transfers import move_all
from onemesh.torch_compat import internals

# Enough to pay for a collective's latency on a fast network.
_BUCKET_BYTES = 1 << 20


class Buckets:
    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Layout]] = []
        self._bytes = 0
        self._backward = -1

    def watch(self, parameter: Tensor) -> None:
        """Also a frozen one, which may be unfrozen later."""
        if not (parameter.is_floating_point() or parameter.is_complex()):
            return
        layout, pool = layout_of(parameter), parameter._node.storage.value.pool
        reference = weakref.ref(parameter)

        @unserializable_hook
        def computed(gradient: torch.Tensor | None) -> torch.Tensor | None:
            if gradient is None or gradient.shape != layout.shape:
                return gradient
            if isinstance(gradient, Tensor):
                owner = reference()
                first = owner is not None and owner.grad is None and gradient.stride() == owner.stride()
                if first or layout_of(gradient).holds(layout):
                    return gradient
            return redistributed(gradient, layout, pool)

        @unserializable_hook
        def accumulated(owner: torch.Tensor) -> None:
            if isinstance(owner.grad, Tensor) and owner.shape == layout.shape:
                self._add(owner.grad, layout)

        wanted, parameter.requires_grad = parameter.requires_grad, True
        parameter.register_hook(computed)
        parameter.register_post_accumulate_grad_hook(accumulated)
        parameter.requires_grad = wanted

    def _add(self, gradient: Tensor, layout: Layout) -> None:
        if type(gradient._node) is Storage and layout_of(gradient).holds(layout):
            return
        if self._backward != (backward := internals.backward_id()):
            self._backward = backward
            internals.after_backward(self._send)
        self._waiting.append((gradient, layout))
        self._bytes += gradient.numel() * gradient.element_size()
        if self._bytes >= _BUCKET_BYTES:
            self._send()

    def _send(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        values = [gradient._node.current() for gradient, _ in waiting]
        moved = move_all(values, [layout for _, layout in waiting], share=True)
        for (gradient, _), value in zip(waiting, moved):
            gradient._node = Storage(value)

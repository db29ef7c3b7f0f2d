"""A tensor in another layout that is still the same tensor: a write to either shows in the other.

For one of ours that is a view, whose recipe is a move. A plain tensor gets a `Mirror` on the workers.
"""

from functools import partial
from typing import Any

import torch

from onemesh.layout.layout import Layout
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.controller.pool import Pool
from onemesh.tensors import transfers
from onemesh.tensors.sharded_parameters import forward
from onemesh.tensors.storage import Storage, View, fully_reduced, reduce_pending
from onemesh.tensors.tensor import Tensor, gradient_in, layout_of, redistributed, uploaded
from onemesh.tensors.values import Value, spec_of
from onemesh.torch_compat import internals

Gradients = tuple[torch.Tensor | None, ...]


def aliased(tensor: torch.Tensor, layout: Layout, like: Tensor | None = None) -> Tensor:
    """Gradients flow back through it. It shares the pieces of `like`, an earlier result for the same arguments."""
    if not isinstance(tensor, Tensor):
        pool = current_pool()
        alias = (
            redistributed(tensor, layout, pool) if tensor.requires_grad else uploaded(tensor, pool, layout)
        )
        alias._node = Mirror(alias, tensor)
        return alias
    alias, source = torch.ops.aten.alias(tensor), layout_of(tensor).reduced()
    alias._node = View(tensor._node, partial(_move, layout)) if like is None else like._node
    if alias.grad_fn is not None:
        alias.grad_fn.register_hook(partial(_move_back, source, tensor._node.storage.value.pool))
    return alias


def _move(layout: Layout, view: View) -> None:
    if view.parent.current().spec.layout.partial:
        reduce_pending([view.parent], [layout])
    source = view.parent.current()
    value = view.value = view.moved = transfers.move(source, layout)
    value.spec = spec_of(source.pool, layout, source.spec.dtype, source.spec.strides)


def _move_back(layout: Layout, pool: Pool, gradients: Gradients, _: Gradients) -> Gradients:
    return tuple(None if g is None else gradient_in(g, layout, pool) for g in gradients)


# The slots that the properties below hide.
_storage_value: Any = vars(Storage)["value"]
_view_value: Any = vars(View)["value"]


class _MirrorView(View):
    __slots__ = ()

    @property
    def value(self) -> Value | None:
        self.storage.current()  # which drops this view's pieces if they are stale
        return _view_value.__get__(self)

    @value.setter
    def value(self, value: Value | None) -> None:
        _view_value.__set__(self, value)


class Mirror(Storage):
    """A plain tensor's values on the workers. They are sent again after it changes, and fetched after a write.

    A change by `.data`, by NumPy or in inference mode leaves no trace, so each later call of a model counts as one.
    """

    __slots__ = ("_backward", "_pass", "_plain", "_seen", "_versioned")
    view_class = _MirrorView
    writes = 0  # through any mirror. It stands in for the version that an inference tensor lacks.

    def __init__(self, uploaded: Tensor, plain: torch.Tensor) -> None:
        super().__init__(uploaded._node.current())
        self._plain = plain.detach()
        # A checkpointed call that runs again makes its mirrors inside a backward pass.
        self._backward = internals.backward_id()
        self._versioned = uploaded.detach()  # shares the version, and unlike `uploaded` makes no cycle
        del self._versioned._node  # type: ignore[attr-defined]
        self.note_equal()

    def _version(self) -> int:
        return Mirror.writes if self._plain.is_inference() else internals.version(self._plain)

    def note_equal(self) -> None:
        self._seen, self._pass = self._version(), forward.passes

    @property
    def value(self) -> Value:
        # A later backward pass needs the values that the forward pass had.
        changed = self._seen != self._version()
        if (changed or self._pass != forward.passes) and internals.backward_id() in (-1, self._backward):
            self.note_equal()
            spec = _storage_value.__get__(self).spec
            self.value = transfers.upload(self._plain, spec, spec.layout)  # type: ignore[assignment]
            self.drop_views()
            if changed:
                torch.autograd.graph.increment_version(self._versioned)
        return _storage_value.__get__(self)

    @value.setter
    def value(self, value: Value) -> None:
        _storage_value.__set__(self, value)

    def written(self) -> None:
        super().written()
        self.note_equal()  # The same op may have written another mirror that shares the version.
        values = transfers.fetch(fully_reduced(self), lambda whole: whole).result()
        with internals.usual_dispatch():
            self._plain.copy_(values)
        torch.autograd.graph.increment_version(self._plain)
        Mirror.writes += 1
        self.note_equal()

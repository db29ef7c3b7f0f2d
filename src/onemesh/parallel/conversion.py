"""Puts a model's tensors on the workers. Each stays the same object, with its class, attributes and hooks."""

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from onemesh.layout.layout import Layout
from onemesh.parallel.meta_init.initialisers import with_values
from onemesh.parallel.shared_memory import Sharers, sharers_of, view_like
from onemesh.runtime.controller.api import current_pool
from onemesh.tensors.storage import Node, Storage, View
from onemesh.tensors.tensor import Tensor, keep_gradient_plain, uploaded, wrap
from onemesh.tensors.transfers import move_all
from onemesh.torch_compat import internals


class Wanted(NamedTuple):
    name: str
    tensor: torch.Tensor
    layout: Layout


def convert(model: nn.Module, wanted: Sequence[Wanted]) -> None:
    """Tensors that share memory stay views of one storage. Of two entries for a tensor, the first counts."""
    by_id: dict[int, Wanted] = {}
    for entry in wanted:
        _require_convertible(entry.name, by_id.setdefault(id(entry.tensor), entry).tensor)
    plain = [entry.tensor for entry in by_id.values() if not isinstance(entry.tensor, Tensor)]
    attributes = {id(value) for module in model.modules() for value in vars(module).values()}
    groups = [(_for_base(sharers, by_id), sharers.tensors) for sharers in sharers_of(plain, attributes)]
    # Everything is sent before anything is changed, so that an error leaves the model as it was.
    with torch.no_grad():
        made = with_values(model, {base.name: base[1:] for base, _ in groups if base.tensor.is_meta})
        changes = _moves([entry for entry in by_id.values() if isinstance(entry.tensor, Tensor)])
        for (name, base, layout), tensors in groups:
            sent = made[name] if base.is_meta else uploaded(base, current_pool(), layout)
            changes += _swaps(tensors, base, sent)
    gradients = [tensor.grad if tensor.is_leaf else None for tensor in plain]
    for change in changes:
        change()
    for tensor, gradient in zip(plain, gradients):
        tensor.grad = gradient


def _moves(wanted: Sequence[Wanted]) -> list[Callable[[], None]]:
    """A storage moves, and its views follow it."""
    layouts: dict[Storage, Layout] = {}
    nodes: list[tuple[Node, Layout]] = [(tensor._node, layout) for _, tensor, layout in wanted]  # type: ignore[attr-defined]
    for node, layout in sorted(nodes, key=lambda pair: isinstance(pair[0], View)):
        own = node.storage.value.spec.layout
        layouts.setdefault(node.storage, own.on(layout.mesh) if isinstance(node, View) else layout)
    values = move_all([storage.value for storage in layouts], list(layouts.values()), share=True)
    return [functools.partial(storage.replace, value) for storage, value in zip(layouts, values)]


def _for_base(sharers: Sharers, by_id: dict[int, Wanted]) -> Wanted:
    """A base that is not the model's own is replicated, so that no view of it has to move."""
    first = next(by_id[id(tensor)] for tensor in sharers.tensors if id(tensor) in by_id)
    whole = Layout.replicated(first.layout.mesh, sharers.base.shape)
    return by_id.get(id(sharers.base)) or Wanted(first.name, sharers.base, whole)


def _swaps(tensors: Sequence[torch.Tensor], base: torch.Tensor, sent: Tensor) -> list[Callable[[], None]]:
    changes: list[Callable[[], None]] = []
    # Leaves come first: a view that has a gradient, such as `self.tied = weight.t()`, is made again of its base.
    for tensor in sorted(tensors, key=lambda tensor: not tensor.is_leaf):
        if tensor.is_leaf:
            ours: Any = sent if tensor is base else view_like(tensor, base, sent)
            changes.append(functools.partial(_become, tensor, wrap(ours._node)))
        elif (parent := internals.base_of(tensor)) is not tensor and any(parent is t for t in tensors):
            changes.append(functools.partial(_become_view, tensor, parent, parent.detach()))
    return changes


def _become(tensor: torch.Tensor, ours: Tensor) -> None:
    ours.requires_grad = tensor.requires_grad
    internals.remove_gradient_hooks(tensor, keep_gradient_plain.__module__)
    in_graph = tensor.requires_grad and internals.holders(tensor) > 0
    _swap(tensor, ours)
    if in_graph:
        _pass_gradients_on(ours, weakref.ref(tensor))


def _pass_gradients_on(old: torch.Tensor, new: Callable[[], torch.Tensor | None]) -> None:
    """A graph that was recorded before the swap still ends in the plain tensor."""

    def accumulated(old: torch.Tensor) -> None:
        gradient, old.grad = old.grad, None
        if gradient is not None and (tensor := new()) is not None and tensor.requires_grad:
            tensor.backward(gradient.cpu())

    old.grad = None
    keep_gradient_plain(old)
    old.register_post_accumulate_grad_hook(accumulated)


def _become_view(tensor: torch.Tensor, parent: Any, old_parent: torch.Tensor) -> None:
    with torch.enable_grad():
        _swap(tensor, view_like(tensor, old_parent, parent))


def _swap(tensor: torch.Tensor, ours: torch.Tensor) -> None:
    kind, is_parameter = type(tensor), isinstance(tensor, nn.Parameter)
    ours.__dict__ = {**tensor.__dict__, **ours.__dict__, **({"_is_param": True} if is_parameter else {})}
    internals.swap(tensor, ours)
    if kind not in (torch.Tensor, nn.Parameter):
        tensor.__class__ = _on_mesh(kind)


class _Parameter(Tensor, nn.Parameter):
    """Puts our methods before those of `Parameter`, and after those of the user's class."""


@functools.cache
def _on_mesh(kind: type[torch.Tensor]) -> type[Tensor]:
    bases = (kind, _Parameter if issubclass(kind, nn.Parameter) else Tensor)
    return types.new_class(
        kind.__name__, bases, exec_body=lambda body: body.update(__module__=kind.__module__)
    )


def _require_convertible(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, Tensor) and internals.has_own_dispatch(type(tensor)):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which runs its ops in a way of its own, so workers cannot hold it: "
            "give parallelize a model with ordinary tensors."
        )

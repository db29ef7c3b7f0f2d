"""Puts a model's tensors on the workers. Each stays the same object, with its class, attributes and hooks."""

import functools
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from onemesh.layout.layout import Layout
from onemesh.parallel.meta_init import unset
from onemesh.parallel.shared_memory import Sharers, sharers_of, view_like
from onemesh.runtime.controller.api import current_pool
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, uploaded, wrap
from onemesh.tensors.transfers import move_all
from onemesh.torch_compat import internals

Wanted = Sequence[tuple[torch.Tensor, Layout]]


def convert(wanted: Wanted, attributes: Collection[int]) -> None:
    """Tensors that share memory stay views of one storage. `attributes` are as for `sharers_of`."""
    layouts = {id(tensor): layout for tensor, layout in reversed(wanted)}
    tensors = list({id(tensor): tensor for tensor, _ in wanted}.values())
    plain = [tensor for tensor in tensors if not isinstance(tensor, Tensor)]
    # Everything is sent before anything is changed, so that an error leaves the model as it was.
    with torch.no_grad():
        changes = _moves([tensor for tensor in tensors if isinstance(tensor, Tensor)], layouts)
        for sharers in sharers_of(plain, attributes):
            changes += _uploads(sharers, layouts)
    gradients = [tensor.grad if tensor.is_leaf else None for tensor in plain]
    for change in changes:
        change()
    for tensor, gradient in zip(plain, gradients):
        tensor.grad = gradient


def _moves(tensors: Sequence[Tensor], layouts: dict[int, Layout]) -> list[Callable[[], None]]:
    """A storage moves, and its views follow it."""
    by_storage: dict[Storage, list[Tensor]] = {}
    for tensor in tensors:
        by_storage.setdefault(tensor._node.storage, []).append(tensor)
    changes: list[Callable[[], None]] = []
    for storage, group in by_storage.items():
        value, owners = storage.value, [tensor for tensor in group if tensor._node is storage]
        layout = layouts[id(owners[0])] if owners else value.spec.layout.on(layouts[id(group[0])].mesh)
        changes.append(functools.partial(storage.replace, move_all([value], [layout], share=True)[0]))
    return changes


def _uploads(sharers: Sharers, layouts: dict[int, Layout]) -> list[Callable[[], None]]:
    base, tensors = sharers
    mesh = next(layouts[id(tensor)].mesh for tensor in tensors if id(tensor) in layouts)
    layout = layouts.get(id(base)) or Layout.replicated(mesh, base.shape)
    sent = unset(layout, base.dtype) if base.is_meta else uploaded(base, current_pool(), layout)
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
    _swap(tensor, ours)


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


def require_convertible(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, Tensor) and internals.has_own_dispatch(type(tensor)):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which runs its ops in a way of its own, so workers cannot hold it: "
            "give parallelize a model with ordinary tensors."
        )

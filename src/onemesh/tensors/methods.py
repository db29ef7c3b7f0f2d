"""The methods of `Tensor` in which torch's own way would move too much data, or go wrong for a subclass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh.layout.layout import Layout
from onemesh.layout.placements import Placement
from onemesh.torch_compat import internals


def kept_in_place(layout: Layout, index: Any, value: object) -> tuple[Any, Any]:
    """`x[index] = value` with slices for integers, if one of those picks from a split dimension.

    Reading `x[i]` sends a row to every worker, which a write has no need of.
    """
    items = list(index) if type(index) is tuple else [index]
    if not all(type(item) in (int, slice) or item is ... for item in items) or items.count(...) > 1:
        return index, value
    shape = layout.shape
    place = items.index(...) if ... in items else len(items)
    items[place : place + 1] = [slice(None)] * (len(shape) - len(items) + (... in items))
    picked = [dim for dim, item in enumerate(items) if type(item) is int]
    fits = len(items) == len(shape) and all(-shape[dim] <= items[dim] < shape[dim] for dim in picked)
    if not fits or not any(layout.splits[dim].axes for dim in picked):
        return index, value
    if isinstance(value, torch.Tensor) and value.ndim:
        if value.ndim > len(shape) - len(picked):
            return index, value
        for dim in reversed(picked):
            value = value.unsqueeze(dim - len(shape)) if len(shape) - dim <= value.ndim else value
    for dim in picked:
        items[dim] = slice(items[dim], items[dim] + 1 or None)
    return tuple(items), value


def is_there(x: torch.Tensor, index: Any, view: torch.Tensor) -> bool:
    """Whether a view of the storage of `x` is `x[index]` itself, as at the end of `x[index] += 1`."""
    items = index if type(index) is tuple else (index,)
    if not all(type(item) in (int, slice) or item is ... or item is None for item in items):
        return False
    base = internals.base_of(x)
    if internals.base_of(view) is not base or (base.requires_grad and None in (base.grad_fn, view.grad_fn)):
        return False
    there = torch.empty_strided(x.shape, x.stride(), device="meta")[index]
    place = there.shape, there.stride(), there.storage_offset() + x.storage_offset()
    alike = (view.dtype, internals.lazy_bits(view)) == (x.dtype, internals.lazy_bits(x))
    return alike and place == (view.shape, view.stride(), view.storage_offset())


def in_place(name: str) -> Callable[..., torch.Tensor]:
    """The in-place form of the view method `name`, such as `t_`.

    For a tensor subclass, autograd makes a view again by repeating the op on its base. That goes wrong once either
    has changed shape in place. So the Python object is handed a new view, and the record stays true of the old one.
    """
    usual, view = getattr(torch.Tensor, f"{name}_"), getattr(torch.Tensor, name)

    def method(self: Any, *args: object, **kwargs: object) -> torch.Tensor:
        if not _recorded(self):
            return usual(self, *args, **kwargs)
        with torch.enable_grad():
            other = view(self, *args, **kwargs)
        internals.swap_natives(self, other)
        self._node, other._node = other._node, self._node
        return self

    return method


def _recorded(x: torch.Tensor) -> bool:
    if torch.is_inference_mode_enabled() or internals.tracing() or x.retains_grad:
        return False
    is_view, held = internals.is_view(x), internals.holders(x) > 0
    return is_view or held if x.grad_fn is not None else is_view and not held and not x.requires_grad


def text(tensor: torch.Tensor, placements: Sequence[Placement]) -> str:
    """Of a large tensor only the corners that torch would show are fetched."""
    notes = [f"placements={list(placements)}"]
    if tensor.grad_fn is not None:
        notes.append(f"grad_fn=<{type(tensor.grad_fn).__name__}>")
    elif tensor.requires_grad:
        notes.append("requires_grad=True")
    options, shown = internals.print_options(), tensor.detach()
    if tensor.numel() <= options.threshold:
        body = repr(shown.to_torch())  # type: ignore[attr-defined]
    else:
        edge = options.edgeitems
        for dim, size in enumerate(tensor.shape):
            if size > 2 * edge + 1:
                # One index more than is shown makes torch write its ellipsis.
                shown = torch.cat([shown.narrow(dim, 0, edge + 1), shown.narrow(dim, size - edge, edge)], dim)
        with internals.summarised():
            body = repr(shown.to_torch())  # type: ignore[attr-defined]
    return f"{body[:-1]}, {', '.join(notes)})"

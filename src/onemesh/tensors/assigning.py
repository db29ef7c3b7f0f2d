"""`x[i] = value`. Reading `x[i]` sends a row to every worker, which a write has no need of."""

from typing import Any

import torch

from onemesh.layout.layout import Layout


def kept_in_place(layout: Layout, index: Any, value: Any) -> tuple[Any, Any]:
    """The same assignment with slices for integers, if one of those picks from a split dimension."""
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

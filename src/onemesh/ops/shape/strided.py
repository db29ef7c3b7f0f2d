"""Ops that look at a tensor's storage.

Strides count in the storage's memory, so `as_strided` starts from the storage, not from its parent.
"""

from collections.abc import Sequence
from typing import Any

import torch

from onemesh.layout.strides import Nesting, extent, nesting
from onemesh.ops.registry import define
from onemesh.sharding.calls import Call, Kernel, Local, Operand
from onemesh.sharding.op_table import Op, aten, handler
from onemesh.tensors import writes
from onemesh.tensors.storage import Excerpt, View
from onemesh.tensors.tensor import Tensor, wrap
from onemesh.tensors.viewing import alias
from onemesh.torch_compat import internals


def as_strided(whole: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> torch.Tensor:
    """A kernel's result need not begin where its memory does."""
    return whole.as_strided(size, stride, int(whole.storage_offset()) + offset)


def _strided_meta(x: torch.Tensor, size: Any, stride: Any, offset: int = 0) -> torch.Tensor:
    return x.as_strided(size, stride, offset)


def _restrided_rule(call: Call, x: Operand, *args: Any) -> Local:
    return Local([x.layout], [x.layout], lambda rank: Kernel(aten.alias.default, x))


# The same elements, with other strides for the dimensions of size 1.
_restrided = define(aten.alias, _restrided_rule, _strided_meta, is_view=True)
_gathered = define(as_strided, lambda *args: None, _strided_meta, is_view=True)


def _block(root: torch.Tensor, size: Sequence[int], found: Nesting) -> torch.Tensor:
    block = aten.view.default(root, found.frame)
    for place, (dim, start) in enumerate(zip(found.dims, found.starts)):
        if size[dim] != found.frame[place]:
            block = aten.slice.Tensor(block, place, start, start + size[dim])
    block = aten.select.int(block, -1, found.starts[-1])
    block = aten.permute(block, [found.dims.index(dim) for dim in sorted(found.dims)])
    for dim in range(len(size)):
        block = block if dim in found.dims else aten.unsqueeze(block, dim)
    return aten.expand(block, size)


def from_storage(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> Any:
    """Made of ordinary views where that can be. Only a view that overlaps itself or wraps round gathers."""
    if type(x._node.storage) is Excerpt:
        raise NotImplementedError("it reaches into the storage of a view")
    root: torch.Tensor = alias(x, x._node.storage)
    root = aten.permute(root, sorted(range(root.ndim), key=root.stride().__getitem__, reverse=True))
    if root.dtype != x.dtype:
        root = aten.view.dtype(aten.view.default(root, [-1]), x.dtype)
    if 0 not in size and (end := offset + extent(size, stride)) > root.numel():
        raise RuntimeError(f"as_strided reaches element {end - 1}, but the storage has only {root.numel()}.")
    if found := nesting(size, stride, offset, root.numel()):
        view = _restrided(_block(root, size, found), size, stride)
    else:
        view = _gathered(root, size, stride, offset)
    return internals.with_lazy_bits(view, internals.lazy_bits(x))


def _reroute(views: Sequence[View]) -> None:
    """Give views the recipe that leads straight from their storage, along which a write can go back."""
    for view in views:
        x = wrap(view)
        direct = from_storage(x, x.shape, x.stride(), view.offset)._node
        view.storage.drop_views()
        view.parent, view.recipe = direct.parent, direct.recipe


writes.reroute = _reroute


@handler(aten.as_strided.default)
def _as_strided(op: Op, x: Tensor, size: Any, stride: Any, offset: int | None = None) -> torch.Tensor:
    offset = int(x.storage_offset()) if offset is None else offset
    if (tuple(size), tuple(stride), offset) == (x.shape, x.stride(), x.storage_offset()):
        return alias(x, x._node)
    if len(size) != len(stride) or min(0, offset, *size, *stride) < 0:
        raise RuntimeError(f"as_strided cannot take size {size}, stride {stride} and offset {offset}.")
    return from_storage(x, size, stride, offset)


@handler(aten.is_pinned.default)
def _is_pinned(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> bool:
    return False


@handler(aten._has_same_storage_numel.default)
def _same_storage_size(op: Op, *tensors: torch.Tensor) -> bool:
    a, b = (
        (x._node.storage.value.spec.nbytes if isinstance(x, Tensor) else x.untyped_storage().nbytes())
        // x.itemsize
        for x in tensors
    )
    return a == b


@handler(aten.is_set_to.default)
def _is_set_to(op: Op, a: torch.Tensor, b: torch.Tensor) -> bool:
    return (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and a._node.storage is b._node.storage
        and (a.shape, a.stride(), a.storage_offset()) == (b.shape, b.stride(), b.storage_offset())
    )

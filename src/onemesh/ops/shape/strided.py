"""`as_strided`, `resize_`, `set_` and other ops on a tensor's storage. The kernel comes first; the rules follow.

Strides count in the storage's memory, so `as_strided` starts from the storage, not from its parent.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from onemesh.layout.strides import Nesting, extent, nesting
from onemesh.ops.forms import become
from onemesh.ops.registry import define
from onemesh.sharding.calls import Call, Kernel, Local, Operand
from onemesh.sharding.op_table import Op, aten, handler
from onemesh.tensors import writes
from onemesh.tensors.storage import Excerpt, View
from onemesh.tensors.tensor import Tensor, wrap
from onemesh.tensors.viewing import alias
from onemesh.torch_compat import internals

Ints = Sequence[int]
Format = torch.memory_format | None


def as_strided(whole: torch.Tensor, size: Ints, stride: Ints, offset: int) -> torch.Tensor:
    """A kernel's result need not begin where its memory does."""
    return whole.as_strided(size, stride, int(whole.storage_offset()) + offset)


def _strided_meta(x: torch.Tensor, size: Ints, stride: Ints, offset: int = 0) -> torch.Tensor:
    return x.as_strided(size, stride, offset)


def _restrided_rule(call: Call, x: Operand, *args: object) -> Local:
    return Local([x.layout], [x.layout], Kernel(aten.alias.default, x))


# The same elements, with other strides for the dimensions of size 1.
_restrided = define(aten.alias, _restrided_rule, _strided_meta, is_view=True)
_gathered = define(as_strided, lambda *args: None, _strided_meta, is_view=True)


def _block(root: torch.Tensor, size: Ints, found: Nesting) -> torch.Tensor:
    block = aten.view.default(root, found.frame)
    for place, (dim, start) in enumerate(zip(found.dims, found.starts)):
        if size[dim] != found.frame[place]:
            block = aten.slice.Tensor(block, place, start, start + size[dim])
    block = aten.select.int(block, -1, found.starts[-1])
    block = aten.permute(block, [found.dims.index(dim) for dim in sorted(found.dims)])
    for dim in range(len(size)):
        block = block if dim in found.dims else aten.unsqueeze(block, dim)
    return aten.expand(block, size)


def _from_storage(x: Tensor, size: Ints, stride: Ints, offset: int) -> Any:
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
        direct = _from_storage(x, x.shape, x.stride(), view.offset)._node
        view.storage.drop_views()
        view.parent, view.recipe = direct.parent, direct.recipe


writes.reroute = _reroute


@handler(aten.as_strided.default)
def _as_strided(op: Op, x: Tensor, size: Ints, stride: Ints, offset: int | None = None) -> torch.Tensor:
    offset = int(x.storage_offset()) if offset is None else offset
    if (tuple(size), tuple(stride), offset) == (x.shape, x.stride(), x.storage_offset()):
        return alias(x, x._node)
    if len(size) != len(stride) or min(0, offset, *size, *stride) < 0:
        raise RuntimeError(f"as_strided cannot take size {size}, stride {stride} and offset {offset}.")
    return _from_storage(x, size, stride, offset)


@handler(aten.is_pinned.default)
def _is_pinned(op: Op, x: Tensor, *args: object, **kwargs: object) -> bool:
    return False


def _storage_numel(x: torch.Tensor) -> int:
    nbytes = x._node.storage.value.spec.nbytes if isinstance(x, Tensor) else x.untyped_storage().nbytes()
    return nbytes // x.itemsize


@handler(aten._has_same_storage_numel.default)
def _same_storage_size(op: Op, a: torch.Tensor, b: torch.Tensor) -> bool:
    return _storage_numel(a) == _storage_numel(b)


@handler(aten.is_set_to.default)
def _is_set_to(op: Op, a: torch.Tensor, b: torch.Tensor) -> bool:
    shared = isinstance(a, Tensor) and isinstance(b, Tensor) and a._node.storage is b._node.storage
    return shared and (a.shape, a.stride(), a.storage_offset()) == (b.shape, b.stride(), b.storage_offset())


@handler(aten.resize_.default)
def _resize(op: Op, x: Tensor, size: Ints, memory_format: Format = None) -> Tensor:
    if x.shape == tuple(size) and memory_format is None:
        return x
    meta = torch.empty(size, device="meta", memory_format=memory_format or torch.contiguous_format)
    stored = _storage_numel(x) - int(x.storage_offset())
    if meta.numel() <= stored:
        return become(x, x.as_strided(size, meta.stride()))
    grown = x.new_empty(math.prod(size))
    if stored > 0:
        grown[:stored] = x.as_strided([stored], [1])
    return become(x, grown.as_strided(size, meta.stride()) if memory_format else grown.view(size))


@handler(aten.resize_as_.default)
def _resize_as(op: Op, x: torch.Tensor, other: torch.Tensor, memory_format: Format = None) -> torch.Tensor:
    order = None if memory_format is torch.preserve_format else memory_format
    return x.resize_(other.shape, memory_format=order)


@handler(aten.set_)
def _set(op: Op, x: torch.Tensor, *args: Any, **kwargs: object) -> Tensor:
    if not isinstance(x, Tensor) or not all(isinstance(source, Tensor) for source in args[:1]):
        raise RuntimeError("set_ cannot share memory between workers and this process: use copy_.")
    source = args[0] if args else x.new_empty(0)
    if len(args) > 1:
        offset, size, *stride = args[1:]
        strides = stride[0] if stride and stride[0] else torch.empty(size, device="meta").stride()
        source = source.as_strided(size, strides, source.storage_offset() + offset)
    return become(x, source)


def _new_data(op: Op, x: torch.Tensor, source: torch.Tensor) -> Tensor:
    return become(x, source) if isinstance(x, Tensor) else _set(op, x, source)


# Newer versions of Dynamo trace `x.data = source` as this op, and older ones as `set_`.
if hasattr(torch.ops.aten, "shallow_copy_data_"):
    handler(aten.shallow_copy_data_)(_new_data)

"""Ops that give a tensor another shape or storage in place."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from onemesh.ops.forms import become
from onemesh.sharding.op_table import Op, aten, handler
from onemesh.tensors.tensor import Tensor


@handler(aten.resize_.default)
def _resize(op: Op, x: Tensor, size: Sequence[int], memory_format: Any = None) -> Tensor:
    if x.shape == tuple(size) and memory_format is None:
        return x
    meta = torch.empty(size, device="meta", memory_format=memory_format or torch.contiguous_format)
    stored = x._node.storage.value.spec.nbytes // x.element_size() - int(x.storage_offset())
    if meta.numel() <= stored:
        return become(x, x.as_strided(size, meta.stride()))
    grown = x.new_empty(math.prod(size))
    if stored > 0:
        grown[:stored] = x.as_strided([stored], [1])
    return become(x, grown.as_strided(size, meta.stride()) if memory_format else grown.view(size))


@handler(aten.resize_as_.default)
def _resize_as(op: Op, x: torch.Tensor, other: torch.Tensor, memory_format: Any = None) -> torch.Tensor:
    return x.resize_(
        other.shape, memory_format=None if memory_format is torch.preserve_format else memory_format
    )


@handler(aten.set_)
def _set(op: Op, x: torch.Tensor, *args: Any, **kwargs: Any) -> Tensor:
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

"""Updates at a point of a split tensor, and the gradients of reads at points. Neither moves the rest of it.

Such a gradient is mostly zeros, and its op is told only their shape. So the forward op notes the layout, under the
number of its autograd node.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch

from onemesh.layout.layout import Layout
from onemesh.layout.strides import dense_strides
from onemesh.ops.creation import kernels
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.protocol.commands import LocalDevice
from onemesh.runtime.protocol.plans import LocalCall, Steps
from onemesh.sharding.op_table import Args, Kwargs, Op, Treatment, aten, handler
from onemesh.tensors.dispatch import run
from onemesh.tensors.spmd import run_steps
from onemesh.tensors.storage import Storage, View
from onemesh.tensors.tensor import Tensor, layout_of
from onemesh.tensors.values import spec_of
from onemesh.tensors.viewing import alias
from onemesh.torch_compat import internals

_MOST_NOTES = 1 << 16
_layouts: OrderedDict[int, Layout] = OrderedDict()
_UPDATES = ("add_", "sub_", "mul_", "div_", "copy_", "fill_", "zero_")


def note_read(x: torch.Tensor) -> None:
    if isinstance(x, Tensor) and x.requires_grad and (layout := layout_of(x)).split_axes:
        _layouts[internals.next_node_number() - 1] = layout.reduced()
        if len(_layouts) > _MOST_NOTES:
            _layouts.popitem(last=False)


def _noted(gradient: torch.Tensor, shape: Sequence[int]) -> Layout | None:
    layout = _layouts.get(internals.running_node_number() or -1) if _layouts else None
    if layout is None or not isinstance(gradient, Tensor):
        return None
    return layout if (layout.shape, layout.mesh) == (tuple(shape), layout_of(gradient).mesh) else None


def zeros_in(layout: Layout, dtype: torch.dtype) -> Tensor:
    def call(rank: int) -> LocalCall:
        shape = layout.local_shape(rank)
        return kernels.filled, (shape, dense_strides(shape), dtype, LocalDevice(), 0), {}

    spec = spec_of(current_pool(), layout, dtype)
    return run_steps(("zeros", spec), lambda: Steps("zeros", layout.mesh, call, [spec.output()]), (), [spec])[
        0
    ]


@handler(aten.select_backward.default)
def _select_backward(op: Op, gradient: Tensor, shape: Sequence[int], dim: int, index: int) -> Any:
    if (layout := _noted(gradient, shape)) is None:
        return run(op, (gradient, shape, dim, index), {})
    result = zeros_in(layout, gradient.dtype)
    result.narrow(dim, index, 1).copy_(gradient.unsqueeze(dim % len(shape)))
    return result


def at_points(op: Op, usual: Treatment) -> Treatment:
    def reading(args: Args, kwargs: Kwargs) -> object:
        note_read(args[0])
        return usual(args, kwargs)

    def zeros(args: Any, kwargs: Kwargs) -> object:
        layout = _noted(*args) if kwargs.get("dtype") in (None, args[0].dtype) else None
        return usual(args, kwargs) if layout is None else zeros_in(layout, args[0].dtype)

    def updating(args: Any, kwargs: Kwargs) -> object:
        x = args[0]
        if type(getattr(x, "_node", None)) is View and (found := _in_storage(x)):
            block, dims = found
            if all(not isinstance(y, torch.Tensor) or _fits(y, x) for y in args[1:]):
                op.func(block, *(_beside(y, x, dims, block.ndim) for y in args[1:]), **kwargs)
                return x
        return usual(args, kwargs)

    if op.func is aten.index.Tensor:
        return reading
    if op.func is aten.new_zeros.default:
        return zeros
    return updating if op.name.startswith("aten.") and op.name.split(".")[1] in _UPDATES else usual


def _in_storage(x: Any) -> tuple[torch.Tensor, list[int]] | None:
    """For a view that selects along a split dimension: its cells as a block of the storage, which is not moved.

    With it come the block's dimensions that are longer than 1.
    """
    storage = x._node.storage
    if type(storage) is not Storage or x.ndim >= len((spec := storage.value.spec).shape) or not x.numel():
        return None
    if spec.layout.partial or spec.gathered_on_use or spec.dtype != x.dtype or internals.lazy_bits(x):
        return None
    by_stride = {stride: dim for dim, stride in enumerate(spec.strides) if spec.shape[dim] > 1}
    long = [(by_stride.get(stride, -1), size) for size, stride in zip(x.shape, x.stride()) if size > 1]
    sizes, dims = dict(long), [dim for dim, _ in long]
    if -1 in dims or dims != sorted(sizes):
        return None
    if not any(split.axes and dim not in sizes for dim, split in enumerate(spec.layout.splits)):
        return None
    block: torch.Tensor = alias(x, storage)
    for stride, dim in by_stride.items():
        start = x._node.offset // stride % spec.shape[dim]
        if (stop := start + sizes.get(dim, 1)) > spec.shape[dim]:
            return None
        if stop - start < spec.shape[dim]:
            block = aten.slice.Tensor(block, dim, start, stop)
    return block, dims


def _fits(y: torch.Tensor, x: torch.Tensor) -> bool:
    return y.ndim <= x.ndim and all(own in (1, size) for own, size in zip(y.shape[::-1], x.shape[::-1]))


def _beside(y: object, x: torch.Tensor, dims: list[int], ndim: int) -> object:
    """An operand of `x`, as one of its block."""
    if not isinstance(y, torch.Tensor) or not y.ndim:
        return y
    spread = y.expand(x.shape).squeeze()
    return spread[tuple(slice(None) if dim in dims else None for dim in range(ndim))]

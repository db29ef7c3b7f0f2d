"""Rules for `zeros_like`, `new_full` and the like: a new tensor that is split as an existing one is."""

import torch

from onemesh.layout.batches import expert_axes
from onemesh.layout.layout import Layout, Split
from onemesh.layout.strides import dense_strides
from onemesh.ops.creation import kernels
from onemesh.ops.registry import rule
from onemesh.ops.results import blank
from onemesh.runtime.protocol.commands import LocalDevice
from onemesh.sharding.calls import Call, Kernel, Local, Operand
from onemesh.sharding.op_table import aten

_FILLS = {"zeros": 0, "ones": 1, "empty": None}


def _split_like(x: Operand, shape: tuple[int, ...]) -> Layout:
    """Split as `x` is in each dimension of equal place and length."""
    kept = {dim: s for dim, s in enumerate(x.layout.splits) if x.ndim == len(shape) and s.size == shape[dim]}
    # Rows for the tokens whose experts' rows `x` has, as in a backward pass, are as many as the whole batch has.
    if len(shape) > 1 and x.shape[1:] == shape[1:] and 0 not in kept and expert_axes(x.layout, 0):
        kept[0] = Split.whole(shape[0]).over(x.layout.mesh, x.layout.splits[0].axes)
    return Layout(x.layout.mesh, tuple(kept.get(dim) or Split.whole(n) for dim, n in enumerate(shape)))


@rule([aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like], free=True)
@rule([aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided], free=True)
def _filled(call: Call, x: Operand, *args: object, **kwargs: object) -> Local | None:
    if kwargs.get("layout") not in (None, torch.strided):
        return None
    same_kind = not kwargs.get("dtype") and kwargs.get("memory_format") in (None, torch.preserve_format)
    if not args and same_kind and x.strides == dense_strides(x.shape):
        call.result = blank(x.shape, x.dtype)  # The meta kernel is slow.
    result = call.result
    layout = _split_like(x, tuple(result.shape))
    fill = next((value for word, value in _FILLS.items() if word in call.op.name), args[-1] if args else None)

    def kernel(rank: int) -> Kernel:
        shape = layout.local_shape(rank)
        strides = dense_strides(shape, result.stride())
        return Kernel(kernels.filled, shape, strides, result.dtype, LocalDevice(), fill)

    is_even = all(isinstance(length, int) for length in layout.lengths)
    return Local([None], [layout], kernel(0) if is_even else kernel)

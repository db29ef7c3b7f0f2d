"""Fourier transforms. Each runs along whole dimensions; several of them take turns, with a move between."""

from collections.abc import Sequence

import torch

from onemesh.ops.registry import rule
from onemesh.sharding.calls import Call, Composite, Operand
from onemesh.sharding.factors import Factors
from onemesh.sharding.op_table import aten


@rule([aten._fft_c2c.default, aten._fft_r2c.default, aten._fft_c2r.default])
def _transform(call: Call, x: Operand, dims: Sequence[int], scaling: int, last: int) -> Factors | Composite:
    """`last` is the op's last argument: `forward`, `onesided`, or the size of the last dimension."""
    op = call.op.func
    labels = [None if dim in dims else dim for dim in range(x.ndim)]
    has_batch = any(label is not None and size > 1 for label, size in zip(labels, x.shape))
    if len(dims) < 2 or has_batch or not x.is_split(*dims):
        return Factors({x: labels}, [labels])

    def in_turns(x: torch.Tensor, *args: object) -> torch.Tensor:
        if op is aten._fft_c2r.default:
            return op(aten._fft_c2c(x, dims[:-1], scaling, False), dims[-1:], scaling, last)
        forward = op is aten._fft_r2c.default or last
        return aten._fft_c2c(op(x, dims[-1:], scaling, last), dims[:-1], scaling, forward)

    return Composite(in_turns)

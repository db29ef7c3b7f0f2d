"""`linear` on a CPU. A few rows against a large matrix, as in decoding, go to `native/linear.c`."""

import torch
from torch import Tensor, float32
from torch.nn import functional

from onemesh.native import _lib

# With more rows the arithmetic counts, at which a BLAS is better. A smaller matrix is not worth the checks.
_MOST_ROWS, _LEAST_WEIGHTS = 16, 1 << 14


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For operands whose shapes torch has accepted."""
    if weight.numel() >= _LEAST_WEIGHTS and weight.ndim == 2 and torch.get_num_threads() == 1:
        outputs, inputs = weight.shape
        rows = x.numel() // inputs
        regular = bias is None or (_is_dense(bias) and bias.shape == (outputs,))
        if rows <= _MOST_ROWS and regular and _is_dense(x) and _is_dense(weight):
            out, addend = x.new_empty((*x.shape[:-1], outputs)), 0 if bias is None else bias.data_ptr()
            if _lib.linear(out.data_ptr(), x.data_ptr(), weight.data_ptr(), addend, rows, outputs, inputs):
                return out
    return functional.linear(x, weight, bias)


def _is_dense(x: Tensor) -> bool:
    return type(x) is Tensor and x.dtype is float32 and x.is_cpu and x.is_contiguous() and not x.is_neg()

"""Products on one core of a CPU, at the shapes for which a BLAS is slow: a few rows, or very many columns."""

import torch
from torch import Tensor, float32
from torch.nn import functional

from onemesh.native import _lib

# With more rows the arithmetic counts, at which a BLAS is better. A smaller matrix is not worth the checks.
_MOST_ROWS, _LEAST_WEIGHTS = 16, 1 << 14
# A vocabulary's logits come a quarter sooner in blocks of columns, whose rows stay in the cache while they are summed.
_MANY_COLUMNS, _BLOCK_COLUMNS = 8192, 1024


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For operands whose shapes torch has accepted. A few rows, as in decoding, go to `native/linear.c`."""
    if weight.numel() >= _LEAST_WEIGHTS and weight.ndim == 2 and torch.get_num_threads() == 1:
        outputs, inputs = weight.shape
        rows = x.numel() // inputs
        regular = bias is None or (_is_dense(bias) and bias.shape == (outputs,))
        if rows <= _MOST_ROWS and regular and _is_dense(x) and _is_dense(weight):
            out, addend = x.new_empty((*x.shape[:-1], outputs)), 0 if bias is None else bias.data_ptr()
            if _lib.linear(out.data_ptr(), x.data_ptr(), weight.data_ptr(), addend, rows, outputs, inputs):
                return out
    return functional.linear(x, weight, bias)


def mm(a: Tensor, b: Tensor) -> Tensor:
    wide = b.shape[1] >= _MANY_COLUMNS and len(a) > _MOST_ROWS
    if not (wide and _is_dense(a) and _is_dense(b.T) and torch.get_num_threads() == 1):
        return torch.mm(a, b)
    out = a.new_empty((len(a), b.shape[1]))
    for columns, block in zip(b.split(_BLOCK_COLUMNS, 1), out.split(_BLOCK_COLUMNS, 1)):
        torch.mm(a, columns, out=block)
    return out


def _is_dense(x: Tensor) -> bool:
    return type(x) is Tensor and x.dtype is float32 and x.is_cpu and x.is_contiguous() and not x.is_neg()

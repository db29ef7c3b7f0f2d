"""Normalisation as CUDA's kernels take and give it: parameters of the input's dtype, and statistics in float32."""

import torch

from .ops import kernel

aten = torch.ops.aten


def _widened(*arguments):
    halves = (torch.float16, torch.bfloat16)
    return [x.float() if torch.is_tensor(x) and x.dtype in halves else x for x in arguments]


def _narrowed(results, dtypes):
    return tuple(x if x is None or dtype is None else x.to(dtype) for x, dtype in zip(results, dtypes))


def _require_dtype(dtype, *tensors):
    for tensor in tensors:
        if tensor is not None and tensor.dtype != dtype:
            raise RuntimeError(f"expected scalar type {dtype} but found {tensor.dtype}")


def _require_contiguous(*tensors):
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise RuntimeError("Expected X.is_contiguous(memory_format) to be true, but got false.")


@kernel("native_layer_norm")
def _layer_norm(x, shape, weight, bias, eps):
    _require_dtype(x.dtype, weight, bias)
    return _narrowed(aten.native_layer_norm(*_widened(x, shape, weight, bias, eps)), [x.dtype, None, None])


@kernel("native_layer_norm_backward")
def _layer_norm_backward(gradient, x, shape, mean, inverse, weight, bias, wanted):
    _require_dtype(x.dtype, gradient, weight, bias)
    _require_dtype(_widened(x)[0].dtype, mean, inverse)
    arguments = _widened(gradient, x, shape, mean, inverse, weight, bias, wanted)
    return _narrowed(aten.native_layer_norm_backward(*arguments), [x.dtype] * 3)


@kernel("native_group_norm")
def _group_norm(x, weight, bias, *rest):
    """Unlike the others, it keeps its statistics in the input's dtype."""
    _require_contiguous(x)
    _require_dtype(x.dtype, weight, bias)
    return _narrowed(aten.native_group_norm(*_widened(x, weight, bias), *rest), [x.dtype] * 3)


@kernel("native_group_norm_backward")
def _group_norm_backward(gradient, x, mean, inverse, weight, *rest):
    _require_contiguous(gradient, x)
    _require_dtype(x.dtype, gradient, mean, inverse, weight)
    arguments = _widened(gradient, x, mean, inverse, weight)
    return _narrowed(aten.native_group_norm_backward(*arguments, *rest), [x.dtype] * 3)

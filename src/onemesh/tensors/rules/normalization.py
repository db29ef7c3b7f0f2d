"""Softmax and normalisation layers."""

from collections.abc import Sequence
from typing import Any

import torch

from onemesh.tensors.calls import Call, Composite, Operand
from onemesh.tensors.factors import Factors
from onemesh.tensors.ops import aten
from onemesh.tensors.rules.reductions import widened
from onemesh.tensors.rules.registry import dims_of, rule


def _shifted(x: torch.Tensor, dim: int) -> torch.Tensor:
    x = widened(x)
    return x - x.amax(dim, keepdim=True)


def _softmax(x: torch.Tensor, dim: int, *args: Any) -> torch.Tensor:
    powers = _shifted(x, dim).exp_()
    return powers.div_(powers.sum(dim, keepdim=True))


def _safe_softmax(x: torch.Tensor, dim: int, dtype: Any = None) -> torch.Tensor:
    return _softmax(x.to(dtype or x.dtype), dim).masked_fill_(x.isneginf().all(dim, keepdim=True), 0)


def _log_softmax(x: torch.Tensor, dim: int, *args: Any) -> torch.Tensor:
    x = _shifted(x, dim)
    return x.sub_(x.exp().sum(dim, keepdim=True).log())


def _softmax_backward(gradient: torch.Tensor, y: torch.Tensor, dim: int, *args: Any) -> torch.Tensor:
    product = widened(gradient) * y
    return product - y * product.sum(dim, keepdim=True)


def _log_softmax_backward(gradient: torch.Tensor, y: torch.Tensor, dim: int, *args: Any) -> torch.Tensor:
    return gradient - widened(y).exp() * widened(gradient).sum(dim, keepdim=True)


_ACROSS_WORKERS = {
    aten._softmax.default: _softmax,
    aten._safe_softmax.default: _safe_softmax,
    aten._log_softmax.default: _log_softmax,
    aten._softmax_backward_data.default: _softmax_backward,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
}


@rule(list(_ACROSS_WORKERS))
def _softmax_rule(call: Call, *args: Any) -> Factors | Composite:
    labels = range(call.operands[0].ndim)
    dims = dims_of(len(labels), call.argument("dim"))
    if any(x.is_split(*dims) and x.numel() for x in call.operands):
        return Composite(_ACROSS_WORKERS[call.op.func])  # type: ignore[arg-type]
    return Factors(dict.fromkeys(call.operands, labels), [labels], dims)


def _rows(x: Operand, shape: Sequence[int]) -> tuple[list[int | None], list[None]]:
    """Labels of a layer norm's input, and of its weight: the normalised dimensions are whole."""
    inner = [None] * len(shape)
    return [*range(x.ndim - len(shape)), *inner], inner


@rule(aten.native_layer_norm.default)
def _layer_norm(call: Call, x: Operand, shape: Sequence[int], *rest: Any) -> Factors:
    rows, _ = _rows(x, shape)
    # The meta kernel has a GPU's dtypes for the statistics.
    return Factors({x: rows}, [rows] * 3, probe=call.mesh.device_type == "cpu")


@rule(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    call: Call, gradient: Operand, x: Operand, shape: Sequence[int], mean: Operand, rstd: Operand, *rest: Any
) -> Factors:
    rows, inner = _rows(x, shape)
    return Factors(dict.fromkeys((gradient, x, mean, rstd), rows), [rows, inner, inner])

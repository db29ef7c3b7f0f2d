"""The local halves of normalisation layers. Channels are dimension 1."""

from collections.abc import Sequence
from typing import Any

import torch

from onemesh.worker.steps import resolve

aten = torch.ops.aten
Maybe = torch.Tensor | None


def _widened(*tensors: Any) -> list[Any]:
    return [
        t.to(torch.promote_types(t.dtype, torch.float32)) if isinstance(t, torch.Tensor) else t
        for t in tensors
    ]


def evened(function: Any, widen: bool, /, *args: Any) -> Any:
    """For kernels that take only contiguous tensors, and no mix of dtypes."""
    args = tuple(x.contiguous() if isinstance(x, torch.Tensor) else x for x in args)
    return resolve(function)(*_widened(*args) if widen else args)


def moments(x: torch.Tensor) -> torch.Tensor:
    """The count, mean and variance of each channel of a piece, as one row of a table with a row for each piece."""
    [x] = _widened(x)
    if not x.numel():
        return x.new_zeros(1, 3, x.shape[1])
    mean, variance = aten.batch_norm_update_stats.default(x, None, None, 0.0)
    return torch.stack([torch.full_like(mean, x.numel() // x.shape[1]), mean, variance])[None]


def combined(table: torch.Tensor, old_mean: Maybe, old_variance: Maybe, momentum: float, eps: float) -> Any:
    """The mean, variance and inverse deviation of all pieces, and the new running statistics.

    The variance is that within the pieces plus that between them, so nothing cancels.
    """
    counts, means, variances = table.double().unbind(1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count
    variance = (counts * (variances + (means - mean).square())).sum(0) / count
    running = [
        None if old is None else momentum * new + (1 - momentum) * old
        for old, new in ((old_mean, mean), (old_variance, variance * count / (count - 1)))
    ]
    return mean, variance, (variance + eps).rsqrt(), *running


def normalized(x: torch.Tensor, weight: Maybe, bias: Maybe, mean: Any, variance: Any, eps: float) -> Any:
    """With statistics that are given."""
    return aten.native_batch_norm.default(x, *_widened(weight, bias, mean, variance), False, 0.0, eps)[0]


def trained(
    x: torch.Tensor, weight: Maybe, bias: Maybe, mean: Maybe, variance: Maybe, momentum: float, eps: float
) -> Any:
    """Batch norm of whole channels. The new running statistics are results, and the old ones are left alone."""
    running = [None if old is None else old.clone() for old in (mean, variance)]
    return *aten.native_batch_norm.default(x, weight, bias, *running, True, momentum, eps), *running


def backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    weight: Maybe,
    mean: torch.Tensor,
    spread: torch.Tensor,
    train: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Any:
    """`spread` is the inverse deviation in training, or else the variance."""
    weight, mean, spread = _widened(weight, mean, spread)
    weight = torch.ones_like(mean) if weight is None else weight
    statistics = (None, None, mean, spread) if train else (mean, spread, mean, (spread + eps).rsqrt())
    return aten.native_batch_norm_backward.default(gradient, x, weight, *statistics, train, eps, wanted)


def sums(gradient: torch.Tensor, x: torch.Tensor, mean: torch.Tensor, inverse: torch.Tensor) -> Any:
    """This piece's terms of the gradients of weight and bias."""
    variance = _widened(inverse)[0].pow(-2)
    return backward(gradient, x, None, mean, variance, False, 0.0, [False, True, True])[1:]


def input_gradient(gradient: torch.Tensor, x: torch.Tensor, count: int, *channels: Any) -> torch.Tensor:
    shaped: list[Any] = [v if v is None else v.view(-1, *[1] * (x.ndim - 2)) for v in _widened(*channels)]
    weight, mean, inverse, by_weight, by_bias = shaped
    scale = inverse if weight is None else weight * inverse
    result = torch.addcmul(scale * by_bias / -count, x - mean, scale * inverse * by_weight / -count)
    return result.addcmul_(gradient, scale)

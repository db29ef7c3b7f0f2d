"""Batch norm, and with it instance norm. Statistics are those of the whole batch, however it is split.

The ops here write nothing: running statistics are results, which are then copied, so they may be plain tensors.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from onemesh.layout.layout import Split
from onemesh.ops.registry import composite, define, rule
from onemesh.ops.results import blank, image_format, wide
from onemesh.sharding.calls import Call, Composite, Local, Operand
from onemesh.sharding.factors import Factors
from onemesh.sharding.op_table import UNTRUSTED_META, aten, overloads

Maybe = torch.Tensor | None


def _widened(*tensors: Any) -> list[Any]:
    return [
        t.to(torch.promote_types(t.dtype, torch.float32)) if isinstance(t, torch.Tensor) else t
        for t in tensors
    ]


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


def _others(x: Operand) -> list[int]:
    return [0, *range(2, x.ndim)]


def _like(x: Operand | None) -> torch.Tensor | None:
    return None if x is None else blank(x.shape, x.dtype, image_format(x))


def _channels(x: Operand, dtype: torch.dtype | None = None) -> torch.Tensor:
    return blank(x.shape[1:2], dtype or wide(x.dtype))


def _by_channel(call: Call, *results: Any, whole: Sequence[int] = ()) -> Factors:
    """Images have a factor for each dimension, and vectors that of the channels."""
    call.result = results if len(results) > 1 else results[0]

    def labels(x: Any) -> Sequence[int]:
        return [1] if x is None or x.ndim == 1 else range(x.ndim)

    return Factors({x: labels(x) for x in call.operands}, [*map(labels, results)], whole)


def _moments_rule(call: Call, x: Operand) -> Local:
    layout, mesh = x.layout.reduced(), call.mesh
    axes = tuple(axis for axis in layout.split_axes if axis not in layout.splits[1].axes)
    pieces = Split.whole(math.prod(mesh.shape[axis] for axis in axes)).over(mesh, axes)
    call.result = blank((pieces.size, 3, x.shape[1]), wide(x.dtype))
    return Local([layout], [layout.with_splits([pieces, Split.whole(3), layout.splits[1]])])


def _combined_rule(call: Call, table: Operand, mean: Any, variance: Any, *args: Any) -> Factors:
    call.result = (*(blank(table.shape[2:], table.dtype) for _ in range(3)), _like(mean), _like(variance))
    return Factors({table: [None, None, "c"], mean: "c", variance: "c"}, ["c"] * 5, small=True)


def _trained_rule(
    call: Call, x: Operand, weight: Any, bias: Any, mean: Any, variance: Any, *args: Any
) -> Any:
    saved = _channels(x), _channels(x)
    return _by_channel(call, _like(x), *saved, _like(mean), _like(variance), whole=_others(x))


_moments = define(moments, _moments_rule)
_combined = define(combined, _combined_rule, scalars=(3, 4))
_trained = define(trained, _trained_rule, scalars=(5, 6))
_normalized = define(normalized, lambda call, x, *args: _by_channel(call, _like(x)), scalars=(5,))
_sums = define(sums, lambda call, _, x, *args: _by_channel(call, _channels(x), _channels(x)))
_input_gradient = define(input_gradient, lambda call, _, x, *args: _by_channel(call, _like(x)))


def _across_pieces(x: Any, weight: Any, bias: Any, old_mean: Any, old_variance: Any, *numbers: float) -> Any:
    mean, variance, inverse, *running = _combined(_moments(x), old_mean, old_variance, *numbers)
    return _normalized(x, weight, bias, mean, variance, numbers[1]), mean, inverse, *running


def statistics_dtype(call: Call, x: Operand, parameters: Sequence[Operand | None]) -> torch.dtype:
    dtypes = {parameter.dtype for parameter in parameters if parameter is not None}
    if len(dtypes) > 1 or not dtypes <= {x.dtype, wide(x.dtype)} or not x.dtype.is_floating_point:
        names = " and ".join(sorted(map(str, dtypes)))
        raise RuntimeError(f"{call.op.name} cannot take an input of {x.dtype} with parameters of {names}.")
    return call.device.statistics_dtype(x.dtype, next(iter(dtypes), x.dtype))


@rule(aten.native_batch_norm.default, free=True)
def _batch_norm(call: Call, x: Operand, *args: Any) -> Composite | None:
    *parameters, training, _, _ = args
    if x.ndim < 2 or not x.numel():
        return None
    if not training and None in parameters[2:]:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    if wrong := [p.shape for p in parameters if p is not None and p.shape != x.shape[1:2]]:
        raise RuntimeError(
            f"Batch norm of {x.shape[1]} channels cannot take a parameter of shape {wrong[0]}."
        )
    dtype = statistics_dtype(call, x, parameters)
    call.result = (_like(x), *(blank([x.shape[1] * training], dtype) for _ in range(2)))

    def evaluate(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
        result = _normalized(x, weight, bias, mean, variance, rest[-1])
        return result, result.new_empty(0, dtype=dtype), result.new_empty(0, dtype=dtype)

    function = _across_pieces if x.is_split(*_others(x)) else _trained

    def train(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, _: bool, *numbers: float) -> Any:
        results = function(x, weight, bias, mean, variance, *numbers)
        for running, new in zip((mean, variance), results[3:]):
            if running is not None:
                running.data.copy_(new)  # as in torch, autograd does not count this as a change
        return results[:3]

    return Composite(train if training else evaluate)


# Their meta kernels give a GPU's shapes and dtypes for the statistics.
UNTRUSTED_META.update(overloads([aten._native_batch_norm_legit, aten._native_batch_norm_legit_no_training]))
UNTRUSTED_META.update(overloads([aten._native_batch_norm_legit_functional, aten._batch_norm_with_update]))
composite(aten._native_batch_norm_legit.default)(lambda *args: aten.native_batch_norm(*args))


@composite(aten._native_batch_norm_legit.no_stats)
def _without_statistics(x: Any, weight: Any, bias: Any, *args: Any) -> Any:
    return aten.native_batch_norm(x, weight, bias, None, None, *args)


@composite(aten._native_batch_norm_legit_no_training.default)
def _in_evaluation(*args: Any) -> Any:
    return aten.native_batch_norm(*args[:5], False, *args[5:])


@composite(aten._native_batch_norm_legit_functional.default)
def _functional(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *args: Any) -> Any:
    running = mean.clone(), variance.clone()
    return *aten.native_batch_norm(x, weight, bias, *running, *args), *running


@composite(aten._batch_norm_with_update.default)
def _with_update(*args: Any) -> Any:
    """The last result is cuDNN's scratch space."""
    results = aten.native_batch_norm(*args[:5], True, *args[5:])
    return *results, results[0].new_empty(0, dtype=torch.uint8)


composite(aten.batch_norm_backward.default)(lambda *args: aten.native_batch_norm_backward(*args[:-1]))


def _backward_rule(call: Call, gradient: Operand, x: Operand, *args: Any) -> Factors:
    weight, _, _, train, _, wanted = args
    results = _like(x), _channels(x, weight and weight.dtype), _channels(x, weight and weight.dtype)
    kept = [result if asked else None for result, asked in zip(results, wanted)]
    return _by_channel(call, *kept, whole=_others(x) if train else ())


_local_backward = define(backward, _backward_rule, scalars=(6,))


@rule(aten.native_batch_norm_backward.default, free=True)
def _backward(call: Call, gradient: Operand, x: Operand, weight: Operand | None, *args: Any) -> Any:
    *_, train, _, wanted = args
    if not x.numel() or not any(wanted):
        return None
    dtype = (weight or args[2 if train else 0]).dtype
    results = _like(x), _channels(x, dtype), _channels(x, dtype)
    call.result = tuple(result if asked else None for result, asked in zip(results, wanted))
    across, count = train and x.is_split(*_others(x)), x.numel() // x.shape[1]

    def backward(gradient: Any, x: Any, weight: Any, *args: Any) -> Any:
        statistics = args[2:4] if train else args[:2]
        if not across:
            return _local_backward(gradient, x, weight, *statistics, *args[4:])
        totals = _sums(gradient, x, *statistics)
        return _input_gradient(gradient, x, count, weight, *statistics, *totals) if wanted[
            0
        ] else None, *totals

    return Composite(backward)

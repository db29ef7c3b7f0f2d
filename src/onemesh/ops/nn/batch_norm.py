"""Batch norm, and with it instance norm. Statistics are those of the whole batch, however it is split.

Kernels, which workers run, come first, and rules after. No kernel writes to an argument: running statistics
are results, which are then copied, so they may be plain tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onemesh.layout.layout import Split
from onemesh.ops.registry import composite, define, rule
from onemesh.ops.results import blank, image_format, wide
from onemesh.runtime.protocol.commands import Scalar
from onemesh.sharding.calls import Call, Composite, Local, Operand
from onemesh.sharding.factors import Factors
from onemesh.sharding.op_table import UNTRUSTED_META, aten, overloads

Maybe = Tensor | None
Results = tuple[Maybe, ...]


def at_least_float32(*values: object) -> list[Any]:
    """Values that are no tensors pass through."""
    return [x.to(torch.promote_types(x.dtype, torch.float32)) if isinstance(x, Tensor) else x for x in values]


def piece_moments(x: Tensor) -> Tensor:
    """The count, mean and variance of each channel of a piece, as one row of a table with a row for each piece."""
    [x] = at_least_float32(x)
    if not x.numel():
        return x.new_zeros(1, 3, x.shape[1])
    mean, variance = aten.batch_norm_update_stats.default(x, None, None, 0.0)
    return torch.stack([torch.full_like(mean, x.numel() // x.shape[1]), mean, variance])[None]


def merge_moments(
    table: Tensor, old_mean: Maybe, old_variance: Maybe, momentum: float, eps: float
) -> Results:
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


def batch_norm_eval(x: Tensor, eps: float, *channels: Maybe) -> Tensor:
    """Batch norm with given statistics. `channels` are the weight, bias, mean and variance."""
    return aten.native_batch_norm.default(x, *at_least_float32(*channels), False, 0.0, eps)[0]


def batch_norm_train(
    x: Tensor, weight: Maybe, bias: Maybe, mean: Maybe, variance: Maybe, momentum: float, eps: float
) -> Results:
    """Batch norm of whole channels. The new running statistics are results, and the old ones are left alone."""
    running = [None if old is None else old.clone() for old in (mean, variance)]
    return *aten.native_batch_norm.default(x, weight, bias, *running, True, momentum, eps), *running


def batch_norm_gradients(
    gradient: Tensor, x: Tensor, train: bool, wanted: Sequence[bool], eps: float, *channels: Maybe
) -> Results:
    """`channels` are the weight, the mean, and the inverse deviation in training or else the variance."""
    weight, mean, spread = at_least_float32(*channels)
    weight = torch.ones_like(mean) if weight is None else weight
    statistics = (None, None, mean, spread) if train else (mean, spread, mean, (spread + eps).rsqrt())
    return aten.native_batch_norm_backward.default(gradient, x, weight, *statistics, train, eps, wanted)


def gradient_sums(gradient: Tensor, x: Tensor, mean: Tensor, inverse: Tensor) -> Results:
    """This piece's terms of the gradients of weight and bias."""
    variance = at_least_float32(inverse)[0].pow(-2)
    return batch_norm_gradients(gradient, x, False, [False, True, True], 0.0, None, mean, variance)[1:]


def input_gradient(gradient: Tensor, x: Tensor, count: int, *channels: Maybe) -> Tensor:
    """In training, given the whole batch's statistics and the gradients of weight and bias."""
    shape = (-1, *[1] * (x.ndim - 2))
    shaped: list[Any] = [v if v is None else v.view(shape) for v in at_least_float32(*channels)]
    weight, mean, inverse, by_weight, by_bias = shaped
    scale = inverse if weight is None else weight * inverse
    result = torch.addcmul(scale * by_bias / -count, x - mean, scale * inverse * by_weight / -count)
    return result.addcmul_(gradient, scale)


def _reduced_dims(x: Operand) -> list[int]:
    return [0, *range(2, x.ndim)]


def _like(x: Operand | None) -> Maybe:
    return None if x is None else blank(x.shape, x.dtype, image_format(x))


def _channels(x: Operand, dtype: torch.dtype | None = None) -> Tensor:
    return blank(x.shape[1:2], dtype or wide(x.dtype))


def _by_channel(call: Call, *results: Maybe, whole: Sequence[int] = ()) -> Factors:
    """Images have a factor for each dimension, and vectors that of the channels."""
    call.result = results if len(results) > 1 else results[0]

    def labels(x: Operand | Maybe) -> Sequence[int]:
        return [1] if x is None or x.ndim == 1 else range(x.ndim)

    return Factors({x: labels(x) for x in call.operands}, [*map(labels, results)], whole)


def _moments_rule(call: Call, x: Operand) -> Local:
    layout, mesh = x.layout.reduced(), call.mesh
    axes = tuple(axis for axis in layout.split_axes if axis not in layout.splits[1].axes)
    pieces = Split.whole(math.prod(mesh.shape[axis] for axis in axes)).over(mesh, axes)
    call.result = blank((pieces.size, 3, x.shape[1]), wide(x.dtype))
    return Local([layout], [layout.with_splits([pieces, Split.whole(3), layout.splits[1]])])


def _merge_rule(
    call: Call, table: Operand, mean: Operand | None, variance: Operand | None, *numbers: Scalar
) -> Factors:
    call.result = (*(blank(table.shape[2:], table.dtype) for _ in range(3)), _like(mean), _like(variance))
    return Factors({table: [None, None, "c"], mean: "c", variance: "c"}, ["c"] * 5, small=True)


def _train_rule(call: Call, x: Operand, *args: Any) -> Factors:
    _, _, mean, variance, _, _ = args
    saved = _channels(x), _channels(x)
    return _by_channel(call, _like(x), *saved, _like(mean), _like(variance), whole=_reduced_dims(x))


def _gradient_results(x: Operand, dtype: torch.dtype | None, wanted: Sequence[bool]) -> Results:
    results = _like(x), _channels(x, dtype), _channels(x, dtype)
    return tuple(result if asked else None for result, asked in zip(results, wanted))


def _gradients_rule(call: Call, gradient: Operand, x: Operand, *args: Any) -> Factors:
    train, wanted, _, weight, _, _ = args
    results = _gradient_results(x, weight and weight.dtype, wanted)
    return _by_channel(call, *results, whole=_reduced_dims(x) if train else ())


# Each kernel as an op of our own, which the composites below call on whole tensors.
_piece_moments = define(piece_moments, _moments_rule)
_merge_moments = define(merge_moments, _merge_rule, scalars=(3, 4))
_train = define(batch_norm_train, _train_rule, scalars=(5, 6))
_eval = define(batch_norm_eval, lambda call, x, *args: _by_channel(call, _like(x)), scalars=(1,))
_gradients = define(batch_norm_gradients, _gradients_rule, scalars=(4,))
_sums = define(gradient_sums, lambda call, _, x, *args: _by_channel(call, _channels(x), _channels(x)))
_input_gradient = define(input_gradient, lambda call, _, x, *args: _by_channel(call, _like(x)))


def _train_across_pieces(
    x: Tensor, weight: Maybe, bias: Maybe, mean: Maybe, variance: Maybe, momentum: float, eps: float
) -> Results:
    mean, variance, inverse, *running = _merge_moments(_piece_moments(x), mean, variance, momentum, eps)
    return _eval(x, eps, weight, bias, mean, variance), mean, inverse, *running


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

    def evaluate(x: Tensor, *args: object) -> Results:
        *channels, _, _, eps = args
        result = _eval(x, eps, *channels)
        return result, result.new_empty(0, dtype=dtype), result.new_empty(0, dtype=dtype)

    function: Callable[..., Results] = _train_across_pieces if x.is_split(*_reduced_dims(x)) else _train

    def train(x: Tensor, weight: Maybe, bias: Maybe, mean: Maybe, variance: Maybe, *args: float) -> Results:
        _, momentum, eps = args
        results = function(x, weight, bias, mean, variance, momentum, eps)
        for running, new in zip((mean, variance), results[3:]):
            if running is not None and new is not None:
                running.data.copy_(new)  # as in torch, autograd does not count this as a change
        return results[:3]

    return Composite(train if training else evaluate)


# Their meta kernels give a GPU's shapes and dtypes for the statistics.
UNTRUSTED_META.update(overloads([aten._native_batch_norm_legit, aten._native_batch_norm_legit_no_training]))
UNTRUSTED_META.update(overloads([aten._native_batch_norm_legit_functional, aten._batch_norm_with_update]))
composite(aten._native_batch_norm_legit.default)(lambda *args: aten.native_batch_norm(*args))
composite(aten.batch_norm_backward.default)(lambda *args: aten.native_batch_norm_backward(*args[:-1]))


@composite(aten._native_batch_norm_legit.no_stats)
def _without_statistics(x: Tensor, weight: Maybe, bias: Maybe, *args: object) -> Results:
    return aten.native_batch_norm(x, weight, bias, None, None, *args)


@composite(aten._native_batch_norm_legit_no_training.default)
def _in_evaluation(*args: object) -> Results:
    return aten.native_batch_norm(*args[:5], False, *args[5:])


@composite(aten._native_batch_norm_legit_functional.default)
def _functional(x: Tensor, weight: Maybe, bias: Maybe, mean: Tensor, var: Tensor, *args: object) -> Results:
    running = mean.clone(), var.clone()
    return *aten.native_batch_norm(x, weight, bias, *running, *args), *running


@composite(aten._batch_norm_with_update.default)
def _with_update(*args: object) -> Results:
    """The last result is cuDNN's scratch space."""
    results = aten.native_batch_norm(*args[:5], True, *args[5:])
    return *results, results[0].new_empty(0, dtype=torch.uint8)


@rule(aten.native_batch_norm_backward.default, free=True)
def _batch_norm_backward(call: Call, gradient: Operand, x: Operand, *args: Any) -> Composite | None:
    weight, running_mean, _, saved_mean, _, train, _, wanted = args
    if not x.numel() or not any(wanted):
        return None
    call.result = _gradient_results(x, (weight or (saved_mean if train else running_mean)).dtype, wanted)
    across, count = train and x.is_split(*_reduced_dims(x)), x.numel() // x.shape[1]

    def backward(gradient: Tensor, x: Tensor, weight: Maybe, *args: object) -> Results:
        statistics, eps = args[2:4] if train else args[:2], args[5]
        if not across:
            return _gradients(gradient, x, train, wanted, eps, weight, *statistics)
        sums = _sums(gradient, x, *statistics)
        by_input = _input_gradient(gradient, x, count, weight, *statistics, *sums) if wanted[0] else None
        return by_input, *sums

    return Composite(backward)

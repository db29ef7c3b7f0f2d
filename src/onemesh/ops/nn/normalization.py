"""Softmax, layer norm and group norm: torch's own kernel on whole rows, or else a composite of reductions.

The one kernel of our own, which workers run, comes first, and rules after.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from onemesh.layout import spans
from onemesh.ops.nn.batch_norm import Maybe, Results, at_least_float32, statistics_dtype
from onemesh.ops.registry import dims_of, rule
from onemesh.ops.results import blank, image_format, widened
from onemesh.runtime.protocol.functions import resolve
from onemesh.sharding.calls import Call, Composite, Kernel, Operand
from onemesh.sharding.factors import Factors, Labels, Place
from onemesh.sharding.op_table import aten
from onemesh.torch_compat.internals import OpOverload


def run_contiguous(function: str, widen: bool, /, *args: object) -> Results:
    """Run an op whose kernel takes only contiguous tensors and no mix of dtypes. `widen` makes halves float32."""
    args = tuple(x.contiguous() if isinstance(x, Tensor) else x for x in args)
    return resolve(function)(*at_least_float32(*args) if widen else args)


def _shifted(x: Tensor, dim: int) -> Tensor:
    x = widened(x)
    return x - x.amax(dim, keepdim=True)


def _softmax(x: Tensor, dim: int, *args: object) -> Tensor:
    powers = _shifted(x, dim).exp_()
    return powers.div_(powers.sum(dim, keepdim=True))


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _softmax(x.to(dtype or x.dtype), dim).masked_fill_(x.isneginf().all(dim, keepdim=True), 0)


def _log_softmax(x: Tensor, dim: int, *args: object) -> Tensor:
    x = _shifted(x, dim)
    return x.sub_(x.exp().sum(dim, keepdim=True).log())


def _softmax_backward(gradient: Tensor, y: Tensor, dim: int, *args: object) -> Tensor:
    product = widened(gradient) * y
    return product - y * product.sum(dim, keepdim=True)


def _log_softmax_backward(gradient: Tensor, y: Tensor, dim: int, *args: object) -> Tensor:
    return gradient - widened(y).exp() * widened(gradient).sum(dim, keepdim=True)


_ACROSS_WORKERS: dict[OpOverload, Callable[..., Tensor]] = {
    aten._softmax.default: _softmax,
    aten._safe_softmax.default: _safe_softmax,
    aten._log_softmax.default: _log_softmax,
    aten._softmax_backward_data.default: _softmax_backward,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
}


@rule(list(_ACROSS_WORKERS))
def _softmax_rule(call: Call, *args: object) -> Factors | Composite:
    labels = range(call.operands[0].ndim)
    dims = dims_of(len(labels), call.argument("dim"))
    if any(x.is_split(*dims) and x.numel() for x in call.operands):
        return Composite(_ACROSS_WORKERS[call.op.func])
    return Factors(dict.fromkeys(call.operands, labels), [labels], dims, any_length=dims)


def _standardized(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, ...]:
    """`x` with mean 0 and variance 1, the mean and the inverse deviation. Two passes, so that nothing cancels."""
    x = widened(x)
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    inverse = (centred.square().mean(dims, keepdim=True) + eps).rsqrt()
    return centred.mul_(inverse), mean, inverse


def _affine(x: Tensor, weight: Maybe, bias: Maybe) -> Tensor:
    x = x if weight is None else x.mul_(weight)
    return x if bias is None else x.add_(bias)


def _gradients(
    gradient: Tensor, unit: Tensor, inverse: Tensor, weight: Maybe, dims: list[int], shared: list[int]
) -> tuple[Tensor, ...]:
    """`unit` is the standardized input. The weight is the same along the `shared` dimensions."""
    gradient = widened(gradient)
    scaled = gradient if weight is None else gradient * weight
    along = unit * (scaled * unit).mean(dims, keepdim=True)
    sums = (terms.sum(shared) if shared else terms for terms in (gradient * unit, gradient))
    return (scaled - scaled.mean(dims, keepdim=True) - along) * inverse, *sums


def _kernel(call: Call, x: Operand, others: Sequence[Operand | None], **changes: object) -> Kernel:
    """Operands may be as only the CPU's kernels take them: channels last, or half with float32 weights."""
    kernel = call.kernel(**changes)
    if call.device.flexible_norms:
        return kernel
    mixed = any(other is not None and other.dtype != x.dtype for other in others)
    return Kernel(run_contiguous, kernel.function, mixed, *kernel.args)


def _group_format(call: Call, x: Operand) -> torch.memory_format:
    return image_format(x) if call.device.flexible_norms else torch.contiguous_format


def _group_statistics(call: Call, x: Operand, weight: Operand | None, bias: Operand | None) -> torch.dtype:
    """Unlike the other norms, group norm keeps its statistics in the dtype of its weights on every device."""
    statistics_dtype(call, x, (weight, bias))
    return (weight or bias or x).dtype


def _gradient_results(
    call: Call, x: Operand, weight: Operand | None, shape: Sequence[int], order: torch.memory_format
) -> Results:
    """The gradients of input, weight and bias that a backward op is asked for."""
    dtype = (weight or x).dtype
    results = blank(x.shape, x.dtype, order), blank(shape, dtype), blank(shape, dtype)
    return tuple(result if asked else None for result, asked in zip(results, call.argument("output_mask")))


def _row_labels(x: Operand, shape: Sequence[int]) -> tuple[list[int | None], list[int]]:
    """Labels of a layer norm's input, in which the normalised dimensions are whole; and those dimensions."""
    outer = x.ndim - len(shape)
    return [*range(outer), *[None] * len(shape)], [*range(outer, x.ndim)]


@rule(aten.native_layer_norm.default)
def _layer_norm(
    call: Call, x: Operand, shape: Sequence[int], weight: Operand | None, bias: Operand | None, eps: float
) -> Factors | Composite:
    given = [x.shape[x.ndim - len(shape) :], *(p.shape for p in (weight, bias) if p is not None)]
    if not shape or set(given) != {tuple(shape)}:
        call.result  # noqa: B018 - torch's own error
    rows, dims = _row_labels(x, shape)
    statistic = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    dtype = statistics_dtype(call, x, (weight, bias))
    call.result = blank(x.shape, x.dtype), blank(statistic, dtype), blank(statistic, dtype)
    if not (x.is_split(*dims) and x.numel()):
        return Factors(
            {x: rows}, [rows] * 3, small=True, kernel=lambda _: _kernel(call, x, (weight, bias)), placed=()
        )

    def layer_norm(x: Tensor, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: float) -> Results:
        unit, mean, inverse = _standardized(x, dims, eps)
        return _affine(unit, weight, bias), mean, inverse

    return Composite(layer_norm)


@rule(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    call: Call, gradient: Operand, x: Operand, shape: Sequence[int], *args: object
) -> Factors | Composite:
    mean, inverse, weight, bias = map(call.argument, ("mean", "rstd", "weight", "bias"))
    rows, dims = _row_labels(x, shape)
    call.result = _gradient_results(call, x, weight or bias, shape, torch.contiguous_format)
    if not (x.is_split(*dims) and x.numel()):
        inputs = dict.fromkeys((gradient, x, mean, inverse), rows)
        outputs: list[Labels] = [rows, [None] * len(dims), [None] * len(dims)]
        return Factors(
            inputs, outputs, small=True, kernel=lambda _: _kernel(call, x, (weight, bias)), placed=()
        )

    def backward(
        gradient: Tensor, x: Tensor, _: object, mean: Tensor, inverse: Tensor, weight: Maybe, *args: object
    ) -> Results:
        return _gradients(gradient, (widened(x) - mean) * inverse, inverse, weight, dims, [*range(dims[0])])

    return Composite(backward)


def _grouped(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1))


def _per_channel(parameter: Maybe, groups: int, ndim: int) -> Maybe:
    return None if parameter is None else parameter.view(groups, -1, *[1] * (ndim - 2))


def _by_batch(call: Call, x: Operand, parameters: Sequence[Operand | None], *outputs: Labels) -> Factors:
    """Only the batch is split. `outputs` label the results after the first, which is like `x`."""
    inputs = {o: ["n", *[None] * (o.ndim - 1)] for o in call.operands if o not in parameters}

    def kernel(place: Place) -> Kernel:
        return _kernel(call, x, call.operands, N=spans.length(place.spans["n"]))

    return Factors(inputs, [inputs[x], *outputs], small=True, kernel=kernel)


@rule(aten.native_group_norm.default)
def _group_norm(call: Call, x: Operand, *args: object) -> Factors | Composite:
    weight, bias, groups, eps = map(call.argument, ("weight", "bias", "group", "eps"))
    dtype = _group_statistics(call, x, weight, bias)
    statistics = (blank((x.shape[0], groups), dtype) for _ in range(2))
    call.result = blank(x.shape, x.dtype, _group_format(call, x)), *statistics
    if not (x.is_split(*range(1, x.ndim)) and x.numel()):
        return _by_batch(call, x, (weight, bias), ["n", None], ["n", None])

    def group_norm(x: Tensor, weight: Maybe, bias: Maybe, *args: object) -> Results:
        unit, mean, inverse = _standardized(_grouped(x, groups), [*range(2, x.ndim + 1)], eps)
        result = _affine(unit, _per_channel(weight, groups, x.ndim), _per_channel(bias, groups, x.ndim))
        return result.flatten(1, 2), mean.flatten(1), inverse.flatten(1)

    return Composite(group_norm)


@rule(aten.native_group_norm_backward.default)
def _group_norm_backward(call: Call, gradient: Operand, x: Operand, *args: object) -> Factors | Composite:
    weight, groups = call.argument("weight"), call.argument("group")
    call.result = _gradient_results(call, x, weight, x.shape[1:2], _group_format(call, x))
    if not (x.is_split(*range(1, x.ndim)) and x.numel()):
        return _by_batch(call, x, [weight], [None], [None])

    def backward(
        gradient: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Maybe, *args: object
    ) -> Results:
        mean, inverse = (values.view(*values.shape, *[1] * (x.ndim - 1)) for values in (mean, inverse))
        unit, weight = (widened(_grouped(x, groups)) - mean) * inverse, _per_channel(weight, groups, x.ndim)
        dims = [*range(2, x.ndim + 1)]
        by_input, *sums = _gradients(_grouped(gradient, groups), unit, inverse, weight, dims, [0, *dims[1:]])
        return by_input.flatten(1, 2), *(total.flatten() for total in sums)

    return Composite(backward)

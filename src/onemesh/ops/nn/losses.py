"""Losses. A mean is the sum over all workers divided by the whole count, never a mean of means.

The CTC kernel, which workers run, comes first, and rules after.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onemesh.layout.windows import Range
from onemesh.ops.indexing import lookup
from onemesh.ops.registry import rule
from onemesh.ops.results import HALVES, blank, widened
from onemesh.runtime.protocol.functions import resolve
from onemesh.sharding.calls import Call, Composite, Kernel, Operand
from onemesh.sharding.factors import Factors, Labels, Place, aligned
from onemesh.sharding.op_table import UNTRUSTED_META, Op, aten, handler
from onemesh.torch_compat.internals import OpOverload

NONE, MEAN, SUM = range(3)  # aten's values of `reduction`
Results = Tensor | tuple[Tensor, ...]


def ctc_rows(function: str, rows: Range, width: int, *args: Any) -> Results:
    """A CTC loss or its gradient for some rows of a batch. `width` is that of the whole batch's table."""
    place = 2 if "backward" in function else 1
    targets, inputs, lengths = args[place : place + 3]
    own = (_targets_of(targets, lengths, *rows), inputs[slice(*rows)], lengths[slice(*rows)])
    result = resolve(function)(*args[:place], *own, *args[place + 3 :])
    if "backward" in function:
        return result
    return result[0], torch.nn.functional.pad(result[1], (0, width - result[1].shape[-1]), value=-torch.inf)


def _targets_of(targets: Tensor, lengths: Sequence[int], start: int, stop: int) -> Tensor:
    return targets if targets.ndim == 2 else targets[sum(lengths[:start]) : sum(lengths[:stop])]


def _class_labels(x: Operand, target: Operand) -> tuple[Labels, Labels]:
    rows = list(range(target.ndim))
    return ["c"] if x.ndim == 1 else [*rows[:1], "c", *rows[1:]], rows


def _own_classes(call: Call, x: Operand) -> Callable[[Place], Kernel]:
    classes, target_at = x.shape[min(1, x.ndim - 1)], call.op.names.index("target")

    def kernel(place: Place) -> Kernel:
        if place.spans["c"] == ((0, classes),):
            return call.kernel()
        span = (place.spans["c"] or ((0, 0),))[0]
        return Kernel(lookup.on_classes, call.op.function, target_at, span, classes, *call.all_positional())

    return kernel


@rule([aten.nll_loss_forward.default, aten.nll_loss2d_forward.default])
def _nll(
    call: Call, x: Operand, target: Operand, weight: Operand | None, reduction: int, ignored: int
) -> Factors | Composite:
    from_sum = reduction == MEAN or (reduction == SUM and x.dtype in HALVES)
    if from_sum and any(operand.is_split() for operand in call.operands):

        def reduced(x: Tensor, target: Tensor, weight: Tensor | None, *rest: object) -> Results:
            weight = None if weight is None else widened(weight)
            total, count = call.op.func(widened(x), target, weight, SUM, ignored)
            return total / count if reduction == MEAN else total, count

        return Composite(reduced)
    labels, rows = _class_labels(x, target)
    loss = aligned(call.outputs[0].ndim, rows)
    whole = labels if reduction == MEAN else ()
    kernel = _own_classes(call, x)
    return Factors(
        {x: labels, target: rows, weight: "c"}, [loss, []], whole, ordered={"c"}, kernel=kernel, placed="c"
    )


@rule([aten.nll_loss_backward.default, aten.nll_loss2d_backward.default])
def _nll_backward(
    call: Call, gradient: Operand, x: Operand, target: Operand, weight: Operand | None, *rest: object
) -> Factors:
    labels, rows = _class_labels(x, target)
    inputs = {gradient: aligned(gradient.ndim, [None, *rows]), x: labels, target: rows, weight: "c"}
    return Factors(inputs, [labels], ordered={"c"}, kernel=_own_classes(call, x), placed="c")


_ELEMENTWISE = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy")
# A loss for each row has the einsum terms of its operands and of its results. One for each element has None.
Terms = tuple[list[str], list[str]] | None
_LOSSES: dict[OpOverload, Terms] = {
    **{getattr(aten, name).default: None for name in _ELEMENTWISE},
    aten.binary_cross_entropy_with_logits.default: None,
    aten.multi_margin_loss.default: (["nc", "n", "c"], ["n"]),
    aten.multilabel_margin_loss_forward.default: (["nc", "nc"], ["n", "nc"]),
}
_LOSS_GRADIENTS: dict[OpOverload, Terms] = {
    **{getattr(aten, f"{name}_backward").default: None for name in _ELEMENTWISE},
    aten.multi_margin_loss_backward.default: (["n", "nc", "n", "c"], ["nc"]),
    aten.multilabel_margin_loss_backward.default: (["n", "nc", "nc", "nc"], ["nc"]),
}
# For a single row, the meta kernels of the row losses give another shape.
UNTRUSTED_META.update(op for op, terms in _LOSSES.items() if terms)


def _unreduced(call: Call, terms: Terms) -> Factors | None:
    if terms is None:
        labels = range(call.result.ndim)
        return Factors({x: aligned(x.ndim, labels) for x in call.operands}, [labels])
    if call.argument("self").ndim != 2:
        return None
    return Factors({x: term[: x.ndim] for x, term in zip(call.operands, terms[0])}, terms[1], "c")


def _with_reduction(call: Call, args: Sequence[object], reduction: int) -> list[object]:
    return [reduction if name == "reduction" else arg for name, arg in zip(call.op.names, args)]


@rule(list(_LOSSES), free=True)
def _loss(call: Call, *args: object) -> Factors | Composite | None:
    reduction = call.argument("reduction")
    if reduction == NONE:
        return _unreduced(call, _LOSSES[call.op.func])

    def reduced(*args: object) -> Results:
        result = call.op.func(*_with_reduction(call, args, NONE))
        total = torch.mean if reduction == MEAN else torch.sum
        return (total(result[0]), result[1]) if isinstance(result, tuple) else total(result)

    return Composite(reduced) if any(x.is_split() for x in call.operands) else None


@rule(list(_LOSS_GRADIENTS), free=True)
def _loss_backward(call: Call, gradient: Operand, x: Operand, *args: object) -> Factors | Composite | None:
    terms = _LOSS_GRADIENTS[call.op.func]
    if terms:
        call.result = blank(x.shape, x.dtype)  # they have no meta kernel
    shape = call.result.shape
    if call.argument("reduction") != MEAN:
        return _unreduced(call, terms)
    count = math.prod(shape if terms is None else shape[:-1])

    def of_a_sum(gradient: Tensor, *args: object) -> Tensor:
        return call.op.func(*_with_reduction(call, (gradient / count, *args), SUM))

    return Composite(of_a_sum) if any(x.is_split() for x in call.operands) else None


@handler(aten._ctc_loss.Tensor, aten._ctc_loss_backward.Tensor)
def _ctc_by_lists(op: Op, *args: Any) -> Results:
    listed = (arg.tolist() if name.endswith("lengths") else arg for name, arg in zip(op.names, args))
    return op.func.overloadpacket.default(*listed)


@rule([aten._ctc_loss.default, aten._ctc_loss_backward.default])
def _ctc(call: Call, *args: object) -> Factors:
    x, targets, lengths = (call.argument(name) for name in ("log_probs", "targets", "target_lengths"))
    scores, table = [None, "n", None], ["n", None, None]
    inputs: dict[Operand, Labels] = {x: scores, targets: ["n", None] if targets.ndim == 2 else [None]}
    width, forward = 2 * max(lengths, default=0) + 1, call.op.func is aten._ctc_loss.default
    shapes = [x.shape[1:2], (x.shape[1], x.shape[0], width)] if forward else [x.shape]
    call.result = tuple(blank(shape, x.dtype) for shape in shapes)
    if not forward:
        call.result = call.result[0]
        inputs.update(zip(map(call.argument, ("grad", "neg_log_likelihood", "log_alpha")), ("n", "n", table)))

    def kernel(place: Place) -> Kernel:
        return Kernel(ctc_rows, call.op.function, place.spans["n"][0], width, *args)

    return Factors(inputs, ["n", table] if forward else [scores], ordered="n", kernel=kernel)

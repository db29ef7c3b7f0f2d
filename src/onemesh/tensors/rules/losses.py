"""Losses. A mean is the sum over all workers divided by the whole count, never a mean of means."""

from typing import Any

import torch

from onemesh.tensors.calls import Call, Composite, Kernel, Operand
from onemesh.tensors.factors import Factors, Place, aligned
from onemesh.tensors.ops import aten
from onemesh.tensors.rules.registry import rule
from onemesh.worker.kernels import lookup

NONE, MEAN, SUM = range(3)


def _class_labels(x: Operand, target: Operand) -> tuple[list[Any], list[Any]]:
    rows = list(range(target.ndim))
    return ["c"] if x.ndim == 1 else [*rows[:1], "c", *rows[1:]], rows


def _own_classes(call: Call, x: Operand) -> Any:
    classes, place_of_target = x.shape[min(1, x.ndim - 1)], call.op.names.index("target")

    def kernel(place: Place) -> Kernel:
        if place.spans["c"] == ((0, classes),):
            return call.kernel()
        span = (place.spans["c"] or ((0, 0),))[0]
        return Kernel(
            lookup.on_classes, call.op.function, place_of_target, span, classes, *call.all_positional()
        )

    return kernel


@rule([aten.nll_loss_forward.default, aten.nll_loss2d_forward.default])
def _nll(
    call: Call, x: Operand, target: Operand, weight: Any, reduction: int, ignored: int
) -> Factors | Composite:
    if reduction == MEAN and (x.is_split() or target.is_split()):

        def mean(x: torch.Tensor, target: torch.Tensor, weight: Any, *rest: Any) -> Any:
            total, count = call.op.func(x, target, weight, SUM, ignored)
            return total / count, count

        return Composite(mean)
    labels, rows = _class_labels(x, target)
    loss = aligned(call.outputs[0].ndim, rows)
    whole = labels if reduction == MEAN else ()
    return Factors(
        {x: labels, target: rows, weight: "c"}, [loss, []], whole, ordered={"c"}, kernel=_own_classes(call, x)
    )


@rule([aten.nll_loss_backward.default, aten.nll_loss2d_backward.default])
def _nll_backward(
    call: Call, gradient: Operand, x: Operand, target: Operand, weight: Any, *rest: Any
) -> Factors:
    labels, rows = _class_labels(x, target)
    inputs = {gradient: aligned(gradient.ndim, [None, *rows]), x: labels, target: rows, weight: "c"}
    return Factors(inputs, [labels], ordered={"c"}, kernel=_own_classes(call, x))

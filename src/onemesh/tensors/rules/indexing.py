"""Ops that pick or place elements by index."""

from typing import Any

from onemesh.tensors.calls import Call, Kernel, Operand
from onemesh.tensors.factors import Factors, Place
from onemesh.tensors.ops import aten
from onemesh.tensors.rules.registry import rule
from onemesh.worker.kernels import lookup


@rule(aten.embedding.default)
def _embedding(call: Call, weight: Operand, indices: Operand, *rest: Any) -> Factors:
    rows, labels = weight.shape[0], range(indices.ndim)

    def kernel(place: Place) -> Kernel:
        whole = place.spans["v"] == ((0, rows),) or not rows
        return call.kernel() if whole else Kernel(lookup.embedding, weight, indices, place.start("v"), rows)

    return Factors({weight: "vd", indices: labels}, [[*labels, "d"]], ordered={"v"}, kernel=kernel)


@rule(aten.embedding_dense_backward.default)
def _embedding_backward(
    call: Call, gradient: Operand, indices: Operand, rows: int, padding: int, scaled: bool
) -> Factors:
    labels = range(indices.ndim)
    return Factors({gradient: [*labels, "d"], indices: labels}, [[None, "d"]], labels if scaled else ())

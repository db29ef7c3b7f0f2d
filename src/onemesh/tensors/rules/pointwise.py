"""Ops that treat each element alone."""

from typing import Any

import torch

from onemesh import torch_private
from onemesh.tensors.calls import Call
from onemesh.tensors.factors import Factors, aligned
from onemesh.tensors.ops import aten, base_name, handler
from onemesh.tensors.rules.registry import rule

# Pending sums pass through these, given as many tensors. Not through products: a sum that is used twice would
# then be reduced twice, and pieces of opposite sign can overflow where their sum does not.
_LINEAR = {"add": 2, "sub": 2, "copy": 2, "neg": 1, "clone": 1}


def pointwise(call: Call, *args: Any, **kwargs: Any) -> Factors:
    operands = call.operands
    labels = range(max(x.ndim for x in operands))
    one_dtype = len({x.dtype for x in operands}) == 1
    linear = one_dtype and _LINEAR.get(base_name(call.op.func).removesuffix("_")) == len(operands)
    results = max(1, len(torch_private.schema(call.op.func).returns))
    return Factors(
        {x: aligned(x.ndim, labels) for x in operands}, [labels] * results, linear=linear, probe=True
    )


rule(
    [
        aten.copy_.default,
        aten.copy.default,
        aten.fill_,
        aten.fill,
        aten.zero_,
        aten.zero,
        aten._to_copy,
        aten.masked_fill_,
        aten.masked_fill,
    ],
    free=True,
)(pointwise)


@handler(aten._local_scalar_dense)
def _item(op: Any, tensor: Any) -> Any:
    return tensor.item()


@handler(aten.equal.default)
def _equal(op: Any, a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@handler(aten.is_same_size)
def _same_size(op: Any, a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape

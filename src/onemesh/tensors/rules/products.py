"""Matrix products."""

from typing import Any

import torch

from onemesh import torch_private
from onemesh.tensors.calls import Call, Composite, Operand
from onemesh.tensors.factors import Factors, aligned
from onemesh.tensors.ops import aten
from onemesh.tensors.rules.registry import rule

rule(aten.mm.default, "ik,kj->ij")
rule(aten.bmm.default, "bik,bkj->bij")
rule(aten.mv.default, "ik,k->i")
rule([aten.dot.default, aten.vdot.default], "k,k->")

_WITH_ADDEND = {
    aten.addmm.default: ("ik", "kj", "ij"),
    aten.baddbmm.default: ("bik", "bkj", "bij"),
    aten.addbmm.default: ("bik", "bkj", "ij"),
    aten.addmv.default: ("ik", "k", "i"),
    aten.addr.default: ("i", "j", "ij"),
}


@rule(list(_WITH_ADDEND), free=True)
def _added(call: Call, addend: Operand, a: Operand, b: Operand, **scales: Any) -> Factors:
    left, right, result = _WITH_ADDEND[call.op.func]
    return Factors({addend: aligned(addend.ndim, result), a: left, b: right}, [result], addends=[addend])


@rule(aten.linear.default)
def _linear_rule(call: Call, x: Operand, weight: Operand, bias: Operand | None) -> Factors | Composite:
    if weight.ndim != 2 or not x.ndim or (bias is not None and bias.ndim != 1):
        return Composite(lambda *args: torch_private.decompose(aten.linear.default, *args))
    rows = range(x.ndim - 1)
    return Factors({x: [*rows, "k"], weight: "jk", bias: "j"}, [[*rows, "j"]], addends=[bias])


def _linear(usual: Any, *args: Any) -> torch.Tensor:
    """With no gradient to record, one op rather than four: decoding is bound by the controller."""
    tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in args)
    if tracked or torch.is_autocast_enabled("cpu") or torch_private.forward_ad_active():
        return usual(*args)
    return torch_private.below_autograd(aten.linear.default, *args)


torch_private.catch_whole("linear", _linear)

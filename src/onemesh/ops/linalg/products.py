"""Matrix products."""

from collections.abc import Callable

import torch

from onemesh.ops.registry import rule
from onemesh.sharding.calls import Call, Composite, Operand
from onemesh.sharding.factors import Factors, aligned
from onemesh.sharding.op_table import aten
from onemesh.torch_compat import internals

rule([aten.mm.default, aten._int_mm.default], "ik,kj->ij")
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
def _with_addend(call: Call, addend: Operand, a: Operand, b: Operand, **scales: object) -> Factors:
    left, right, result = _WITH_ADDEND[call.op.func]
    return Factors({addend: aligned(addend.ndim, result), a: left, b: right}, [result], addends=[addend])


@rule(aten._trilinear.default)
def _trilinear(call: Call, a: Operand, b: Operand, c: Operand, *args: object) -> Factors:
    """Each operand lacks the dimensions that its list names, and the result those of the fourth."""
    lists = [call.argument(name) for name in ("expand1", "expand2", "expand3", "sumdim")]
    ndim = a.ndim + len(lists[0])
    terms = [[dim for dim in range(ndim) if dim not in [d % ndim for d in lacking]] for lacking in lists]
    return Factors(dict(zip((a, b, c), terms)), terms[3:])


@rule(aten.linear.default)
def _linear_rule(call: Call, x: Operand, weight: Operand, bias: Operand | None) -> Factors | Composite:
    if weight.ndim != 2 or not x.ndim or (bias is not None and bias.ndim != 1):
        return Composite(lambda *args: internals.decompose(aten.linear.default, *args))
    rows = range(x.ndim - 1)
    return Factors({x: [*rows, "k"], weight: "jk", bias: "j"}, [[*rows, "j"]], addends=[bias])


def _linear(usual: Callable[..., torch.Tensor], *args: torch.Tensor | None) -> torch.Tensor:
    """With no gradient to record, one op rather than four: decoding is bound by the controller."""
    tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in args)
    if tracked or torch.is_autocast_enabled("cpu") or internals.forward_ad_active():
        return usual(*args)
    return internals.below_autograd(aten.linear.default, *args)


internals.catch_whole("linear", _linear)

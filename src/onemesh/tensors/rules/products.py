"""Matrix products."""

from typing import Any

import torch

from onemesh import torch_private
from onemesh.tensors.calls import Call, Composite, Kernel, Operand
from onemesh.tensors.factors import Factors, Place, aligned
from onemesh.tensors.ops import aten
from onemesh.tensors.rules.registry import rule
from onemesh.tensors.rules.results import blank
from onemesh.worker.kernels import groups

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
def _added(call: Call, addend: Operand, a: Operand, b: Operand, **scales: Any) -> Factors:
    left, right, result = _WITH_ADDEND[call.op.func]
    return Factors({addend: aligned(addend.ndim, result), a: left, b: right}, [result], addends=[addend])


@rule(aten._grouped_mm.default)
def _grouped(
    call: Call, a: Operand, b: Operand, ends: Operand | None, bias: Any, dtype: Any
) -> Factors | None:
    """The product of a mixture of experts, and its gradients."""
    if a.ndim != 2 or ends is None or bias is not None or dtype not in (None, a.dtype):
        return None
    by_rows = b.ndim == 3
    shape = (a.shape[0], b.shape[-1]) if by_rows else (*ends.shape, a.shape[0], b.shape[-1])
    call.result = blank(shape, a.dtype)  # the meta kernel takes only what a GPU does
    grouped = "i" if by_rows else "k"

    def kernel(place: Place) -> Kernel:
        return Kernel(groups.grouped_mm, a, b, ends, place.start(grouped))

    inputs = {a: "ik", b: aligned(b.ndim, "gkj"), ends: "g"}
    return Factors(inputs, ["ij" if by_rows else "gij"], "g", grouped, kernel=kernel)


@rule(aten._trilinear.default)
def _trilinear(call: Call, a: Operand, b: Operand, c: Operand, *lists: Any) -> Factors:
    """Each operand lacks the dimensions that its list names, and the result those of the fourth."""
    ndim = a.ndim + len(lists[0])
    terms = [[dim for dim in range(ndim) if dim not in [d % ndim for d in lacking]] for lacking in lists[:4]]
    return Factors(dict(zip((a, b, c), terms)), terms[3:])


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

"""The rule for ops that treat each element alone: any dimension may be split, and operands broadcast."""

import torch

from onemesh.layout.batches import are_data_axes
from onemesh.ops.registry import rule
from onemesh.ops.results import HALVES
from onemesh.sharding.calls import Call, Composite, Operand
from onemesh.sharding.factors import Factors, aligned
from onemesh.sharding.op_table import aten, base_name
from onemesh.tensors.storage import Storage, fully_reduced
from onemesh.tensors.tensor import Tensor, layout_of, wrap
from onemesh.tensors.transfers import move
from onemesh.torch_compat import internals

# Pending sums pass through these, given as many tensors. Not through products: a sum that is used twice would
# then be reduced twice, and pieces of opposite sign can overflow where their sum does not.
_LINEAR = {"add": 2, "sub": 2, "copy": 2, "neg": 1, "clone": 1}


def pointwise(call: Call, *args: object, **kwargs: object) -> Factors:
    operands = call.operands
    labels = range(max(x.ndim for x in operands))
    one_dtype = len({x.dtype for x in operands}) == 1
    linear = one_dtype and _LINEAR.get(base_name(call.op.func).removesuffix("_")) == len(operands)
    if call.op.func is aten._to_copy.default and operands[0].dtype in HALVES:
        # Autocast widens a weight's gradient before it is known where that should go.
        widens = call.kwargs.get("dtype") == torch.float32
        linear = widens and are_data_axes(call.mesh, operands[0].layout.partial)
    results = max(1, len(internals.schema(call.op.func).returns))
    return Factors(
        {x: aligned(x.ndim, labels) for x in operands}, [labels] * results, linear=linear, probe=True
    )


# Those that torch does not tag as pointwise, or does only in its later versions.
_UNTAGGED = """
    _add_relu _dirichlet_grad _prelu_kernel _prelu_kernel_backward _standard_gamma_grad _to_copy complex
    elu_backward fill fill_ floor_divide hardshrink_backward hardsigmoid_backward hardswish hardswish_backward
    hardtanh_backward leaky_relu leaky_relu_backward polar rrelu_with_noise_backward
    rsub softplus_backward softshrink_backward zero zero_
"""
rule([getattr(aten, name) for name in _UNTAGGED.split()], free=True)(pointwise)
rule([aten.copy_.default, aten.copy.default], free=True)(pointwise)
rule([aten.masked_fill.Scalar, aten.masked_fill_.Scalar], free=True)(pointwise)


@rule(aten.add.Tensor, free=True)
def _add(call: Call, *args: object, **kwargs: object) -> Factors | Composite:
    if len(call.operands) == 2 and not any(x.is_plain for x in call.operands):
        whole, pending = sorted(call.operands, key=lambda x: len(x.layout.partial))
        alike = whole.dtype == pending.dtype and pending.layout.reduced() == whole.layout
        if alike and pending.layout.partial and pending.layout.op == "sum":
            return Composite(_add_to_pending)
    return pointwise(call)


def _add_to_pending(a: Tensor, b: Tensor, alpha: float = 1) -> torch.Tensor:
    """Autograd adds up a tensor's gradients one by one, and needs only their total, so that sum stays pending.

    Otherwise the whole gradient from an adapter would force a reduction for each projection that it is beside.
    """
    pending = a if layout_of(a).partial else b
    if internals.backward_id() < 0:
        fully_reduced(pending._node)
    else:
        a, b = (
            x if x is pending else wrap(Storage(move(x._node.current(), layout_of(pending)))) for x in (a, b)
        )
    return torch.add(a, b, alpha=alpha)


@rule([aten.masked_fill.Tensor, aten.masked_fill_.Tensor], free=True)
def _masked_fill(call: Call, x: Operand, mask: Operand, value: Operand) -> Factors | Composite:
    """torch's kernel reads the value on the host."""
    if call.device.is_host or value.ndim or mask.dtype != torch.bool or value.dtype.is_complex:
        return pointwise(call)

    def filled(x: torch.Tensor, mask: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        result = torch.where(mask, value.to(x.dtype), x)
        return x.copy_(result) if call.written else result

    return Composite(filled)

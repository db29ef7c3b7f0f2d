"""Ops that run as torch's own definition of them in other ops, where that spares a gather.

Only those that the rule checker confirms are listed. A definition in C++ may read a tensor's memory, and one in
Python, written for compilers, may differ from the kernel: that of `_unsafe_masked_index` does on negative indices.
"""

from onemesh.ops.registry import rule
from onemesh.sharding.calls import Call, Composite
from onemesh.sharding.op_table import aten
from onemesh.torch_compat import internals


@rule([aten._addmm_activation.default, aten._chunk_cat.default])
@rule([aten._unsafe_masked_index.default, aten._unsafe_masked_index_put_accumulate.default])
def _decomposed(call: Call, *args: object, **kwargs: object) -> Composite | None:
    function = internals.decomposition(call.op.func)
    return Composite(function) if function and any(x.is_split() for x in call.operands) else None

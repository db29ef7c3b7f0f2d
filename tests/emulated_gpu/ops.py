"""Which ops have a CUDA kernel, and where those behave otherwise than the CPU's."""

import enum
import json

import torch

from .library import FOLDER, host_view, library, note_use
from .streams import finish_transfers


class Rule(enum.IntFlag):
    """As in native/device.cpp."""

    TAKES_HOST_SCALARS = 1
    TAKES_HOST_TENSORS = 2
    WAITS = 4
    REFUSES_INTEGERS = 8
    TOUCHES_NOTHING = 16
    COPIES = 32
    ASSERTS = 64


# A name stands for all overloads of an op, and for its form in place.
_RULES = {
    Rule.TAKES_HOST_TENSORS: "index _index_put_impl _ctc_loss _ctc_loss_backward",
    Rule.WAITS: """_local_scalar_dense nonzero masked_select _unique _unique2 unique_dim unique_consecutive equal
        unique_dim_consecutive bincount repeat_interleave masked_fill.Tensor index_fill.int_Tensor""",
    Rule.REFUSES_INTEGERS: """mm bmm addmm baddbmm addmv addbmm dot vdot convolution avg_pool2d avg_pool3d
        max_pool2d_with_indices max_pool3d_with_indices""",
    Rule.TOUCHES_NOTHING: """as_strided view _reshape_alias unfold view_as_real view_as_complex empty empty_strided
        set resize""",
    Rule.COPIES: "copy _foreach_copy",
    Rule.ASSERTS: """index _index_put_impl index_select index_add index_copy index_fill index_reduce gather scatter
        scatter_add scatter_reduce take put embedding_dense_backward _embedding_bag _embedding_bag_forward_only
        embedding_renorm nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward
        multi_margin_loss multi_margin_loss_backward binary_cross_entropy""",
}
# Not in torch's table, since they are composites, but ones that would call CUDA's own code.
_DEVICE_SPECIFIC = ("copy_", "convolution", "convolution_backward")
_python_kernels = torch.library.Library("aten", "IMPL")


def install():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    listed = json.loads((FOLDER / "ops.json").read_text())
    ops = {op: scalars for op, scalars in listed.items() if has(f"aten::{op}", "CPU")}
    for op, takes_scalars in (ops | dict.fromkeys(_DEVICE_SPECIFIC, False)).items():
        name, _, overload = op.partition(".")
        names = {name.removesuffix("_"), f"{name.removesuffix('_')}.{overload}"}
        rules = sum(rule for rule, members in _RULES.items() if not names.isdisjoint(members.split()))
        if not has(f"aten::{op}", "CUDA"):
            library.add_op(op.encode(), rules | Rule.TAKES_HOST_SCALARS * takes_scalars)


def kernel(name):
    """A decorator for a CUDA kernel that is written in Python. It gets copies on the CPU, and changes none."""

    def to_host(x):
        if not torch.is_tensor(x):
            return x
        note_use(x, False, b"a kernel")
        memory = x.untyped_storage()
        whole = host_view(x.new_empty(0).set_(memory)).clone()
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())

    def to_card(x, card):
        if not torch.is_tensor(x):
            return x
        copy = torch.empty_like(x, device=card)
        note_use(copy, True, b"a kernel")
        host_view(copy).as_strided(copy.shape, copy.stride()).copy_(x)
        return copy

    def register(function):
        def run(*args, **kwargs):
            finish_transfers()
            results = function(*map(to_host, args), **kwargs)
            if not isinstance(results, tuple):
                return results
            return tuple(to_card(result, args[0].device) for result in results)

        _python_kernels.impl(name, run, "CUDA")
        return function

    return register

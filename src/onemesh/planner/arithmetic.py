"""The floating-point operations of the ops that are bound by them. Every other op is bound by its bytes."""

import functools
import math
from collections.abc import Sequence

import torch

from onemesh.ops.elementwise.pointwise import pointwise
from onemesh.runtime.protocol.commands import Piece, Step
from onemesh.sharding import wrappers
from onemesh.sharding.op_table import RULES
from onemesh.torch_compat import internals

# The place of the left matrix among the tensors.
_PRODUCTS = {
    "mm": 0,
    "bmm": 0,
    "_int_mm": 0,
    "linear": 0,
    "_grouped_mm": 0,
    "addmm": 1,
    "baddbmm": 1,
    "addbmm": 1,
}
# Products of the scores' size. The backward pass forms the scores again.
_ATTENTION = {"attend": 2, "attend_saving": 2, "attend_backward": 5}
_ROW_WISE = frozenset(
    [
        "native_layer_norm",
        "native_layer_norm_backward",
        "_fused_rms_norm",
        "_fused_rms_norm_backward",
        "_softmax",
        "_log_softmax",
        "_softmax_backward_data",
        "_log_softmax_backward_data",
        "sum",
        "share_sum",
        "mean",
        "amax",
        "cat",
        "constant_pad_nd",
        "slice_backward",
        "nll_loss_forward",
        "nll_loss_backward",
    ]
)
# They read no more of their first operand than they give.
LOOKUPS = frozenset({"embedding", "index", "index_select", "gather", "nll_loss_forward", "nll_loss_backward"})


def short_name(step: Step) -> str:
    return step.name.split(".")[1] if "." in step.name else step.name


def product_flops(step: Step, inputs: Sequence[Piece]) -> float:
    name, result = short_name(step), next(filter(None, step.outputs), None)
    if result is None or not result.shape:
        return 0.0
    if name in _PRODUCTS:
        return 2.0 * math.prod(inputs[_PRODUCTS[name]].shape) * result.shape[-1]
    if name.startswith("convolution") and len(inputs) > 1 + ("backward" in name):
        image, weight = (inputs[0], inputs[2]) if "backward" in name else (result, inputs[1])
        results = sum(piece is not None and len(piece.shape) > 1 for piece in step.outputs)
        return 2.0 * results * math.prod(image.shape) * math.prod(weight.shape[1:])
    return 0.0


def attention_flops(step: Step, inputs: Sequence[Piece]) -> float:
    if (products := _ATTENTION.get(short_name(step))) is None or step.function is wrappers.neutral:
        return 0.0
    queries, keys = inputs[0].shape, inputs[1].shape
    # The mask of a split sequence is explicit, and its last worker sees all the keys.
    causal = step.args[4] and queries[-2] == keys[-2]
    return (1.0 if causal else 2.0) * products * math.prod(queries) * keys[-2]


@functools.cache
def is_fusible(name: str) -> bool:
    """Whether a compiler would fuse it with its neighbours."""
    if "_foreach_" in name or "dropout" in name or _ROW_WISE.intersection(name.split(".")):
        return True
    if not name.startswith("aten."):
        return False
    op = internals.op_named(name.removeprefix("aten.").removesuffix(".default"))
    return torch.Tag.pointwise in op.tags or RULES.get(op) is pointwise

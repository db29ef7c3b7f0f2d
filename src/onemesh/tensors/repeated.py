"""Work that a parallelized model would repeat: on every worker, or at every step. It is split, or the user is told."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from onemesh.layout.batches import DATA_KINDS, as_batch, axes_named
from onemesh.layout.layout import Layout
from onemesh.sharding.calls import Call
from onemesh.tensors.fallback import Fallback, report
from onemesh.tensors.sharded_parameters import forward
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.values import Spec
from onemesh.torch_compat import internals

# The place of each product's left operand, which has the rows. The right one follows it.
_PRODUCTS = {
    "aten.addmm.default": 1,
    "aten.baddbmm.default": 1,
    "aten.bmm.default": 0,
    "aten.convolution.default": 0,
    "aten.linear.default": 0,
    "aten.mm.default": 0,
    "aten.mv.default": 0,
}
# Less than these costs about as much as a command or two.
_MANY_MULTIPLICATIONS = 1 << 24
_MANY_BYTES = 1 << 20
_STEPS = 3


class WholeProduct(NamedTuple):
    """A product that all workers along the batch's mesh dimensions would compute alike."""

    left: int
    rows: Layout | None  # the left operand as a batch, if that splits it
    is_large: bool


def is_repeated(call: Call, outputs: Sequence[Spec]) -> bool:
    """Whether this is a product that all workers along the batch's mesh dimensions would compute alike."""
    if call.op.name not in _PRODUCTS or not outputs or not (axes := axes_named(call.mesh, *DATA_KINDS)):
        return False
    return {*outputs[0].layout.split_axes, *outputs[0].layout.partial}.isdisjoint(axes)


def whole_product(call: Call, outputs: Sequence[Spec]) -> WholeProduct | None:
    """For a product that `is_repeated`, if it can be split or is large."""
    left = _PRODUCTS[call.op.name]
    result, (a, b) = outputs[0].layout, call.operands[left : left + 2]
    rows = as_batch(a.layout.reduced())
    if a.ndim < 3 and axes_named(call.mesh, "cp"):
        rows = rows.with_splits([rows.splits[0], *a.layout.splits[1:]])  # those are features, not a sequence
    splits = a.ndim > 1 and a.shape[0] > 1 and rows.splits != a.layout.splits
    terms = math.prod(b.shape[1:]) if call.op.name == "aten.convolution.default" else a.shape[-1]
    is_large = math.prod(result.shape) * terms >= _MANY_MULTIPLICATIONS
    return WholeProduct(left, rows if splits else None, is_large) if splits or is_large else None


def batch_layout(product: WholeProduct, name: str, tensors: Sequence[torch.Tensor]) -> Layout | None:
    """Rows that meet a model's weights are a batch, though no module's call showed it. Gives their layout."""
    left, right = map(_is_weight, tensors[product.left : product.left + 2])
    if product.rows and right and not left:
        return product.rows
    if product.is_large and (forward.depth or right or left) and internals.backward_id() < 0:
        cure = "Pass the batch as the model's first tensor, with its rows first, or split it with om.distribute_tensor"
        report(Fallback(name, "is repeated on every worker, since none of its operands is split", cure))
    return None


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Tensor) and tensor._node.storage.value.spec.gathered_on_use


class _Uploads(NamedTuple):
    part: tuple[object, ...]  # which elements of the base
    last_pass: int
    passes: int


_uploads = WeakIdKeyDictionary()  # by the base of each large plain tensor


def note_upload(tensor: torch.Tensor) -> None:
    if tensor.nbytes < _MANY_BYTES or internals.backward_id() >= 0:
        return
    base, part = internals.base_of(tensor), (tensor.storage_offset(), tensor.numel())
    before = _uploads.get(base)
    passes = before.passes + (before.last_pass != forward.passes) if before and before.part == part else 1
    _uploads[base] = _Uploads(part, forward.passes, passes)
    if passes >= _STEPS:
        cure = (
            "Keep it on the workers with om.distribute_tensor, or as a parameter or buffer that is there when "
            "om.parallelize is called"
        )
        report(Fallback(f"A plain tensor of shape {tuple(tensor.shape)}", "is uploaded at every step", cure))

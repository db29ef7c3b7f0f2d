"""Rules for look-ups of a table's rows: `embedding`, `embedding_bag` and `one_hot`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onemesh.layout.batches import are_data_axes
from onemesh.ops.indexing import lookup
from onemesh.ops.registry import composite, rule
from onemesh.ops.results import widened
from onemesh.ops.shares import beside, positions, replicated, required
from onemesh.sharding.calls import Call, Composite, Kernel, Operand
from onemesh.sharding.factors import Factors, Labels, Place
from onemesh.sharding.op_table import UNTRUSTED_META, aten
from onemesh.torch_compat import internals

SUM, MEAN, MAX = range(3)


@rule(aten.embedding.default)
def _embedding(call: Call, weight: Operand, indices: Operand, *rest: object) -> Factors:
    rows, labels = weight.shape[0], range(indices.ndim)

    def kernel(place: Place) -> Kernel:
        whole = place.spans["v"] == ((0, rows),) or not rows
        return call.kernel() if whole else Kernel(lookup.embedding, weight, indices, place.start("v"), rows)

    return Factors(
        {weight: "vd", indices: labels}, [[*labels, "d"]], ordered={"v"}, kernel=kernel, placed="v"
    )


@rule(aten.embedding_dense_backward.default)
def _embedding_backward(
    call: Call, gradient: Operand, indices: Operand, rows: int, padding: int, scaled: bool
) -> Factors | Composite:
    def by_frequency(gradient: Tensor, indices: Tensor, *rest: object) -> Tensor:
        counts = indices.flatten().bincount(minlength=rows).clamp(min=1)
        return call.op.func(gradient, indices, rows, padding, False) / counts[:, None]

    labels = range(indices.ndim)
    if scaled and (indices.is_split() or gradient.is_split()):
        return Composite(by_frequency)
    inputs: dict[Operand, Labels] = {gradient: [*labels, "d"], indices: labels}
    # Positions that all rows share have a gradient that is summed over the batch already.
    linear = are_data_axes(call.mesh, gradient.layout.partial)
    return Factors(inputs, [[None, "d"]], labels if scaled else (), linear=linear, indices=[indices])


def _refuse_sparse(name: str, flag: str) -> None:
    """Autograd calls the backward op `name` only where the table needs a gradient."""
    place = [argument.name for argument in internals.schema(internals.op_named(name)).arguments].index(flag)

    def dense_only(usual: Callable[..., Tensor], *args: object) -> Tensor:
        if args[place]:
            raise NotImplementedError(
                f"{name.strip('_').removesuffix('_backward')} with {flag}=True asks for a sparse gradient, but "
                f"workers hold only dense tensors. Use {flag}=False, with an optimizer for dense gradients, "
                "such as Adam in place of SparseAdam."
            )
        return usual(*args)

    internals.catch_whole(name, dense_only)


_refuse_sparse("embedding_backward", "sparse")
_refuse_sparse("_embedding_bag_backward", "sparse")
_refuse_sparse("gather_backward", "sparse_grad")

UNTRUSTED_META.add(aten.embedding_renorm_.default)


@composite(aten.embedding_renorm_.default)
def _renormalise(weight: Tensor, indices: Tensor, most: float, p: float) -> Tensor:
    norms = torch.linalg.vector_norm(beside(weight, indices), p, 1)
    ones = torch.ones_like(indices).long()
    uses = torch.zeros_like(norms, dtype=torch.int64).index_put([indices], ones, True)
    return weight.mul_(torch.where((uses > 0) & (norms > most), most / (norms + 1e-7), 1.0)[:, None])


def _bags(indices: Tensor, offsets: Tensor, count: int) -> Tensor:
    """The bag that each index is in."""
    return torch.searchsorted(replicated(offsets[:count]), positions(indices, 0), right=True) - 1


# Which of their results are filled in depends on the path that the kernel takes.
_BAGS = [aten._embedding_bag.default, aten._embedding_bag_forward_only.default]
UNTRUSTED_META.update(_BAGS)


@rule(_BAGS)
def _embedding_bag(call: Call, weight: Operand, indices: Operand, *rest: object) -> Composite | None:
    call.result  # noqa: B018 - checks the arguments
    regular = weight.ndim == 2 and indices.ndim == 1 and indices.numel() and call.outputs[0].numel()
    return Composite(_bags_forward) if regular and any(x.is_split() for x in call.operands) else None


def _bags_forward(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: Tensor | None,
    has_end: bool,
    padding: int,
) -> tuple[Tensor, ...]:
    count = len(offsets) - has_end
    indices = beside(indices, weight, offsets, scales)
    valid = (offsets[:1] == 0) & (offsets <= len(indices))
    message = "offsets must start at 0 and stay within the input"
    bags = required(_bags(indices, offsets, count), valid, message)
    rows, used = widened(torch.embedding(weight, indices)), indices != padding
    sizes = bags.new_zeros(count).index_add(0, bags, used.long())
    result, winners = rows.new_zeros(count, rows.shape[1]), sizes
    if mode == MAX:
        slots = bags[:, None].expand_as(rows)
        rows = rows.masked_fill(~used[:, None], -torch.inf)
        result = result.scatter_reduce(0, slots, rows, "amax", include_self=False)
        beaten = (rows < result[bags]) | ~used[:, None]
        places = torch.where(beaten, len(indices) - 1, positions(indices, 0)[:, None])
        first = places.new_zeros(result.shape).scatter_reduce(0, slots, places, "amin", include_self=False)
        result, winners = result.masked_fill(sizes[:, None] == 0, 0), indices[first]
    else:
        rows = rows if scales is None else rows * scales[:, None]
        result = result.index_add(0, bags, rows.masked_fill(~used[:, None], 0))
        result = result / sizes.clamp(min=1)[:, None] if mode == MEAN else result
    return result.to(weight.dtype), *(part.to(indices.dtype, copy=True) for part in (bags, sizes, winners))


@rule(aten._embedding_bag_backward.default)
def _embedding_bag_backward(
    call: Call, gradient: Operand, indices: Operand, *rest: object
) -> Composite | None:
    special = call.argument("scale_grad_by_freq") or not gradient.numel()
    return None if special or not indices.numel() else Composite(_bags_backward)


def _bags_backward(gradient: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    _, sizes, winners, rows, _, mode, _, scales, padding = rest
    indices, sizes = beside(indices, gradient, offsets, sizes), sizes[: len(gradient), None]
    if mode == MAX:
        filled = gradient.masked_fill(sizes == 0, 0)
        winners = winners[: len(gradient)].masked_fill(sizes == 0, 0).long()
        return gradient.new_zeros(rows, gradient.shape[1]).scatter_add(0, winners, filled)
    gradient = gradient / sizes.clamp(min=1) if mode == MEAN else gradient
    each = torch.embedding(gradient, _bags(indices, offsets, len(gradient)))
    each = each if scales is None else each * scales[:, None]
    return aten.embedding_dense_backward(each, indices, rows, padding, False)


@composite(aten._embedding_bag_per_sample_weights_backward.default)
def _sample_weights_backward(
    gradient: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, *options: int
) -> Tensor:
    bags = _bags(beside(indices, gradient, weight, offsets), offsets, len(gradient))
    products = torch.embedding(gradient, bags) * torch.embedding(weight, indices)
    return products.sum(1).masked_fill(indices == options[-1], 0)


def _one_hot(usual: Callable[..., Tensor], x: Tensor, classes: int = -1) -> Tensor:
    """For a tensor subclass, torch leaves out its check of the range."""
    if x.dtype != torch.int64 or not x.numel():
        return usual(x, classes)
    classes = int(x.max()) + 1 if classes == -1 else classes
    message = "Class values must be non-negative and smaller than num_classes."
    return usual(required(x, (x >= 0) & (x < classes), message), classes)


internals.catch_whole("one_hot", _one_hot)

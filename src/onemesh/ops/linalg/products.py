"""Matrix products. The kernel of the grouped product, which workers run, comes first, and rules after."""

from collections.abc import Callable

import torch

from onemesh import devices
from onemesh.ops.registry import rule
from onemesh.ops.results import blank
from onemesh.sharding.calls import Call, Composite, Kernel, Operand
from onemesh.sharding.factors import Factors, Place, aligned
from onemesh.sharding.op_table import aten
from onemesh.torch_compat import internals


def grouped_mm(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, start: int) -> torch.Tensor:
    """The groups run along the rows of `a` if `b` has a matrix for each, or else along the inner dimension.

    This worker's share of them begins at `start`.
    """
    device, length = devices.get(a.device), len(a) if b.ndim == 3 else len(b)
    ends = (ends - start).clamp_(0, length)
    if device.is_host:
        return _group_by_group(a, b, ends.tolist())
    ends = ends.cummax(0).values  # as slices would take them, and so that no kernel asserts
    # Along the inner dimension, the fused kernel asserts unless each group starts on an aligned row.
    if not (device.has_grouped_mm(a, b) and (b.ndim == 3 or (a.stride(0), b.stride(1)) == (1, 1))):
        return _block_by_block(a, b, ends.long(), length)
    result = torch.ops.aten._grouped_mm(a, b, ends.int())
    if b.ndim == 2:
        return result.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    return result.masked_fill_(torch.arange(length, device=a.device)[:, None] >= ends[-1], 0)


def _group_by_group(a: torch.Tensor, b: torch.Tensor, ends: list[int]) -> torch.Tensor:
    groups = list(map(slice, [0, *ends], ends))
    if b.ndim == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    result = a.new_zeros(len(a), b.shape[-1])
    for group, matrix in zip(groups, b):
        result[group] = a[group] @ matrix
    return result


def _block_by_block(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, length: int) -> torch.Tensor:
    """Each group is padded to whole blocks of the mean group's size. That at most doubles the work, whatever the
    groups are, so the host need not know them.
    """
    count, size = len(ends), max(1, -(-length // len(ends)))
    blocks = min(length, length // size + count)
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    needed = (ends - starts + size - 1) // size
    after = needed.cumsum(0)
    numbers = torch.arange(blocks, device=a.device)
    group = torch.searchsorted(after, numbers, right=True).clamp_(max=count - 1)
    first = starts[group] + (numbers - (after - needed)[group]) * size
    places = first[:, None] + torch.arange(size, device=a.device)
    places = places.masked_fill_(places >= ends[group, None], length)  # a spare row

    def in_blocks(rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([rows, rows.new_zeros(1, rows.shape[1])])[places]

    if b.ndim == 2:
        return a.new_zeros(count, len(a), b.shape[1]).index_add_(0, group, in_blocks(a.T).mT @ in_blocks(b))
    result = a.new_zeros(length + 1, b.shape[-1])
    return result.index_copy_(0, places.flatten(), (in_blocks(a) @ b[group]).flatten(0, 1))[:length]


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


@rule(aten._grouped_mm.default)
def _grouped(
    call: Call, a: Operand, b: Operand, ends: Operand | None, bias: Operand | None, dtype: torch.dtype | None
) -> Factors | None:
    """The product of a mixture of experts, and its gradients."""
    if a.ndim != 2 or ends is None or bias is not None or dtype not in (None, a.dtype):
        return None
    by_rows = b.ndim == 3
    shape = (a.shape[0], b.shape[-1]) if by_rows else (*ends.shape, a.shape[0], b.shape[-1])
    call.result = blank(shape, a.dtype)  # the meta kernel takes only what a GPU does
    grouped = "i" if by_rows else "k"

    def kernel(place: Place) -> Kernel:
        return Kernel(grouped_mm, a, b, ends, place.start(grouped))

    inputs = {a: "ik", b: aligned(b.ndim, "gkj"), ends: "g"}
    return Factors(inputs, ["ij" if by_rows else "gij"], "g", grouped, kernel=kernel)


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

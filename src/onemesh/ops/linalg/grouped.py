"""The grouped product of a mixture of experts, and its gradients. Kernels come first, and rules after.

Under `ep` each worker has some of the experts. Rows are in the order of their experts, and split evenly, so most lie
with theirs already. The others go there, and their results come back. Only workers ever know which rows those are.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from onemesh import devices
from onemesh.layout import spans
from onemesh.layout.batches import expert_axes
from onemesh.layout.layout import Layout, Split
from onemesh.layout.mesh import ranks_along
from onemesh.layout.spans import Span
from onemesh.ops.registry import composite, rule
from onemesh.ops.results import blank
from onemesh.runtime.worker.spmd import communicator
from onemesh.sharding.calls import Call, Kernel, Local, Operand
from onemesh.sharding.factors import Factors, Place, aligned
from onemesh.sharding.op_table import aten
from onemesh.torch_compat.after_import import after_import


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


class Shares(NamedTuple):
    """What each worker of a group has."""

    rows: Sequence[Span]
    experts: Sequence[int]  # where each one's begin, and the last one's end


class _Routing:
    """Which of each worker's rows belong to this worker's experts, and which of its own to each other's."""

    def __init__(self, shares: Shares, ends: torch.Tensor) -> None:
        self._comm = comm = communicator()
        starts, me = list(itertools.accumulate(ends.tolist(), max, initial=0)), comm.rank
        edges = [spans.count_below(shares.rows[me], starts[first]) for first in shares.experts]
        self.parts = list(map(slice, edges, edges[1:]))  # of the own rows, by the worker that they go to
        own = starts[shares.experts[me] : shares.experts[me + 1] + 1]
        counts = ([spans.count_below(span, start) for start in own] for span in shares.rows)
        # By the worker whose rows they are: where each expert's begin.
        self.edges = {peer: [n - c[0] for n in c] for peer, c in enumerate(counts) if c[-1] > c[0]}

    def dispatch(self, rows: torch.Tensor) -> dict[int, torch.Tensor]:
        """The rows for this worker's experts, by the worker that has them."""
        me = self._comm.rank
        blocks = {peer: rows.new_empty(e[-1], rows.shape[1]) for peer, e in self.edges.items() if peer != me}
        self._comm.exchange(self._leaving(rows), list(blocks.items()))
        return blocks | ({me: rows[self.parts[me]]} if me in self.edges else {})

    def combine(self, blocks: dict[int, torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
        if (own := blocks.pop(self._comm.rank, None)) is not None:
            rows[self.parts[self._comm.rank]] = own
        self._comm.exchange(list(blocks.items()), self._leaving(rows))
        rows[self.parts[-1].stop :] = 0  # They are in no group.
        return rows

    def _leaving(self, rows: torch.Tensor) -> list[tuple[int, torch.Tensor]]:
        others = ((peer, part) for peer, part in enumerate(self.parts) if peer != self._comm.rank)
        return [(peer, rows[part]) for peer, part in others if part.stop > part.start]


def by_experts(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, shares: Shares) -> torch.Tensor:
    routing, constant = _Routing(shares, ends), devices.get(a.device).constant
    blocks = {
        peer: grouped_mm(rows, b, constant(routing.edges[peer][1:], ends.dtype), 0)
        for peer, rows in routing.dispatch(a).items()
    }
    return routing.combine(blocks, a.new_empty(len(a), b.shape[-1]))


def experts_gradient(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, shares: Shares) -> torch.Tensor:
    routing, me = _Routing(shares, ends), communicator().rank
    left, right = routing.dispatch(a.T), routing.dispatch(b)
    result = a.new_empty(shares.experts[me + 1] - shares.experts[me], len(a), b.shape[1])
    for expert, total in enumerate(result):
        groups = {peer: slice(*edges[expert : expert + 2]) for peer, edges in routing.edges.items()}
        pairs = [(left[peer][rows], right[peer][rows]) for peer, rows in groups.items()]
        pairs = [(x, y) for x, y in pairs if len(x)]
        # As one product, half precision is rounded once.
        x, y = pairs[0] if len(pairs) == 1 else map(torch.cat, zip((a.T[:0], b[:0]), *pairs))
        torch.mm(x.T, y, out=total)
    return result


@rule(aten._grouped_mm.default)
def _grouped(
    call: Call, a: Operand, b: Operand, ends: Operand | None, bias: Operand | None, dtype: torch.dtype | None
) -> Factors | Local | None:
    if a.ndim != 2 or ends is None or bias is not None or dtype not in (None, a.dtype):
        return None
    by_rows = b.ndim == 3
    shape = (a.shape[0], b.shape[-1]) if by_rows else (*ends.shape, a.shape[0], b.shape[-1])
    call.result = blank(shape, a.dtype)  # the meta kernel takes only what a GPU does
    fits = a.shape[1] == b.shape[-2] and a.dtype == b.dtype and ends.ndim == 1
    if fits and by_rows and ends.shape == b.shape[:1] and expert_axes(b.layout, 0):
        return _where_experts_lie(call, a, b, ends)
    if fits and not by_rows and (expert_axes(a.layout, 1) or expert_axes(b.layout, 0)):
        return _split_by_experts(call, a, b, ends)
    grouped = "i" if by_rows else "k"

    def kernel(place: Place) -> Kernel:
        return Kernel(grouped_mm, a, b, ends, place.start(grouped))

    inputs = {a: "ik", b: aligned(b.ndim, "gkj"), ends: "g"}
    return Factors(inputs, ["ij" if by_rows else "gij"], "g", grouped, kernel=kernel)


def _where_experts_lie(call: Call, a: Operand, b: Operand, ends: Operand) -> Local:
    mesh, (experts, inner, columns) = call.mesh, b.layout.splits
    experts, rows = experts.ordered(mesh), a.layout.splits[0]
    axes = {*rows.axes, *experts.axes} - {*inner.axes, *columns.axes}
    rows = rows.over(mesh, tuple(sorted(axes)))
    inputs = [Layout(mesh, (rows, inner)), Layout(mesh, (experts, inner, columns)), ends.layout.gathered(0)]
    return _joint(call, by_experts, inputs, Layout(mesh, (rows, columns), inner.axes), rows, experts)


def _split_by_experts(call: Call, a: Operand, b: Operand, ends: Operand) -> Local:
    """The gradient of experts' weights, which is split as `parallelize` splits them."""
    mesh = call.mesh
    source, dim = (a, 1) if expert_axes(a.layout, 1) else (b, 0)
    rows, own = source.layout.splits[dim], expert_axes(source.layout, dim)
    experts = Split.whole(ends.shape[0]).over(mesh, own)
    left, right = a.layout.splits[0], b.layout.splits[1]
    left = left.over(mesh, tuple(axis for axis in left.axes if axis not in rows.axes))
    right = right.over(mesh, tuple(axis for axis in right.axes if axis not in (*rows.axes, *left.axes)))
    inputs = [Layout(mesh, (left, rows)), Layout(mesh, (rows, right)), ends.layout.gathered(0)]
    result = Layout(mesh, (experts, left, right), tuple(axis for axis in rows.axes if axis not in own))
    return _joint(call, experts_gradient, inputs, result, rows, experts)


def _joint(
    call: Call, function: object, inputs: list[Layout], result: Layout, rows: Split, experts: Split
) -> Local:
    mesh, operands = call.mesh, call.operands

    def kernel(rank: int) -> Kernel:
        own = [rows.span(mesh, peer) for peer in ranks_along(mesh, rank, experts.axes)]
        return Kernel(function, *operands, Shares(own, experts.edges))

    return Local([layout.reduced() for layout in inputs], [result], kernel, joint=experts.axes)


def _take_fallbacks(module: object) -> None:
    """transformers has ops of its own for where torch has no kernel, as for float32 under Dynamo."""

    def product(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return aten._grouped_mm(a, b, ends)

    def gradients(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, given: torch.Tensor) -> object:
        by_b = product(a.T, given, ends) if b.stride(-1) == 1 else product(given.T, a, ends).mT
        return product(given, b.mT, ends), by_b

    for name, function in (("grouped_mm_fallback", product), ("grouped_mm_fallback_backward", gradients)):
        if hasattr(torch.ops.transformers, name):
            composite(getattr(torch.ops.transformers, name).default)(function)


after_import("transformers.integrations.moe", _take_fallbacks)

"""Reads and writes whole rows by index, each sent straight to the worker that needs it. Kernels first, then rules.

That is how tokens reach their experts and come back, and how a split tensor is shuffled. Every worker has the whole
index, and reads it on its host, since the sizes of the messages depend on it. The controller never does.
"""

import torch
from torch import Tensor

from onemesh import devices
from onemesh.layout.batches import expert_axes
from onemesh.layout.layout import Layout, Split
from onemesh.ops.shares import indices
from onemesh.runtime.worker.spmd import communicator
from onemesh.sharding import index_checks
from onemesh.sharding.calls import Call, Kernel, Local, Operand

_CPU = torch.device("cpu")
# For fewer elements, an all-reduce of the whole result costs no more than the latency of an exchange.
_LEAST = 1 << 14


class _Traffic:
    """The index's entries are dealt out as `asking` says, and the rows that they name as `held` does.

    A row that several of a worker's entries name travels once. Entries that are not `used` are left out.
    """

    def __init__(self, index: Tensor, held: Split, asking: Split, used: Tensor | None = None) -> None:
        me = communicator().rank
        ranges = sorted(
            (start, owner, sum(b - a for a, b in part[:place]))
            for owner, part in enumerate(held.parts)
            for place, (start, _) in enumerate(part)
        )
        starts, owners, offsets = torch.tensor(ranges, device=_CPU).T.contiguous()
        which = torch.bucketize(index, starts, right=True) - 1
        owners, places = owners[which], index - starts[which] + offsets[which]
        entries = [indices(part, _CPU) for part in asking.parts]
        entries = entries if used is None else [own[used[own]] for own in entries]
        # By worker: the places of the rows here that it names.
        self.served = [places[own[owners[own] == me]].unique() for own in entries]
        # This worker's distinct rows, by their owners, and which of them each of its entries names.
        keys, self.named = (owners[entries[me]] * held.size + places[entries[me]]).unique(return_inverse=True)
        self.counts: list[int] = (keys // held.size).bincount(minlength=held.count).tolist()


def _checked(index: Tensor, dim: int, size: int, wraps: bool) -> Tensor:
    return index_checks.index_within(index.cpu().long(), dim, size, wraps).remainder(size)


def take_rows(x: Tensor, dim: int, index: Tensor, wraps: bool, held: Split, wanted: Split) -> Tensor:
    traffic = _Traffic(_checked(index, dim, held.size, wraps), held, wanted)
    rows, upload = x.movedim(dim, 0), devices.get(x.device).upload
    arrived = rows.new_empty(sum(traffic.counts), *rows.shape[1:])
    sent = [rows.index_select(0, upload(places)) for places in traffic.served]
    communicator().all_to_all(arrived.split(traffic.counts), sent)
    return arrived.index_select(0, upload(traffic.named)).movedim(0, dim)


def put_rows(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    wraps: bool,
    scale: float | None,
    in_place: bool,
    held: Split,
    given: Split,
) -> Tensor:
    """Adds `scale` times the source's rows. With no scale they replace those of `x`, and of several the last wins."""
    comm, upload = communicator(), devices.get(x.device).upload
    index, rows, used = _checked(index, dim, held.size, wraps), source.movedim(dim, 0), None
    if scale is None:
        numbers = torch.arange(len(index), device=_CPU)
        used = numbers.new_zeros(held.size).scatter_reduce_(0, index, numbers, "amax")[index] == numbers
        own = used[indices(given.parts[comm.rank], _CPU)]
        rows = rows if own.all() else rows.index_select(0, upload(own.nonzero()[:, 0]))
    traffic = _Traffic(index, held, given, used)
    sent, named = rows.new_empty(sum(traffic.counts), *rows.shape[1:]), upload(traffic.named)
    sent = sent.index_copy_(0, named, rows) if scale is None else sent.zero_().index_add_(0, named, rows)
    arrived = [rows.new_empty(len(places), *rows.shape[1:]) for places in traffic.served]
    comm.all_to_all(arrived, sent.split(traffic.counts))
    result = x if in_place else x.clone()
    for places, block in zip(map(upload, traffic.served), arrived):
        if scale is None:
            result.index_copy_(dim, places, block.movedim(0, dim))
        else:
            result.index_add_(dim, places, block.movedim(0, dim), alpha=scale)
    return result


def _is_vector(index: Operand) -> bool:
    return index.ndim == 1 and index.dtype in (torch.int32, torch.int64) and index.numel() > 0


def reading(call: Call, x: Operand, dim: int, index: Operand, wraps: bool) -> Local | None:
    """Elsewhere than under `ep`, a result that is much larger than `x` is better made by gathering."""
    if not (_is_vector(index) and x.is_split(dim) and x.numel()):
        return None
    held, experts, count = x.layout.splits[dim], expert_axes(x.layout, dim), index.numel()
    if not (experts or _LEAST <= call.result.numel() <= 2 * x.numel()):
        return None
    if experts == held.axes[:1] and held.runs and count % held.size == 0:
        # So that the rows can be viewed as several for each of `x`'s.
        wanted = Split.of_runs(held.axes, tuple((n, rows * count // held.size) for n, rows in held.runs))
    else:
        # Rows in the order of their experts then lie near those.
        wanted = Split.whole(count).over(call.mesh, experts).over(call.mesh, held.axes)
    before = x.layout.reduced()
    inputs = [before, Layout.replicated(call.mesh, index.shape)]
    kernel = Kernel(take_rows, x, dim, index, wraps, held, wanted)
    return Local(inputs, [before.with_split(dim, wanted)], kernel, joint=held.axes)


def writing(
    call: Call, x: Operand, dim: int, index: Operand, source: Operand, wraps: bool, scale: object
) -> Local | None:
    """For rows that `ep` splits. See `put_rows` for `scale`."""
    if not (_is_vector(index) and x.numel() and x.dtype == source.dtype and x.dtype.is_floating_point):
        return None
    if not expert_axes(source.layout, dim):
        return None
    mesh, given, after = call.mesh, source.layout.splits[dim], x.layout.reduced()
    if not expert_axes(after, dim):
        if call.written:
            return None
        after = source.layout.reduced().with_split(dim, Split.whole(x.shape[dim]).over(mesh, given.axes))
    held = after.splits[dim]
    given = given.over(mesh, held.axes)
    inputs = [after, Layout.replicated(mesh, index.shape), after.with_split(dim, given)]
    kernel = Kernel(put_rows, x, dim, index, source, wraps, scale, bool(call.written), held, given)
    return Local(inputs, [None if call.written else after], kernel, joint=held.axes)

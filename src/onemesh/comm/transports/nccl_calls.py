"""One call on an NCCL group: the library's own collective, or our schedule on its send and receive."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from onemesh.comm.lowering.actions import Lowered, Place
from onemesh.comm.request import Request
from onemesh.torch_compat.groups import flat_collective, grouped_transfers
from onemesh.torch_compat.internals import copy_all

_FLOATS = (torch.bfloat16, torch.float32, torch.float64)
# Parts of unequal size are padded to the largest, unless that makes the whole this much larger.
_MOST_PADDED = 1.5
_INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


def as_bytes(tensor: Tensor) -> Tensor:
    """Of a contiguous tensor, whose strides may be anything where a size is 1."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def library_has(request: Request, dtype: torch.dtype) -> bool:
    """Whether the library has a collective that gives torch's result, and ours is not asked for."""
    if request.algorithm or request.collective in ("gather", "scatter"):
        return False
    if request.op in ("sum", "mean"):
        return (dtype.to_real() if dtype.is_complex else dtype) in _FLOATS + _INTEGERS
    if request.op in ("min", "max"):
        return dtype in _INTEGERS  # NCCL's drop a NaN, where torch's keep it
    return request.op is None or (request.op == "product" and dtype in _FLOATS + _INTEGERS)


def library_call(group: dist.ProcessGroup, request: Request, whole: Tensor, part: Tensor | None) -> None:
    """The current stream is ordered behind it."""
    op = "sum" if request.op == "mean" else request.op
    reduce_op, root = getattr(dist.ReduceOp, (op or "sum").upper()), request.root or 0
    dtype = torch.uint8 if op is None else whole.dtype.to_real() if whole.is_complex() else whole.dtype
    data = as_bytes(whole).view(dtype)
    if part is not None:
        counts = [count * whole.itemsize // dtype.itemsize for count in request.counts or ()]
        if op is None:
            _all_gather(group, data, as_bytes(part), counts)
        else:
            _reduce_scatter(group, as_bytes(part).view(dtype), data, counts, reduce_op)
    elif request.collective == "broadcast":
        group.broadcast(data, root).wait()
    elif request.collective == "all_reduce":
        group.allreduce(data, reduce_op).wait()
    else:
        group.reduce(data if group.rank() == root else data.clone(), root, reduce_op).wait()


def _all_gather(group: dist.ProcessGroup, whole: Tensor, part: Tensor, counts: list[int]) -> None:
    gather, rank, most = flat_collective(group, "all_gather"), group.rank(), max(counts)
    if min(counts) == most:
        gather(whole, part).wait()
    elif most * len(counts) <= _MOST_PADDED * len(whole):
        rows = whole.new_empty(len(counts), most)
        rows[rank, : len(part)] = part
        gather(rows.view(-1), rows[rank]).wait()
        torch.cat([row[:count] for row, count in zip(rows, counts)], out=whole)
    else:
        blocks = whole.split(counts)
        blocks[rank].copy_(part)
        for work in [group.broadcast(block, root) for root, block in enumerate(blocks) if len(block)]:
            work.wait()


def _reduce_scatter(
    group: dist.ProcessGroup, part: Tensor, whole: Tensor, counts: list[int], op: dist.ReduceOp
) -> None:
    scatter, rank, most = flat_collective(group, "reduce_scatter"), group.rank(), max(counts)
    options = dist.ReduceScatterOptions()
    options.reduceOp = op
    if min(counts) == most:
        scatter(part, whole, options).wait()
    elif most * len(counts) <= _MOST_PADDED * len(whole):
        rows = whole.new_empty(len(counts), most)  # What lies in the padding is reduced too, and dropped.
        copy_all([row[:count] for row, count in zip(rows, counts)], whole.split(counts))
        scatter(rows[rank], rows.view(-1), options).wait()
        part.copy_(rows[rank, : len(part)])
    else:
        terms = [part.copy_(t) if root == rank else t.clone() for root, t in enumerate(whole.split(counts))]
        for work in [group.reduce(term, root, op) for root, term in enumerate(terms) if len(term)]:
            work.wait()


def run_rounds(
    group: dist.ProcessGroup | None,
    device: torch.device,
    lowered: Lowered,
    whole: Tensor | None,
    part: Tensor | None,
    dtype: torch.dtype,
    op: str | None,
) -> None:
    scratch = torch.empty(lowered.scratch_bytes, dtype=torch.uint8, device=device)
    buffers = [scratch[:0] if tensor is None else as_bytes(tensor) for tensor in (whole, part, scratch)]

    def at(place: Place, size: int) -> Tensor:
        return buffers[place.buffer][place.offset : place.offset + size]

    for actions in lowered.rounds:
        transfers, afterwards = [], []
        for size, peer, source, target, operand in actions:
            if source is not None and target is None:
                transfers.append((True, peer, at(source, size)))
            elif source is not None and target is not None:
                # A copy that comes after a receive may read what that brings.
                if any(not sending for sending, _, _ in transfers):
                    afterwards.append((at(target, size), [at(source, size)]))
                else:
                    at(target, size).copy_(at(source, size))
            elif target is not None and peer is not None and group is not None:
                staged = operand is not None or afterwards
                incoming = scratch.new_empty(size) if staged else at(target, size)
                transfers.append((False, peer, incoming))
                if staged:
                    operands = [incoming] if operand is None else [incoming, at(operand, size)]
                    # The lower rank's goes first, so two ranks that reduce the same pair get the same bits.
                    afterwards.append((at(target, size), operands[:: 1 if peer < group.rank() else -1]))
        for work in grouped_transfers(group, device, transfers) if transfers and group is not None else ():
            work.wait()
        for out, operands in afterwards:
            if len(operands) == 1:
                out.copy_(operands[0])
            else:
                _combine(str(op), dtype, out, *operands)


def _combine(op: str, dtype: torch.dtype, out: Tensor, first: Tensor, second: Tensor) -> None:
    # Torch has no arithmetic on wide unsigned types. Signed ones differ only in their order.
    out, first, second = (tensor.view(_SIGNED.get(dtype, dtype)) for tensor in (out, first, second))
    if dtype in _SIGNED and op in ("min", "max"):
        sign = torch.iinfo(out.dtype).min
        out.copy_(_COMBINE[op](first ^ sign, second ^ sign) ^ sign)
    else:
        _COMBINE[op](first, second, out=out)

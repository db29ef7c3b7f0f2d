"""One call on an NCCL group: the library's own collective, or our schedule on its send and receive."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from onemesh.comm.actions import Place
from onemesh.comm.lowering import Lowered
from onemesh.comm.request import Request
from onemesh.torch_private import flat_collective, grouped_transfers

_FLOATS = (torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_COMBINE = {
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


def library_call(group: Any, request: Request, whole: Tensor | None, part: Tensor | None) -> Any:
    """Start the library's collective; or None if it has none that gives torch's result, or ours is wanted."""
    name, op = request.collective, "sum" if request.op == "mean" else request.op
    if (
        request.algorithm
        or name in ("gather", "scatter")
        or len(set(request.counts or ())) > 1
        or whole is None
    ):
        return None
    if name == "broadcast":
        return group.broadcast(as_bytes(whole), request.root)
    if name == "all_gather" and part is not None:
        return flat_collective(group, name)(as_bytes(whole), as_bytes(part))
    dtype = whole.dtype.to_real() if whole.is_complex() and op == "sum" else whole.dtype
    # NCCL's min and max drop a NaN, where torch's keep it.
    usable = _FLOATS + _INTEGERS if op in ("sum", "product") else _INTEGERS if op in ("min", "max") else ()
    if dtype not in usable:
        return None
    reduce_op, data = getattr(dist.ReduceOp, str(op).upper()), as_bytes(whole).view(dtype)
    if name == "all_reduce":
        return group.allreduce(data, reduce_op)
    if part is None:
        return group.reduce(data if group.rank() == request.root else data.clone(), request.root, reduce_op)
    options = dist.ReduceScatterOptions()
    options.reduceOp = reduce_op
    return flat_collective(group, name)(as_bytes(part).view(dtype), data, options)


def run_rounds(
    group: Any,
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
                    afterwards.append((at(target, size), at(source, size), None))
                else:
                    at(target, size).copy_(at(source, size))
            elif target is not None:
                staged = operand is not None or afterwards
                incoming = scratch.new_empty(size) if staged else at(target, size)
                transfers.append((False, peer, incoming))
                if staged:
                    afterwards.append((at(target, size), incoming, operand and at(operand, size)))
        for work in grouped_transfers(group, device, transfers) if transfers else ():
            work.wait()
        for out, incoming, own in afterwards:
            if own is None:
                out.copy_(incoming)
            else:
                _combine(str(op), dtype, out, own, incoming)


def _combine(op: str, dtype: torch.dtype, out: Tensor, own: Tensor, incoming: Tensor) -> None:
    # Torch has no arithmetic on wide unsigned types. Signed ones differ only in their order.
    out, own, incoming = (tensor.view(_SIGNED.get(dtype, dtype)) for tensor in (out, own, incoming))
    if dtype in _SIGNED and op in ("min", "max"):
        sign = torch.iinfo(out.dtype).min
        out.copy_(_COMBINE[op](own ^ sign, incoming ^ sign) ^ sign)
    else:
        _COMBINE[op](own, incoming, out=out)

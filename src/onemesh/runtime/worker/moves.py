"""Starts one stage of a move, as a collective or an exchange. Several moves of one kind share a buffer."""

import math
from collections.abc import Callable, Sequence

import torch

from onemesh.comm.communicator import Communicator
from onemesh.comm.work import Work
from onemesh.layout.moves import AllGather, AllReduce, Exchange, Neutral, ReduceScatter
from onemesh.layout.spans import Box, box_shape
from onemesh.layout.strides import dense_strides
from onemesh.runtime.protocol.packing import is_block, put, take

Tensors = Sequence[torch.Tensor]
# The communication under way, if any, what gives the results once it is done, and the memory that it uses.
Started = tuple[Work | None, Callable[[], Tensors], Tensors]


def _count(box: Box) -> int:
    return math.prod(box_shape(box))


def _flat(parts: Tensors) -> torch.Tensor:
    buffer = parts[0].new_empty(sum(part.numel() for part in parts))
    for part, room in zip(parts, _cut(buffer, [part.shape for part in parts])):
        room.copy_(part)
    return buffer


def _cut(buffer: torch.Tensor, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    parts = buffer.split([math.prod(shape) for shape in shapes])
    return [part.view(tuple(shape)) for part, shape in zip(parts, shapes)]


def _own(buffer: torch.Tensor, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """Results with memory of their own, so that a small survivor does not keep a whole buffer alive."""
    parts = _cut(buffer, shapes)
    return parts if len(parts) == 1 else [part.clone() for part in parts]


def consecutive(shape: Sequence[int], boxes: Sequence[Box]) -> bool:
    """Whether the boxes, in order, are the runs that make up a row-major tensor."""
    strides, place = dense_strides(shape), 0
    for box in boxes:
        if count := _count(box):
            first = sum(span[0][0] * stride for span, stride in zip(box, strides))
            last = sum((span[-1][1] - 1) * stride for span, stride in zip(box, strides))
            if (first, last + 1) != (place, place + count):
                return False
            place += count
    return True


def all_reduce(comm: Communicator, stages: Sequence[AllReduce], pieces: Tensors, mine: bool) -> Started:
    if mine and len(pieces) == 1:
        return comm.all_reduce(pieces[0], stages[0].op, async_op=True), lambda: pieces, pieces
    if len(pieces) == 1:
        return all_reduce(comm, stages, [pieces[0].clone(memory_format=torch.contiguous_format)], True)
    buffer, shapes = _flat(pieces), [piece.shape for piece in pieces]
    return comm.all_reduce(buffer, stages[0].op, async_op=True), lambda: _own(buffer, shapes), [buffer]


def reduce_scatter(comm: Communicator, stages: Sequence[ReduceScatter], pieces: Tensors, _: bool) -> Started:
    ranks = range(comm.size)
    counts = [sum(_count(stage.boxes[rank]) for stage in stages) for rank in ranks]
    if len(pieces) == 1 and consecutive(pieces[0].shape, stages[0].boxes):
        buffer = pieces[0].reshape(-1)
    else:
        buffer = _flat([take(piece, stage.boxes[r]) for r in ranks for stage, piece in zip(stages, pieces)])
    result = buffer.new_empty(counts[comm.rank])
    shapes = [box_shape(stage.boxes[comm.rank]) for stage in stages]
    work = comm.reduce_scatter(result, buffer, stages[0].op, counts, async_op=True)
    return work, lambda: _own(result, shapes), [buffer, result]


def all_gather(comm: Communicator, stages: Sequence[AllGather], pieces: Tensors, _: bool) -> Started:
    ranks = range(comm.size)
    counts = [sum(_count(stage.boxes[rank]) for stage in stages) for rank in ranks]
    buffer = pieces[0].new_empty(sum(counts))
    own = pieces[0].reshape(-1) if len(pieces) == 1 else _flat(pieces)

    def finish() -> Tensors:
        if len(stages) == 1 and consecutive(stages[0].shape, stages[0].boxes):
            return [buffer.view(stages[0].shape)]
        results = [buffer.new_empty(stage.shape) for stage in stages]
        places = [(result, stage.boxes[rank]) for rank in ranks for stage, result in zip(stages, results)]
        for (result, box), part in zip(places, _cut(buffer, [box_shape(box) for _, box in places])):
            put(result, box, part)
        return results

    return comm.all_gather(buffer, own, counts, async_op=True), finish, [buffer, own]


def exchange(
    comm: Communicator | None, stage: Exchange, piece: torch.Tensor, strides: Sequence[int] | None
) -> Started:
    """`strides` are those that the result should have. A worker that only sends gets an empty result."""
    if stage.shape is None:
        result = piece.new_empty(0)
    else:
        result = piece.new_empty_strided(stage.shape, strides or dense_strides(stage.shape))
    receives, later = [], []
    for rank, box in stage.receives:
        room = take(result, box) if is_block(box) else None
        if room is None or not room.is_contiguous():
            room = piece.new_empty(box_shape(box))
            later.append((box, room))
        receives.append((rank, room))
    sends = [(rank, take(piece, box).contiguous()) for rank, box in stage.sends]
    work = comm.exchange(sends, receives, async_op=True) if comm and (sends or receives) else None
    if stage.keep and stage.shape is not None:
        put(result, stage.keep[1], take(piece, stage.keep[0]))

    def finish() -> Tensors:
        for box, room in later:
            put(result, box, room)
        return [result]

    return work, finish, [result, *(tensor for _, tensor in (*sends, *receives))]


def neutral(stage: Neutral, piece: torch.Tensor) -> torch.Tensor:
    return torch.full_like(piece, stage.op == "product")


COLLECTIVES: dict[type, Callable[..., Started]] = {
    AllReduce: all_reduce,
    ReduceScatter: reduce_scatter,
    AllGather: all_gather,
}

"""Starts one stage of a move, as a collective or an exchange. Several moves of one kind share a buffer."""

import functools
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

_copies: Callable[..., Tensors] = torch.split_with_sizes_copy  # type: ignore[assignment]
_KEPT = 1024  # sets of boxes. Every step asks about the same ones.


@functools.lru_cache(maxsize=_KEPT)
def _counts(boxes: tuple[Box, ...]) -> tuple[int, ...]:
    return tuple([math.prod(box_shape(box)) for box in boxes])


def _flat(parts: Tensors) -> torch.Tensor:
    """A part that is not contiguous is copied straight into its place, since it may be large."""
    if all(part.is_contiguous() for part in parts):
        return torch.cat([part if part.ndim == 1 else part.view(-1) for part in parts])
    buffer = parts[0].new_empty(sum(counts := [part.numel() for part in parts]))
    for part, room in zip(parts, buffer.split_with_sizes(counts)):
        room.view(part.shape).copy_(part)
    return buffer


def _own(buffer: torch.Tensor, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """Results with memory of their own, so that a small survivor does not keep a whole buffer alive."""
    if len(shapes) == 1:
        return [buffer.view(tuple(shapes[0]))]
    parts = _copies(buffer, [math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes)]


@functools.lru_cache(maxsize=_KEPT)
def consecutive(shape: tuple[int, ...], boxes: tuple[Box, ...]) -> bool:
    """Whether the boxes, in order, are the runs that make up a row-major tensor."""
    strides, place = dense_strides(shape), 0
    for box, count in zip(boxes, _counts(boxes)):
        if count:
            first = sum(span[0][0] * stride for span, stride in zip(box, strides))
            last = sum((span[-1][1] - 1) * stride for span, stride in zip(box, strides))
            if (first, last + 1) != (place, place + count):
                return False
            place += count
    return True


@functools.lru_cache(maxsize=_KEPT)
def _in_equal_runs(shape: tuple[int, ...], boxes: tuple[Box, ...]) -> bool:
    """Several such tensors are packed, or unpacked, as the columns of a matrix with a row for each rank."""
    return consecutive(shape, boxes) and len(set(_counts(boxes))) == 1 and 0 not in shape


def all_reduce(comm: Communicator, stages: Sequence[AllReduce], pieces: Tensors, mine: bool) -> Started:
    if mine and len(pieces) == 1:
        return comm.all_reduce(pieces[0], stages[0].op, async_op=True), lambda: pieces, pieces
    if len(pieces) == 1:
        return all_reduce(comm, stages, [pieces[0].clone(memory_format=torch.contiguous_format)], True)
    buffer, shapes = _flat(pieces), [piece.shape for piece in pieces]
    return comm.all_reduce(buffer, stages[0].op, async_op=True), lambda: _own(buffer, shapes), [buffer]


def reduce_scatter(comm: Communicator, stages: Sequence[ReduceScatter], pieces: Tensors, _: bool) -> Started:
    counts = list(map(sum, zip(*[_counts(stage.boxes) for stage in stages])))
    if len(pieces) == 1 and consecutive(pieces[0].shape, stages[0].boxes):
        buffer = pieces[0].reshape(-1)
    elif all(_in_equal_runs(piece.shape, stage.boxes) for piece, stage in zip(pieces, stages)):
        buffer = torch.cat([piece.reshape(comm.size, -1) for piece in pieces], 1).view(-1)
    else:
        by_rank = zip(*[_parts(piece, stage.boxes) for piece, stage in zip(pieces, stages)])
        buffer = _flat([part for parts in by_rank for part in parts])
    result = buffer.new_empty(counts[comm.rank])
    shapes = [box_shape(stage.boxes[comm.rank]) for stage in stages]
    work = comm.reduce_scatter(result, buffer, stages[0].op, counts, async_op=True)
    return work, lambda: _own(result, shapes), [buffer, result]


def _parts(piece: torch.Tensor, boxes: tuple[Box, ...]) -> Tensors:
    if consecutive(piece.shape, boxes):
        return piece.reshape(-1).split_with_sizes(_counts(boxes))
    return [take(piece, box) for box in boxes]


def all_gather(comm: Communicator, stages: Sequence[AllGather], pieces: Tensors, _: bool) -> Started:
    by_rank = list(zip(*[_counts(stage.boxes) for stage in stages]))
    counts = list(map(sum, by_rank))
    buffer = pieces[0].new_empty(sum(counts))
    own = pieces[0].reshape(-1) if len(pieces) == 1 else _flat(pieces)

    def finish() -> Tensors:
        if len(stages) == 1 and consecutive(stages[0].shape, stages[0].boxes):
            return [buffer.view(stages[0].shape)]
        if all(_in_equal_runs(stage.shape, stage.boxes) for stage in stages):
            rows = _copies(buffer.view(comm.size, -1), by_rank[0], 1)
            return [part.view(stage.shape) for part, stage in zip(rows, stages)]
        parts = buffer.split_with_sizes([count for row in by_rank for count in row])
        return [_whole(parts[place :: len(stages)], stage) for place, stage in enumerate(stages)]

    return comm.all_gather(buffer, own, counts, async_op=True), finish, [buffer, own]


def _whole(parts: Tensors, stage: AllGather) -> torch.Tensor:
    if consecutive(stage.shape, stage.boxes):
        return torch.cat(list(parts)).view(stage.shape)
    result = parts[0].new_empty(stage.shape)
    for part, box in zip(parts, stage.boxes):
        put(result, box, part.view(box_shape(box)))
    return result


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

"""Turns one rank's transfers, given as ranges of the full buffer, into actions on the buffers that it has."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from onemesh.comm.request import Request


class Place(NamedTuple):
    buffer: int
    offset: int  # bytes


class Action(NamedTuple):
    """Moves `size` bytes. With no `target` they go to `peer`; with no `source` they come from it.

    With `operand`, what is stored is the reduction of the moved bytes and those.
    """

    size: int
    peer: int | None = None
    source: Place | None = None
    target: Place | None = None
    operand: Place | None = None


# A round's actions mean what they would if run in order. Its sends and receives must be in flight together.
Round = list[Action]

WHOLE, PART, SCRATCH = range(3)


class Leg(NamedTuple):
    """This rank's end of one transfer. The range is in bytes of the whole buffer."""

    peer: int
    start: int
    stop: int
    sending: bool
    reduce: bool


class Lowered(NamedTuple):
    rounds: list[Round]
    scratch_bytes: int
    bytes_sent: int


def lower(request: Request, rank: int, itemsize: int, rounds: Sequence[Sequence[Leg]]) -> Lowered:
    """Inputs that are not also outputs are only read: what passes through goes to a scratch buffer."""
    total = request.count * itemsize
    edges = [0, *accumulate(count * itemsize for count in request.counts or ())]
    own = (edges[rank], edges[rank + 1]) if request.counts else (0, total)
    is_root = request.root in (None, rank)
    part = WHOLE if request.in_place else PART
    gathers = request.collective in ("all_gather", "gather")
    if request.collective in ("reduce_scatter", "scatter"):
        result, result_buffer = own, part
    elif is_root or request.collective == "broadcast":
        result, result_buffer = (0, total), WHOLE
    else:
        result, result_buffer = (0, 0), WHOLE

    cuts = sorted({0, total, *own, *(at for r in rounds for t in r for at in (t.start, t.stop))})
    # Which buffer holds the present value of each stretch between two cuts.
    holder = [part if gathers and own[0] <= start < own[1] else WHOLE for start in cuts[:-1]]
    scratch = [total, 0]

    def place(buffer: int, start: int, stop: int) -> Place:
        if buffer == SCRATCH:
            scratch[:] = min(scratch[0], start), max(scratch[1], stop)
        return Place(buffer, start - own[0] if buffer == PART else start)

    def home(start: int, stop: int) -> int:
        return result_buffer if result[0] <= start and stop <= result[1] else SCRATCH

    def collect(start: int, stop: int, buffer: int, actions: Round) -> None:
        first, end = bisect_left(cuts, start), bisect_left(cuts, stop)
        for source, run in groupby(range(first, end), holder.__getitem__):
            cells = list(run)
            low, high = cuts[cells[0]], cuts[cells[-1] + 1]
            if source != buffer:
                actions.append(Action(high - low, None, place(source, low, high), place(buffer, low, high)))
                holder[cells[0] : cells[-1] + 1] = [buffer] * len(cells)

    def read(start: int, stop: int, actions: Round) -> Place:
        first, end = bisect_left(cuts, start), bisect_left(cuts, stop)
        if any(a != b for a, b in pairwise(holder[first:end])):
            collect(start, stop, home(start, stop), actions)
        return place(holder[first], start, stop)

    lowered: list[Round] = []
    for transfers in rounds:
        actions: Round = []
        for peer, start, stop, sending, reduce in sorted(transfers, key=lambda t: not t.sending):
            if start == stop:
                continue
            if sending:
                actions.append(Action(stop - start, peer, read(start, stop, actions)))
                continue
            operand = read(start, stop, actions) if reduce else None
            buffer, first, end = home(start, stop), bisect_left(cuts, start), bisect_left(cuts, stop)
            actions.append(Action(stop - start, peer, None, place(buffer, start, stop), operand))
            holder[first:end] = [buffer] * (end - first)
        lowered.append(actions)
    lowered.append([])
    collect(*result, result_buffer, lowered[-1])

    def shifted(where: Place | None) -> Place | None:
        return Place(SCRATCH, where.offset - scratch[0]) if where and where.buffer == SCRATCH else where

    lowered = [[Action(a.size, a.peer, *map(shifted, a[2:])) for a in r] for r in lowered if r]
    return Lowered(lowered, max(0, scratch[1] - scratch[0]), _sent(a for r in lowered for a in r))


def lower_exchange(rank: int, sends: Sequence[tuple[int, int]], recvs: Sequence[tuple[int, int]]) -> Lowered:
    """Each entry is a peer and a size, and has a buffer of its own: the sends' first, then the receives'."""
    actions = [Action(size, peer, Place(i, 0)) for i, (peer, size) in enumerate(sends) if peer != rank]
    own = (Place(i, 0) for i, (peer, _) in enumerate(sends) if peer == rank)
    for i, (peer, size) in enumerate(recvs, len(sends)):
        sender, source = (None, next(own)) if peer == rank else (peer, None)
        actions.append(Action(size, sender, source, Place(i, 0)))
    return Lowered([actions], 0, _sent(actions))


def _sent(actions: Iterable[Action]) -> int:
    return sum(action.size for action in actions if action.target is None)

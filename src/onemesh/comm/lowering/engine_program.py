"""Turns one rank's sends, receives and copies into a program for the native engine.

Rounds do not survive this: a step waits only for the steps that touch the same bytes, and follows
them slice by slice. That is what overlaps sending with reducing, and shared memory with the network.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain

from onemesh.comm.lowering.actions import Action, Place
from onemesh.comm.request import SIGNATURE
from onemesh.native import _lib

# native/engine.h has the same numbers.
SEND, RECEIVE, COPY, SEND_FAR, RECEIVE_FAR = range(5)
COLLECTIVE, POINT_TO_POINT = range(2)
_NOWHERE = Place(-1, 0)


def compile_program(
    actions: Sequence[Action],
    buffers: int,
    rank: int,
    local_ranks: Mapping[int, int],
    lane: int,
    kernel: str | None = None,
    stamp: int = 0,
    signature: bytes | None = None,
    check: Sequence[Action] = (),
) -> _lib.Program:
    """`local_ranks` maps the ranks on this host to their places in its shared memory.

    With a `signature`, no data moves unless all ranks have the same. On several hosts `check` gathers them.
    """

    def in_table(place: Place | None) -> Place | None:
        return place and Place(buffers, place.offset)

    steps = [*(a._replace(source=in_table(a.source), target=in_table(a.target)) for a in check), *actions]
    queues: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, step in enumerate(steps):
        queues[_route(step, local_ranks)].append(index)
    position = {index: at for at, index in enumerate(chain.from_iterable(queues.values()))}
    hazards = list(_hazards(steps))

    words, needs = array("q"), array("q")
    for route, indices in queues.items():
        for index in indices:
            size, peer, source, target, operand = steps[index]
            first_need, guarded = len(needs) // 2, index >= len(check)
            for earlier, shift in hazards[index]:
                needs.extend((position[earlier], shift))
            words.extend((*route, size, *(target or _NOWHERE), *(source or _NOWHERE), *(operand or _NOWHERE)))
            # The lower rank's operand goes first, so two ranks that reduce the same pair get the same bits.
            incoming_first = peer is not None and peer < rank
            words.extend((incoming_first, stamp * guarded, guarded, first_need, len(needs) // 2))
    ends = list(accumulate(map(len, queues.values())))
    bounds = array("q", chain.from_iterable(zip([0, *ends], ends)))
    table_bytes = max((p.offset + a.size for a in check for p in (a.source, a.target) if p), default=0)
    return _lib.Program(words, needs, bounds, buffers, lane, kernel, signature, table_bytes // SIGNATURE.size)


def _route(action: Action, local_ranks: Mapping[int, int]) -> tuple[int, int]:
    """The kind of step, and its peer: a local rank on this host, or a rank on another."""
    if action.peer is None:
        return COPY, -1
    if action.peer in local_ranks:
        return SEND if action.target is None else RECEIVE, local_ranks[action.peer]
    return SEND_FAR if action.target is None else RECEIVE_FAR, action.peer


def _hazards(actions: list[Action]) -> Iterator[set[tuple[int, int]]]:
    """For each action, the earlier ones that it must follow, with the distance between their starts."""
    cuts: dict[int, set[int]] = defaultdict(set)
    for action in actions:
        for buffer, offset in filter(None, (action.source, action.target, action.operand)):
            cuts[buffer].update((offset, offset + action.size))
    cell = {(b, cut): (b << 32) + i for b, offsets in cuts.items() for i, cut in enumerate(sorted(offsets))}
    writer: dict[int, tuple[int, int]] = {}
    readers: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for index, action in enumerate(actions):
        found: set[tuple[int, int]] = set()
        for place, writes in ((action.source, False), (action.operand, False), (action.target, True)):
            if place is None:
                continue
            for at in range(cell[place], cell[place.buffer, place.offset + action.size]):
                earlier = [writer[at]] if at in writer else []
                if writes:
                    earlier += readers.pop(at, ())
                    writer[at] = (index, place.offset)
                else:
                    readers[at].append((index, place.offset))
                found.update((other, place.offset - start) for other, start in earlier if other != index)
        yield found

"""Turns actions into a program for the native engine.

Rounds do not survive this: a step waits only for the steps that touch the same bytes, and follows
them slice by slice. That is what overlaps sending with reducing, and shared memory with the network.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, chain
from typing import NamedTuple

from onemesh.comm.actions import Action, Place
from onemesh.native import _lib

# native/engine.h has the same numbers.
SEND, RECEIVE, COPY, EXTERNAL = range(4)
COLLECTIVE, POINT_TO_POINT = range(2)
_NOWHERE = Place(-1, 0)
# Not a transfer: a step that is handed to Python once the first buffer is complete.
GATE = Action(0, None, Place(0, 0))


class Compiled(NamedTuple):
    program: _lib.Program
    remote: dict[int, Action]  # by step: the transfers with other hosts
    staging_bytes: int  # if not 0, the program takes one more buffer, of this size


class _Step(NamedTuple):
    kind: int
    action: Action
    queue: tuple[object, ...]
    incoming_first: bool = False


def compile_program(
    actions: Iterable[Action],
    buffers: int,
    rank: int,
    seats: Mapping[int, int],
    lane: int,
    kernel: str | None = None,
    stamp: int = 0,
    signature: bytes | None = None,
) -> Compiled:
    """`seats` maps the ranks on this host to their places in its shared memory."""
    steps: list[_Step] = []
    staging_bytes = 0
    for action in actions:
        size, peer, _, target, operand = action
        # The lower rank's operand goes first, so that two ranks that reduce the same pair get the same bits.
        first = peer is not None and peer < rank
        if peer is None and target is None:
            steps.append(_Step(EXTERNAL, action, (EXTERNAL,)))
        elif peer is None:
            steps.append(_Step(COPY, action, (COPY,)))
        elif peer in seats:
            kind = SEND if target is None else RECEIVE
            steps.append(_Step(kind, action, (kind, peer), first))
        elif operand is None:
            steps.append(_Step(EXTERNAL, action, (target is None, peer, EXTERNAL)))
        else:
            staged = Place(buffers, staging_bytes)
            staging_bytes += -(-max(size, 1) // 64) * 64
            steps.append(_Step(EXTERNAL, Action(size, peer, target=staged), (False, peer, EXTERNAL)))
            steps.append(_Step(COPY, Action(size, None, staged, target, operand), (COPY, peer), first))

    queues: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for index, step in enumerate(steps):
        queues[step.queue].append(index)
    order = list(chain.from_iterable(queues.values()))
    position = {index: at for at, index in enumerate(order)}
    hazards = list(_hazards([step.action for step in steps]))

    words, needs = array("q"), array("q")
    for index in order:
        kind, (size, peer, source, target, operand), _, first = steps[index]
        first_need = len(needs) // 2
        for earlier, shift in hazards[index]:
            needs.extend((position[earlier], shift))
        words.extend((kind, -1 if peer is None else seats.get(peer, -1), size))
        words.extend((*(target or _NOWHERE), *(source or _NOWHERE), *(operand or _NOWHERE)))
        words.extend((first, stamp, first_need, len(needs) // 2))
    ends = list(accumulate(map(len, queues.values())))
    bounds = array("q", chain.from_iterable(zip([0, *ends], ends)))
    program = _lib.Program(words, needs, bounds, buffers + bool(staging_bytes), lane, kernel, signature)
    remote = {position[i]: step.action for i, step in enumerate(steps) if step.kind == EXTERNAL}
    return Compiled(program, remote, staging_bytes)


def _hazards(actions: list[Action]) -> Iterator[set[tuple[int, int]]]:
    """For each action, the earlier ones that it must follow, with the distance between their starts."""
    cuts: dict[int, set[int]] = defaultdict(set)
    for action in actions:
        for place in filter(None, (action.source, action.target, action.operand)):
            cuts[place.buffer].update((place.offset, place.offset + action.size))
    cell = {(b, cut): (b << 32) + i for b, offsets in cuts.items() for i, cut in enumerate(sorted(offsets))}
    writer: dict[int, tuple[int, int]] = {}
    readers: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for index, action in enumerate(actions):
        found = set()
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

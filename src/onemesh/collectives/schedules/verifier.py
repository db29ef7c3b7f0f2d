"""Proves a schedule right, by running it on symbols in place of numbers."""

from collections import defaultdict, deque
from collections.abc import Sequence

from onemesh.collectives.schedules.schedule import Schedule, Step, Transfer

# Who contributed, as a bit for each rank; which input chunk it came from; and the order of the additions.
Value = tuple[int, int, int]


class ScheduleError(Exception):
    """A schedule hangs, or gives a wrong result."""


def verify(schedule: Schedule, steps: Sequence[Sequence[Step]] | None = None) -> None:
    """Check that nothing deadlocks even if no send is buffered, and that each rank ends with each
    contribution exactly once, added in the same order as on the others. `steps` replace the schedule's."""
    programs = steps or [schedule.steps(rank) for rank in range(schedule.size)]
    separate = schedule.collective == "all_to_all"
    buffers = [[given(schedule, rank, c) for c in range(schedule.chunks)] for rank in range(schedule.size)]
    inputs = [list(buffer) for buffer in buffers] if separate else buffers
    sent: dict[tuple[int, int], deque[tuple[Transfer, list[Value | None]]]] = defaultdict(deque)
    sums: dict[tuple[int, int], int] = {}
    for event, rank, step in _run(programs):
        if event == "start":
            _check_step(step, rank, schedule.chunks, separate)
            for send in step.sends:
                sent[rank, send.peer].append((send, inputs[rank][send.start : send.stop]))
            continue
        for receive in step.receives:
            send, values = sent[receive.peer, rank].popleft()
            if not separate and send[1:] != receive[1:]:  # other chunks may have other lengths
                raise ScheduleError(f"rank {rank} expects {receive}, but its peer sends {send}")
            for chunk, value in enumerate(values, receive.start):
                own = buffers[rank][chunk]
                if value is None or (receive.reduce and own is None):
                    raise ScheduleError(f"rank {rank} gets chunk {chunk} before it has a value")
                if receive.reduce and own:
                    if own[0] & value[0]:
                        raise ScheduleError(f"rank {rank} adds a contribution to chunk {chunk} twice")
                    value = own[0] | value[0], chunk, sums.setdefault((own[2], value[2]), -1 - len(sums))
                buffers[rank][chunk] = value
    for chunk in range(schedule.chunks):
        orders = set()
        for rank, buffer in enumerate(buffers):
            if wanted := promised(schedule, rank, chunk):
                if (value := buffer[chunk]) is None or value[:2] != wanted:
                    raise ScheduleError(f"rank {rank} ends with the wrong contributions in chunk {chunk}")
                orders.add(value[2])
        if len(orders) > 1 and not separate:
            raise ScheduleError(f"ranks add chunk {chunk} in different orders, so their bits may differ")


def _run(programs: Sequence[Sequence[Step]]) -> list[tuple[str, int, Step]]:
    """An order of the starts and ends of all steps. A step ends once its peers have started theirs."""
    events = []
    balance: dict[tuple[int, int], int] = defaultdict(int)  # for a pair, sends started less receives started
    place, unmatched = [-1] * len(programs), [0] * len(programs)
    ready = list(range(len(programs)))
    while ready:
        rank = ready.pop()
        if place[rank] >= 0:
            events.append(("end", rank, programs[rank][place[rank]]))
        place[rank] += 1
        if place[rank] == len(programs[rank]):
            continue
        step = programs[rank][place[rank]]
        events.append(("start", rank, step))
        for sign, transfers in ((1, step.sends), (-1, step.receives)):
            for peer, *_ in transfers:
                pair = (rank, peer) if sign > 0 else (peer, rank)
                if balance[pair] * sign < 0:
                    unmatched[peer] -= 1
                    ready += [] if unmatched[peer] else [peer]
                else:
                    unmatched[rank] += 1
                balance[pair] += sign
        ready += [] if unmatched[rank] else [rank]
    if stuck := [rank for rank, program in enumerate(programs) if place[rank] < len(program)]:
        first = stuck[0]
        raise ScheduleError(f"deadlock: ranks {stuck} wait for ever, rank {first} in step {place[first]}")
    return events


def _check_step(step: Step, rank: int, chunks: int, separate: bool) -> None:
    if any(t.peer == rank or not 0 <= t.start < t.stop <= chunks for t in step.sends + step.receives):
        raise ScheduleError(f"rank {rank} has a transfer with itself, or outside the buffer")
    read = set() if separate else {c for t in step.sends for c in range(t.start, t.stop)}
    added = {c for t in step.receives if t.reduce for c in range(t.start, t.stop)}
    copied = [c for t in step.receives if not t.reduce for c in range(t.start, t.stop)]
    if read & added or len({*copied} - read - added) < len(copied):
        raise ScheduleError(f"rank {rank} writes a chunk that is in use in the same step")


def given(schedule: Schedule, rank: int, chunk: int) -> Value | None:
    """What a rank's chunk holds at the start."""
    match schedule.collective:
        case "all_gather" | "gather":
            present = chunk * schedule.size // schedule.chunks == rank
        case "broadcast" | "scatter":
            present = rank == schedule.root
        case _:
            present = True
    return (1 << rank, chunk, rank) if present else None


def promised(schedule: Schedule, rank: int, chunk: int) -> tuple[int, int] | None:
    """The contributors and input chunk that it must hold at the end, if it is part of the result."""
    block, everyone = chunk * schedule.size // schedule.chunks, (1 << schedule.size) - 1
    needed, ranks = {
        "all_reduce": (True, everyone),
        "reduce_scatter": (block == rank, everyone),
        "reduce": (rank == schedule.root, everyone),
        "all_gather": (True, 1 << block),
        "gather": (rank == schedule.root, 1 << block),
        "broadcast": (True, 1 << schedule.root),
        "scatter": (block == rank, 1 << schedule.root),
        "all_to_all": (True, 1 << block),
    }[schedule.collective]
    return (ranks, rank if schedule.collective == "all_to_all" else chunk) if needed else None

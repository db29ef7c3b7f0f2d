"""Says from a profile's events why a job is slow, and what costs most. It needs no process."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onemesh.runtime.protocol.commands import Event

Events = Mapping[int, Sequence[Event]]

# A worker counts as the straggler once it computes this much longer than the mean of the others.
_STRAGGLER_RATIO = 1.2
_NOTABLE = 0.25  # of the workers' time
# Fewer commands are too few to judge by. If each takes the controller longer, that is the script's own work.
_MANY_COMMANDS, _MOST_PER_COMMAND = 20, 5e-4


class Cost(NamedTuple):
    """All events of one op or move at one line."""

    name: str
    kind: str
    line: str
    module: str
    seconds: dict[int, float]  # by worker
    count: int  # type: ignore[assignment]

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def __str__(self) -> str:
        return self.name + f" at {self.line}" * bool(self.line) + f" in {self.module}" * bool(self.module)


def place_of(event: Event) -> tuple[str, str]:
    """The line of the user's script, and the module that was running."""
    if not event.site or event.site[0].startswith("<unknown"):
        return "", ""
    return f"{os.path.basename(event.site[0])}:{event.site[1]}", "".join(event.site[2:])


def costs_of(events: Events) -> list[Cost]:
    """Of compute and of exposed communication, the costliest first. The wait for a move counts with that move."""
    seconds: dict[tuple[str, ...], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    counts: dict[tuple[str, ...], int] = defaultdict(int)
    for worker, own in events.items():
        for event in own:
            if event.kind in ("compute", "communication"):
                key = event.name.removeprefix("wait for "), event.kind, *place_of(event)
                seconds[key][worker] += event.stop - event.start
                counts[key] += 1
    costs = [Cost(key[0], key[1], key[2], key[3], dict(seconds[key]), counts[key]) for key in seconds]
    return sorted(costs, key=lambda cost: -cost.total)


def straggler_of(compute: Mapping[int, float]) -> tuple[int, float] | None:
    rows = sorted((seconds, worker) for worker, seconds in compute.items() if seconds)
    if len(rows) < 2:
        return None
    usual, (most, worker) = sum(seconds for seconds, _ in rows[:-1]) / (len(rows) - 1), rows[-1]
    return (worker, most - usual) if most > _STRAGGLER_RATIO * usual else None


def finding(events: Events, costs: Sequence[Cost], commands: int, controller_seconds: float) -> str:
    ops, moves = ([cost for cost in costs if cost.kind == kind] for kind in ("compute", "communication"))
    if not costs:
        return "The workers had nothing to do."
    workers = {worker for cost in costs for worker in cost.seconds}
    compute = {worker: sum(cost.seconds.get(worker, 0) for cost in ops) for worker in workers}
    exposed = sum(cost.total for cost in moves) / len(workers)
    waits = (event for worker in workers for event in events[worker] if event.kind == "wait")
    idle = sum(event.stop - event.start for event in waits) / len(workers)
    mean, longest = sum(compute.values()) / len(workers), max(compute.values())
    dispatches = commands >= _MANY_COMMANDS and controller_seconds < commands * _MOST_PER_COMMAND

    worker, lost = straggler_of(compute) or (-1, 0)
    if lost > max(controller_seconds * dispatches, 0.1 * (mean + exposed + idle)):
        worst = max(ops, key=lambda cost: len(workers) * cost.seconds.get(worker, 0) - cost.total)
        own = worst.seconds[worker]
        usual = (worst.total - own) / (len(workers) - 1)
        return (
            f"The others wait {_ms(lost)} for worker {worker}, most of all in {worst}. That takes it {_ms(own)}, "
            f"and them {_ms(usual)}."
        )
    if dispatches and controller_seconds > max(longest / 2, exposed / 2, idle / 4):
        return (
            f"The controller is the limit: it took {_ms(controller_seconds)} to send {commands:,} commands, on which "
            f"a worker computed for {_ms(longest)}. om.compile would help, or om.scan for a time loop."
        )
    if idle > mean + exposed:
        return (
            f"The workers wait {_ms(idle)} for the controller, and compute for {_ms(mean)}. The script is busy with "
            "something else, such as loading data, compiling, or an op's first run."
        )
    if exposed > _NOTABLE * (mean + exposed):
        return f"A worker waits {_ms(exposed)} for communication, most of all for the {moves[0]}."
    return f"The workers compute most of the time. The costliest op is {ops[0]}, at {_ms(ops[0].total / len(workers))}."


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"

"""`om.profile`: what moved, what fell back, and where each worker's time went."""

import contextlib
import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from onemesh.runtime.controller import findings
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.controller.attribution import attributing
from onemesh.runtime.protocol.commands import Command, Event, Record, RunSpmd
from onemesh.runtime.protocol.sites import user_site

# The profiles that are open now.
active: list["Profile"] = []

_COSTS_SHOWN, _MEMORY_POINTS, _BARS = 5, 400, " ▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class WorkerTimes:
    """Seconds, but for `peak_memory_bytes`. `communication` is the exposed part, in which nothing was computed."""

    id: int
    compute: float
    communication: float
    hidden_communication: float
    waiting: float
    peak_memory_bytes: int

    @property
    def efficiency(self) -> float:
        busy = self.compute + self.communication
        return self.compute / busy if busy else 1.0


class Profile:
    """Filled in when its `with` block ends."""

    def __init__(self) -> None:
        self.bytes_moved = 0
        self.commands = 0  # that the controller sent, frees aside
        self.controller_seconds = 0.0  # of processor time, in the controller's process
        self.fallbacks: list[str] = []
        self.collectives: Counter[str] = Counter()  # tensors moved, by the kind of move
        self.graphs: Counter[str] = Counter()  # runs of compiled graphs, forward and backward
        self.not_captured: list[str] = []
        self._drains: Counter[str] = Counter()  # of a pipeline, by cause
        self._events: dict[int, list[Event]] = defaultdict(list)
        self._peaks: dict[int, int] = defaultdict(int)
        self._levels: dict[int, list[tuple[float, int]]] = defaultdict(list)
        self._sent: dict[int, int] = {}

    def _add(self, worker: int, sent: int, record: Record) -> None:
        self.bytes_moved += sent - self._sent.get(worker, 0)
        self._sent[worker] = sent
        self._events[worker] += record.events
        self._levels[worker] += record.memory
        self._peaks[worker] = max(self._peaks[worker], record.peak_bytes)

    @property
    def workers(self) -> list[WorkerTimes]:
        rows = []
        for worker, events in sorted(self._events.items()):
            seconds: dict[str, float] = defaultdict(float)
            for event in events:
                seconds[event.kind] += event.stop - event.start
            kinds = ("compute", "communication", "hidden", "wait")
            compute, exposed, hidden, waiting = (seconds[kind] for kind in kinds)
            rows.append(WorkerTimes(worker, compute, exposed, hidden, waiting, self._peaks[worker]))
        return rows

    @property
    def straggler(self) -> tuple[int, float] | None:
        """The worker that computed markedly longest, and the mean seconds by which it kept the others idle."""
        return findings.straggler_of({row.id: row.compute for row in self.workers})

    @property
    def finding(self) -> str:
        """What holds the job up, in a sentence or two."""
        return self._finding(findings.costs_of(self._events))

    def _finding(self, costs: list[findings.Cost]) -> str:
        return findings.finding(self._events, costs, self.commands, self.controller_seconds)

    def _memory(self, points: int) -> tuple[float, float, list[int]]:
        """From when to when, and the fullest worker's bytes in each of so many equal stretches of that."""
        times = [when for levels in self._levels.values() for when, _ in levels] or [0.0]
        start, stop, most = min(times), max(times), [0] * points
        for levels in self._levels.values():
            done = 0
            for when, level in levels:
                place = min(int((when - start) / (stop - start or 1) * points), points - 1)
                most[done : place + 1], done = [max(x, level) for x in most[done : place + 1]], place
            most[done:] = [max(x, levels[-1][1]) for x in most[done:]]
        return start, stop, most

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a trace that Perfetto and `chrome://tracing` open, with one process for each worker."""
        origin = min((event.start for events in self._events.values() for event in events), default=0.0)
        trace: list[dict[str, object]] = []
        for worker, events in sorted(self._events.items()):
            label = {"name": f"worker {worker}"}
            trace.append({"name": "process_name", "ph": "M", "pid": worker, "args": label})
            for event in events:
                hidden = event.kind == "hidden"
                what = {"name": event.name, "cat": "communication" if hidden else event.kind, "ph": "X"}
                when = {"ts": (event.start - origin) * 1e6, "dur": (event.stop - event.start) * 1e6}
                where = dict(zip(("line", "module"), findings.place_of(event)))
                trace.append({**what, "pid": worker, "tid": int(hidden), **when, "args": where})
        start, stop, levels = self._memory(_MEMORY_POINTS)
        memory = {"from": (start - origin) * 1e6, "to": (stop - origin) * 1e6, "bytes": levels}
        with open(path, "w") as file:
            json.dump({"traceEvents": trace, "otherData": {"finding": self.finding, "memory": memory}}, file)

    def __str__(self) -> str:
        costs, count = findings.costs_of(self._events), len(self._events)
        lines = [
            self._finding(costs),
            "",
            "worker  compute ms  exposed ms  hidden ms  waiting ms  peak MiB  efficiency",
        ]
        for row in self.workers:
            lines.append(
                f"{row.id:6}  {row.compute * 1e3:10.1f}  {row.communication * 1e3:10.1f}  "
                f"{row.hidden_communication * 1e3:9.1f}  {row.waiting * 1e3:10.1f}  "
                f"{row.peak_memory_bytes / 2**20:8.1f}  {row.efficiency:10.0%}"
            )
        for kind, title in (("compute", "ops"), ("communication", "moves and waits")):
            if own := [cost for cost in costs if cost.kind == kind][:_COSTS_SHOWN]:
                lines += ["", f"costliest {title}, in ms for each worker:"]
                lines += [f"{cost.total / count * 1e3:10.1f}  {cost}" for cost in own]
        levels = self._memory(40)[2]
        bars = "".join(_BARS[-(-level * (len(_BARS) - 1) // (max(levels) or 1))] for level in levels)
        lines += ["", f"memory over time, up to {max(levels) / 2**20:.1f} MiB: {bars}"]
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.collectives.most_common())
        lines.append(f"moved: {self.bytes_moved:,} bytes" + (f" ({kinds})" if kinds else ""))
        lines.append(f"controller: {self.commands:,} commands, {self.controller_seconds * 1e3:.1f} ms")
        lines.append(f"fallbacks: {', '.join(self.fallbacks) or 'none'}")
        if self.graphs or self.not_captured:
            lines.append(f"graphs: {self.graphs['forward']} forward, {self.graphs['backward']} backward")
            lines += [f"not captured: {reason}" for reason in self.not_captured]
        lines += [f"pipeline drained by {cause} ({count}x)" for cause, count in self._drains.items()]
        if straggler := self.straggler:
            worker, seconds = straggler
            lines.append(f"straggler: worker {worker}, which costs each other worker {seconds * 1e3:.1f} ms")
        return "\n".join(lines)

    __repr__ = __str__


def _collect(recording: bool) -> dict[int, int]:
    """Hand what workers have recorded to the open profiles, and give each worker's bytes sent so far."""
    pool = current_pool()
    workers = pool.alive
    answers = dict(zip(workers, pool.ask(workers, "profile", recording).result()))
    for open_profile in active:
        for worker, (sent, record) in answers.items():
            open_profile._add(worker, sent, record)
    return {worker: sent for worker, (sent, _) in answers.items()}


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Measure the work asked for inside the block. Entering and leaving both wait for the workers."""
    result = Profile()
    result._sent = _collect(recording=True)
    stream = current_pool().stream
    sent, start = stream.sent, time.process_time()
    active.append(result)
    own = 0.0
    try:
        with attributing(stream) as attribution:
            own -= attribution.seconds
            try:
                yield result
            finally:
                own += attribution.seconds
    finally:
        try:
            stream.drain()
            result.commands = stream.sent - sent
            result.controller_seconds = max(time.process_time() - start - own, 0)
            _collect(recording=len(active) > 1)
        finally:
            active.remove(result)


def note_drain(command: Command) -> None:
    """Inside `pipeline_step`, a command has made the stages catch up with it."""
    for open_profile in active:
        name = command.call.name if isinstance(command, RunSpmd) else "reading a value"
        open_profile._drains["{} at {}:{}".format(name, *user_site())] += 1


@contextlib.contextmanager
def unlisted() -> Iterator[None]:
    """Ops given inside prepare for a graph, and are not among what it has left out."""
    counts = [(open_profile, len(open_profile.not_captured)) for open_profile in active]
    yield
    for open_profile, count in counts:
        del open_profile.not_captured[count:]


def note_uncaptured(reason: str) -> None:
    for open_profile in active:
        if reason not in open_profile.not_captured:
            open_profile.not_captured.append(reason)

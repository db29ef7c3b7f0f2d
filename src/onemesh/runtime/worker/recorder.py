"""Records what a worker does, and when, while a profile is open."""

import time
from collections.abc import Callable

from onemesh.comm.work import Work
from onemesh.runtime.protocol.commands import Event, Record
from onemesh.runtime.worker.values import Values

# Counting memory walks every value, so it waits for this much other work.
_MEMORY_INTERVAL = 1e-3


class Recorder:
    def __init__(self, values: Values) -> None:
        self.active = False
        self._values = values
        self._events: list[Event] = []
        self._under_way: set[Work] = set()
        self._stalls: list[Event] = []
        self._peak = 0
        self._counted = 0.0

    def collect(self, stop: bool) -> Record:
        record = Record(self._events, max(self._peak, self._values.ready_bytes()))
        self.active, self._events, self._peak = not stop, [], 0
        return record

    def started(self, work: Work | None) -> Callable[[], None]:
        """Note communication that has begun. Returns what waits for it."""
        if work is None:
            return lambda: None
        if not self.active:
            return work.wait
        self._under_way.add(work)

        def wait() -> None:
            start = time.time()
            self._under_way.discard(work)
            work.wait()
            self.stalled("wait for a move", start)

        return wait

    def stalled(self, name: str, start: float) -> None:
        if self.active:
            self._stalls.append(Event(name, "communication", start, time.time()))

    def ran(self, name: str, kind: str, start: float) -> None:
        """Note a command that has just ended, less the time that it stood waiting for other workers."""
        stop = time.time()
        for stall in self._stalls:
            self._events += [Event(name, kind, start, stall.start), stall]
            start = stall.stop
        self._stalls.clear()
        self._events.append(Event(name, kind, start, stop))
        if self._under_way and kind == "compute":
            # A move that is still under way has been hidden behind this command.
            self._under_way = {work for work in self._under_way if not work.done()}
            if self._under_way:
                self._events.append(Event("move", "hidden", start, stop))
        if stop - self._counted > _MEMORY_INTERVAL:
            self._peak = max(self._peak, self._values.ready_bytes())
            self._counted = time.time()

"""Records what a worker does, and when, and the most memory that it uses, while a profile is open."""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch

from onemesh import devices
from onemesh.comm.work import Work
from onemesh.runtime.protocol.commands import Event, Record, Route, Site
from onemesh.runtime.worker.values import Values


class HighWater:
    """Between commands, a worker holds its values and its moves' buffers. During one, the allocator is asked."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._storages: dict[weakref.ref[torch.UntypedStorage], int] = {}  # with their bytes
        self._in_storages = 0
        self._seen: set[int] = set()
        self._residents: list[int] = []  # the handles of values that are no tensors
        self.peak = self._held()
        self.levels = [(time.time(), self.peak)]

    def hold(self, tensors: Iterable[torch.Tensor]) -> None:
        """Count their memory until it is freed."""
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if weakref.ref(storage) not in self._storages:
                self._storages[weakref.ref(storage, self._freed)] = storage.nbytes()
                self._in_storages += storage.nbytes()

    def _freed(self, storage: weakref.ref[torch.UntypedStorage]) -> None:
        self._in_storages -= self._storages.pop(storage)

    def _held(self) -> int:
        values = self._values
        for handle in reversed(values):  # New ones are at the end.
            if handle in self._seen:
                break
            self._seen.add(handle)
            if isinstance(values[handle], torch.Tensor):
                self.hold([values[handle]])
            else:
                self._residents.append(handle)
        self._residents = [handle for handle in self._residents if handle in values]
        return self._in_storages + sum(getattr(values[handle], "nbytes", 0) for handle in self._residents)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        levels = [self._held()]
        with contextlib.ExitStack() as stack:
            for device in devices.in_use():
                stack.enter_context(device.watching_memory(levels.append))
            yield
        self.levels.append((time.time(), most := max(sum(levels), self._held())))
        self.peak = max(self.peak, most)

    def take_peak(self) -> int:
        peak, self.peak = self.peak, self._held()
        return max(peak, self.peak)


class Recorder:
    def __init__(self, values: Values) -> None:
        self.active = False
        self._values = values
        self._events: list[Event] = []
        self._under_way: dict[Work, tuple[str, Site]] = {}
        self._stalls: list[Event] = []
        self.memory: HighWater | None = None

    def collect(self, stop: bool) -> Record:
        memory = self.memory or HighWater(self._values)
        record = Record(self._events + self._stalls, memory.take_peak(), memory.levels)
        memory.levels = [(time.time(), memory.peak)]
        self.active, self._events, self.memory = not stop, [], None if stop else memory
        self._under_way.clear()
        self._stalls.clear()
        return record

    def started(
        self, work: Work | None, buffers: Iterable[torch.Tensor], route: Route, site: Site
    ) -> Callable[[], None]:
        """Note communication that has begun. Returns what waits for it."""
        if work is None:
            return lambda: None
        if self.memory is None:
            return work.wait
        self.memory.hold(buffers)
        self._under_way[work] = (name := route.name), site

        def wait() -> None:
            start = time.time()
            self._under_way.pop(work, None)
            work.wait()
            self.stalled(f"wait for {name}", start, site)

        return wait

    def stalled(self, name: str, start: float, site: Site | None = None) -> None:
        if self.active:
            self._stalls.append(Event(name, "communication", start, time.time(), site))

    def ran(self, name: str, kind: str, start: float, site: Site | None = None) -> None:
        """Note a command that has just ended, less the time that it stood waiting for other workers."""
        stop = time.time()
        for stall in self._stalls:
            self._events += [
                Event(name, kind, start, stall.start, site),
                stall._replace(site=stall.site or site),
            ]
            start = stall.stop
        self._stalls.clear()
        self._events.append(Event(name, kind, start, stop, site))
        if self._under_way and kind == "compute":
            # A move that is still under way has been hidden behind this command.
            self._under_way = {work: move for work, move in self._under_way.items() if work.in_flight()}
            for move, where in list(self._under_way.values())[:1]:
                self._events.append(Event(move, "hidden", start, stop, where))

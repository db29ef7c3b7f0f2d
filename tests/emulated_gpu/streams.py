"""`torch.cuda`'s streams and events, and what happens where the host waits for them.

An op has run by the time that it returns, but the emulator does not let on: the host counts as knowing of it only
once it has waited. Only NCCL's transfers really go on meanwhile.
"""

import contextlib
import itertools
import threading
import time
import warnings

import numpy as np
import torch

from .library import STREAMS, clocks, device_asserted, library, transfers_in_flight

# An event that nobody waits for is complete only after this long, so that code meets a device that is behind.
LAG_SECONDS = 0.02

_host = clocks[STREAMS]
_transfers = {}  # by a future of each: its stream, and its time there
_transfers_lock = threading.Lock()
_sync_debug_mode = 0


class _Capture(threading.local):
    graph = None


capture = _Capture()


def index_of(device):
    index = getattr(torch.device(device) if isinstance(device, str) else device, "index", device)
    return library.current_device()[0] if index is None or index < 0 else index


@contextlib.contextmanager
def holding(cell, value):
    before, cell[0] = cell[0], value
    try:
        yield
    finally:
        cell[0] = before


def _join(clock, other):
    np.maximum(clock, other, out=clock)


def host_has_seen(clock):
    _join(_host, clock)


def begin_transfer(future):
    """Make what follows on the current stream wait until `future` is done."""
    stream = library.current_stream()[0]
    clocks[stream, stream] += 1
    with _transfers_lock:
        _transfers[future] = stream, clocks[stream, stream]
        transfers_in_flight.value = len(_transfers)


def transfers_before(clock):
    with _transfers_lock:
        for future in [future for future in _transfers if future.done()]:
            del _transfers[future]
        transfers_in_flight.value = len(_transfers)
        return [future for future, (stream, time) in _transfers.items() if clock[stream] >= time]


def finish_transfers(clock=None):
    for future in transfers_before(current_stream().clock if clock is None else clock):
        future.result()


def host_wait(op, clock=None):
    """The host waits for `clock`, or for the current stream. Says whether that is forbidden now."""
    if capture.graph is not None:
        capture.graph.invalidated = True
        return True
    if _sync_debug_mode == 1:
        warnings.warn(f"called a synchronizing CUDA operation: {op}", stacklevel=2)
    clock = current_stream().clock if clock is None else clock
    finish_transfers(clock)
    host_has_seen(clock)
    return _sync_debug_mode == 2


def _require_context():
    if device_asserted.value:
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")


def _wait_for(op, clock):
    _require_context()
    if host_wait(op, clock):
        raise RuntimeError(f"{op} called a synchronizing CUDA operation where none is allowed")


class Stream:
    _numbers = itertools.count()

    def __init__(self, device=None, priority=0, number=None):
        self.cuda_stream = 1 + next(self._numbers) % (STREAMS - 1) if number is None else number
        self.clock, self.device = clocks[self.cuda_stream], torch.device("cuda", index_of(device))

    def __eq__(self, other):
        return isinstance(other, Stream) and self.cuda_stream == other.cuda_stream

    def __hash__(self):
        return self.cuda_stream

    def wait_stream(self, other):
        _join(self.clock, other.clock)

    def wait_event(self, event):
        event.wait(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        _require_context()
        return bool((_host >= self.clock).all())

    def synchronize(self):
        _wait_for("Stream.synchronize", self.clock)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._clock, self._time = np.zeros(STREAMS, int), 0.0

    def record(self, stream=None):
        _require_context()
        self._clock, self._time = (stream or current_stream()).clock.copy(), time.monotonic()

    def wait(self, stream=None):
        _join((stream or current_stream()).clock, self._clock)

    def query(self):
        _require_context()
        assert capture.graph is None, "cudaEventQuery is not permitted while this thread captures a graph"
        if time.monotonic() > self._time + LAG_SECONDS and not transfers_before(self._clock):
            host_has_seen(self._clock)
        return bool((_host >= self._clock).all())

    def synchronize(self):
        if not self.query():
            _wait_for("Event.synchronize", self._clock)

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


def current_stream(device=None):
    return Stream(device, number=library.current_stream()[0])


def default_stream(device=None):
    return Stream(device, number=0)


def set_stream(stream):
    library.current_stream()[0] = stream.cuda_stream


def stream(chosen):
    return holding(library.current_stream(), (chosen or current_stream()).cuda_stream)


def synchronize(device=None):
    _wait_for("synchronize", clocks.diagonal().copy())


def is_current_stream_capturing():
    return capture.graph is not None


def set_sync_debug_mode(mode):
    global _sync_debug_mode
    _sync_debug_mode = ["default", "warn", "error"].index(mode) if isinstance(mode, str) else mode


def get_sync_debug_mode():
    return _sync_debug_mode

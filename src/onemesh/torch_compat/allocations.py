"""Watches torch's CPU allocator, which keeps no statistics but reports to the profiler."""

import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Iterator

from torch._C import _autograd
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

_ERRORS_ONLY = 2


class _Watch(threading.local):
    changes: list[int] | None = None  # in bytes, while this thread is watched


_watch = _Watch()


@functools.cache
def _log_level() -> ctypes.c_int:
    try:
        return ctypes.c_int.in_dll(ctypes.CDLL("libc10.so"), "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        return ctypes.c_int()


@contextlib.contextmanager
def watched(report: Callable[[int], None]) -> Iterator[None]:
    """At the end, `report` gets the most by which this thread's allocations exceeded its frees."""
    # Only the older profiler starts quickly enough to be started for each op.
    if _autograd._profiler_enabled() or not hasattr(_autograd, "_enable_profiler_legacy"):
        yield
        return
    # The allocator logs a warning for a block that is older than the profile.
    level = _log_level()
    before, level.value = level.value, max(level.value, _ERRORS_ONLY)
    changes = _watch.changes = []
    _start()
    try:
        yield
    finally:
        changes += _stop()
        _watch.changes, level.value = None, before
        report(max(itertools.accumulate(changes, initial=0)))


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For a block that maps a file, all of which torch reports as allocated, however little is read."""
    if _watch.changes is None:
        yield
        return
    _watch.changes += _stop()
    try:
        yield
    finally:
        _start()


def _start() -> None:
    memory_only = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    _autograd._enable_profiler_legacy(memory_only)


def _stop() -> list[int]:
    return [event.cpu_memory_usage() for events in _autograd._disable_profiler_legacy() for event in events]

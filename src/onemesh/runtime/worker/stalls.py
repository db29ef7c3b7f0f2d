"""Tells a profile when an SPMD call stands waiting for other workers."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from onemesh import devices
from onemesh.comm.communicator import Communicator
from onemesh.comm.request import COLLECTIVES
from onemesh.comm.work import Work
from onemesh.runtime.worker.recorder import Recorder

_CALLS = {*COLLECTIVES, "send", "recv", "exchange", "wait", "confirm"}
# By thread: while a helper thread waits, the function itself may be computing.
_watch = threading.local()


@contextlib.contextmanager
def watched(recorder: Recorder, wait_for_device: Callable[[], None]) -> Iterator[None]:
    _watch.notes = (recorder, wait_for_device) if recorder.active else None
    try:
        yield
    finally:
        _watch.notes = None


@contextlib.contextmanager
def waiting(name: str) -> Iterator[None]:
    """The time inside counts as communication, not as compute."""
    notes = getattr(_watch, "notes", None)
    if notes is None:
        yield
        return
    recorder, wait_for_device = notes
    wait_for_device()
    _watch.notes, start = None, time.time()
    try:
        yield
        wait_for_device()
    finally:
        _watch.notes = notes
        recorder.stalled(name, start)


def timed(comm: Communicator) -> Any:
    """The communicator or, in a profile, one like it whose waits are noted."""
    return comm if getattr(_watch, "notes", None) is None else _Timed(comm)


class _Timed:
    """Stands in for a communicator, or for a call that is under way."""

    _target: Communicator | Work

    def __init__(self, target: Communicator | Work) -> None:
        object.__setattr__(self, "_target", target)

    def __getattr__(self, name: str) -> object:
        if name == "repeated_exchange":
            return lambda *args: functools.partial(_call, self._target, "exchange", *args)
        return functools.partial(_call, self._target, name) if name in _CALLS else getattr(self._target, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target, name, value)


def _call(target: Communicator | Work, name: str, *args: object, **options: object) -> object:
    # Members of a group of GPUs meet before they start a collective, so even to start one is to wait.
    meets = name in COLLECTIVES and not isinstance(target, Work) and not devices.get(target.device).is_host
    with contextlib.nullcontext() if options.get("async_op") and not meets else waiting(name):
        result = getattr(target, name)(*args, **options)
    return _Timed(result) if isinstance(result, Work) else result

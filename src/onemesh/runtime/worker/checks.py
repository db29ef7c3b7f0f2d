"""Tracks the checks that a device has not yet finished, and the values that depend on each.

A GPU finds a bad index, or an aborted transfer, long after the worker has queued the op and its successors. Rather
than wait, the worker notes which values depend on each check, and fails those if the check fails. Nothing leaves the
worker for the user before its checks have passed.
"""

import threading
import time
from collections.abc import Callable, Iterable, Sequence

from onemesh.devices.device import Check
from onemesh.runtime.protocol.commands import Failure

_POLL_SECONDS = 1e-3


class PendingCheck:
    def __init__(self, check: Check, explain: Callable[[Exception], Failure], depends: int) -> None:
        self.done, self.depends = check.done, depends
        self.irrelevant = False  # its data had failed before it, so what it finds is of no interest
        self._verify: Callable[[], None] | None = check.verify
        self._explain, self._lock = explain, threading.Lock()
        self._failure: Failure | None = None

    def failure(self) -> Failure | None:
        """Waits. All threads may ask."""
        with self._lock:
            if self._verify is not None:
                try:
                    self._verify()
                except Exception as error:
                    self._failure = self._explain(error)
                self._verify = None
            return self._failure


class PendingChecks:
    """A value's mask has bit i set if it depends on the i-th oldest check."""

    def __init__(self) -> None:
        self.masks: dict[int, int] = {}  # by handle
        self._checks: list[PendingCheck] = []

    def mask_of(self, handles: Iterable[int]) -> int:
        mask, masks = 0, self.masks
        for handle in handles:
            mask |= masks.get(handle, 0)
        return mask

    def mark(self, handles: Iterable[int], mask: int) -> None:
        for handle in handles if mask else ():
            self.masks[handle] = self.masks.get(handle, 0) | mask

    def add(self, check: Check, explain: Callable[[Exception], Failure], depends: int) -> int:
        """A check of data that depends on the checks in `depends`. Gives its bit."""
        self._checks.append(PendingCheck(check, explain, depends))
        return 1 << len(self._checks) - 1

    def behind(self, handle: int) -> list[PendingCheck]:
        mask = self.masks.get(handle, 0)
        return [check for place, check in enumerate(self._checks) if mask >> place & 1]

    def resolve(self, wait: bool) -> dict[int, Failure]:
        """Forget the oldest checks that are done, or with `wait` all. Gives the handles that fail with them."""
        causes: list[tuple[int, Failure]] = []
        count = failed = 0
        for check in self._checks:
            if not (wait or check.done()):
                break
            if not (check.irrelevant or check.depends & failed) and (failure := check.failure()):
                causes.append((1 << count, failure))
                failed |= 1 << count
            count += 1
        if not count:
            return {}
        failures = {
            handle: min(failure for bit, failure in causes if mask & bit)
            for handle, mask in (self.masks.items() if failed else ())
            if mask & failed
        }
        del self._checks[:count]
        for check in self._checks:
            check.irrelevant |= bool(check.depends & failed)
            check.depends >>= count
        self.masks = {handle: mask >> count for handle, mask in self.masks.items() if mask >> count}
        return failures


def first_failure(checks: Sequence[PendingCheck]) -> Failure | None:
    """For a thread of its own. It sleeps, where a wait inside the driver would keep a core busy."""
    for check in checks:
        while not check.done():
            time.sleep(_POLL_SECONDS)
        if failure := check.failure():
            return failure
    return None

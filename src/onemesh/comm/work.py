"""The handle of an asynchronous collective or transfer."""

import threading
from collections.abc import Callable
from contextlib import suppress

from onemesh.comm.failure import CommError
from onemesh.devices.device import Check, Device, Event


class Work:
    """Leave the call's tensors alone until `wait` has returned, or `done` has said True.

    On a `gpu`, to wait is to order the current stream behind the call. The call may yet be aborted and leave
    garbage: `check` tells whether it ran to its end.
    """

    __slots__ = ("_error", "_event", "_finish", "_lock", "_poll", "_wait", "check", "gpu")

    def __init__(
        self,
        poll: Callable[[], bool],
        wait: Callable[[], None],
        finish: Callable[[], None] | None = None,
        gpu: Device | None = None,
        check: Check | None = None,
    ) -> None:
        self.gpu, self.check = gpu, check
        self._poll: Callable[[], bool] | None = poll
        self._wait: Callable[[], None] | None = wait
        self._finish = finish
        self._error: CommError | None = None
        self._event: Event | None = None
        self._lock = threading.Lock()

    def wait(self) -> None:
        """Return once the result is in place, or raise CommError."""
        with self._lock:
            if self._wait is not None:
                try:
                    self._wait()
                    if self._finish is not None:
                        self._finish()
                except CommError as error:
                    self._error = error
                self._poll = self._wait = self._finish = None  # they hold the tensors
                if self.gpu is not None:
                    self._event = self.gpu.current_stream().record_event()
            elif self.gpu is not None:  # the first wait may have been another stream's
                self.gpu.current_stream().wait_event(self._event)
        if self._error is not None:
            raise self._error

    def in_flight(self) -> bool:
        """Unlike `done`, this changes nothing: the call keeps its tensors until it is waited for."""
        poll = self._poll
        return poll is not None and not poll()

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        if self.in_flight():
            return False
        with suppress(CommError):
            self.wait()
        return True

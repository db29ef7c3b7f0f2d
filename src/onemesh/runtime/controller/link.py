"""The controller's end of one worker: its replies, its output and its heartbeat."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from typing import Any

from onemesh.runtime.controller.answers import Future
from onemesh.runtime.launchers.launcher import Arrival
from onemesh.runtime.protocol.commands import (
    Goodbye,
    Hello,
    LastWords,
    Lost,
    Notice,
    Pace,
    Printed,
    Reply,
    Start,
)

# Importing torch from a cold network disk can take minutes.
_START_SECONDS = 300.0

_told: dict[str, Notice] = {}


def _warn_once(notice: Notice) -> None:
    if _told.setdefault(notice.topic, notice) is notice:
        try:
            warnings.warn(notice.text, RuntimeWarning, stacklevel=1)
        except RuntimeWarning:  # Warnings are errors, but this thread has nobody to raise one to.
            print(notice.text, file=sys.stderr)


class Link:
    def __init__(
        self,
        worker_id: int,
        arrival: Arrival,
        timeout: float,
        on_reply: Callable[[int, int, Any], None],
        on_loss: Callable[[int, str], None],
    ) -> None:
        self.id, self.arrival = worker_id, arrival
        self.channel, self._health = arrival.channel, arrival.health
        self.hello: Future[Hello] = Future()
        self.ended = threading.Event()
        self.device = "cpu"
        self._timeout, self._on_reply, self._on_loss = timeout, on_reply, on_loss
        self._interval = min(1.0, timeout / 8)
        self._unwatched = threading.Event()
        self._own_words = self._guards_words = ""

    def listen(self, start: Start) -> None:
        self._tell(Pace(self._interval))
        for job, args in ((self._read, [start]), (self._watch, [])):
            threading.Thread(target=job, args=args, name=f"onemesh-worker-{self.id}", daemon=True).start()

    def tell_of_loss(self, worker_id: int) -> None:
        self._tell(Lost(worker_id))

    def dismiss(self) -> None:
        self._tell(Goodbye())

    def close(self) -> None:
        self.channel.close()
        self._health.close()

    def _tell(self, notice: Any) -> None:
        with contextlib.suppress(ConnectionError):
            self._health.send(notice)

    def _read(self, start: Start) -> None:
        try:
            self.channel.send(start)
            while True:
                message = self.channel.receive()
                if type(message) is Reply:
                    self._on_reply(self.id, *message)
                elif isinstance(message, Printed):
                    with contextlib.suppress(OSError, ValueError):
                        print(message.text, end="", file=getattr(sys, message.stream), flush=True)
                elif isinstance(message, Notice):
                    _warn_once(message)
                elif isinstance(message, Hello):
                    with contextlib.suppress(InvalidStateError):
                        self.hello.set_result(message)
                elif isinstance(message, LastWords):
                    self._own_words = message.text
                message = None
        except ConnectionError:
            pass
        except Exception as error:
            self._own_words = f"its reply could not be read ({error!r})"
        self._mourn(self.ended, self._unwatched)

    def _watch(self) -> None:
        # Silence is counted in intervals, not by the clock, so a job that is suspended whole loses nobody.
        silence, limit = 0.0, self._timeout if self.arrival.ip else _START_SECONDS
        try:
            while silence < limit:
                step = min(self._interval, limit - silence)
                silence += step
                if self._health.ready(step):
                    if isinstance(message := self._health.receive(), LastWords):
                        self._guards_words = message.text
                    silence, limit = 0.0, self._timeout
            self._on_loss(self.id, f"it has not answered for {limit:g} s: it is frozen, or cannot be reached")
        except ConnectionError:
            self._mourn(self._unwatched, self.ended)

    def _mourn(self, own: threading.Event, other: threading.Event) -> None:
        """One of the two channels has ended. The other may yet bring the cause."""
        own.set()
        other.wait(0.5)
        self._on_loss(self.id, self._own_words or self._guards_words or "its process has ended")

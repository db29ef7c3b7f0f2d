"""The controller's end of one worker: reads its replies and output, and notices when it is lost."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import InvalidStateError

from onemesh.runtime.controller.answers import Future
from onemesh.runtime.launchers.launcher import NewWorker
from onemesh.runtime.protocol.commands import Exit, Goodbye, Hello, Lost, Notice, Pace, Printed, Reply, Start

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
        origin: NewWorker,
        timeout: float,
        on_reply: Callable[[int, int, object], None],
        on_loss: Callable[[int, str], None],
    ) -> None:
        self.id, self.origin = worker_id, origin
        self.channel, self._health = origin.channel, origin.health
        self.hello: Future[Hello] = Future()
        self.ended = threading.Event()
        self.device = "cpu"
        self._timeout, self._on_reply, self._on_loss = timeout, on_reply, on_loss
        self._interval = min(1.0, timeout / 8)
        self._health_ended = threading.Event()
        self._cause = self._supervisors_cause = ""  # why it ended, as it and as its supervisor say

    def listen(self, start: Start) -> None:
        self._tell(Pace(self._interval))
        for job, args in ((self._read_replies, [start]), (self._watch_heartbeat, [])):
            threading.Thread(target=job, args=args, name=f"onemesh-worker-{self.id}", daemon=True).start()

    def tell_of_loss(self, worker_id: int) -> None:
        self._tell(Lost(worker_id))

    def say_goodbye(self) -> None:
        self._tell(Goodbye())

    def close(self) -> None:
        self.channel.close()
        self._health.close()

    def _tell(self, notice: Pace | Lost | Goodbye) -> None:
        with contextlib.suppress(ConnectionError):
            self._health.send(notice)

    def _read_replies(self, start: Start) -> None:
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
                elif isinstance(message, Exit):
                    self._cause = message.text
                message = None
        except ConnectionError:
            pass
        except Exception as error:
            self._cause = f"its reply could not be read ({error!r})"
        self._channel_ended(self.ended, self._health_ended)

    def _watch_heartbeat(self) -> None:
        # Silence is counted in intervals, not by the clock, so a job that is suspended whole loses nobody.
        silence, limit = 0.0, self._timeout if self.origin.ip else _START_SECONDS
        try:
            while silence < limit:
                step = min(self._interval, limit - silence)
                silence += step
                if self._health.ready(step):
                    if isinstance(message := self._health.receive(), Exit):
                        self._supervisors_cause = message.text
                    silence, limit = 0.0, self._timeout
            self._on_loss(self.id, f"it has not answered for {limit:g} s: it is frozen, or cannot be reached")
        except ConnectionError:
            self._channel_ended(self._health_ended, self.ended)

    def _channel_ended(self, own: threading.Event, other: threading.Event) -> None:
        """One of the two channels has ended. The other may yet bring the cause."""
        own.set()
        other.wait(0.5)
        self._on_loss(self.id, self._cause or self._supervisors_cause or "its process has ended")

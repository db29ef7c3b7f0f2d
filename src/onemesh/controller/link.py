"""The controller's end of one worker: its replies, its output and its heartbeat."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from onemesh.protocol.channel import Channel
from onemesh.protocol.commands import Hello, LastWords, Lost, Printed, Reply

# Importing torch from a cold network disk can take minutes.
_START_SECONDS = 300.0


class Link:
    def __init__(
        self,
        worker_id: int,
        channels: tuple[Channel, Channel],
        timeout: float,
        on_reply: Callable[[int, int, Any], None],
        on_loss: Callable[[int, str], None],
    ) -> None:
        self.id = worker_id
        self.channel, self._health = channels
        self.hello: Future[Hello] = Future()
        self.device = "cpu"
        self._timeout, self._on_reply, self._on_loss = timeout, on_reply, on_loss

    def listen(self) -> None:
        for job in (self._read, self._watch):
            threading.Thread(target=job, name=f"onemesh-worker-{self.id}", daemon=True).start()

    def tell_of_loss(self, worker_id: int) -> None:
        with contextlib.suppress(ConnectionError):
            self._health.send(Lost(worker_id))

    def close(self) -> None:
        self.channel.close()
        self._health.close()

    def _read(self) -> None:
        cause = "its process has ended"
        try:
            while True:
                message = self.channel.receive()
                if type(message) is Reply:
                    self._on_reply(self.id, *message)
                elif isinstance(message, Printed):
                    with contextlib.suppress(OSError, ValueError):
                        print(message.text, end="", file=getattr(sys, message.stream), flush=True)
                elif isinstance(message, Hello):
                    self.hello.set_result(message)
                elif isinstance(message, LastWords):
                    cause = f"it ended on an error.\n\n{message.text}"
                message = None
        except ConnectionError:
            pass
        except Exception as error:
            cause = f"its reply could not be read ({error!r})"
        self._on_loss(self.id, cause)

    def _watch(self) -> None:
        limit = _START_SECONDS
        try:
            while self._health.ready(limit):
                self._health.receive()
                limit = self._timeout
            cause = f"it has not answered for {limit:g} s"
        except ConnectionError:
            time.sleep(0.5)  # The reader knows more, if the worker had last words.
            cause = "its process has ended"
        self._on_loss(self.id, cause)

"""A worker's life: its greeting, its heartbeat, its output, and its end."""

import contextlib
import io
import os
import sys
import threading
import traceback
from typing import Any, NoReturn

from onemesh.comm.endpoint import Endpoint
from onemesh.protocol.channel import Channel
from onemesh.protocol.commands import Hello, LastWords, Printed
from onemesh.worker import heap
from onemesh.worker.loop import Worker


class _Forwarded(io.TextIOBase):
    """Sends whole lines to the controller, whose own output may be a notebook's cell or a far terminal."""

    def __init__(self, channel: Channel, name: Any, descriptor: int) -> None:
        self._channel, self._name, self._descriptor = channel, name, descriptor
        self._text = ""

    def write(self, text: str) -> int:
        self._text += text
        if "\n" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._text = self._text, ""
        if text:
            self._channel.send(Printed(self._name, text))

    def fileno(self) -> int:
        return self._descriptor


def _beat(health: Channel, endpoint: Endpoint, interval: float) -> NoReturn:
    with contextlib.suppress(ConnectionError):
        while True:
            health.send(None)
            if health.ready(interval):
                endpoint.mark_lost(health.receive().worker)
    os._exit(0)


def live(worker_id: int, channel: Channel, health: Channel, beat_interval: float) -> NoReturn:
    """Serve the controller until it goes."""
    status = 1
    try:
        heap.keep_freed_memory()
        endpoint = Endpoint(worker_id)
        threading.Thread(target=_beat, args=(health, endpoint, beat_interval), daemon=True).start()
        sys.stdout, sys.stderr = _Forwarded(channel, "stdout", 1), _Forwarded(channel, "stderr", 2)
        channel.send(Hello(os.getpid(), endpoint.address.host, endpoint.address))
        Worker(worker_id, channel, endpoint).serve()
    except ConnectionError:
        status = 0
    except BaseException:
        # A fault in the middle of a move leaves the others waiting; ending is what releases them.
        channel.send(LastWords(traceback.format_exc()))
    finally:
        os._exit(status)

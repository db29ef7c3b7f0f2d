"""What the controller knows of one worker, and what it does with the worker's greeting and output."""

import contextlib
import sys
import warnings
from concurrent.futures import InvalidStateError

from onemesh.runtime.controller.answers import Future
from onemesh.runtime.launchers.launcher import NewWorker
from onemesh.runtime.protocol.commands import Hello, Notice, Printed

_told: dict[str, Notice] = {}


class Link:
    def __init__(self, worker_id: int, origin: NewWorker) -> None:
        self.id, self.origin = worker_id, origin
        self.hello: Future[Hello] = Future()
        self.device = "cpu"

    def greeted(self, hello: Hello) -> None:
        with contextlib.suppress(InvalidStateError):
            self.hello.set_result(hello)


def show(message: object) -> None:
    if isinstance(message, Printed):
        with contextlib.suppress(OSError, ValueError):
            print(message.text, end="", file=getattr(sys, message.stream), flush=True)
    elif isinstance(message, Notice) and _told.setdefault(message.topic, message) is message:
        try:
            warnings.warn(message.text, RuntimeWarning, stacklevel=1)
        except RuntimeWarning:  # Warnings are errors, but this thread has nobody to raise one to.
            print(message.text, file=sys.stderr)

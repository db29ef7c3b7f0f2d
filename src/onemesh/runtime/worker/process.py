"""A worker process from start to exit: it greets the controller, forwards its output, and says why it ends."""

import contextlib
import io
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Literal, NoReturn

from onemesh.errors import DeviceLost
from onemesh.runtime.protocol.channel import Channel
from onemesh.runtime.protocol.commands import Exit, Goodbye, Hello, Printed, Start
from onemesh.runtime.worker import hardware

if TYPE_CHECKING:
    from onemesh.comm.endpoint import Endpoint

FINISHED, DISCONNECTED, FAILED = 0, 1, 3  # exit statuses


class _Forwarded(io.TextIOBase):
    """Sends whole lines to the controller, whose own output may be a notebook's cell or a far terminal."""

    encoding = "utf-8"

    def __init__(self, channel: Channel, name: Literal["stdout", "stderr"], descriptor: int) -> None:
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


def run_worker(channel: Channel, notices: Channel, leave: Callable[[int], NoReturn]) -> NoReturn:
    """Serve the controller until it goes, then `leave` with an exit status. `notices` come from the supervisor."""
    endpoint: Future[Endpoint] = Future()
    listener = threading.Thread(target=_listen, args=(notices, endpoint, leave), daemon=True)
    try:
        listener.start()
        _serve(channel, endpoint)
    except ConnectionError:
        listener.join(2)  # It is about to hear whether the controller said goodbye.
        leave(DISCONNECTED)
    except DeviceLost as error:
        channel.send(Exit(str(error)))
    except BaseException:
        # A fault in the middle of a move leaves the others waiting; ending is what releases them.
        channel.send(Exit(f"it ended on an error.\n\n{traceback.format_exc()}"))
    finally:
        leave(FAILED)


def _serve(channel: Channel, made: Future["Endpoint"]) -> None:
    # These import torch, which a worker that joins a cluster does only once it has been let in.
    from onemesh.comm.address import address_towards
    from onemesh.comm.endpoint import Endpoint
    from onemesh.runtime.worker.loop import Worker

    start: Start = channel.receive()
    # All members of a group must pick the same schedules, so only the controller's settings count.
    os.environ.pop("ONEMESH_TOPOLOGY", None)
    os.environ.pop("ONEMESH_CALIBRATION", None)
    os.environ["ONEMESH_ALGORITHM"] = start.algorithm or ""
    bind = start.towards and address_towards(start.towards)
    endpoint = Endpoint(start.worker, bind=bind, topology=start.topology, calibration=start.calibration)
    made.set_result(endpoint)
    _forward_output(channel)
    channel.send(Hello(os.getpid(), endpoint.address.host, endpoint.address, hardware.cores()))
    Worker(start.worker, channel, endpoint).serve()


def _forward_output(channel: Channel) -> None:
    def restore() -> None:
        """In a process that a user's function forks: its writes would garble the channel."""
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        channel.disown()

    sys.stdout, sys.stderr = _Forwarded(channel, "stdout", 1), _Forwarded(channel, "stderr", 2)
    os.register_at_fork(after_in_child=restore)


def _listen(notices: Channel, endpoint: Future["Endpoint"], leave: Callable[[int], NoReturn]) -> NoReturn:
    with contextlib.suppress(ConnectionError):
        while not isinstance(notice := notices.receive(), Goodbye):
            endpoint.result().mark_lost(notice.worker)
        leave(FINISHED)
    leave(DISCONNECTED)

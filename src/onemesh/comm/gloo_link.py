"""A Gloo connection between two ranks of a group.

Each pair connects by itself on first use, so no rank waits for one that it has nothing to say to. Gloo
moves the bytes on its own thread, without the GIL; the threads here only learn that it has finished.
"""

import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from onemesh.torch_private import gloo_group

# A Gloo time-out breaks its group for good, and a peer may compute for hours.
FOR_EVER = timedelta(days=365)
_GOODBYE, _NEVER_SENT, _ENVELOPE, _FIRST_DATA_TAG = 0, 1, 2, 4
_GOODBYE_TIME = timedelta(seconds=10)


class Message(NamedTuple):
    data: Tensor  # bytes
    sending: bool
    lane: int  # messages match in order within a lane
    enveloped: bool  # the two ends have not compared sizes, so the size travels too
    on_done: Callable[[], None]


class WrongSize(Exception):
    """The peer sent a message of another size than was expected."""


class _Notes(dist.Store):
    """The store through which Gloo swaps addresses."""

    def __init__(self, post: Callable[[bytes, bytes], None], read: Callable[[bytes], bytes]) -> None:
        super().__init__()
        self._post, self._read = post, read
        self._own: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._own[key] = bytes(value)
        self._post(key.encode(), self._own[key])

    def get(self, key: str) -> bytes:
        return self._own[key] if key in self._own else self._read(key.encode())

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class GlooLink:
    def __init__(
        self,
        device: Any,
        lower: bool,
        post: Callable[[bytes, bytes], None],
        read: Callable[[bytes], bytes],
        on_error: Callable[[Exception], None],
    ) -> None:
        """`lower` tells the two ends apart. `post` and `read` carry notes to and from the other end."""
        self._peer = int(lower)
        self._on_error = on_error
        self._notes = _Notes(post, read)
        self._gloo: Any = None
        self._closed = False
        self._backlog: list[Message] = []
        self._waiting: dict[tuple[bool, int], SimpleQueue[Any]] = {}
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self.unfinished: set[object] = set()
        self._connecting = partial(self._connect, device, read, post)

    def start(self, message: Message) -> None:
        with self._lock:
            self.unfinished.add(message.on_done)
            if self._closed:
                return
            if not self._threads:
                self._spawn(self._connecting)
            if self._gloo is None:
                self._backlog.append(message)
            else:
                self._post(message)

    def close(self, gracefully: bool) -> None:
        with self._lock:
            self._closed = True
            gloo, self._gloo = self._gloo, None
            self._backlog.clear()
        if gloo is not None:
            # Gloo resets its socket on closing, which loses what is still on the way. The goodbye is
            # asked for behind all that, and the peer's Gloo answers by itself. After a failure, a
            # time-out is the one way to end all of Gloo's waits.
            tag, patience = (
                (_GOODBYE, _GOODBYE_TIME) if gracefully else (_NEVER_SENT, timedelta(milliseconds=1))
            )
            with suppress(RuntimeError):
                gloo.recv([_bytes(1)], self._peer, tag).wait(patience)
        for queue in self._waiting.values():
            queue.put(None)
        for thread in self._threads:
            thread.join(1)
        self._goodbye = None

    def _spawn(self, function: Callable[..., None], *arguments: object) -> None:
        self._threads.append(
            threading.Thread(target=function, args=arguments, name="onemesh-gloo", daemon=True)
        )
        self._threads[-1].start()

    def _connect(
        self, device: Any, read: Callable[[bytes], bytes], post: Callable[[bytes, bytes], None]
    ) -> None:
        try:
            # Gloo is entered only once both ends are here: its own wait could not be broken off.
            post(b"here", b"")
            read(b"here")
            gloo = gloo_group(self._notes, 1 - self._peer, 2, device, FOR_EVER)
            self._goodbye = gloo.send([_bytes(1)], self._peer, _GOODBYE)
        except (OSError, RuntimeError) as error:
            self._on_error(error)
            return
        with self._lock:
            self._gloo = None if self._closed else gloo
            for message in self._backlog:
                self._post(message)
            self._backlog.clear()

    def _post(self, message: Message) -> None:
        data, sending, lane, enveloped, _ = message
        if (sending, lane) not in self._waiting:
            self._waiting[sending, lane] = SimpleQueue()
            self._spawn(self._await, self._waiting[sending, lane])
        transfer = self._gloo.send if sending else self._gloo.recv
        size = torch.tensor([len(data)], device="cpu") if enveloped else None
        # Gloo ends the process on a message that is too long. With the size in the tag, it never matches.
        tag = _FIRST_DATA_TAG + (zlib.crc32(b"%d" % len(data)) >> 3) * 2 + lane
        try:
            envelope = None if size is None else transfer([size], self._peer, _ENVELOPE + lane)
            posted: Any = (message, size, envelope, transfer([data], self._peer, tag) if len(data) else None)
        except RuntimeError as error:
            posted = error
        self._waiting[sending, lane].put(posted)

    def _await(self, queue: "SimpleQueue[Any]") -> None:
        try:
            while self._finish(queue.get()):
                pass
        except (RuntimeError, WrongSize) as error:
            self._on_error(error)

    def _finish(self, posted: Any) -> bool:
        if posted is None:
            return False
        if isinstance(posted, Exception):
            raise posted
        message, size, envelope, work = posted
        if envelope is not None:
            envelope.wait()
            if size.item() != len(message.data):
                raise WrongSize
        if work is not None:
            work.wait()
        self.unfinished.discard(message.on_done)
        message.on_done()
        return True


def gloo_device(address: str) -> Any:
    """A listening socket and a thread, which all of a process's links share."""
    return dist.ProcessGroupGloo.create_device(hostname=address, lazy_init=False)


def _bytes(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.uint8, device="cpu")

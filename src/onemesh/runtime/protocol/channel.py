"""Messages over a stream socket that only two processes hold."""

import contextlib
import math
import pickle
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    from onemesh.runtime.protocol.secure import SecureSocket

_HEADER = struct.Struct("<QQ")  # bytes of pickle, number of raw buffers after it
_LENGTH = struct.Struct("<Q")
# Larger buffers skip the pickle, which saves a copy at each end.
INLINE_BYTES = 1 << 16
_AT_ONCE_BYTES = 1 << 20  # No socket takes a larger frame without waiting.
# How far the other end may fall behind before the sender must wait for it.
_MOST_BACKLOG_BYTES, _MOST_BACKLOG_MESSAGES = 32 << 20, 256

Frames = list[bytes | memoryview]
Buffer = TypeVar("Buffer", bytearray, memoryview)


def encode(message: object) -> Frames:
    raw: Frames = []

    def inline(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes > INLINE_BYTES:
            raw.extend((_LENGTH.pack(view.nbytes), view))
        return view.nbytes <= INLINE_BYTES

    body = pickle.dumps(message, protocol=5, buffer_callback=inline)
    return [_HEADER.pack(len(body), len(raw) // 2) + body, *raw]


def decode(frames: Frames) -> Any:
    return pickle.loads(memoryview(frames[0])[_HEADER.size :], buffers=frames[2::2])


def size_of(frames: Frames) -> int:
    return sum(map(len, frames))


def embeddable(frames: Frames) -> list[Any]:
    """Frames as part of another message. Large ones are not copied, and arrive as memoryviews."""
    return [pickle.PickleBuffer(frame) if len(frame) > INLINE_BYTES else frame for frame in frames]


def read_into(connection: "socket.socket | SecureSocket", buffer: Buffer) -> Buffer:
    """Fill all of `buffer`, and return it."""
    view = memoryview(buffer)
    while view:
        if not (count := connection.recv_into(view)):
            raise ConnectionError("the stream has ended")
        view = view[count:]
    return buffer


class Channel:
    """All threads may send; one receives. Both raise `ConnectionError` once the other end is gone.

    An end that serves many channels uses `post` and `offer` in place of `send`. They neither wait nor raise.
    """

    def __init__(self, connection: "socket.socket | SecureSocket") -> None:
        self._socket = connection
        self._pending: Callable[[], bool] = getattr(connection, "pending", bool)
        self._raw: socket.socket = getattr(connection, "raw", connection)  # type: ignore[arg-type]
        self._encrypt: Callable[[bytes | memoryview], bytes] | None = getattr(connection, "encrypt", None)
        self._sending = threading.Lock()
        self._shrunk = threading.Condition(self._sending)
        # For each message that waits: bytes that are ready for the wire, the frames after them, and their size.
        self._backlog: deque[tuple[memoryview, Frames, int]] = deque()
        self._backlog_bytes = 0
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def send(self, message: object) -> None:
        frames = encode(message)
        with self._sending:
            try:
                for frame in frames:
                    self._socket.sendall(frame)
            except OSError as error:
                raise ConnectionError(error) from None

    def post(self, frames: Frames) -> None:
        """Send what the socket takes now, and leave the rest to a thread. The frames must not change."""
        with self._sending:
            begun, index = memoryview(b""), 0
            while (
                not (self._backlog or begun) and index < len(frames) and len(frames[index]) <= _AT_ONCE_BYTES
            ):
                wire = self._encrypt(frames[index]) if self._encrypt else frames[index]
                begun, index = memoryview(wire)[self._send_now(wire) :], index + 1
            if begun or index < len(frames):
                size = len(begun) + size_of(frames[index:])
                self._backlog.append((begun, frames[index:], size))
                self._backlog_bytes += size
                if len(self._backlog) == 1:
                    threading.Thread(target=self._send_backlog, name="onemesh-backlog", daemon=True).start()

    def offer(self, message: bytes | memoryview) -> bool:
        """Send a short message now, or not at all. Only a local socket takes it so, even if Ctrl-C comes."""
        with self._sending:
            return not self._backlog and bool(self._send_now(message))

    @property
    def is_full(self) -> bool:
        return self._backlog_bytes > _MOST_BACKLOG_BYTES or len(self._backlog) > _MOST_BACKLOG_MESSAGES

    def wait_for_room(self, size: float = math.inf) -> None:
        """For a message of this size. Small ones may follow a large upload, since others wait with the sender."""

        def has_room() -> bool:
            return not self.is_full or (size <= INLINE_BYTES and len(self._backlog) <= _MOST_BACKLOG_MESSAGES)

        if not has_room():
            with self._shrunk:
                self._shrunk.wait_for(has_room)

    def flush(self, seconds: float) -> None:
        with self._shrunk:
            self._shrunk.wait_for(lambda: not self._backlog, seconds)

    def _send_now(self, wire: bytes | memoryview) -> int:
        try:
            return self._raw.send(wire, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except (BlockingIOError, TimeoutError):
            return 0
        except OSError:
            self._stop_sending()
            return len(wire)

    def _send_backlog(self) -> None:
        while True:
            begun, frames, size = self._backlog[0]
            try:
                self._raw.sendall(begun)
                for frame in frames:
                    self._socket.sendall(frame)
            except OSError:
                self._stop_sending()
            with self._shrunk:
                self._backlog.popleft()
                self._backlog_bytes -= size
                self._shrunk.notify_all()
                if not self._backlog:
                    return

    def _stop_sending(self) -> None:
        """Nothing may follow a message that was cut short. The thread that receives reports the end."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def ready(self, timeout: float) -> bool:
        """Wait for a message to start arriving, or for the end of the stream."""
        return self._pending() or bool(self._poller.poll(timeout * 1000))

    def fileno(self) -> int:
        return self._socket.fileno()

    def receive(self, may_drop: bool = False) -> Any:
        """With `may_drop`, a large buffer for which there is no memory arrives empty."""
        size, count = _HEADER.unpack(self._fill(bytearray(_HEADER.size)))
        body = self._fill(bytearray(size))
        buffers = []
        for _ in range(count):
            (size,) = _LENGTH.unpack(self._fill(bytearray(_LENGTH.size)))
            try:
                room = np.empty(size, np.uint8).data
            except MemoryError:
                if not may_drop:
                    raise
                for start in range(0, size, INLINE_BYTES):
                    self._fill(bytearray(min(INLINE_BYTES, size - start)))
                room = memoryview(bytearray())
            buffers.append(self._fill(room))
        return pickle.loads(body, buffers=buffers)

    def _fill(self, buffer: Buffer) -> Buffer:
        try:
            return read_into(self._socket, buffer)
        except OSError as error:
            raise ConnectionError(error) from None

    def close(self) -> None:
        """End the stream, which also releases any thread that is blocked on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """After a fork: drop this process's hold on the stream, which goes on in the other."""
        self._socket.close()

    def __del__(self) -> None:
        # Only now can no thread be about to use the descriptor, whose number may be given out again.
        self._socket.close()

"""Messages over a stream socket that only the controller and one worker hold."""

import contextlib
import pickle
import select
import socket
import struct
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    from onemesh.runtime.protocol.secure import SecureSocket

_HEADER = struct.Struct("<QQ")  # bytes of pickle, number of raw buffers after it
_LENGTH = struct.Struct("<Q")
# Larger buffers skip the pickle, which saves a copy at each end.
_INLINE_BYTES = 1 << 16

Frames = list[bytes | memoryview]
Buffer = TypeVar("Buffer", bytearray, memoryview)


def encode(message: object) -> Frames:
    raw: Frames = []

    def inline(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes > _INLINE_BYTES:
            raw.extend((_LENGTH.pack(view.nbytes), view))
        return view.nbytes <= _INLINE_BYTES

    body = pickle.dumps(message, protocol=5, buffer_callback=inline)
    return [_HEADER.pack(len(body), len(raw) // 2) + body, *raw]


def read_into(connection: "socket.socket | SecureSocket", buffer: Buffer) -> Buffer:
    """Fill all of `buffer`, and return it."""
    view = memoryview(buffer)
    while view:
        if not (count := connection.recv_into(view)):
            raise ConnectionError("the stream has ended")
        view = view[count:]
    return buffer


class Channel:
    """All threads may send; one receives. Both raise `ConnectionError` once the other end is gone."""

    def __init__(self, connection: "socket.socket | SecureSocket") -> None:
        self._socket = connection
        self._pending: Callable[[], bool] = getattr(connection, "pending", bool)
        # A local socket takes a short message whole or not at all, even if the sender is interrupted.
        self.is_local = getattr(connection, "family", None) == socket.AF_UNIX
        self._sending = threading.Lock()
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def send(self, message: object) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, frames: Frames) -> None:
        with self._sending:
            try:
                for frame in frames:
                    self._socket.sendall(frame)
            except OSError as error:
                raise ConnectionError(error) from None

    def ready(self, timeout: float) -> bool:
        """Wait for a message to start arriving, or for the end of the stream."""
        return self._pending() or bool(self._poller.poll(timeout * 1000))

    def fileno(self) -> int:
        return self._socket.fileno()

    def receive(self) -> Any:
        size, count = _HEADER.unpack(self._fill(bytearray(_HEADER.size)))
        body = self._fill(bytearray(size))
        buffers = []
        for _ in range(count):
            (size,) = _LENGTH.unpack(self._fill(bytearray(_LENGTH.size)))
            buffers.append(self._fill(np.empty(size, np.uint8).data))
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

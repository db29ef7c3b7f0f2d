"""Questions and answers between workers that are busy, which a communicator's matched calls cannot carry.

Every frame is signed with a key that the controller hands out, and nothing unsigned is passed on.
"""

import contextlib
import hashlib
import hmac
import secrets
import socket
import struct
import threading
from collections.abc import Callable

_SIGNATURE_BYTES = 32
_LENGTH = struct.Struct("!Q")
_POLL_SECONDS = 0.2

Place = str | tuple[str, int]  # an abstract Unix socket, or a TCP address


class Line:
    """One connection. `check` is called while waiting, and raises if waiting is of no more use."""

    def __init__(
        self, connection: socket.socket, key: bytes, calling: bool, check: Callable[[], None]
    ) -> None:
        self._socket, self._check, self._frames = connection, check, 0
        connection.settimeout(_POLL_SECONDS)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Both ends add to the key, and frames are numbered, so that none can be played again.
        ours = secrets.token_bytes(16)
        self._write(ours)
        theirs = self._read(16)
        self._key = hashlib.blake2b(ours + theirs if calling else theirs + ours, key=key).digest()

    def send(self, payload: bytes) -> None:
        length = _LENGTH.pack(len(payload))
        self._write(b"".join([length, self._signature(length), payload, self._signature(payload)]))

    def receive(self) -> bytes:
        return self._read_signed(*_LENGTH.unpack(self._read_signed(_LENGTH.size)))

    def _read_signed(self, size: int) -> bytes:
        frame = self._read(size + _SIGNATURE_BYTES)
        if not hmac.compare_digest(frame[size:], self._signature(payload := frame[:size])):
            raise ConnectionError("a message has the wrong signature")
        return payload

    def _signature(self, payload: bytes) -> bytes:
        self._frames += 1
        salt = _LENGTH.pack(self._frames)
        return hashlib.blake2b(payload, key=self._key, salt=salt, digest_size=_SIGNATURE_BYTES).digest()

    def _read(self, size: int) -> bytes:
        pieces = []
        while size:
            try:
                pieces.append(self._socket.recv(min(size, 1 << 22)))
            except TimeoutError:
                self._check()
                continue
            if not pieces[-1]:
                raise ConnectionError("the other end has closed")
            size -= len(pieces[-1])
        return b"".join(pieces)

    def _write(self, content: bytes) -> None:
        rest = memoryview(content)
        while rest:
            try:
                rest = rest[self._socket.send(rest, socket.MSG_NOSIGNAL) :]
            except TimeoutError:
                self._check()


class Mailbox:
    """Answers on threads of its own: at `name` on this machine and, given `bind`, at `port` for others."""

    def __init__(self, name: str, bind: str | None, key: bytes, answer: Callable[[bytes], bytes]) -> None:
        self._key, self._answer, self._closed = key, answer, False
        self._lines: dict[Place, Line] = {}
        self._sockets = [socket.create_server(f"\0{name}", family=socket.AF_UNIX)]  # type: ignore[arg-type]
        self.port = 0
        if bind is not None:
            family = socket.AF_INET6 if ":" in bind else socket.AF_INET
            self._sockets.append(socket.create_server((bind, 0), family=family))
            self.port = self._sockets[-1].getsockname()[1]
        for listener in self._sockets:
            listener.listen(socket.SOMAXCONN)
            threading.Thread(target=self._accept, args=[listener], name="onemesh-tasks", daemon=True).start()

    def ask(self, place: Place, question: bytes, check: Callable[[], None]) -> bytes:
        """Raises OSError if the other mailbox is gone, or does not have the key."""
        if place not in self._lines:
            if isinstance(place, str):
                self._sockets.append(connection := socket.socket(socket.AF_UNIX))
                connection.connect(f"\0{place}")
            else:
                self._sockets.append(connection := socket.create_connection(place, timeout=30))
            self._lines[place] = Line(connection, self._key, True, check)
        self._lines[place].send(question)
        return self._lines[place].receive()

    def close(self) -> None:
        self._closed = True
        for opened in self._sockets:
            with contextlib.suppress(OSError):
                opened.shutdown(socket.SHUT_RDWR)  # which ends the thread that waits on it
            opened.close()

    def _accept(self, listener: socket.socket) -> None:
        while not self._closed:
            with contextlib.suppress(OSError):
                threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            line = Line(connection, self._key, False, self._require_open)
            while True:
                line.send(self._answer(line.receive()))

    def _require_open(self) -> None:
        if self._closed:
            raise ConnectionError("the mailbox has closed")

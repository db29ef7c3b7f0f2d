"""A process's one TCP port, through which other hosts open their streams and report failed groups."""

import hmac
import secrets
import select
import selectors
import socket
import struct
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from onemesh.comm.address import Address, closed_on_fork, listening

_NOTE = struct.Struct("!32s32s4I")  # the receiver's secret, the group's id, the kind, and three numbers
_CONNECT_SECONDS = 20
_CLOSED_GROUPS_KEPT = 1024
# A host that vanishes is noticed after about 25 s. Its kernel answers these however busy the process is.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 3, socket.TCP_KEEPCNT: 5}


class Kind(IntEnum):
    FAILURE, STREAM, PROBE, WAITING = range(4)  # WAITING answers a PROBE


class Note(NamedTuple):
    kind: int
    numbers: tuple[int, ...]
    stream: socket.socket | None  # after a STREAM note, the connection carries a group's data


def packed(to: Address, group_id: bytes, kind: int, *numbers: int) -> bytes:
    return _NOTE.pack(to.secret.encode(), group_id, kind, *numbers, *[0] * (3 - len(numbers)))


def dial(to: Address) -> socket.socket:
    """A socket that has begun to connect. If that fails, its first use does."""
    if to.mailbox is None:
        raise ConnectionError(f"{to.host} has no network address")
    connection = _tuned(socket.socket(socket.AF_INET6 if ":" in to.mailbox[0] else socket.AF_INET))
    connection.setblocking(False)
    connection.connect_ex(to.mailbox)
    return connection


def has_event(connection: socket.socket, events: int, seconds: float = 0.0) -> bool:
    """An error or a hang-up always counts."""
    poll = select.poll()
    poll.register(connection, events)
    return bool(poll.poll(seconds * 1000))


def _tuned(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return closed_on_fork(connection)


def discard(note: Note) -> None:
    if note.stream is not None:
        note.stream.close()


class Mailbox:
    """Hands each note to the group that it names. Notes may come before the group is made here."""

    def __init__(self, bind: str) -> None:
        self._listener = closed_on_fork(listening(bind))
        self.address: tuple[str, int] = self._listener.getsockname()[:2]
        self.secret = secrets.token_hex(16)
        self._early: dict[bytes, list[Note]] = {}
        self._readers: dict[bytes, Callable[[Note], None]] = {}
        self._closed_groups: OrderedDict[bytes, None] = OrderedDict()
        self._lock = threading.Lock()
        self._outgoing: dict[Address, tuple[socket.socket, float]] = {}
        threading.Thread(target=self._serve, name="onemesh-mailbox", daemon=True).start()

    def send(self, to: Address, note: bytes) -> None:
        """Raises OSError if the other process is gone."""
        self.reachable(to)  # forgets a broken connection
        with self._lock:
            connection = self._connection(to)[0]
        connection.sendall(note)

    def reachable(self, to: Address) -> bool:
        """False once a connection has been refused, has broken, or has taken too long. It does not wait."""
        with self._lock, suppress(OSError):
            connection, deadline = self._connection(to)
            # Nothing is ever sent back but the connection's end.
            ended = has_event(connection, select.POLLIN)
            if not ended and (time.monotonic() < deadline or has_event(connection, select.POLLOUT)):
                return True
            self._outgoing.pop(to)[0].close()
        return False

    def subscribe(self, group_id: bytes, read: Callable[[Note], None]) -> None:
        with self._lock:
            self._readers[group_id] = read
            early = self._early.pop(group_id, [])
        for note in early:
            read(note)

    def unsubscribe(self, group_id: bytes) -> None:
        with self._lock:
            del self._readers[group_id]
            self._closed_groups[group_id] = None
            if len(self._closed_groups) > _CLOSED_GROUPS_KEPT:
                self._closed_groups.popitem(last=False)

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # ends the thread
        with self._lock:
            while self._outgoing:
                self._outgoing.popitem()[1][0].close()

    def _connection(self, to: Address) -> tuple[socket.socket, float]:
        """With the time by which it should have connected."""
        if to not in self._outgoing:
            self._outgoing[to] = dial(to), time.monotonic() + _CONNECT_SECONDS
            self._outgoing[to][0].settimeout(_CONNECT_SECONDS)
        return self._outgoing[to]

    def _serve(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while all(self._handle(selector, key) for key, _ in selector.select()):
                pass
            for key in list(selector.get_map().values()):
                key.fileobj.close()  # type: ignore[union-attr]
        while self._early:
            for note in self._early.popitem()[1]:
                discard(note)

    def _handle(self, selector: selectors.BaseSelector, key: selectors.SelectorKey) -> bool:
        if key.fileobj is self._listener:
            try:
                selector.register(_tuned(self._listener.accept()[0]), selectors.EVENT_READ, bytearray())
            except OSError:
                time.sleep(0.01)  # out of descriptors, perhaps
                return bool(self._listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
            return True
        connection: socket.socket = key.fileobj  # type: ignore[assignment]
        pending, received = key.data, b""
        with suppress(OSError):
            received = connection.recv(_NOTE.size - len(pending))  # what follows may be the engine's
        pending.extend(received)
        if received and len(pending) < _NOTE.size:
            return True
        secret, group_id, kind, *numbers = _NOTE.unpack(pending.ljust(_NOTE.size))
        pending.clear()
        trusted = bool(received) and hmac.compare_digest(secret, self.secret.encode())
        if kind == Kind.STREAM or not trusted:
            selector.unregister(connection)
        if trusted:
            self._deliver(group_id, Note(kind, tuple(numbers), connection if kind == Kind.STREAM else None))
        else:
            connection.close()
        return True

    def _deliver(self, group_id: bytes, note: Note) -> None:
        with self._lock:
            read = discard if group_id in self._closed_groups else self._readers.get(group_id)
            if read is None:
                self._early.setdefault(group_id, []).append(note)
                return
        read(note)

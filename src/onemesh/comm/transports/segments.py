"""Hands each group's shared memory to its members on this host.

The memory is a memfd, which has no name, does not count against /dev/shm, and goes with its last user.
The first member's process serves it from a thread, on an abstract socket: so no member ever waits for
another to reach the call, and a killed process leaves nothing behind.
"""

import errno
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import dataclass

from onemesh.comm.address import closed_on_fork, is_own_user

_REQUEST = struct.Struct("32sqq")  # the group's key, who asks, and how many members this host has
_POLL_SECONDS = 0.1


@dataclass
class _Segment:
    fd: int
    takers: set[int]


class SegmentServer:
    def __init__(self) -> None:
        self.name = f"\0onemesh-{secrets.token_hex(12)}"
        self._segments: dict[bytes, list[_Segment]] = {}  # several, if a group is dropped and made anew
        self._changed = threading.Condition()
        self._listener = closed_on_fork(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self._listener.bind(self.name)
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._serve, name="onemesh-segments", daemon=True).start()

    def take(self, key: bytes, worker: int, members: int) -> int:
        """A descriptor, for the caller to close, of the oldest segment that this worker has not had."""
        with self._changed:
            waiting = self._segments.setdefault(key, [])
            segment = next((s for s in waiting if worker not in s.takers), None)
            if segment is None:
                waiting.append(segment := _Segment(os.memfd_create("onemesh"), set()))
            segment.takers.add(worker)
            if len(segment.takers) < members:
                return os.dup(segment.fd)
            waiting.remove(segment)
            if not waiting:
                del self._segments[key]
            return segment.fd

    def linger(self, seconds: float, unused: Set[bytes]) -> None:
        """Give members that are behind the time to fetch what this process has already sent them."""
        with self._changed:
            self._changed.wait_for(lambda: self._segments.keys() <= unused, seconds)

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        with self._changed:
            while self._segments:
                for segment in self._segments.popitem()[1]:
                    os.close(segment.fd)

    def _serve(self) -> None:
        with self._listener, suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                with connection, suppress(OSError, struct.error):
                    self._answer(connection)

    def _answer(self, connection: socket.socket) -> None:
        if not is_own_user(connection):
            return
        request = _REQUEST.unpack(connection.recv(_REQUEST.size))
        with self._changed:
            fd = self.take(*request)
            try:
                socket.send_fds(connection, [b"."], [fd])
            finally:
                os.close(fd)
                self._changed.notify_all()


def is_served(server: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as connection:
        return connection.connect_ex(server) != errno.ECONNREFUSED


def fetch_segment(
    server: str, key: bytes, worker: int, members: int, give_up: Callable[[], bool]
) -> int | None:
    """`take` from another process. None if that has ended, or `give_up` says so while it is silent."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection, suppress(ConnectionError):
        connection.connect(server)
        if not is_own_user(connection):
            return None
        connection.send(_REQUEST.pack(key, worker, members))
        connection.settimeout(_POLL_SECONDS)
        while not give_up():
            with suppress(TimeoutError):
                fds = socket.recv_fds(connection, 1, 1)[1]
                if not fds:
                    return None
                os.set_inheritable(fds[0], False)
                return fds[0]
    return None

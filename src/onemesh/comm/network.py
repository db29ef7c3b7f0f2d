"""A group's connections with other hosts. The native engine moves the bytes; this opens and closes them.

A stream runs one way, and its sender opens it on first use: so no rank waits for one that it has nothing to
say to, and closing a stream never resets it while data is on the way.
"""

import fcntl
import socket
import termios
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from onemesh.comm.address import Address
from onemesh.comm.failure import LOST, Failure, fail
from onemesh.comm.mailbox import FAILURE, STREAM, Mailbox, Note, dial, has_event, packed
from onemesh.native import _lib

_IN_VAIN = 2  # as in native/engine.h
# A stream also breaks when its other end closes a failed group. The notice then has the real cause.
_NOTICE_SECONDS = 1.0


class Network:
    def __init__(self, mailbox: Mailbox, box: bytes, addresses: Sequence[Address], rank: int) -> None:
        self._mailbox, self._box, self._addresses, self._rank = mailbox, box, addresses, rank
        self._outgoing: dict[tuple[int, int], socket.socket] = {}
        self._incoming: list[socket.socket] = []
        self._told = threading.Event()
        self._lock = threading.Lock()

    def open(self, group: _lib.Group) -> None:
        group.span(self._rank, len(self._addresses))
        self._group: _lib.Group | None = group
        self._mailbox.open_box(self._box, self._read)

    def connect(self, lane: int, peer: int) -> None:
        with self._lock:
            if self._group is None or (lane, peer) in self._outgoing:
                return
            to = self._addresses[peer]
            stream = self._outgoing[lane, peer] = dial(to)
            self._attach(lane, True, peer, stream, packed(to, self._box, STREAM, lane, self._rank))

    def watch(self, group: _lib.Group) -> None:
        """Return once the group has failed, or is dismissed and idle. It fails if a call waits in vain."""
        while group.watch():
            if not self._told.wait(_NOTICE_SECONDS) and (peer := group.awaited().find(_IN_VAIN)) >= 0:
                fail(group, Failure(LOST, peer))

    def close(self, failure: Failure | None) -> None:
        with self._lock:
            self._group = None
        self._mailbox.close_box(self._box)
        if failure is not None and not self._told.is_set():
            self._tell_all(failure)
        for stream in self._incoming:
            stream.close()
        for stream in self._outgoing.values():
            # The kernel goes on sending after a close, but gives up on a receiver that is minutes behind.
            while failure is None and _has_unsent(stream) and not has_event(stream, 0, 0.05):
                pass
            stream.close()

    def _attach(self, lane: int, sending: bool, peer: int, stream: socket.socket, greeting: bytes) -> None:
        assert self._group is not None
        try:
            self._group.attach(lane, sending, peer, stream.fileno(), greeting)
        except OSError:
            fail(self._group, Failure(LOST, peer))

    def _read(self, note: Note) -> None:
        with self._lock:
            if note.stream is None:
                self._told.set()
                if self._group is not None:
                    fail(self._group, Failure(*note.numbers))
            elif self._group is None:
                note.stream.close()
            else:
                self._incoming.append(note.stream)
                self._attach(note.numbers[0], False, note.numbers[1], note.stream, b"")

    def _tell_all(self, failure: Failure) -> None:
        def tell(to: Address) -> None:
            with suppress(OSError):
                self._mailbox.post(to, packed(to, self._box, FAILURE, *failure))

        others = [to for rank, to in enumerate(self._addresses) if rank != self._rank]
        # A thread each, so that a dead host delays no other.
        threads = [threading.Thread(target=tell, args=(to,), daemon=True) for to in others]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + _NOTICE_SECONDS
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))


def _has_unsent(stream: socket.socket) -> bool:
    return any(fcntl.ioctl(stream, termios.TIOCOUTQ, bytes(4)))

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
from onemesh.comm.transports.mailbox import Kind, Mailbox, Note, dial, discard, has_event, packed
from onemesh.native import _lib

_IN_VAIN = 2  # as in native/engine.h
# A stream also breaks when its other end closes a failed group. The notice then has the real cause.
_NOTICE_SECONDS = 1.0


class Network:
    def __init__(self, mailbox: Mailbox, group_id: bytes, addresses: Sequence[Address], rank: int) -> None:
        self._mailbox, self._group_id, self._addresses, self._rank = mailbox, group_id, addresses, rank
        self._others = [other for other in range(len(addresses)) if other != rank]
        self._outgoing: dict[tuple[int, int], socket.socket] = {}
        self._incoming: list[socket.socket] = []
        self._waiting: set[int] = set()
        self._notified = threading.Event()
        self._lock = threading.Lock()

    def open(self, group: _lib.Group) -> None:
        group.span(self._rank, len(self._addresses))
        self._group: _lib.Group | None = group
        self._mailbox.subscribe(self._group_id, self._read)

    def connect(self, lane: int, peer: int) -> None:
        with self._lock:
            if self._group is None or (lane, peer) in self._outgoing:
                return
            to = self._addresses[peer]
            stream = self._outgoing[lane, peer] = dial(to)
            self._attach(lane, True, peer, stream, packed(to, self._group_id, Kind.STREAM, lane, self._rank))

    def watch(self, group: _lib.Group) -> None:
        """Return once the group has failed, or is dismissed and idle. It fails if a call waits in vain."""
        while group.watch():
            if not self._notified.wait(_NOTICE_SECONDS) and (peer := group.awaited().find(_IN_VAIN)) >= 0:
                fail(group, Failure(LOST, peer))

    def absent(self) -> list[int]:
        """The ranks that do not say, when asked, that they too are waiting in this group."""
        self._waiting = {self._rank}
        self._notify(self._others, Kind.PROBE, self._rank)
        self._notified.wait(_NOTICE_SECONDS)
        return [rank for rank in self._others if rank not in self._waiting]

    def close(self, failure: Failure | None) -> None:
        with self._lock:
            self._group = None
        self._mailbox.unsubscribe(self._group_id)
        if failure is not None and not self._notified.is_set():
            deadline = time.monotonic() + _NOTICE_SECONDS
            for thread in self._notify(self._others, Kind.FAILURE, *failure):
                thread.join(max(0.0, deadline - time.monotonic()))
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
            if self._group is None:
                discard(note)
            elif note.stream is not None:
                self._incoming.append(note.stream)
                self._attach(note.numbers[0], False, note.numbers[1], note.stream, b"")
            elif note.kind == Kind.FAILURE:
                self._notified.set()
                fail(self._group, Failure(*note.numbers))
            elif note.kind == Kind.WAITING:
                self._waiting.add(note.numbers[0])
            elif self._group.waiting():
                self._notify(note.numbers[:1], Kind.WAITING, self._rank)

    def _notify(self, ranks: Sequence[int], kind: Kind, *numbers: int) -> list[threading.Thread]:
        """A thread each, so that a dead host delays no other."""

        def notify(to: Address) -> None:
            with suppress(OSError):
                self._mailbox.send(to, packed(to, self._group_id, kind, *numbers))

        threads = [threading.Thread(target=notify, args=(self._addresses[r],), daemon=True) for r in ranks]
        for thread in threads:
            thread.start()
        return threads


def _has_unsent(stream: socket.socket) -> bool:
    return any(fcntl.ioctl(stream, termios.TIOCOUTQ, bytes(4)))

"""A group's traffic with other hosts: a link to each rank that needs one, and word of failure."""

import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from onemesh.comm.address import Address
from onemesh.comm.failure import LOST, OUT_OF_STEP, Failure
from onemesh.comm.gloo_link import GlooLink, Message, WrongSize
from onemesh.comm.mailbox import FAILURE, Mailbox

_NOTICE = struct.Struct("!III")
# A link also breaks when its other end closes a failed group. The notice then has the real cause.
_NOTICE_SECONDS = 1.0


class Network:
    def __init__(
        self, mailbox: Mailbox, device: Any, box: bytes, addresses: Sequence[Address], rank: int
    ) -> None:
        self._mailbox, self._device, self._box = mailbox, device, box
        self._addresses, self._rank = addresses, rank
        self._links: dict[int, GlooLink] = {}
        self._over = threading.Event()
        self._told = False
        self._lock = threading.Lock()

    def open(self, fail: Callable[[Failure], None]) -> None:
        self._fail = fail
        self._mailbox.open_box(self._box, self._on_notice)

    def start(self, peer: int, message: Message) -> None:
        with self._lock:
            if self._over.is_set():
                return
            if peer not in self._links:
                post, read = partial(self._post, peer), partial(self._read, peer)
                self._links[peer] = GlooLink(
                    self._device, self._rank < peer, post, read, partial(self._on_error, peer)
                )
            link = self._links[peer]
        link.start(message)

    def awaited(self) -> list[int]:
        """The ranks with which a transfer is unfinished."""
        return [peer for peer, link in list(self._links.items()) if link.unfinished]

    def lose(self, peer: int) -> None:
        if not self._over.wait(_NOTICE_SECONDS) and peer in self.awaited():
            self._fail(Failure(LOST, peer))

    def close(self, failure: Failure | None) -> None:
        with self._lock:
            self._over.set()
        if failure is not None and not self._told:
            others = [to for rank, to in enumerate(self._addresses) if rank != self._rank]
            # A thread each, so that a dead host delays no other.
            threads = [threading.Thread(target=self._tell, args=(to, failure), daemon=True) for to in others]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(_NOTICE_SECONDS / len(threads))
        for link in self._links.values():
            link.close(gracefully=failure is None)
        self._links = {}
        self._mailbox.close_box(self._box)

    def _tell(self, to: Address, failure: Failure) -> None:
        with suppress(OSError):
            self._mailbox.post(to, self._box, FAILURE, _NOTICE.pack(*failure))

    def _on_notice(self, notice: bytes) -> None:
        self._told = True
        self._fail(Failure(*_NOTICE.unpack(notice)))

    def _on_error(self, peer: int, error: Exception) -> None:
        if isinstance(error, WrongSize):
            self._fail(Failure(OUT_OF_STEP, peer, self._rank))
        else:
            self.lose(peer)

    def _post(self, peer: int, name: bytes, value: bytes) -> None:
        self._mailbox.post(self._addresses[peer], self._box, b"%d/%s" % (self._rank, name), value)

    def _read(self, peer: int, name: bytes) -> bytes:
        def give_up() -> bool:
            return self._over.is_set() or not self._mailbox.reachable(self._addresses[peer])

        value = self._mailbox.read(self._box, b"%d/%s" % (peer, name), give_up)
        if value is None:
            raise ConnectionError(f"rank {peer} did not connect")
        return value

"""The relay's work: passing parcels down, folding answers, and watching the workers of its host.

It keeps two channels to the controller wherever it is in the tree. Heartbeats, losses, printed output and large
answers take those, and so does everything else while there is no tree.
"""

import contextlib
import functools
import itertools
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from onemesh.comm.address import address_towards, listening
from onemesh.runtime.protocol import joining, relaying
from onemesh.runtime.protocol.channel import INLINE_BYTES, Channel, Frames, embeddable, encode, size_of
from onemesh.runtime.protocol.commands import Exit, Goodbye, Hello, Lost, Pace, Reply
from onemesh.runtime.protocol.connection import Connection, beat_interval
from onemesh.runtime.protocol.relaying import Answer, Folded, Parcel
from onemesh.runtime.protocol.secure import SecureSocket, context_for


@dataclass(eq=False)
class _Worker:
    slot: int
    connection: Connection
    id: int = -1  # until it is admitted
    has_printed: bool = False  # since its last answer


@dataclass
class _Fold:
    """The answers to one request. If they go to a parent, which may die with them, they stay until it is settled."""

    parent: Channel | None
    waiting: int = 0
    done: int = 0
    included: int = 0
    answers: dict[int, Answer] = field(default_factory=dict)


class Relay:
    def __init__(self, channel: Channel, health: Channel, key: str, timeout: float) -> None:
        self._channel, self._health, self._key, self._timeout = channel, health, key, timeout
        self._lock = threading.Lock()  # for all that follows. Nothing waits while it is held.
        self._slots = itertools.count()
        self._workers: dict[int, _Worker] = {}  # by slot
        self._mask = 0  # of those that have been admitted
        self._delivered = 0  # the number of the last parcel
        self._folds: dict[int, _Fold] = {}
        self._tree = 0
        self._parent: Channel | None = None
        self._children: dict[Channel, int] = {}  # with the mask of the workers below each
        self._probes = threading.Semaphore(0)

    def serve(self) -> NoReturn:
        """Send heartbeats and follow the health channel, for as long as there is a controller."""
        self.spawn(self._read_down, self._channel, 0)
        interval = pace = beat_interval(self._timeout)
        next_tick = next_beat = 0.0
        with contextlib.suppress(ConnectionError):
            while True:
                if (now := time.monotonic()) >= next_beat:
                    next_beat = now + pace
                    self._tell(None)
                if now >= next_tick:
                    next_tick = now + interval
                    for worker in list(self._workers.values()):
                        worker.connection.health.offer(encode(None)[0])
                if self._health.ready(min(next_tick, next_beat) - now):
                    if isinstance(notice := self._health.receive(), Pace):
                        pace, next_beat = notice.seconds, 0.0
                    else:
                        self._follow(notice)
        os._exit(0)

    def spawn(self, job: Callable[..., object], *args: object) -> None:
        """A fault in any thread ends the relay, since otherwise its workers would wait for good."""

        def run() -> None:
            try:
                job(*args)
            except BaseException:
                self._tell(Exit(f"it ended on an error.\n\n{traceback.format_exc()}"))
                self._end()

        threading.Thread(target=run, daemon=True).start()

    def add_worker(self, channel: Channel, health: Channel, rack: str | None) -> None:
        with self._lock:
            worker = _Worker(next(self._slots), Connection(channel, health, self._timeout))
            self._workers[worker.slot] = worker
            self._tell(relaying.Joined(worker.slot, rack))
            on_message, on_loss = (functools.partial(call, worker) for call in (self._heard, self._lose))
            worker.connection.listen(on_message, on_loss, self._wait_for_controller)

    def end_if_unused(self) -> None:
        with self._lock:
            if not self._workers:
                self._end()

    def _end(self) -> NoReturn:
        for channel in (self._health, self._channel):
            channel.flush(1.0)
        os._exit(0)

    def _tell(self, notice: object) -> None:
        self._health.post(encode(notice))

    def _follow(self, notice: object) -> None:
        workers = list(self._workers.values())
        match notice:
            case relaying.Probe():
                self._probes.release()
            case relaying.Place():
                self._take_place(notice)
            case relaying.Listening():
                self.spawn(self._connect_to_parent, *notice)
            case Goodbye() | relaying.Dismiss():
                for worker in workers:
                    if isinstance(notice, Goodbye) or notice.slot == worker.slot:
                        worker.connection.tell(Goodbye())
            case Lost():
                for worker in workers:
                    if worker.id == notice.worker:
                        worker.connection.close()
                    elif worker.id >= 0:
                        worker.connection.tell(notice)

    # The workers of this host

    def _wait_for_controller(self) -> None:
        """A job may be suspended whole but for its relays. So a worker's silence counts while the controller runs."""
        self._tell(relaying.Probe())
        self._probes.acquire()

    def _lose(self, worker: _Worker, cause: str) -> None:
        with self._lock:
            if self._workers.pop(worker.slot, None):
                self._tell(relaying.Left(worker.slot, cause))
        worker.connection.close()
        self.end_if_unused()

    def _heard(self, worker: _Worker, message: object) -> None:
        self._channel.wait_for_room()
        if type(message) is Reply:
            self._answered(worker, *message)
        elif type(message) is Hello:
            self._channel.post(encode(relaying.Greeted(worker.id, message)))
        else:
            worker.has_printed = True
            self._channel.post(encode(message))

    def _answered(self, worker: _Worker, request: int, answer: Any) -> None:
        size = 0
        if type(answer) is list:
            size, answer = size_of(answer), embeddable(answer)
        elif answer is not None:
            size, (answer,) = len(answer), embeddable([answer])
        bit = 1 << worker.id
        folded = Folded(request, bit, bit, {} if answer is None else {worker.id: answer})
        # Output must not be overtaken by the answer, and a large answer is not worth copying at each level.
        if worker.has_printed or size > INLINE_BYTES:
            self._channel.post(encode(folded))
            worker.has_printed, folded = False, Folded(request, bit, 0, {})
        self._fold(folded)

    # Parcels and answers

    def _read_down(self, channel: Channel, tree: int) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                if type(message := channel.receive()) is Parcel:
                    self._deliver(message)
                elif type(message) is relaying.Admit:
                    self._admit(*message)
                else:
                    with self._lock:
                        if message.tree == self._tree and self._parent:
                            self.spawn(self._read_down, self._parent, self._tree)
                message = None
        channel.close()
        self._tell(relaying.Broken(tree))

    def _read_up(self, child: Channel, tree: int) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                self._fold(child.receive())
        child.close()
        self._tell(relaying.Broken(tree))

    def _admit(self, slot: int, worker_id: int, start: Frames) -> None:
        with self._lock:
            if worker := self._workers.get(slot):
                worker.id = worker_id
                self._mask |= 1 << worker_id
                worker.connection.channel.post(start)

    def _deliver(self, parcel: Parcel) -> None:
        with self._lock:
            children = dict(self._children) if parcel.tree == self._tree else {}
            workers = [worker for worker in self._workers.values() if worker.id >= 0]
        onward, own = list(parcel.split(children)), []
        for worker in workers:
            if frames := [frame for mask, run in parcel.runs if mask >> worker.id & 1 for frame in run]:
                own.append((worker.connection.channel, frames))
        for channel, frames in (*onward, *own):
            channel.wait_for_room(size_of(frames))
        with self._lock:
            # When a tree is given up, the controller sends again what may have been lost in it.
            if parcel.number > self._delivered:
                self._delivered = parcel.number
                self._expect(parcel)
                onward += own
            for channel, frames in onward:
                channel.post(frames)
        if parcel.wants_receipt:
            self._tell(relaying.Receipt(parcel.number))

    def _expect(self, parcel: Parcel) -> None:
        in_tree = parcel.tree == self._tree
        below = self._mask | sum(self._children.values()) if in_tree else self._mask
        for mask, request in parcel.asked:
            if mask & below:
                fold = self._folds.setdefault(request, _Fold(self._parent if in_tree else None))
                fold.waiting |= mask & below
        for _, request in parcel.settled:
            self._folds.pop(request, None)

    def _fold(self, more: Folded) -> None:
        with self._lock:
            if fold := self._folds.get(more.request):
                fold.waiting &= ~more.done
                fold.done |= more.done
                fold.included |= more.included
                fold.answers |= more.answers
                self._send_if_complete(more.request, fold)

    def _send_if_complete(self, request: int, fold: _Fold) -> None:
        if not fold.waiting:
            (fold.parent or self._channel).post(
                encode(Folded(request, fold.done, fold.included, fold.answers))
            )
            if not fold.parent:
                del self._folds[request]

    # The tree

    def _take_place(self, place: relaying.Place) -> None:
        with self._lock:
            for channel in filter(None, (self._parent, *self._children)):
                channel.close()
            self._tree, self._parent, self._children = place.tree, None, {}
            for request, fold in list(self._folds.items()):
                fold.parent, fold.waiting = None, fold.waiting & self._mask
                self._send_if_complete(request, fold)
        if place.children:
            self.spawn(self._accept_children, *place)

    def _accept_children(self, tree: int, expected: dict[str, int], towards: str) -> None:
        """If they cannot connect, the tree is never used, and the controller goes on writing to each relay."""
        context = context_for("controller", joining.token())
        with contextlib.suppress(OSError), listening(address_towards(towards)) as listener:
            listener.settimeout(3 * joining.HANDSHAKE_SECONDS)
            self._tell(relaying.Listening(tree, listener.getsockname()[:2]))
            while expected and tree == self._tree:
                raw = listener.accept()[0]
                try:
                    secure = SecureSocket(raw, context, joining.HANDSHAKE_SECONDS)
                    note = joining.receive_note(secure)
                    mask = expected.pop(note["key"] if note["tree"] == tree else "")
                except (OSError, ValueError, KeyError):
                    raw.close()
                    continue
                with self._lock:
                    if tree == self._tree:
                        self._children[child := self._tree_channel(secure)] = mask
                        self.spawn(self._read_up, child, tree)
            self._tell(relaying.Ready(tree))

    def _connect_to_parent(self, tree: int, address: tuple[str, int]) -> None:
        with contextlib.suppress(OSError):
            raw = socket.create_connection(address, joining.HANDSHAKE_SECONDS)
            secure = SecureSocket(raw, context_for("worker", joining.token()), joining.HANDSHAKE_SECONDS)
            with self._lock:
                if tree == self._tree:
                    self._parent = self._tree_channel(secure)
                    joining.send_note(secure, key=self._key, tree=tree)

    def _tree_channel(self, secure: SecureSocket) -> Channel:
        secure.raw.settimeout(None)
        joining.give_up_after(secure.raw, self._timeout / 2)
        return Channel(secure)

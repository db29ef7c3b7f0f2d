"""Runs a worker's tasks, and then takes more from the nearest worker that has some to spare."""

import contextlib
import math
import pickle
import reprlib
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import torch

from onemesh.comm.communicator import CommError, Communicator
from onemesh.worker.tasks.mailbox import Mailbox, Place

Task = tuple[int, bytes]  # an index, and the pickled item or result

_QUESTION = struct.Struct("!d")  # the seconds that the thief's quickest question took
_BYTES_A_SECOND = 2e8  # a modest guess, which covers signing and unpickling as well as the wire
_PAYBACK = 2  # a batch holds at least this many times more work than its fetch costs
_CHECK_SECONDS = 0.05


class TaskFailed(Exception):
    """A task raised. The original error is the cause."""


class Offer(NamedTuple):
    batch: list[Task]
    waiting: int
    given: int
    taken: int


class Stock:
    """The tasks that a worker has not begun. It works from the front; thieves take from the back."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks, self._lock = deque(tasks), threading.Lock()
        self._given = self._taken = self._finished = 0
        self._mean = 0.0
        self._began: float | None = None

    def next(self) -> Task | None:
        with self._lock:
            now = time.perf_counter()
            if self._began is not None:
                self._finished += 1
                self._mean += (now - self._began - self._mean) / min(self._finished, 16)
            self._began = now if self._tasks else None
            return self._tasks.popleft() if self._tasks else None

    def add(self, batch: list[Task]) -> None:
        with self._lock:
            self._tasks.extend(batch)
            self._taken += 1

    def offer(self, latency: float) -> Offer:
        with self._lock:
            count = 0
            if self._tasks and self._began is not None:
                # A task that is taking long says more about its neighbours than those before it do.
                seconds = max(self._mean, time.perf_counter() - self._began)
                count = batch_size(len(self._tasks), seconds, len(self._tasks[-1][1]), latency)
            batch = [self._tasks.pop() for _ in range(count)][::-1]
            self._given += bool(batch)
            return Offer(batch, len(self._tasks), self._given, self._taken)


def batch_size(waiting: int, task_seconds: float, task_bytes: int, latency: float) -> int:
    """Half of what waits, or more if it takes more to pay for the fetch; none if all would not."""
    gain = task_seconds - _PAYBACK * task_bytes / _BYTES_A_SECOND
    if gain <= 0 or gain * waiting < _PAYBACK * latency:
        return 0
    return min(max((waiting + 1) // 2, math.ceil(_PAYBACK * latency / gain)), waiting)


def victims(rank: int, distances: Sequence[float]) -> list[int]:
    """Nearest first: by the network, then by the order of the mesh."""
    others = [peer for peer in range(len(distances)) if peer != rank]
    return sorted(others, key=lambda peer: (distances[peer], abs(peer - rank), peer))


class Peer(NamedTuple):
    name: str
    machine: str
    bind: str | None  # given only if the mesh spans machines


def work(
    comm: Communicator,
    function: Callable[[Any], Any],
    tasks: list[Task],
    peers: Sequence[Peer],
    distances: Sequence[float],
    key: bytes,
) -> list[Task]:
    """The results of the tasks that this worker ran."""
    stock, me, results, checked = Stock(tasks), peers[comm.rank], [], time.monotonic()

    def check() -> None:
        comm.exchange([], [])  # raises once a worker has failed or is lost

    def answer(question: bytes) -> bytes:
        return pickle.dumps(stock.offer(*_QUESTION.unpack(question)))

    with contextlib.closing(Mailbox(me.name, me.bind, key, answer)) as mailbox:
        ports = torch.empty(comm.size, dtype=torch.int32)
        comm.all_gather(ports, ports.new_tensor([mailbox.port]))
        places: list[Place] = [
            peer.name if peer.machine == me.machine else (str(peer.bind), port)
            for peer, port in zip(peers, ports.tolist())
        ]
        thief = Thief(mailbox, [places[peer] for peer in victims(comm.rank, distances)], check)
        while True:
            while task := stock.next():
                results.append(_run(function, task))
                if time.monotonic() - checked > _CHECK_SECONDS:
                    check()
                    checked = time.monotonic()
            if not thief.refill(stock):
                break
        comm.barrier()
    return results


class Thief:
    def __init__(self, mailbox: Mailbox, victims: list[Place], check: Callable[[], None]) -> None:
        self._mailbox, self._check = mailbox, check
        self._latencies = dict.fromkeys(victims, math.inf)

    def refill(self, stock: Stock) -> bool:
        """Steal a batch. False once no task waits anywhere.

        One empty round does not show that: a batch may have slipped from a worker not yet asked to one already
        asked. Two equal rounds do, if every batch given has been taken (Mattern's four counters).
        """
        before, pause = None, 0.0005
        while True:
            offers = [stock.offer(math.inf)]
            for place in self._latencies:
                offers.append(self._ask(place))
                if offers[-1].batch:
                    stock.add(offers[-1].batch)
                    return True
            settled = not any(o.waiting for o in offers) and sum(o.given - o.taken for o in offers) == 0
            if settled and offers == before:
                return False
            if not settled:
                self._check()
                time.sleep(pause)
                pause = min(2 * pause, 0.02)
            before = offers

    def _ask(self, place: Place) -> Offer:
        quickest, began = self._latencies[place], time.perf_counter()
        try:
            answer = self._mailbox.ask(
                place, _QUESTION.pack(quickest if quickest < 0.05 else 1e-3), self._check
            )
        except OSError as error:
            raise CommError(f"A worker stopped answering for its tasks: {error}.") from error
        self._latencies[place] = min(quickest, time.perf_counter() - began)
        return pickle.loads(answer)


def _run(function: Callable[[Any], Any], task: Task) -> Task:
    index, item, stage = task[0], None, "could not be unpickled:"
    try:
        item = pickle.loads(task[1])
        stage = "raised"
        result = function(item)
        stage = "gave a result that cannot be pickled:"
        return index, cloudpickle.dumps(result)
    except BaseException as error:
        raise TaskFailed(
            f"task {index} (item {reprlib.repr(item)}) {stage} {type(error).__name__}: {error}"
        ) from error

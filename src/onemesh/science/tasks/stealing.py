"""Runs a worker's tasks, and then takes more from the nearest worker that has some to spare."""

import contextlib
import functools
import math
import pickle
import random
import reprlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import cloudpickle
import numpy as np

from onemesh import devices
from onemesh.comm.communicator import Communicator
from onemesh.runtime.worker.stalls import waiting
from onemesh.science.tasks.messages import Messenger

Task = tuple[int, bytes]  # an index, and the pickled item or result

_BYTES_A_SECOND = 2e8  # a modest guess, which covers signing and unpickling as well as the wire
_PAYBACK = 2  # a batch holds at least this many times more work than its fetch costs
_POLL_SECONDS = 0.003
_PATIENCE = 0.02  # seconds, after which a thief that has had no answer asks the next worker too


class TaskFailed(Exception):
    """A task raised. The original error is the cause."""


class Offer(NamedTuple):
    """The answer to a steal request. `given` and `taken` count batches, to detect termination."""

    batch: list[Task]
    waiting: int
    given: int
    taken: int
    over: bool = False


class TaskQueue:
    """The tasks that a worker has not begun. It works from the front; thieves take from the back."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks, self._lock = deque(tasks), threading.Lock()
        self._given = self._taken = self._finished = 0
        self._mean = 0.0
        self._began: float | None = None

    def __len__(self) -> int:
        return len(self._tasks)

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


def batch_size(count: int, task_seconds: float, task_bytes: int, latency: float) -> int:
    """Half of the `count` that wait, or more if it takes more to pay for the fetch; none if all would not."""
    gain = task_seconds - _PAYBACK * task_bytes / _BYTES_A_SECOND
    if gain <= 0 or gain * count < _PAYBACK * latency:
        return 0
    return min(max((count + 1) // 2, math.ceil(_PAYBACK * latency / gain)), count)


def victims(rank: int, distances: Sequence[float], lengths: Sequence[int]) -> list[int]:
    """Nearest first. Of those equally near, the one that had most when last heard of."""
    others = [peer for peer in range(len(distances)) if peer != rank]
    return sorted(others, key=lambda peer: (distances[peer], -lengths[peer], abs(peer - rank)))


def work(
    comm: Communicator,
    function: Callable[..., object],
    tasks: list[Task],
    counts: Sequence[int],
    distances: Sequence[float],
    key: bytes,
    seed: int,
) -> list[Task]:
    """The results of the tasks that this worker ran. `counts` is the number that each rank starts with."""
    queue, results = TaskQueue(tasks), []
    stealer = Stealer(Messenger(comm, key), queue, functools.partial(victims, comm.rank, distances), counts)
    with stealer.answering():
        while True:
            while task := queue.next():
                if not queue:
                    stealer.ask_ahead()
                _seed(seed + task[0])
                results.append(_run(function, task))
                # A task that never lets go of the interpreter's lock shuts the answering thread out.
                stealer.serve(unless_within=_POLL_SECONDS)
            with waiting("steal tasks"):
                if not stealer.refill():
                    break
        with waiting("wait for the last tasks"):
            stealer.serve_until(comm.barrier(async_op=True).done)
    comm.barrier()  # so that nobody takes a message of the next command for a request
    return results


class Stealer:
    """Answers other workers' steal requests, and sends its own. A request is the seconds that a fetch takes."""

    def __init__(
        self,
        messenger: Messenger[float | Offer],
        queue: TaskQueue,
        order: Callable[[list[int]], list[int]],
        counts: Sequence[int],
    ) -> None:
        self._messenger, self._queue, self._order = messenger, queue, order
        self._lengths = list(counts)  # of each rank's queue, as last heard of
        self._lock = threading.RLock()
        self._latencies = [_POLL_SECONDS] * len(counts)
        self._asked: dict[int, float] = {}  # when, for each request that has no answer yet
        self._offers: dict[int, Offer] = {}
        self._over = False  # no task waits anywhere
        self._served = 0.0
        self._error: Exception | None = None

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Meanwhile a thread serves, so that nobody has to wait for a task to end."""
        stop = threading.Event()

        def keep_serving() -> None:
            try:
                while not stop.wait(_POLL_SECONDS):
                    self.serve()
            except Exception as error:
                self._error = error

        thread = threading.Thread(target=keep_serving, name="onemesh-tasks", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def serve(self, unless_within: float = 0.0) -> None:
        if self._error is not None:
            raise self._error
        if time.perf_counter() - self._served < unless_within:
            return
        with self._lock:
            for rank, message in self._messenger.arrivals():
                if not isinstance(message, Offer):
                    self._messenger.send(rank, offer := self._queue.offer(message)._replace(over=self._over))
                    self._lengths[rank] = len(offer.batch)
                    continue
                if message.batch:
                    self._queue.add(message.batch)
                self._latencies[rank] = min(self._latencies[rank], time.perf_counter() - self._asked[rank])
                self._offers[rank], self._lengths[rank] = message._replace(batch=[]), message.waiting
                self._over |= message.over
                del self._asked[rank]
            self._served = time.perf_counter()

    def serve_until(self, done: Callable[[], object], seconds: float = math.inf) -> None:
        deadline, pause = time.perf_counter() + seconds, _POLL_SECONDS / 64
        while not done() and time.perf_counter() < deadline:
            time.sleep(pause := min(2 * pause, _POLL_SECONDS))
            self.serve()

    def ask_ahead(self) -> None:
        """Before the last task, so that the next batch comes while it runs."""
        for rank in self._order(self._lengths)[:1]:
            self._ask(rank)

    def refill(self) -> bool:
        """Steal a batch. False once no task waits anywhere, and every request has its answer.

        One empty round does not show that: a batch may have slipped from a worker not yet asked to one
        already asked. Two equal rounds do, if every batch given has been taken (Mattern's four counters).
        """
        queue, before, pause = self._queue, None, _POLL_SECONDS / 8
        while True:
            own = queue.offer(math.inf)
            for rank in self._order(self._lengths):
                self._ask(rank)
                self.serve_until(lambda rank=rank: rank not in self._asked or queue, _PATIENCE)  # type: ignore[misc]
            self.serve_until(lambda: not self._asked or queue)
            with self._lock:
                if queue or self._over:
                    return bool(queue)
                offers = [own, *(offer for _, offer in sorted(self._offers.items()))]
            if sum(offer.waiting for offer in offers) or sum(o.given - o.taken for o in offers) != 0:
                self.serve_until(lambda: False, pause := min(2 * pause, _PATIENCE))
            elif offers == before:
                self._over = True
            before = offers

    def _ask(self, rank: int) -> None:
        with self._lock:
            if self._queue or self._over or rank in self._asked:
                return
            self._asked[rank] = time.perf_counter()
            self._messenger.send(rank, self._latencies[rank])


def _seed(seed: int) -> None:
    """What a task draws then depends neither on its worker nor on the tasks before it."""
    random.seed(seed)
    np.random.seed((seed + 2**31) % 2**32)  # torch's generator is the same algorithm
    for device in devices.in_use():
        device.generator().manual_seed(seed)


def _run(function: Callable[..., object], task: Task) -> Task:
    index, item, stage = task[0], None, "could not be unpickled:"
    try:
        item = pickle.loads(task[1])
        stage = "raised"
        result = function(item)
        stage = "gave a result that cannot be pickled:"
        return index, cloudpickle.dumps(result)
    except BaseException as error:
        message = f"task {index} (item {reprlib.repr(item)}) {stage} {type(error).__name__}: {error}"
        raise TaskFailed(message) from error

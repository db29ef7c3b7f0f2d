"""The running workers: starting them, asking them, and noticing when one is lost."""

import itertools
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from onemesh.controller.answers import Answers, Future, worker_error
from onemesh.controller.link import Link
from onemesh.controller.local import Launcher
from onemesh.controller.stream import Stream
from onemesh.errors import WorkerLost
from onemesh.layout.mesh import DeviceMesh
from onemesh.protocol.channel import Channel
from onemesh.protocol.commands import ASK, BIND, MEET, Command, Failure, mask_of

T = TypeVar("T")


class Pool:
    def __init__(self, launcher: Launcher, timeout: float) -> None:
        self.launcher = launcher
        self.links: list[Link] = []
        self.lost: dict[int, str] = {}
        self.closed = False
        self.handles = itertools.count()
        # Plans, by key. They name handles on these workers, so they end with the pool.
        self.plans: dict[Any, Any] = {}
        self._timeout = timeout
        self._channels: dict[int, Channel] = {}
        self.stream = Stream(self._channels)
        self._met = 0
        self._requests: dict[int, Answers[Any]] = {}
        self._raised: set[str] = set()
        self._lock = threading.Lock()
        self._mourned: set[int] = set()

    @property
    def alive(self) -> list[int]:
        return [link.id for link in self.links if link.id not in self.lost]

    def grow(self, count: int) -> None:
        """Have at least `count` workers, lost ones included."""
        if count > len(self.links):
            ids = range(len(self.links), count)
            for worker, channels in zip(ids, self.launcher.start(ids, min(1.0, self._timeout / 4))):
                link = Link(worker, channels, self._timeout, self._answered, self._lose)
                self.links.append(link)
                self._channels[worker] = link.channel
                link.listen()
        if self._met < len(self.links):
            hellos = {worker: self.links[worker].hello.result() for worker in self.alive}
            addresses = {worker: hello.address for worker, hello in hellos.items()}
            neighbours = Counter(hello.host for hello in hellos.values())
            for worker, hello in hellos.items():
                threads = max(1, len(os.sched_getaffinity(0)) // neighbours[hello.host])
                self.stream.emit((1 << worker, MEET, addresses, threads))
            self._met = len(self.links)

    def attach(self, mesh: DeviceMesh) -> int:
        """Make a mesh's workers ready for commands, and give their mask."""
        self.require_open()
        self.grow(max(mesh.workers) + 1)
        self.require_alive(mesh.workers)
        if mesh.device_type == "cuda":
            self._bind([worker for worker in mesh.workers if self.links[worker].device == "cpu"])
        return mask_of(mesh.workers)

    def _bind(self, workers: list[int]) -> None:
        if not workers:
            return
        counts = self.ask(workers, "gpus").result()
        for worker, count in zip(workers, counts):
            if not count:
                raise RuntimeError(
                    f'A "cuda" mesh needs a GPU, but torch finds none on {self.host(worker)} (worker {worker}). '
                    'Use "cpu", or install a CUDA or ROCm build of torch.'
                )
        for worker, count in zip(workers, counts):
            place = [peer for peer in range(len(self.links)) if self.host(peer) == self.host(worker)].index(
                worker
            )
            if place >= count:
                warnings.warn(
                    "There are more workers than GPUs. Sharing a card is right, but slow.", stacklevel=2
                )
            self.links[worker].device = f"cuda:{place % count}"
            self.stream.emit((1 << worker, BIND, place % count, place >= count))

    def host(self, worker: int) -> str | None:
        hello = self.links[worker].hello
        return None if hello.exception() else hello.result().host

    def path(self, worker: int) -> tuple[str | None, ...]:
        """The switches from the top down to a worker, and then its host."""
        return (self.host(worker),)

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError("This tensor's workers have been shut down, and its values went with them.")

    def require_alive(self, workers: Sequence[int]) -> None:
        for worker in workers if self.lost else ():
            if worker in self.lost:
                raise self._loss_of(worker)

    def request(
        self,
        workers: Sequence[int],
        commands: Callable[[int], Sequence[Command]],
        combine: Callable[[list[Any]], T],
    ) -> Future[T]:
        """Send `commands(request)` now. The future holds `combine` of the workers' answers, in their order."""
        request, answers = next(self.handles), Answers(workers, combine, self._explain)
        with self._lock:
            self.require_open()
            self.require_alive(workers)
            self._requests[request] = answers
        self.stream.extend(commands(request))
        self.stream.flush()
        if not workers:
            self._requests.pop(request).complete()
        return answers.future

    def ask(self, workers: Sequence[int], question: str, *args: Any) -> Future[list[Any]]:
        return self.request(workers, lambda request: [(mask_of(workers), ASK, request, question, args)], list)

    def synchronize(self) -> None:
        """Wait for all work. Raises for a loss or a failure that the user has not yet seen."""
        news = [failure for failures in self.ask(self.alive, "finish").result() for failure in failures]
        raised, self._raised = self._raised, set()
        if unseen := [worker for worker in self.lost if worker not in self._mourned]:
            raise self._loss_of(unseen[0])
        if fresh := [
            failure for failure in news if failure.headline not in raised and not self._follows(failure)
        ]:
            raise worker_error(min(fresh))

    def close(self) -> None:
        with self._lock:
            self.closed = True
            waiting, self._requests = self._requests, {}
        for answers in waiting.values():
            answers.fail(RuntimeError("The workers were shut down before they answered."))
        self.plans.clear()
        self.stream.close()
        for link in self.links:
            link.close()
        self.launcher.stop()

    def _answered(self, worker: int, request: int, value: Any) -> None:
        with self._lock:
            answers = self._requests.get(request)
            if answers is None or not answers.add(worker, value):
                return
            del self._requests[request]
        answers.complete()

    def _follows(self, failure: Failure) -> bool:
        return bool(self.lost) and failure.follows

    def _explain(self, failure: Failure) -> Exception:
        self._raised.add(failure.headline)
        return self._loss_of(next(reversed(self.lost))) if self._follows(failure) else worker_error(failure)

    def _loss_of(self, worker: int) -> WorkerLost:
        self._mourned.add(worker)
        return WorkerLost(self.lost[worker], worker)

    def _lose(self, worker: int, cause: str) -> None:
        link = self.links[worker]
        with self._lock:
            if self.closed or worker in self.lost:
                return
            hello = link.hello.result() if link.hello.done() else None
            where = f"(pid {hello.pid} on {hello.host})" if hello else "(still starting)"
            self.lost[worker] = f"Worker {worker} {where} is lost: {cause}"
            waiting = [self._requests.pop(r) for r, a in list(self._requests.items()) if worker in a.workers]
        # Planning checks for lost workers, and running a plan does not.
        self.plans.clear()
        self._channels.pop(worker, None)
        link.close()
        if not hello:
            link.hello.set_exception(self._loss_of(worker))
        for survivor in self.alive:
            self.links[survivor].tell_of_loss(worker)
        for answers in waiting:
            answers.fail(self._loss_of(worker))

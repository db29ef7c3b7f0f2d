"""The running workers: starting them, asking them, and noticing when one is lost."""

import contextlib
import itertools
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import InvalidStateError
from typing import Any, TypeVar

from onemesh.comm.settings import Settings
from onemesh.errors import WorkerLost
from onemesh.layout.mesh import DeviceMesh
from onemesh.runtime.controller.affinity import take_seat, thread_counts
from onemesh.runtime.controller.answers import Answers, Future, worker_error
from onemesh.runtime.controller.link import Link
from onemesh.runtime.controller.stream import Stream
from onemesh.runtime.launchers.launcher import Arrival, Launcher
from onemesh.runtime.protocol.channel import Channel
from onemesh.runtime.protocol.commands import Ask, Bind, Command, Failure, Meet, Start, mask_of
from onemesh.topology.model import Topology, with_racks
from onemesh.topology.ordering import order_workers

T = TypeVar("T")

_PARTING_SECONDS = 2.0


class Pool:
    def __init__(self, launcher: Launcher, timeout: float, settings: Settings) -> None:
        self.launcher = launcher
        self.topology = settings.topology or Topology()  # the files', and the racks that workers report
        self._settings = settings
        self.links: list[Link] = []
        self.lost: dict[int, str] = {}
        self.closed = False
        self.handles = itertools.count()
        # Plans, by key. They name handles on these workers, so they end with the pool.
        self.plans: dict[Any, Any] = {}
        self.sent_plans: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by handle
        self._timeout = timeout
        self._channels: dict[int, Channel] = {}
        self.stream = Stream(self._channels)
        self._met = 0
        self._requests: dict[int, Answers[Any]] = {}
        self._raised: set[str] = set()
        self._lock = threading.Lock()
        self._bereaved = threading.Condition(self._lock)
        self._mourned: set[int] = set()
        self._lost_at = 0.0
        self._cpus: dict[int, frozenset[int]] = {}  # of the workers that are pinned
        self._cards: dict[int, str] = {}
        self.missing_kernels: frozenset[str] = frozenset()  # of the workers' GPUs: this process may have none
        self.torch_settings: list[Any] = [None]  # as last sent: see `tensors.settings`

    @property
    def alive(self) -> list[int]:
        return [link.id for link in self.links if link.id not in self.lost]

    def grow(self, count: int) -> None:
        """Have at least `count` workers, lost ones included. New ones get their ids in topology order."""
        if count > len(self.links):
            try:
                arrivals = self.launcher.start(count - len(self.links), len(self.alive))
            except ValueError:
                self._raise_unseen_loss()
                raise
            self.topology = with_racks(self.topology, {arrival.host: arrival.rack for arrival in arrivals})
            for index in order_workers([arrival.host for arrival in arrivals], topology=self.topology):
                self._enlist(arrivals[index])
        if self._met < len(self.links):
            self._meet()

    def _enlist(self, arrival: Arrival) -> None:
        link = Link(len(self.links), arrival, self._timeout, self._answered, self._lose)
        settings = self._settings
        self.links.append(link)
        self._channels[link.id] = link.channel
        link.listen(
            Start(link.id, arrival.towards, settings.topology, settings.calibration, settings.algorithm)
        )

    def _meet(self) -> None:
        """Tell each worker where the others are, and its share of its host's cores."""
        hellos = {worker: self.links[worker].hello.result() for worker in self.alive}
        addresses = {worker: hello.address for worker, hello in hellos.items()}
        cores = {
            worker: own._replace(
                cpus=self._cpus.get(worker, own.cpus), quota=min(own.quota, self.links[worker].arrival.quota)
            )
            for worker, own in ((worker, hello.cores) for worker, hello in hellos.items())
        }
        threads = thread_counts(cores, {worker: hello.host for worker, hello in hellos.items()})
        self.stream.extend([Meet(1 << worker, addresses, count) for worker, count in threads.items()])
        self._met, self.torch_settings = len(self.links), [None]

    def first(self, count: int) -> list[int]:
        """The first live workers, started as needed, in topology order. Losses so far count as seen."""
        self.grow(count + len(self.lost))
        while len(workers := self.alive[:count]) < count:
            self.grow(count + len(self.lost))
        self._mourned.update(self.lost)
        return [workers[index] for index in order_workers([*map(self.host, workers)], topology=self.topology)]

    def attach(self, mesh: DeviceMesh) -> int:
        """Make a mesh's workers ready for commands, and give their mask."""
        self.require_open()
        self.grow(max(mesh.workers) + 1)
        self.require_alive(mesh.workers)
        if mesh.device_type != "cpu":
            self._bind(
                [worker for worker in mesh.workers if self.links[worker].device == "cpu"], mesh.device_type
            )
        return mask_of(mesh.workers)

    def _bind(self, workers: list[int], device_type: str) -> None:
        if not workers:
            return
        found = dict(zip(workers, self.ask(workers, "gpus", device_type).result()))
        for worker, gpus in found.items():
            if not gpus.cards:
                raise RuntimeError(
                    f'A "{device_type}" mesh needs a GPU, but torch finds none on {self.host(worker)} '
                    f'(worker {worker}). Use "cpu", or install a CUDA or ROCm build of torch.'
                )
        taken = Counter(card for worker, card in self._cards.items() if worker not in self.lost)
        seats = {}
        for worker, gpus in found.items():
            seats[worker] = take_seat(
                gpus.cards, gpus.machine, self.links[worker].hello.result().cores.cpus, taken
            )
            self.missing_kernels |= gpus.missing_kernels
            taken[seats[worker].uuid] += 1
        if any(taken[seat.uuid] > 1 for seat in seats.values()):
            warnings.warn(
                "There are more workers than GPUs. Sharing a card is right, but slow.", stacklevel=2
            )
        self._cpus |= {worker: seat.cpus for worker, seat in seats.items()}
        self.ask(workers, "pin", self._cpus).result()
        self._meet()
        for worker, seat in seats.items():
            self.stream.emit(Bind(1 << worker, device_type, seat.gpu, taken[seat.uuid] > 1))
            self.links[worker].device, self._cards[worker] = f"{device_type}:{seat.gpu}", seat.uuid
        from onemesh import one_gpu

        one_gpu.adapt()

    def host(self, worker: int) -> str:
        return self.links[worker].arrival.host

    def path(self, worker: int) -> tuple[str, ...]:
        """The switches from the top down to a worker, and then its host."""
        return (*self.topology.path(self.host(worker)), self.host(worker))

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

    def withdraw(self, request: int | None) -> None:
        """Forget a request whose commands were never sent."""
        with self._lock:
            self._requests.pop(request, None)  # type: ignore[arg-type]

    def ask(self, workers: Sequence[int], question: str, *args: Any) -> Future[list[Any]]:
        return self.request(workers, lambda request: [Ask(mask_of(workers), request, question, args)], list)

    def synchronize(self) -> None:
        """Wait for all work. Raises for a loss or a failure that the user has not yet seen."""
        news = [failure for failures in self.ask(self.alive, "finish").result() for failure in failures]
        raised, self._raised = self._raised, set()
        self._raise_unseen_loss()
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
        try:
            for link in self.links:
                link.dismiss()
            deadline = time.monotonic() + _PARTING_SECONDS
            for link in self.links:
                if link.hello.done():
                    link.ended.wait(deadline - time.monotonic())
        finally:
            for link in self.links:
                link.close()
            self.launcher.stop()

    def disown(self) -> None:
        """In a forked copy of the controller: let go of the workers, which must end with the original."""
        self.closed = True
        self.plans.clear()
        for link in self.links:
            link.arrival.disown()
        self.launcher.disown()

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
        if failure.lost < 0:
            return worker_error(failure)
        # A worker's peers often see its end before the controller does.
        with self._bereaved:
            self._bereaved.wait_for(lambda: failure.lost in self.lost, 1.0)
        if failure.lost not in self.lost and self._lost_at < failure.time - self._timeout:
            self._lose(failure.lost, "it answers the controller, but other workers cannot reach it")
        if not self.lost:
            return worker_error(failure)
        return self._loss_of(failure.lost if failure.lost in self.lost else next(reversed(self.lost)))

    def _raise_unseen_loss(self) -> None:
        if unseen := [worker for worker in list(self.lost) if worker not in self._mourned]:
            raise self._loss_of(unseen[0]) from None

    def _loss_of(self, worker: int) -> WorkerLost:
        self._mourned.add(worker)
        return WorkerLost(self.lost[worker], worker)

    def _lose(self, worker: int, cause: str) -> None:
        link = self.links[worker]
        with self._lock:
            if self.closed or worker in self.lost:
                return
            pid = f"pid {link.hello.result().pid}" if link.hello.done() else "still starting"
            self.lost[worker] = f"Worker {worker} ({pid} on {link.arrival.host}) is lost: {cause}"
            self._lost_at = time.time()
            self._bereaved.notify_all()
            waiting = [self._requests.pop(r) for r, a in list(self._requests.items()) if worker in a.workers]
        # Planning checks for lost workers, and running a plan does not.
        self.plans.clear()
        self._channels.pop(worker, None)
        link.close()
        with contextlib.suppress(InvalidStateError):
            link.hello.set_exception(WorkerLost(self.lost[worker], worker))
        for survivor in self.alive:
            self.links[survivor].tell_of_loss(worker)
        for answers in waiting:
            answers.fail(self._loss_of(worker))

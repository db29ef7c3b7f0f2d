"""The running workers: starting them, asking them, and noticing when one is lost."""

import contextlib
import functools
import itertools
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import InvalidStateError
from typing import Any, TypeVar

from onemesh.collectives.cost.axes import axis_prices
from onemesh.comm.settings import Settings
from onemesh.errors import WorkerLost
from onemesh.layout.mesh import DeviceMesh, mesh_mask, real_axes, successors
from onemesh.runtime.controller.affinity import choose_affinity, thread_counts
from onemesh.runtime.controller.answers import Answers, Future
from onemesh.runtime.controller.failures import Failures, worker_error
from onemesh.runtime.controller.link import Link, show
from onemesh.runtime.controller.plan_cache import PlanCache
from onemesh.runtime.controller.stream import Stream
from onemesh.runtime.controller.tree import Tree
from onemesh.runtime.launchers.launcher import Launcher, NewWorker, Sockets
from onemesh.runtime.protocol.channel import Channel, encode
from onemesh.runtime.protocol.commands import (
    Aborted,
    Ask,
    Bind,
    Command,
    Failed,
    Failure,
    Goodbye,
    Hello,
    Lost,
    Meet,
    Regroup,
    Reply,
    Start,
    mask_of,
)
from onemesh.runtime.protocol.connection import Connection
from onemesh.topology.model import Topology, with_racks
from onemesh.topology.ordering import order_workers
from onemesh.torch_compat import interrupts

T = TypeVar("T")

_EXIT_SECONDS = 2.0
_START_SECONDS = 300.0  # Importing torch from a cold network disk can take minutes.
_install_interrupt_hook = functools.cache(interrupts.install_hook)  # once, however many pools start


class Pool:
    def __init__(self, launcher: Launcher, timeout: float, settings: Settings) -> None:
        _install_interrupt_hook()
        self.launcher = launcher
        self.topology = settings.topology or Topology()  # the files', and the racks that workers report
        self._settings = settings
        self.links: list[Link] = []
        self.lost: dict[int, str] = {}
        self.closed = False
        self.for_gpus = False  # whether the last mesh was one of GPUs, so that new workers need one each
        self.handles = itertools.count()
        # Plans, by key. They name handles on these workers, so they end with the pool.
        self.plans = PlanCache()
        self.attached: set[DeviceMesh] = set()
        self._prices: dict[DeviceMesh, tuple[float, ...]] = {}
        self.sent_plans: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by handle
        self._timeout = timeout
        self._channels: dict[int, Channel] = {}
        self._connections: dict[int, Connection] = {}  # to the workers that have no relay
        self.tree = Tree(timeout, self._answered, self._heard, self._mark_lost)
        self.stream = Stream(self._channels, self.sent_plans, self.tree)
        self._introduced = 0  # how many workers have been told where the others are
        self._requests: dict[int, Answers[Any]] = {}
        self._failures = Failures()
        self.have_failed: set[int] = set()  # the workers that have reported a failure of their own
        self.in_background: list[Future[Any]] = []  # what must end before the workers do
        self._lock = threading.Lock()
        self._loss_noticed = threading.Condition(self._lock)
        self._seen_losses: set[int] = set()  # the lost workers that the user knows of
        self._lost_at = 0.0
        self._cpus: dict[int, frozenset[int]] = {}  # of the workers that are pinned
        self._cards: dict[int, str] = {}
        self.missing_kernels: frozenset[str] = frozenset()  # of the workers' GPUs: this process may have none
        self.torch_settings: list[object] = [None]  # as last sent: see `tensors.settings`

    @property
    def alive(self) -> list[int]:
        return [link.id for link in self.links if link.id not in self.lost]

    def grow(self, count: int) -> None:
        """Have at least `count` workers, lost ones included. New ones get their ids in topology order."""
        if count > len(self.links):
            try:
                new_workers = self.launcher.start(count - len(self.links), len(self.alive), self.for_gpus)
            except ValueError:
                self._raise_unseen_loss()
                raise
            self.topology = with_racks(self.topology, {new.host: new.rack for new in new_workers})
            order = order_workers([new.host for new in new_workers], topology=self.topology)
            self._add_links([new_workers[index] for index in order])
        if self._introduced < len(self.links):
            self._introduce()

    def _add_links(self, new_workers: list[NewWorker]) -> None:
        settings, relayed = self._settings, {}
        for worker, new in enumerate(new_workers, len(self.links)):
            self.links.append(Link(worker, new))
            start = Start(worker, new.towards, settings.topology, settings.calibration, settings.algorithm)
            if isinstance(new.way, Sockets):
                new.way.channel.post(encode(start))
                self._channels[worker] = new.way.channel
                self._connections[worker] = connection = Connection(*new.way, self._timeout)
                on_message, on_loss = (
                    functools.partial(call, worker) for call in (self._heard, self._mark_lost)
                )
                connection.listen(on_message, on_loss, start_seconds=_START_SECONDS)
            else:
                relayed[worker] = new, start
        if relayed:
            self.tree.add(relayed)

    def _introduce(self) -> None:
        """Tell each worker where the others are, and its share of its host's cores."""
        hellos = {worker: self.links[worker].hello.result() for worker in self.alive}
        addresses = {worker: hello.address for worker, hello in hellos.items()}
        cores = {}
        for worker, hello in hellos.items():
            quota = min(hello.cores.quota, self.links[worker].origin.quota)
            cores[worker] = hello.cores._replace(cpus=self._cpus.get(worker, hello.cores.cpus), quota=quota)
        threads = thread_counts(cores, {worker: hello.host for worker, hello in hellos.items()})
        masks = {
            count: mask_of([w for w in threads if threads[w] == count]) for count in set(threads.values())
        }
        self.stream.extend([Meet(mask, addresses, count) for count, mask in masks.items()])
        self._introduced, self.torch_settings = len(self.links), [None]

    def first(self, count: int) -> list[int]:
        """The first live workers, started as needed, in topology order. Losses so far count as seen."""
        self.grow(count + len(self.lost))
        while len(workers := self.alive[:count]) < count:
            self.grow(count + len(self.lost))
        self._seen_losses.update(self.lost)
        return [workers[index] for index in order_workers([*map(self.host, workers)], topology=self.topology)]

    def spares(self, count: int, used: Collection[int] = ()) -> list[int]:
        """Up to so many live workers beside those that are `used`, or beside all. They are started as needed."""
        self._seen_losses.update(self.lost)
        used = used or self.alive
        for wanted in range(count - len(set(self.alive).difference(used)), 0, -1):
            with contextlib.suppress(ValueError, TimeoutError):
                self.grow(len(self.links) + wanted)
                break
        return [worker for worker in self.alive if worker not in used][:count]

    def attach(self, mesh: DeviceMesh) -> int:
        """Make a mesh's workers ready for commands, and give their mask."""
        self.require_open()
        if mesh in self.attached and not self.lost:
            return mesh_mask(mesh)
        self.grow(max(mesh.workers) + 1)
        self.require_alive(mesh.workers)
        if mesh.device_type != "cpu":
            self._bind([w for w in mesh.workers if self.links[w].device == "cpu"], mesh.device_type)
        self.attached.add(mesh)
        return mesh_mask(mesh)

    def prices(self, mesh: DeviceMesh) -> tuple[float, ...]:
        """What a byte costs along each dimension of an attached mesh. Nothing, if it is the same along all."""
        if mesh not in self._prices:
            costs = self._settings.calibration.costs if self._settings.calibration else None
            prices = axis_prices(mesh.shape, [*map(self.host, mesh.workers)], self.topology, costs)
            self._prices[mesh] = (
                prices if len({prices[a] for a in real_axes(mesh, range(mesh.ndim))}) > 1 else ()
            )
        return self._prices[mesh]

    def _bind(self, workers: list[int], device_type: str) -> None:
        """Give each worker a GPU, and pin it to the cores near that."""
        if not workers:
            return
        found = dict(zip(workers, self.ask(workers, "gpus", device_type).result()))
        for worker, gpus in found.items():
            if not gpus.cards:
                raise RuntimeError(
                    f'A "{device_type}" mesh needs a GPU, but torch finds none on {self.host(worker)} '
                    f'(worker {worker}). Use "cpu", or install a CUDA or ROCm build of torch.'
                    " Under Ray, leave out num_workers=, so that the workers are asked for with GPUs."
                )
        taken = Counter(card for worker, card in self._cards.items() if worker not in self.lost)
        affinities = {}
        for worker, gpus in found.items():
            cpus = self.links[worker].hello.result().cores.cpus
            affinities[worker] = choose_affinity(gpus.cards, gpus.machine, cpus, taken)
            self.missing_kernels |= gpus.missing_kernels
            taken[affinities[worker].uuid] += 1
        if any(taken[own.uuid] > 1 for own in affinities.values()):
            message = "There are more workers than GPUs. Sharing a card is right, but slow."
            warnings.warn(message, stacklevel=2)
        self._cpus |= {worker: own.cpus for worker, own in affinities.items()}
        self.ask(workers, "pin", self._cpus).result()
        self._introduce()
        for worker, own in affinities.items():
            self.stream.emit(Bind(1 << worker, device_type, own.gpu, taken[own.uuid] > 1))
            self.links[worker].device, self._cards[worker] = f"{device_type}:{own.gpu}", own.uuid
        from onemesh import one_gpu

        one_gpu.adapt()

    def host(self, worker: int) -> str:
        return self.links[worker].origin.host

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
        made = commands(request)  # first, since it raises for a value that is unset
        with self._lock:
            self.require_open()
            self.require_alive(workers)
            self._requests[request] = answers
        self.stream.extend(made)
        self.stream.flush()
        if not workers:
            self._requests.pop(request).complete()
        return answers.future

    def withdraw(self, request: int | None) -> None:
        """Forget a request whose commands were never sent."""
        if request is not None:
            with self._lock:
                self._requests.pop(request, None)

    def ask(self, workers: Sequence[int], question: str, *args: object) -> Future[list[Any]]:
        return self.request(workers, lambda request: [Ask(mask_of(workers), request, question, args)], list)

    def synchronize(self, seconds: float | None = None) -> None:
        """Wait for all work, or for so long. Raises for a loss or for failures that the user has not yet seen."""
        with contextlib.suppress(TimeoutError):
            self._failures.add(itertools.chain(*self.ask(self.alive, "finish").result(seconds)))
        self._raise_unseen_loss()
        self.have_failed.intersection_update(self.lost)
        if error := self._failures.take(after_loss=bool(self.lost)):
            raise error

    def close(self) -> None:
        with self._lock:
            self.closed = True
            waiting, self._requests = self._requests, {}
        for answers in waiting.values():
            answers.fail(RuntimeError("The workers were shut down before they answered."))
        self.plans.clear()
        successors.clear()
        self.stream.close()
        self.tree.close()
        try:
            for connection in self._connections.values():
                connection.tell(Goodbye())
            deadline = time.monotonic() + _EXIT_SECONDS
            for worker, connection in self._connections.items():
                if self.links[worker].hello.done():
                    connection.ended.wait(deadline - time.monotonic())
        finally:
            for connection in self._connections.values():
                connection.close()
            self.launcher.stop()

    def disown(self) -> None:
        """In a forked copy of the controller: let go of the workers, which must end with the original."""
        self.closed = True
        self.plans.clear()
        for connection in self._connections.values():
            connection.disown()
        self.launcher.disown()

    def _heard(self, worker: int, message: object) -> None:
        if type(message) is Reply:
            self._answered(message.request, 1 << worker, {worker: message.value})
        elif type(message) is Hello:
            self.links[worker].greeted(message)
        elif type(message) is Failed:
            self._failures.add([message.failure])
            self.have_failed.add(message.worker)
        elif type(message) is Aborted:
            self.stream.append(Regroup(mask_of(message.group), *message))
        else:
            show(message)

    def _answered(self, request: int, mask: int, values: Mapping[int, object]) -> None:
        with self._lock:
            answers = self._requests.get(request)
            if answers is None or not answers.add(mask, values):
                return
            del self._requests[request]
        self.tree.settle(request, answers.mask)
        answers.complete()

    def _explain(self, failures: list[Failure]) -> Exception:
        """The error to raise for workers' failures, which may show that another worker is lost."""
        self._failures.note_read(failures)
        failure = min(failures)
        if failure.lost < 0:
            return worker_error(failure)
        # A worker's peers often see its end before the controller does.
        with self._loss_noticed:
            self._loss_noticed.wait_for(lambda: failure.lost in self.lost, 1.0)
        if failure.lost not in self.lost and self._lost_at < failure.time - self._timeout:
            self._mark_lost(failure.lost, "it answers the controller, but other workers cannot reach it")
        if not self.lost:
            return worker_error(failure)
        return self._loss_of(failure.lost if failure.lost in self.lost else next(reversed(self.lost)))

    def _raise_unseen_loss(self) -> None:
        if unseen := [worker for worker in list(self.lost) if worker not in self._seen_losses]:
            raise self._loss_of(unseen[0]) from None

    def _loss_of(self, worker: int) -> WorkerLost:
        self._seen_losses.add(worker)
        return WorkerLost(self.lost[worker], worker)

    def _mark_lost(self, worker: int, cause: str) -> None:
        link = self.links[worker]
        with self._lock:
            if self.closed or worker in self.lost:
                return
            pid = f"pid {link.hello.result().pid}" if link.hello.done() else "still starting"
            self.lost[worker] = f"Worker {worker} ({pid} on {link.origin.host}) is lost: {cause}"
            self._lost_at = time.time()
            self._loss_noticed.notify_all()
            waiting = {
                r: self._requests.pop(r) for r, a in list(self._requests.items()) if a.mask >> worker & 1
            }
        # Planning checks for lost workers, and running a plan does not.
        self.plans.clear()
        self._channels.pop(worker, None)
        if worker in self._connections:
            self._connections[worker].close()
        with contextlib.suppress(InvalidStateError):
            link.hello.set_exception(WorkerLost(self.lost[worker], worker))
        for connection in list(self._connections.values()):
            connection.tell(Lost(worker))
        self.tree.tell_of_loss(worker)
        for request, answers in waiting.items():
            self.tree.settle(request, answers.mask)
            answers.fail(self._loss_of(worker))

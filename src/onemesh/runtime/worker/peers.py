"""A worker's device and its groups, and how workers tell each other of a failure."""

import contextlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from onemesh import devices
from onemesh.comm.communicator import Communicator
from onemesh.comm.endpoint import Endpoint
from onemesh.comm.failure import CommError
from onemesh.comm.transports.cpu import CPU
from onemesh.comm.transports.nccl import share_card
from onemesh.devices.device import Check
from onemesh.runtime.protocol.commands import Aborted, Failure, Route
from onemesh.runtime.worker.checks import PendingCheck, first_failure
from onemesh.runtime.worker.values import Poisoned

_NOTICE_BYTES = 4096
_GRACE_SECONDS = 1.0
_MOST_OTHERS = 64  # They must fit into a notice.
# The tags of groups that carry no tensors, only word of failures. Different threads use them.
AGREEMENTS, NOTICES = "agreements", "notices"


class Peers:
    def __init__(self, worker_id: int, endpoint: Endpoint) -> None:
        self.worker_id = worker_id
        self.endpoint = endpoint
        self._devices = {"cpu": CPU}
        self._generations: dict[tuple[int, ...], int] = {}  # of the groups for moves that have been aborted
        # A notice may have to wait for checks, and the worker must not.
        self._notifier = ThreadPoolExecutor(1, "onemesh-notices")

    @property
    def bytes_sent(self) -> int:
        """Tensor bytes alone."""
        return self.endpoint.bytes_sent_without((AGREEMENTS, NOTICES))

    def bind(self, device_type: str, index: int, shared: bool) -> None:
        if shared:
            share_card(self.worker_id)
        self._devices[device_type] = devices.get(torch.device(device_type, index)).select()

    def device(self, device_type: str) -> torch.device:
        return self._devices[device_type]

    def wait_for_device(self) -> None:
        for device in self._devices.values():
            devices.get(device).synchronize()

    def group(self, workers: tuple[int, ...], device: torch.device) -> Communicator:
        """For moves, which all members make."""
        comm = self.endpoint.group(workers, device, self._generations.get(workers, 0))
        comm.connect()
        return comm

    def abort(self, workers: tuple[int, ...], device: torch.device) -> Aborted:
        """Release those that wait for this worker in a move."""
        generation = self._generations.get(workers, 0)
        self.endpoint.group(workers, device, generation).abort()
        return Aborted(workers, generation)

    def regroup(self, workers: tuple[int, ...], generation: int) -> None:
        if self._generations.get(workers, 0) == generation:
            self._generations[workers] = generation + 1
            for comm in self.endpoint.groups_of(workers, generation):
                self.endpoint.drop(comm, _GRACE_SECONDS)

    def agree(self, workers: tuple[int, ...], failure: Failure | None) -> Failure | None:
        """Every worker hears of one failure among them all, a cause rather than a consequence."""
        if len(workers) == 1:
            return failure
        comm = self.endpoint.group(workers, CPU, AGREEMENTS)
        claim = torch.tensor([(comm.rank + comm.size * failure.follows) if failure else 2 * comm.size])
        comm.all_reduce(claim, "min")
        if (winner := int(claim)) == 2 * comm.size:
            return None
        notice = _notice(failure)
        comm.broadcast(notice, winner % comm.size)
        return failure if winner % comm.size == comm.rank else _failure(notice)

    def notify(self, route: Route, failure: Failure | None, checks: Sequence[PendingCheck]) -> Check | None:
        """Workers that a tensor leaves tell one that receives it whether it has failed, once its `checks` are done.

        The receiver gets a check that raises if it has.
        """
        group = (route.informed, *route.leaving)
        if self.worker_id not in group or not route.leaving:
            return None
        comm = self.endpoint.group(group, CPU, NOTICES)

        def send() -> None:
            for device in list(self._devices.values()):
                devices.get(device).select()
            with contextlib.suppress(CommError):  # The receiver hears of that from the group itself.
                comm.send(_notice(failure or first_failure(checks)), 0)

        if self.worker_id != route.informed:
            self._notifier.submit(send)
            return None
        receives = [(rank, _notice(None)) for rank in range(1, len(group))]
        work = comm.exchange([], receives, async_op=True)

        def verify() -> None:
            work.wait()
            if failures := [failure for _, notice in receives if (failure := _failure(notice))]:
                others = [time for failure in failures for time in (failure.time, *failure.others)]
                raise Poisoned(min(failures)._replace(others=tuple(others[:_MOST_OTHERS])))

        return Check(work.done, verify)


def _notice(failure: Failure | None) -> torch.Tensor:
    """A failure as text of a fixed size. No pickle: traffic between workers is not authenticated."""
    text = b""
    if failure is not None:
        keep = _NOTICE_BYTES
        while len(text := json.dumps(failure).encode()) > _NOTICE_BYTES:
            keep = keep * 3 // 4
            failure = failure._replace(headline=failure.headline[:keep], details=failure.details[:keep])
    return torch.frombuffer(bytearray(text.ljust(_NOTICE_BYTES)), dtype=torch.uint8)


def _failure(notice: torch.Tensor) -> Failure | None:
    text = notice.numpy().tobytes().strip()
    if not text:
        return None
    failure = Failure(*json.loads(text))
    return failure._replace(others=tuple(failure.others))

"""A worker's device and its groups, and how workers tell each other of a failure."""

import contextlib
import json
from collections.abc import Callable, Iterator

import torch

from onemesh.comm.communicator import Communicator
from onemesh.comm.cpu import CPU
from onemesh.comm.endpoint import Endpoint
from onemesh.comm.nccl import share_card
from onemesh.protocol.commands import Failure, Route

_NOTICE_BYTES = 4096


class Peers:
    def __init__(self, worker_id: int, endpoint: Endpoint) -> None:
        self.worker_id = worker_id
        self.endpoint = endpoint
        self._gpu: torch.device | None = None
        self._notice_bytes = 0

    @property
    def bytes_sent(self) -> int:
        """Tensor bytes alone."""
        return self.endpoint.bytes_sent - self._notice_bytes

    def bind(self, index: int, shared: bool) -> None:
        if shared:
            share_card(self.worker_id)
        self._gpu = torch.device("cuda", index)
        torch.cuda.set_device(self._gpu)

    def device(self, device_type: str) -> torch.device:
        if device_type == "cpu":
            return CPU
        assert self._gpu is not None
        return self._gpu

    def wait_for_device(self) -> None:
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)

    def group(self, workers: tuple[int, ...], device: torch.device) -> Communicator:
        return self.endpoint.group(workers, device)

    def agree(self, workers: tuple[int, ...], failure: Failure | None) -> Failure | None:
        """Every worker learns of one failure among them all, a cause rather than a consequence."""
        if len(workers) == 1:
            return failure
        comm = self.group(workers, CPU)
        with self.uncounted():
            claim = torch.tensor([(comm.rank + comm.size * failure.follows) if failure else 2 * comm.size])
            comm.all_reduce(claim, "min")
            if (winner := int(claim)) == 2 * comm.size:
                return None
            notice = _notice(failure)
            comm.broadcast(notice, winner % comm.size)
        return failure if winner % comm.size == comm.rank else _failure(notice)

    def hand_over(self, route: Route, failure: Failure | None) -> Callable[[], Failure | None]:
        """Start passing on failures from workers that a tensor leaves. Returns what waits for them."""
        group = (route.heir, *route.leaving)
        if self.worker_id not in group or not route.leaving:
            return lambda: None
        heir = self.worker_id == route.heir
        receives = [(rank, _notice(None)) for rank in range(1, len(group))] if heir else []
        sends = [] if heir else [(0, _notice(failure))]
        with self.uncounted():
            work = self.group(group, CPU).exchange(sends, receives, async_op=True)

        def wait() -> Failure | None:
            work.wait()
            return min(filter(None, (_failure(notice) for _, notice in receives)), default=None)

        return wait

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        before = self.endpoint.bytes_sent
        try:
            yield
        finally:
            self._notice_bytes += self.endpoint.bytes_sent - before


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
    return Failure(*json.loads(text)) if text else None

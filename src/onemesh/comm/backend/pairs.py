"""torch.distributed's send and receive, which unlike `Communicator.exchange` have tags and any-source receives."""

import threading
import time
import zlib
from concurrent.futures import Future

import torch
from torch import Tensor

from onemesh import devices
from onemesh.comm.backend.torch_work import joined
from onemesh.comm.communicator import Communicator
from onemesh.comm.endpoint import Endpoint
from onemesh.comm.failure import CommError
from onemesh.comm.transport import Transfers
from onemesh.comm.transports.cpu import CPU
from onemesh.comm.work import Work
from onemesh.devices.device import Stream

# Tags that differ by a multiple of this share a lane, and so must be received in the order sent.
_TAG_LANES = 64
_LONGEST_SLEEP = 0.01


class _Batch:
    def __init__(self, endpoint: Endpoint, ranks: tuple[int, ...], device: torch.device) -> None:
        self.comm = endpoint.group(ranks, device, "pairs")
        self.sends: Transfers = []
        self.recvs: Transfers = []
        self.streams: set[Stream] = set()
        self.work: Work | None = None


# NCCL deadlocks unless a rank's sends and receives start together, and torch does not tell a Python backend
# where a batch ends. So GPU transfers are held until one is waited for, or any other call is made.
held: dict[tuple[Endpoint, torch.device], _Batch] = {}


def release_held() -> None:
    while held:
        batch = held.pop(next(iter(held)))
        for stream in batch.streams:
            devices.get(batch.comm.device).current_stream().wait_stream(stream)
        batch.work = batch.comm.exchange(batch.sends, batch.recvs, async_op=True)


class Pairs:
    def __init__(self, endpoint: Endpoint, ranks: tuple[int, ...], everyone: Communicator) -> None:
        self._endpoint, self._ranks, self._everyone = endpoint, ranks, everyone
        self._barriers: dict[Communicator, Work | None] = {everyone: None}
        self._receiving = threading.RLock()

    def transfer(self, tensor: Tensor, peer: int, tag: int, sending: bool) -> Work | None:
        if tensor.device != CPU:
            return _hold(self._endpoint, self._ranks, tensor, peer, sending)
        if not 0 <= peer < len(self._ranks) or peer == self._everyone.rank:
            raise ValueError(f"Rank {peer} is not another rank of this group of {len(self._ranks)}.")
        comm, there = self._lane(peer, tag)
        # A sender that ended before the receiver had joined their group would take its message with it.
        if comm not in self._barriers:
            self._barriers[comm] = comm.barrier(async_op=True)
        expected = [tag, zlib.crc32(str(tensor.dtype).encode())]
        label = torch.tensor(expected, device=CPU)
        both = [(there, label), (there, tensor)]
        if sending:
            return joined([self._barriers[comm], comm.exchange(both, [], async_op=True)])

        def compare() -> None:
            sent, own = label.tolist(), self._endpoint.worker_id
            if sent != expected:
                what = f"tag {sent[0]}, not {tag}" if sent[0] != tag else f"another dtype than {tensor.dtype}"
                raise CommError(f"Ranks disagree: what rank {self._ranks[peer]} sent rank {own} has {what}.")

        with self._receiving:
            return joined([self._barriers[comm], comm.exchange([], both, async_op=True)], compare)

    def receive_from_any(self, tensor: Tensor, tag: int) -> tuple[Work, Future[int]]:
        """The call, and the rank that it turns out to be from. A thread looks for the first to send."""
        if tensor.device != CPU:
            raise ValueError("A receive on a GPU needs its source: give `src`.")
        source: Future[int] = Future()

        def find() -> None:
            try:
                peer, work = self._first_sender(tensor, tag)
                if work is not None:
                    work.wait()
                source.set_result(peer)
            except Exception as error:
                source.set_exception(error)

        def wait() -> None:
            source.result()

        threading.Thread(target=find, name="onemesh-any-source", daemon=True).start()
        return Work(source.done, wait), source

    def _first_sender(self, tensor: Tensor, tag: int) -> tuple[int, Work | None]:
        peers = [peer for peer in range(len(self._ranks)) if peer != self._everyone.rank]
        lanes = {peer: self._lane(peer, tag) for peer in peers}
        pause, alone_since, deadline = 1e-5, None, time.monotonic() + self._endpoint.timeout
        while True:
            with self._receiving:
                for peer, (comm, there) in lanes.items():
                    if comm.has_message(there):
                        return peer, self.transfer(tensor, peer, tag, sending=False)
            now = time.monotonic()
            if pause == _LONGEST_SLEEP and not any(self._endpoint.is_alive(self._ranks[p]) for p in peers):
                alone_since = alone_since or now
            if alone_since and now > alone_since + 1:  # their last messages have had time to arrive
                raise CommError(f"The group lost ranks {[self._ranks[p] for p in peers]}: none can send.")
            if now > deadline:
                raise CommError(f"Rank {self._endpoint.worker_id} timed out waiting for any rank to send.")
            time.sleep(pause := min(2 * pause, _LONGEST_SLEEP))

    def _lane(self, peer: int, tag: int) -> tuple[Communicator, int]:
        """The group that carries this tag, and the peer's rank in it."""
        if tag % _TAG_LANES == 0:
            return self._everyone, peer
        pair = tuple(sorted((self._endpoint.worker_id, self._ranks[peer])))
        comm = self._endpoint.group(pair, CPU, ("pairs", tag % _TAG_LANES))
        return comm, 1 - comm.rank


def _hold(endpoint: Endpoint, ranks: tuple[int, ...], tensor: Tensor, peer: int, sending: bool) -> Work:
    key = (endpoint, tensor.device)
    batch = held[key] = held.get(key) or _Batch(endpoint, ranks, tensor.device)
    (batch.sends if sending else batch.recvs).append((peer, tensor))
    batch.streams.add(devices.get(tensor.device).current_stream())

    def started() -> Work:
        release_held()
        if batch.work is None:
            raise CommError("This transfer was not started, because another of its batch was refused.")
        return batch.work

    return Work(lambda: started().done(), lambda: started().wait(), gpu=devices.get(tensor.device))

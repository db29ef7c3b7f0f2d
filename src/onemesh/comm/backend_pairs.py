"""Send and receive for torch.distributed, whose rules differ from `exchange`."""

import zlib

import torch
from torch import Tensor

from onemesh.comm.backend_work import joined
from onemesh.comm.communicator import Communicator
from onemesh.comm.cpu import CPU
from onemesh.comm.endpoint import Endpoint
from onemesh.comm.failure import CommError
from onemesh.comm.transport import Transfers
from onemesh.comm.work import Work

# Tags that differ by a multiple of this share a lane, and so must be received in the order sent.
_TAG_LANES = 64


class _Batch:
    def __init__(self, endpoint: Endpoint, ranks: tuple[int, ...], device: torch.device) -> None:
        self.comm = endpoint.group(ranks, device, "pairs")
        self.sends: Transfers = []
        self.recvs: Transfers = []
        self.work: Work | None = None


# NCCL deadlocks unless a rank's sends and receives start together, and torch does not tell a Python backend
# where a batch ends. So GPU transfers are held until one is waited for, or any other call is made.
held: dict[tuple[Endpoint, torch.device], _Batch] = {}


def release_held() -> None:
    while held:
        batch = held.pop(next(iter(held)))
        batch.work = batch.comm.exchange(batch.sends, batch.recvs, async_op=True)


class Pairs:
    def __init__(self, endpoint: Endpoint, ranks: tuple[int, ...]) -> None:
        self._endpoint, self._ranks = endpoint, ranks
        self._meetings: dict[Communicator, Work] = {}

    def transfer(self, tensor: Tensor, peer: int, tag: int, sending: bool) -> Work | None:
        if tensor.device != CPU:
            return _hold(self._endpoint, self._ranks, tensor, peer, sending)
        own = self._endpoint.worker_id
        if not 0 <= peer < len(self._ranks) or self._ranks[peer] == own:
            raise ValueError(f"Rank {peer} is not another rank of this group of {len(self._ranks)}.")
        other = self._ranks[peer]
        comm = self._endpoint.group(tuple(sorted((own, other))), CPU, ("pairs", tag % _TAG_LANES))
        # A sender that ended before the receiver had joined their group would take its message with it.
        meeting = self._meetings[comm] = self._meetings.get(comm) or comm.barrier(async_op=True)
        expected = [tag, zlib.crc32(str(tensor.dtype).encode())]
        label = torch.tensor(expected, device=CPU)
        both = [(1 - comm.rank, label), (1 - comm.rank, tensor)]
        if sending:
            return joined([meeting, comm.exchange(both, [], async_op=True)])

        def compare() -> None:
            sent = label.tolist()
            if sent != expected:
                what = f"tag {sent[0]}, not {tag}" if sent[0] != tag else f"another dtype than {tensor.dtype}"
                raise CommError(f"Ranks disagree: what rank {other} sent rank {own} has {what}.")

        return joined([meeting, comm.exchange([], both, async_op=True)], compare)


def _hold(endpoint: Endpoint, ranks: tuple[int, ...], tensor: Tensor, peer: int, sending: bool) -> Work:
    key = (endpoint, tensor.device)
    batch = held[key] = held.get(key) or _Batch(endpoint, ranks, tensor.device)
    (batch.sends if sending else batch.recvs).append((peer, tensor))

    def started() -> Work:
        release_held()
        if batch.work is None:
            raise CommError("This transfer was not started, because another of its batch was refused.")
        return batch.work

    return Work(lambda: started().done(), lambda: started().wait())

"""The transport for GPU tensors: NCCL, or RCCL through the same calls. Data never passes through the host.

A CPU group of the same members runs beside it. Members meet there before they enter NCCL, where a wait
cannot be broken off, and it carries word of failure.
"""

import hashlib
import os
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from onemesh.comm.address import Address, listening
from onemesh.comm.communicator import Communicator
from onemesh.comm.cpu import CPU, CpuTransport
from onemesh.comm.failure import LOST, OUT_OF_STEP, CommError, Failure
from onemesh.comm.nccl_calls import as_bytes, library_call, library_has, run_rounds
from onemesh.comm.request import Request
from onemesh.comm.transport import Finish, Transfers, Transport
from onemesh.comm.work import Work
from onemesh.torch_private.groups import grouped_transfers, nccl_group

_POLL_SECONDS = 0.2
FOR_EVER = timedelta(days=365)  # a peer may compute for hours; liveness is watched elsewhere


def share_card(worker_id: int) -> None:
    """Let this process share its GPU with other members, which is slow. Call it before NCCL is first used.

    NCCL refuses two ranks on one card, unless it takes them for different hosts.
    """
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-onemesh-{worker_id}"


@dataclass
class _Flight:
    peers: Sequence[int]
    keep: object  # memory must not be reused before the stream has finished with it
    event: Any = None


class NcclTransport(Transport):
    def __init__(
        self,
        side: CpuTransport,
        device: torch.device,
        addresses: Sequence[Address],
        checked: bool,
        make_group: Callable[..., Any] = nccl_group,
    ) -> None:
        super().__init__(side.members, device, side.planner, checked)
        self._side, self._talk = side, Communicator(side)
        self._talk.algorithm = None
        self._addresses, self._make_group = addresses, make_group
        self._runtime = torch.get_device_module(device)
        self._stream = self._runtime.Stream(device) if device.type == "cuda" else self._runtime.Stream()
        self._groups: dict[tuple[int, ...], Any] = {}  # by their members: all, in some order, or a pair
        self._everyone = tuple(range(self.size))
        self._ring = tuple(self.planner.ring())
        self._flights: deque[_Flight] = deque()
        self._calls_ended = 0
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._lowered = lru_cache(512)(self.planner.plan)
        if self.size > 1:
            threading.Thread(target=self._watch, name="onemesh-nccl", daemon=True).start()

    def run(
        self, request: Request, whole: Tensor | None, part: Tensor | None, finish: Finish, async_op: bool
    ) -> Work | None:
        if request.collective == "barrier":
            self._stream.wait_stream(self._current())
            with suppress(AttributeError):  # a CPU stream has nothing to wait for
                self._stream.synchronize()
        if self.checked or request.collective == "barrier":
            self._side.agree(request)
        dtype = request.dtype if whole is None else whole.dtype
        lowered = self._lowered(request, dtype.itemsize)
        self.bytes_sent += lowered.bytes_sent

        def enqueue() -> None:
            alone = self.size == 1 or not request.count
            if alone or whole is None or not library_has(request, dtype):
                group = None if alone else self._group(self._everyone)
                run_rounds(group, self.device, lowered, whole, part, dtype, request.op)
                return
            # NCCL's rings and trees follow rank order. Only blocks that lie in rank order tie our hands.
            order = self._everyone if request.counts else self._ring
            root = order.index(request.root or 0)
            library_call(self._group(order), request._replace(root=root), whole, part).wait()

        return self._launch(enqueue, _Flight(range(self.size), (whole, part, finish)), finish, async_op)

    def exchange(
        self, sends: Transfers, recvs: Transfers, collective: bool, finish: Finish, async_op: bool
    ) -> Work | None:
        if collective and self.checked:
            self._side.agree(Request("all_to_all", sends[0][1].dtype))
            self._compare_sizes(sends, recvs)
        transfers = [
            (sending, peer, as_bytes(tensor))
            for sending, side in ((True, sends), (False, recvs))
            for peer, tensor in side
            if peer != self.rank and tensor.numel()
        ]
        peers = sorted({peer for _, peer, _ in transfers})
        self.bytes_sent += sum(len(data) for sending, _, data in transfers if sending)

        def enqueue() -> None:
            for source, target in zip(
                *([t for peer, t in side if peer == self.rank] for side in (sends, recvs))
            ):
                as_bytes(target).copy_(as_bytes(source))
            if self.size > 1 and (collective or self._everyone in self._groups):
                batches = [(self._group(self._everyone), transfers)]
            else:
                # Connecting the whole group needs members that may never call. Pairs connect in one order.
                batches = [
                    (
                        self._group(tuple(sorted((self.rank, peer)))),
                        [(s, int(peer > self.rank), t) for s, p, t in transfers if p == peer],
                    )
                    for peer in peers
                ]
            for work in [
                w for group, batch in batches if batch for w in grouped_transfers(group, self.device, batch)
            ]:
                work.wait()

        return self._launch(enqueue, _Flight(peers, (sends, recvs, finish)), finish, async_op)

    def fail(self, failure: Failure) -> None:
        self._side.fail(failure)

    def depart(self, rank: int) -> None:
        self._side.depart(rank)
        if (flight := self._oldest()) is not None and rank in flight.peers:
            self.fail(Failure(LOST, rank))

    def blamed(self, awaited: int) -> int:
        return self._side.blamed(awaited) if self._side.waiting() else awaited

    def waiting(self) -> tuple[int, int | None] | None:
        if (state := self._side.waiting()) is not None:
            return state[0] + self._calls_ended, state[1]
        return None if self._oldest() is None else (self._calls_ended, None)

    def close(self, patience: float = 0.0) -> None:
        def release() -> None:
            while self._oldest() is not None and self._side.failure() is None:
                self._closed.wait(0.01)
            self._closed.set()
            self._end_groups()
            self._side.close(patience)

        thread = threading.Thread(target=release, name="onemesh-nccl", daemon=True)
        thread.start()
        thread.join(patience)

    def _current(self) -> Any:
        return self._runtime.current_stream(self.device)

    def _launch(
        self, enqueue: Callable[[], None], flight: _Flight, finish: Finish, async_op: bool
    ) -> Work | None:
        event, caller = self._runtime.Event(), self._current()
        if self._side.failure() is None:
            self._oldest()
            with self._lock:
                self._flights.append(flight)
            self._stream.wait_stream(caller)
            try:
                with self._runtime.stream(self._stream), torch.no_grad():
                    enqueue()
                    if finish is not None:
                        finish()
            except BaseException as error:
                failed = self._side.failure() is not None
                self.abort()  # the other members are already inside the call
                if not failed or not isinstance(error, RuntimeError):
                    raise
            event.record(self._stream)
            flight.event = event

        def wait() -> None:
            """Orders the caller's stream behind the call. The CPU does not wait, as for any GPU op."""
            event.wait(self._current())
            if (failure := self._side.failure()) is not None:
                raise self.members.error(failure)
            if self._current() == caller:  # freed memory goes back to the stream that it came from
                flight.keep = None

        gpu = self.device if self.device.type == "cuda" else None
        if async_op:
            return Work(event.query, wait, gpu=gpu)
        wait()
        return None

    def _oldest(self) -> _Flight | None:
        with self._lock:
            while self._flights and self._flights[0].event is not None and self._flights[0].event.query():
                self._flights.popleft()
                self._calls_ended += 1
            return self._flights[0] if self._flights else None

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            if self._side.failure() is not None:
                self._end_groups()  # ends the kernels that wait for a peer

    def _end_groups(self) -> None:
        """An abort would also drop what a finished kernel has left for NCCL's own threads to send."""
        with suppress(KeyError):
            while True:
                group = self._groups.popitem()[1]
                (group.shutdown if self._side.failure() is None else group.abort)()

    def _compare_sizes(self, sends: Transfers, recvs: Transfers) -> None:
        """NCCL would hang on a message of the wrong size, or cut it short."""
        own = torch.tensor([[t.nbytes for _, t in side] for side in (sends, recvs)], device=CPU)
        self._talk.all_gather(table := own.repeat(self.size, 1, 1), own)
        if odd := (table[:, 0] != table[:, 1].t()).nonzero().tolist():
            raise self.members.error(Failure(OUT_OF_STEP, *odd[0]))

    def _group(self, ranks: tuple[int, ...]) -> Any:
        if (group := self._groups.get(ranks)) is None:
            group = self._groups[ranks] = self._connect(ranks)
        return group

    def _connect(self, ranks: tuple[int, ...]) -> Any:
        first = self._addresses[ranks[0]]
        local = all(self._addresses[rank].machine == first.machine for rank in ranks)
        host = "127.0.0.1" if local or first.mailbox is None else first.mailbox[0]
        port, store = 0, None
        if self.rank == ranks[0]:
            listener = listening(host)
            port = listener.getsockname()[1]
            serve = partial(dist.TCPStore, is_master=True, wait_for_workers=False)
            store = serve(host, port, master_listen_fd=listener.detach())
        own = torch.tensor([port, *_card(self.device)], device=CPU)
        table = own.repeat(len(ranks), 1)
        if len(ranks) > 2:
            self._talk.all_gather(table, own)
        else:
            peer = sum(ranks) - self.rank
            self._talk.exchange([(peer, own)], [(peer, table[0])])
        cards = [tuple(row[1:]) for row in table.tolist()]
        if self.device.type == "cuda" and len(set(cards)) < len(cards):
            share_card(self.members.workers[self.rank])
        if local and "onemesh" in os.environ.get("NCCL_HOSTID", ""):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # By default torch ends this process when a peer fails.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
        store = store or dist.TCPStore(host, int(table[:, 0].max()))
        return self._make_group(store, ranks.index(self.rank), len(ranks), self.device, FOR_EVER)


def _card(device: torch.device) -> list[int]:
    if device.type != "cuda":
        return []
    return list(hashlib.sha256(str(torch.cuda.get_device_properties(device).uuid).encode()).digest()[:16])


def connect_cuda(
    device: torch.device, addresses: Sequence[Address], checked: bool, make_side: Callable[[], CpuTransport]
) -> Transport:
    if not torch.cuda.is_available():
        raise CommError(f"A group on {device} was asked for, but torch sees no GPU in this process.")
    if len(addresses) > 1 and not dist.is_nccl_available():
        raise CommError("GPU groups need NCCL or RCCL, and this build of torch has neither.")
    return NcclTransport(make_side(), device, addresses, checked)

"""The transport for GPU tensors: NCCL, or RCCL through the same calls. Data never passes through the host.

A CPU group of the same members runs beside it. Members meet there before they enter NCCL, where a wait
cannot be broken off, and it reports failures.
"""

import hashlib
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, lru_cache, partial
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from onemesh import devices
from onemesh.comm.address import Address, listening
from onemesh.comm.communicator import Communicator
from onemesh.comm.failure import CLOSED, LOST, OUT_OF_STEP, CommError, Failure
from onemesh.comm.request import Request
from onemesh.comm.transport import Finish, Transfers, Transport
from onemesh.comm.transports.cpu import CPU, CpuTransport
from onemesh.comm.transports.nccl_calls import as_bytes, library_call, library_has, run_rounds
from onemesh.comm.work import Work
from onemesh.devices.device import Check, Event
from onemesh.torch_compat.groups import abort_together, grouped_transfers, nccl_group

_POLL_SECONDS = 0.2
_NO_TIMEOUT = timedelta(days=365)  # a peer may compute for hours; liveness is watched elsewhere


def share_card(worker_id: int) -> None:
    """Let this process share its GPU with other members, which is slow. Call it before NCCL is first used.

    NCCL refuses two ranks on one card, unless it takes them for different hosts.
    """
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-onemesh-{worker_id}"


@dataclass(eq=False)
class _Call:
    peers: Sequence[int]
    keep: object  # memory must not be reused before the stream has finished with it
    event: Event | None = None
    awaited: bool = False  # some stream has been told to go on after it
    succeeded: bool = False  # it was seen to be over before the group failed


class NcclTransport(Transport):
    sums_bfloat16 = True

    def __init__(
        self,
        side: CpuTransport,
        device: torch.device,
        addresses: Sequence[Address],
        checked: bool,
        make_group: Callable[..., dist.ProcessGroup] = nccl_group,
        on_bad_result: Callable[[CommError], None] | None = None,
    ) -> None:
        super().__init__(side.members, device, side.planner, checked)
        self._side, self._side_comm = side, Communicator(side)
        self._side_comm.algorithm = None
        self._addresses, self._make_group, self._on_bad_result = addresses, make_group, on_bad_result
        self._gpu = devices.get(device)
        self._stream = self._gpu.new_stream()
        self._groups: dict[tuple[int, ...], dist.ProcessGroup] = {}  # of all ranks in some order, or a pair
        self._everyone = tuple(range(self.size))
        self._ring = tuple(self.planner.ring())
        self._calls: deque[_Call] = deque()
        self._last: _Call | None = None
        self._calls_ended = 0
        self._lock = threading.Lock()
        self._lowered = lru_cache(512)(self.planner.plan)
        if self.size > 1:
            _watch(self)

    def connect(self) -> None:
        if self.size > 1 and self._side.failure() is None:
            self._group(self._everyone)

    def confirm(self) -> None:
        if self._last is not None:
            self._verify(self._last)

    def run(
        self, request: Request, whole: Tensor | None, part: Tensor | None, finish: Finish, async_op: bool
    ) -> Work | None:
        if request.collective == "barrier":
            self._gpu.current_stream().synchronize()
            self.confirm()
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
            # NCCL's rings and trees follow rank order. Only a buffer of per-rank blocks fixes that order.
            order = self._everyone if request.counts else self._ring
            root = order.index(request.root or 0)
            library_call(self._group(order), request._replace(root=root), whole, part)

        return self._launch(enqueue, _Call(range(self.size), (whole, part, finish)), finish, async_op)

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
            own = ([t for peer, t in side if peer == self.rank] for side in (sends, recvs))
            for source, target in zip(*own):
                as_bytes(target).copy_(as_bytes(source))
            if self.size > 1 and (collective or self._everyone in self._groups):
                batches = [(self._group(self._everyone), transfers)]
            else:
                # Nobody has called `connect`, and the others may never call at all. Pairs connect in one order.
                batches = []
                for peer in peers:
                    batch = [(sending, int(peer > self.rank), t) for sending, p, t in transfers if p == peer]
                    batches.append((self._group(tuple(sorted((self.rank, peer)))), batch))
            works = [grouped_transfers(group, self.device, batch) for group, batch in batches if batch]
            for work in chain.from_iterable(works):
                work.wait()

        return self._launch(enqueue, _Call(peers, (sends, recvs, finish)), finish, async_op)

    def fail(self, failure: Failure) -> None:
        self._side.fail(failure)

    def depart(self, rank: int) -> None:
        self._side.depart(rank)
        if (call := self._oldest()) is not None and rank in call.peers:
            self.fail(Failure(LOST, rank))

    def blamed(self, awaited: int) -> int:
        return self._side.blamed(awaited) if self._side.waiting() else awaited

    def waiting(self) -> tuple[int, int | None] | None:
        if (state := self._side.waiting()) is not None:
            return state[0] + self._calls_ended, state[1]
        return None if self._oldest() is None else (self._calls_ended, None)

    def close(self, grace: float = 0.0) -> None:
        def release() -> None:
            self._gpu.select()
            while self._side.failure() is None and self._oldest() is not None:
                time.sleep(0.01)
            _abort_failed()
            self._gpu.select()
            with _watching:
                _watched.discard(self)
            # An abort would also drop what a finished kernel has left for NCCL's own threads to send.
            for group in self._take_groups():
                group.shutdown()
            self._side.close(grace)

        thread = threading.Thread(target=release, name="onemesh-nccl", daemon=True)
        thread.start()
        thread.join(grace)

    def groups_to_abort(self) -> list[dist.ProcessGroup]:
        """Once this group has failed: its communicators, whose kernels may be waiting for a peer."""
        self._gpu.select()
        self._oldest()
        if (failure := self._side.failure()) is None:
            return []
        if self._on_bad_result and any(call.awaited for call in list(self._calls)):
            self._on_bad_result(self.members.error(failure))
        return self._take_groups()

    def _take_groups(self) -> list[dist.ProcessGroup]:
        with self._lock:
            return [self._groups.pop(ranks) for ranks in list(self._groups)]

    def _launch(
        self, enqueue: Callable[[], None], call: _Call, finish: Finish, async_op: bool
    ) -> Work | None:
        gpu, caller = self._gpu, self._gpu.current_stream()
        if self._side.failure() is None:
            self._oldest()
            with self._lock:
                self._calls.append(call)
            self._last = call
            self._stream.wait_stream(caller)
            try:
                with gpu.using(self._stream), torch.no_grad():
                    enqueue()
                    if finish is not None:
                        finish()
            except BaseException as error:
                failed = self._side.failure() is not None
                self.abort()  # the other members are already inside the call
                if not failed or not isinstance(error, RuntimeError):
                    raise
            finally:
                call.event = self._stream.record_event()

        def done() -> bool:
            self._oldest()
            return call.succeeded or self._side.failure() is not None

        def wait() -> None:
            """Orders the caller's stream behind the call. The CPU does not wait, as for any GPU op."""
            if call.event is not None:
                gpu.current_stream().wait_event(call.event)
            call.awaited = True
            if not call.succeeded and (failure := self._side.failure()) is not None:
                call.awaited = False
                raise self.members.error(failure)
            if gpu.current_stream() == caller:  # freed memory goes back to the stream that it came from
                call.keep = None

        if async_op:
            check = Check(done, lambda: self._verify(call))
            return Work(done, wait, gpu=None if gpu.is_host else gpu, check=check)
        wait()
        return None

    def _verify(self, call: _Call) -> None:
        if not call.succeeded and call.event is not None and self._side.failure() is None:
            call.event.synchronize()  # If a peer fails meanwhile, the abort ends this wait.
            self._oldest()
        if not call.succeeded:
            raise self.members.error(self._side.failure() or Failure(CLOSED, self.rank))

    def _oldest(self) -> _Call | None:
        """The first call that the GPU has not finished."""
        with self._lock:
            while self._calls and (event := self._calls[0].event) is not None and event.query():
                # Asked after the event: an aborted kernel ends like any other, but a failure comes before its abort.
                call = self._calls.popleft()
                call.succeeded, call.keep = self._side.failure() is None, None
                self._calls_ended += 1
            return self._calls[0] if self._calls else None

    def _compare_sizes(self, sends: Transfers, recvs: Transfers) -> None:
        """NCCL would hang on a message of the wrong size, or cut it short."""
        own = torch.tensor([[t.nbytes for _, t in side] for side in (sends, recvs)], device=CPU)
        self._side_comm.all_gather(table := own.repeat(self.size, 1, 1), own)
        if odd := (table[:, 0] != table[:, 1].t()).nonzero().tolist():
            raise self.members.error(Failure(OUT_OF_STEP, *odd[0]))

    def _group(self, ranks: tuple[int, ...]) -> dist.ProcessGroup:
        if (group := self._groups.get(ranks)) is None:
            group = self._groups[ranks] = self._connect(ranks)
        return group

    def _connect(self, ranks: tuple[int, ...]) -> dist.ProcessGroup:
        first = self._addresses[ranks[0]]
        local = all(self._addresses[rank].machine == first.machine for rank in ranks)
        host = "127.0.0.1" if local or first.mailbox is None else first.mailbox[0]
        port, store = 0, None
        if self.rank == ranks[0]:
            listener = listening(host)
            port = listener.getsockname()[1]
            serve = partial(dist.TCPStore, is_master=True, wait_for_workers=False)
            store = serve(host, port, master_listen_fd=listener.detach())
        card = self._gpu.card()
        card_id = hashlib.sha256(card.uuid.encode()).digest()[:16] if card else b""
        own = torch.tensor([port, *card_id], device=CPU)
        table = own.repeat(len(ranks), 1)
        if len(ranks) > 2:
            self._side_comm.all_gather(table, own)
        else:
            peer = sum(ranks) - self.rank
            self._side_comm.exchange([(peer, own)], [(peer, table[0])])
        cards = [tuple(row[1:]) for row in table.tolist()]
        if card and len(set(cards)) < len(cards):
            share_card(self.members.workers[self.rank])
        if local and "onemesh" in os.environ.get("NCCL_HOSTID", ""):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # By default torch ends this process when a peer fails.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
        store = store or dist.TCPStore(host, int(table[:, 0].max()))
        return self._make_group(store, ranks.index(self.rank), len(ranks), self.device, _NO_TIMEOUT)


_watched: set[NcclTransport] = set()
_watching = threading.Lock()


def _watch(transport: NcclTransport) -> None:
    with _watching:
        _watched.add(transport)
        _start_watcher()


@cache
def _start_watcher() -> None:
    """One thread for the process, because a lost peer fails many groups at once."""

    def watch() -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with suppress(RuntimeError):  # The GPU is lost, which its own user is about to hear.
                _abort_failed()

    threading.Thread(target=watch, name="onemesh-nccl", daemon=True).start()


def _abort_failed() -> None:
    with _watching:
        failed = [(group, each.device) for each in _watched for group in each.groups_to_abort()]
        if failed:
            abort_together([group for group, _ in failed], failed[0][1])

"""The transport for CPU tensors on several hosts: shared memory and TCP, in one schedule.

The native engine runs all of it, without the GIL. A thread here wakes only when the group fails or ends.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from threading import Thread

from onemesh.comm.lowering.actions import Action
from onemesh.comm.lowering.planner import Planner
from onemesh.comm.request import SIGNATURE, Request
from onemesh.comm.transport import Members
from onemesh.comm.transports.cpu import CpuTransport
from onemesh.comm.transports.tcp import Network
from onemesh.native import _lib


class MultiHostTransport(CpuTransport):
    def __init__(
        self,
        members: Members,
        planner: Planner,
        checked: bool,
        local: Sequence[int],
        segment: int,
        network: Network,
    ) -> None:
        # Spinning would take the core from the thread that serves the streams.
        super().__init__(members, planner, checked, local, segment, oversubscribed=True)
        self._network = network
        network.open(self._group)
        self._thread = Thread(target=self._watch, args=(self._group,), name="onemesh-network", daemon=True)
        self._thread.start()

    def waiting(self) -> tuple[int, int | None] | None:
        state, far = super().waiting(), self._awaited()
        return (state[0], far[0]) if state and far else state

    def suspects(self) -> Sequence[int]:
        return [*self._local, *self._awaited()]

    def blamed(self, awaited: int) -> int:
        absent = self._network.absent()
        return absent[0] if absent and awaited not in absent else awaited

    def depart(self, rank: int) -> None:
        """A process that ends breaks its streams at once. One that had opened none does not."""
        super().depart(rank)
        if rank not in self._local_ranks and (group := self._group).awaited():
            group.depart_far(rank)

    def close(self, grace: float = 0.0) -> None:
        self._group.dismiss()
        super().close()
        self._thread.join(grace)

    def _check(self) -> list[Action]:
        return self._gathering

    @cached_property
    def _gathering(self) -> list[Action]:
        counts = (SIGNATURE.size,) * self.size
        lowered = self.planner.plan(Request("all_gather", count=sum(counts), counts=counts), 1)
        return list(chain.from_iterable(lowered.rounds))

    def _reach(self, lane: int, ranks: Iterable[int]) -> None:
        for rank in ranks:
            if rank not in self._local_ranks:
                self._network.connect(lane, rank)

    def _awaited(self) -> list[int]:
        return [rank for rank, awaited in enumerate(self._group.awaited()) if awaited]

    def _watch(self, group: _lib.Group) -> None:
        self._network.watch(group)
        self._network.close(self._failure(group))

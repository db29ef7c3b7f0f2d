"""The transport for CPU tensors on several hosts: shared memory and Gloo, in one schedule.

The native engine still runs the schedule. When a transfer with another host falls due, it hands that
step to a thread here, and carries on with whatever does not depend on it.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from onemesh.comm.cpu import CPU, CpuTransport, Plan
from onemesh.comm.failure import CommError
from onemesh.comm.gloo_link import Message
from onemesh.comm.network import Network
from onemesh.comm.planner import Planner
from onemesh.comm.program import COLLECTIVE, GATE, POINT_TO_POINT
from onemesh.comm.request import SIGNATURE, Request, disagreement
from onemesh.comm.transport import Finish, Members
from onemesh.comm.work import Work
from onemesh.native import _lib


@dataclass
class _Flight:
    plan: Plan
    buffers: list[tuple[torch.UntypedStorage, int] | None]  # each with its offset in bytes
    call: _lib.Call | None = None
    # For the call that gathers the ranks' signatures: where they land, and the call that they guard.
    signatures: bytearray | None = None
    guarded: "_Flight | None" = None
    refusal: str | None = None


class SpanningTransport(CpuTransport):
    def __init__(
        self,
        members: Members,
        planner: Planner,
        checked: bool,
        local: Sequence[int],
        segment: int,
        crowded: bool,
        network: Network,
    ) -> None:
        super().__init__(members, planner, checked, local, segment, crowded)
        self._network = network
        self._starting = threading.Lock()
        self._check: Plan | None = None
        network.open(self.fail)
        self._thread = threading.Thread(
            target=self._serve, args=(self._group,), name="onemesh-network", daemon=True
        )
        self._thread.start()

    def make_repeatable(self, key: object, request: Request) -> None:
        """Beside the network's latency there is nothing to gain."""

    def waiting(self) -> tuple[int, int | None] | None:
        state = super().waiting()
        remote = self._network.awaited()
        return (state[0], remote[0]) if state and remote else state

    def suspects(self) -> Sequence[int]:
        return [*self._local, *self._network.awaited()]

    def depart(self, rank: int) -> None:
        """A process that ends breaks its links at once. A host that vanishes does not."""
        super().depart(rank)
        if rank in self._network.awaited():
            self._network.lose(rank)

    def close(self, patience: float = 0.0) -> None:
        self._group.dismiss()
        super().close()
        self._thread.join(patience)

    def _launch(
        self, plan: Plan, buffers: list[Tensor | None], finish: Finish, async_op: bool
    ) -> Work | None:
        group = self._group
        self.bytes_sent += plan.bytes_sent
        with self._starting:
            check = None if plan.signature is None else self._start_check(plan.signature)
            flight = _Flight(plan, [])
            call = self._start(flight, buffers)
            if check is not None:
                check.guarded, flight.call = flight, call
        if plan.lane == POINT_TO_POINT and not call.done():
            # From the caller's thread, so that the bytes flow even if it never lets go of the GIL.
            for step in plan.compiled.remote:
                self._transfer(group, call, flight, step)

        def wait() -> None:
            self._wait(group, call)
            if flight.refusal is not None:
                raise CommError(flight.refusal)

        work = Work(call.done, wait, finish)
        return work if async_op else work.wait()  # type: ignore[func-returns-value]

    def _start(self, flight: _Flight, buffers: list[Tensor | None]) -> _lib.Call:
        compiled = flight.plan.compiled
        if compiled.staging_bytes:
            buffers = [*buffers, torch.empty(compiled.staging_bytes, dtype=torch.uint8, device=CPU)]
        flight.buffers = [
            None if t is None else (t.untyped_storage(), int(t.storage_offset()) * t.element_size())
            for t in buffers
        ]
        return self._group.start(
            flight, compiled.program, *(0 if t is None else t.data_ptr() for t in buffers)
        )

    def _start_check(self, signature: bytes) -> _Flight:
        if self._check is None:
            counts = (SIGNATURE.size,) * self.size
            lowered = self.planner.plan(Request("all_gather", count=sum(counts), counts=counts), 1)
            lowered.rounds.append([GATE._replace(size=sum(counts))])
            self._check = self._compile(lowered, 3, COLLECTIVE)
        signatures = bytearray(signature * self.size)
        flight = _Flight(self._check, [], signatures=signatures)
        self._start(flight, [torch.frombuffer(signatures, dtype=torch.uint8), None, None])
        return flight

    def _serve(self, group: _lib.Group) -> None:
        try:
            while self._take(group):
                pass
        except BaseException:
            self.abort()
            raise
        finally:
            self._network.close(self._failure(group))

    def _take(self, group: _lib.Group) -> bool:
        if (due := group.take_external()) is None:
            return False
        call, flight, step = due
        if flight.plan.compiled.remote[step].peer is not None:
            self._transfer(group, call, flight, step)
            return True
        with self._starting:
            guarded, flight.guarded = flight.guarded, None
        if flight.signatures != flight.signatures[: SIGNATURE.size] * self.size:
            guarded.refusal = disagreement(flight.signatures, map(self.members.name, range(self.size)))
            group.skip(guarded.call)
        guarded.call = None  # the call holds its flight, and the collector cannot see that
        group.finish_external(call, step)
        return True

    def _transfer(self, group: _lib.Group, call: _lib.Call, flight: _Flight, step: int) -> None:
        plan = flight.plan
        size, peer, source, target, _ = plan.compiled.remote[step]
        buffer, offset = target or source  # type: ignore[misc]
        storage, base = flight.buffers[buffer]  # type: ignore[misc]
        data = torch.empty(0, dtype=torch.uint8, device=CPU)
        if size:
            data.set_(storage, base + offset, (size,))
        done = partial(group.finish_external, call, step)
        self._network.start(peer, Message(data, target is None, plan.lane, plan.is_exchange, done))  # type: ignore[arg-type]

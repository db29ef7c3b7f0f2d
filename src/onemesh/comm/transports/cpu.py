"""The transport for CPU tensors: the native engine, over shared memory."""

import os
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, lru_cache, partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from onemesh.comm.dtypes import kernel_name
from onemesh.comm.failure import ABORTED, BY_RANK, CLOSED, OUT_OF_STEP, CommError, Failure, fail
from onemesh.comm.lowering.actions import Action, Lowered, lower_exchange
from onemesh.comm.lowering.engine_program import COLLECTIVE, POINT_TO_POINT, compile_program
from onemesh.comm.lowering.planner import Planner
from onemesh.comm.request import Request, disagreement
from onemesh.comm.transport import Finish, Members, Transfers, Transport
from onemesh.comm.work import Work
from onemesh.native import _lib

CPU = torch.device("cpu")
_PLANS_KEPT = 512
_SPIN_NS, _OVERSUBSCRIBED_SPIN_NS = 300_000, 20_000


class Plan(NamedTuple):
    program: _lib.Program
    scratch_bytes: int
    bytes_sent: int


def _ring_bytes(local_size: int) -> int:
    """A power of two. A rank's rings have about 1 MiB in all, and only those in use take memory."""
    return max(64 << 10, min(256 << 10, (1 << 20) >> max(local_size - 2, 0).bit_length()))


@cache
def _closed_group() -> _lib.Group:
    with open(os.memfd_create("onemesh")) as segment:
        group = _lib.Group(segment.fileno(), 0, 1, _ring_bytes(1), 0)
    fail(group, Failure(CLOSED, 0))
    return group


class CpuTransport(Transport):
    def __init__(
        self,
        members: Members,
        planner: Planner,
        checked: bool,
        local: Sequence[int],
        segment: int,
        oversubscribed: bool,
    ) -> None:
        """`local` are the ranks on this host, which share `segment`; `oversubscribed`, if cores too."""
        super().__init__(members, CPU, planner, checked)
        self._local_ranks = {rank: index for index, rank in enumerate(local)}
        self._local, self.is_shared_memory = local, len(local) == self.size
        self._closed = False
        spin = _OVERSUBSCRIBED_SPIN_NS if oversubscribed else _SPIN_NS
        ring_bytes = _ring_bytes(len(local))
        try:
            self._group = _lib.Group(segment, local.index(self.rank), len(local), ring_bytes, spin)
        finally:
            os.close(segment)
        self._plan = lru_cache(_PLANS_KEPT)(self._plan_collective)
        self._exchange_plan = lru_cache(_PLANS_KEPT)(self._plan_exchange)

    def make_repeatable(self, key: Hashable, request: Request) -> None:
        plan = self._plan(request, request.dtype)
        if plan.scratch_bytes or key in self.repeatable:
            return
        run, program, sent = self._group.run, plan.program, plan.bytes_sent

        def repeat(address: int) -> None:
            if outcome := run(program, address, 0, 0):
                raise self._error(outcome)
            self.bytes_sent += sent

        if len(self.repeatable) >= _PLANS_KEPT:
            self.repeatable.clear()
        self.repeatable[key] = repeat

    def run(
        self, request: Request, whole: Tensor | None, part: Tensor | None, finish: Finish, async_op: bool
    ) -> Work | None:
        plan = self._plan(request, request.dtype if whole is None else whole.dtype)
        nbytes = plan.scratch_bytes
        scratch = torch.empty(nbytes, dtype=torch.uint8, device=CPU) if nbytes else None
        return self._launch(plan, [whole, part, scratch], finish, async_op)

    def exchange(
        self, sends: Transfers, recvs: Transfers, collective: bool, finish: Finish, async_op: bool
    ) -> Work | None:
        plan = self._exchange_plan(
            tuple([(peer, t.nbytes) for peer, t in sends]),
            tuple([(peer, t.nbytes) for peer, t in recvs]),
            collective,
            sends[0][1].dtype if collective else torch.uint8,
        )
        return self._launch(plan, [tensor for _, tensor in chain(sends, recvs)], finish, async_op)

    def repeated_exchange(self, sends: Transfers, recvs: Transfers) -> Callable[[], object]:
        sizes = (tuple([(peer, t.nbytes) for peer, t in side]) for side in (sends, recvs))
        program, _, sent = self._exchange_plan(*sizes, False, torch.uint8)
        addresses = [tensor.data_ptr() for _, tensor in chain(sends, recvs)]

        def repeat() -> None:
            if outcome := self._group.run(program, *addresses):
                raise self._error(outcome)
            self.bytes_sent += sent

        return repeat

    def agree(self, request: Request) -> None:
        """Wait for all ranks, and raise unless all have this request. No data moves."""
        self._launch(self._compile(Lowered([], 0, 0), 0, COLLECTIVE, request.signature()), [], None, False)

    def has_message(self, rank: int) -> bool:
        group = self._group
        if (failure := self._failure(group)) is not None:
            raise self.members.error(failure)
        remote = rank not in self._local_ranks
        return group.has_message(POINT_TO_POINT, rank if remote else self._local_ranks[rank], remote)

    def suspects(self) -> Sequence[int]:
        return self._local

    def fail(self, failure: Failure) -> None:
        fail(self._group, failure)

    def failure(self) -> Failure | None:
        return self._failure(self._group)

    def depart(self, rank: int) -> None:
        if rank in self._local_ranks and not self._closed:
            self._group.depart(self._local_ranks[rank])

    def waiting(self) -> tuple[int, int | None] | None:
        state = self._group.waiting()
        return state and (state[0], None if state[1] < 0 else self._local[state[1]])

    def close(self, grace: float = 0.0) -> None:
        self._closed = True
        self.repeatable.clear()
        self._plan.cache_clear()
        self._exchange_plan.cache_clear()
        self._group = _closed_group()  # the shared memory goes with the last call in flight

    def _plan_collective(self, request: Request, dtype: torch.dtype) -> Plan:
        kernel = kernel_name(dtype, request.op) if request.op else None
        signature = request.signature()
        # To agree, every rank waits for every other: that is a barrier.
        agreed = signature if self.checked or request.collective == "barrier" else None
        lowered = self.planner.plan(request, dtype.itemsize)
        return self._compile(lowered, 3, COLLECTIVE, agreed, kernel, zlib.crc32(signature))

    def _plan_exchange(
        self,
        sends: tuple[tuple[int, int], ...],
        recvs: tuple[tuple[int, int], ...],
        collective: bool,
        dtype: torch.dtype,
    ) -> Plan:
        lowered = lower_exchange(self.rank, sends, recvs)
        agreed = Request("all_to_all", dtype).signature() if collective and self.checked else None
        lane = COLLECTIVE if collective else POINT_TO_POINT
        return self._compile(lowered, len(sends) + len(recvs), lane, agreed)

    def _compile(
        self,
        lowered: Lowered,
        buffers: int,
        lane: int,
        signature: bytes | None = None,
        kernel: str | None = None,
        stamp: int = 0,
    ) -> Plan:
        actions, check = list(chain.from_iterable(lowered.rounds)), [] if signature is None else self._check()
        rank, local_ranks = self.rank, self._local_ranks
        program = compile_program(actions, buffers, rank, local_ranks, lane, kernel, stamp, signature, check)
        self._reach(lane, {a.peer for a in (*check, *actions) if a.target is None and a.peer is not None})
        return Plan(program, lowered.scratch_bytes, lowered.bytes_sent)

    def _check(self) -> list[Action]:
        """What gathers all ranks' signatures. On one host the engine has a quicker way."""
        return []

    def _reach(self, lane: int, ranks: Iterable[int]) -> None:
        """Get ready to send to these ranks."""

    def _launch(
        self, plan: Plan, buffers: list[Tensor | None], finish: Finish, async_op: bool
    ) -> Work | None:
        group, program = self._group, plan.program
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in buffers]
        self.bytes_sent += plan.bytes_sent
        if async_op:
            # A storage outlives `tensor.data = ...`, which a tensor's own memory does not.
            call = group.start([t.untyped_storage() for t in buffers if t is not None], program, *addresses)
            return Work(call.done, partial(self._wait, group, call), finish)
        if outcome := group.run(program, *addresses):
            raise self._error(outcome)
        if finish is not None:
            finish()
        return None

    def _wait(self, group: _lib.Group, call: _lib.Call) -> None:
        if outcome := group.wait(call):
            raise self._error(outcome, group)

    def _error(self, outcome: bytes | bool, group: _lib.Group | None = None) -> CommError:
        if isinstance(outcome, bytes):
            return CommError(disagreement(outcome, map(self.members.name, range(self.size))))
        return self.members.error(self._failure(group or self._group) or Failure(ABORTED, self.rank))

    def _failure(self, group: _lib.Group) -> Failure | None:
        cause, culprit = group.failure()
        if cause & BY_RANK:
            return Failure(cause ^ BY_RANK, culprit >> 16, culprit & 0xFFFF)
        if cause == OUT_OF_STEP:
            return Failure(cause, self._local[culprit >> 16], self._local[culprit & 0xFFFF])
        return Failure(cause, self._local[culprit]) if cause else None

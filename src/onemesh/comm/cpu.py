"""The transport for CPU tensors: the native engine, over shared memory."""

import os
import zlib
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from onemesh.comm.dtypes import kernel_name
from onemesh.comm.failure import ABORTED, LOST, OUT_OF_STEP, CommError
from onemesh.comm.lowering import Lowered, lower_exchange
from onemesh.comm.planner import Planner
from onemesh.comm.program import COLLECTIVE, POINT_TO_POINT, Compiled, compile_program
from onemesh.comm.request import Request, disagreement
from onemesh.comm.transport import Finish, Members, Transfers, Transport
from onemesh.comm.work import Work
from onemesh.native import _lib

CPU = torch.device("cpu")
_PLANS_KEPT = 512
_SPIN_NS, _CROWDED_SPIN_NS = 300_000, 20_000


class _Plan(NamedTuple):
    compiled: Compiled
    scratch_bytes: int | None  # None: the program has no such buffer
    bytes_sent: int


def _ring_bytes(seats: int) -> int:
    """A power of two. A rank's rings have about 1 MiB in all, and only those in use take memory."""
    return max(64 << 10, min(256 << 10, (1 << 20) >> max(seats - 2, 0).bit_length()))


class CpuTransport(Transport):
    def __init__(
        self,
        members: Members,
        planner: Planner,
        checked: bool,
        local: Sequence[int],
        segment: int,
        crowded: bool,
    ) -> None:
        """`local` are the ranks on this host, which share `segment`; `crowded`, if they share cores too."""
        super().__init__(members, CPU, planner, checked)
        self._seats = {rank: seat for seat, rank in enumerate(local)}
        self._local = local
        spin = _CROWDED_SPIN_NS if crowded else _SPIN_NS
        try:
            self._group = _lib.Group(
                segment, self._seats[self.rank], len(local), _ring_bytes(len(local)), spin
            )
        finally:
            os.close(segment)
        self._plan = lru_cache(_PLANS_KEPT)(self._plan_collective)
        self._exchange_plan = lru_cache(_PLANS_KEPT)(self._plan_exchange)

    def make_repeatable(self, key: Hashable, request: Request) -> None:
        plan = self._plan(request, request.dtype)
        if plan.scratch_bytes or plan.compiled.remote or key in self.repeatable:
            return
        run, program, sent = self._group.run, plan.compiled.program, plan.bytes_sent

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
        scratch = (
            torch.empty(plan.scratch_bytes, dtype=torch.uint8, device=CPU) if plan.scratch_bytes else None
        )
        return self._launch(plan, [whole, part, scratch], finish, async_op)

    def exchange(
        self, sends: Transfers, recvs: Transfers, collective: bool, finish: Finish, async_op: bool
    ) -> Work | None:
        plan = self._exchange_plan(
            tuple([(peer, t.nbytes) for peer, t in sends]),
            tuple([(peer, t.nbytes) for peer, t in recvs]),
            collective,
        )
        return self._launch(plan, [tensor for _, tensor in chain(sends, recvs)], finish, async_op)

    def fail(self, cause: int, rank: int) -> None:
        self._group.fail(cause, self._seats[rank])

    def depart(self, rank: int) -> None:
        self._group.depart(self._seats[rank])

    def close(self) -> None:
        self.repeatable.clear()
        self._plan.cache_clear()
        self._exchange_plan.cache_clear()
        # The shared memory goes with the last call in flight; later calls find a failed group of one.
        segment = os.memfd_create("onemesh")
        try:
            self._group = _lib.Group(segment, 0, 1, _ring_bytes(1), 0)
        finally:
            os.close(segment)
        self._group.fail(ABORTED, self._seats[self.rank])

    def _plan_collective(self, request: Request, dtype: torch.dtype) -> _Plan:
        lowered = self.planner.plan(request, dtype.itemsize)
        kernel = kernel_name(dtype, request.op) if request.op else None
        signature = request.signature()
        agree = self.checked or request.collective == "barrier"
        compiled = self._compile(
            lowered, 3, COLLECTIVE, kernel, zlib.crc32(signature), signature if agree else None
        )
        return _Plan(compiled, lowered.scratch_bytes, lowered.bytes_sent)

    def _plan_exchange(
        self, sends: tuple[tuple[int, int], ...], recvs: tuple[tuple[int, int], ...], collective: bool
    ) -> _Plan:
        lowered = lower_exchange(self.rank, sends, recvs)
        signature = Request("all_to_all").signature() if collective and self.checked else None
        lane = COLLECTIVE if collective else POINT_TO_POINT
        return _Plan(
            self._compile(lowered, len(sends) + len(recvs), lane, None, 0, signature),
            None,
            lowered.bytes_sent,
        )

    def _compile(
        self,
        lowered: Lowered,
        buffers: int,
        lane: int,
        kernel: str | None,
        stamp: int,
        signature: bytes | None,
    ) -> Compiled:
        actions = chain.from_iterable(lowered.rounds)
        return compile_program(actions, buffers, self.rank, self._seats, lane, kernel, stamp, signature)

    def _launch(
        self, plan: _Plan, buffers: list[Tensor | None], finish: Finish, async_op: bool
    ) -> Work | None:
        group, program = self._group, plan.compiled.program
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
            return CommError(disagreement(outcome, map(self.members.name, self._local)))
        cause, culprit = (group or self._group).failure()
        if cause == OUT_OF_STEP:
            return self.members.error(cause, self._local[culprit >> 16], self._local[culprit & 0xFFFF])
        return self.members.error(ABORTED if cause == ABORTED else LOST, self._local[culprit])

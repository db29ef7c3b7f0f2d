"""The interface between a communicator and what moves its bytes: shared memory, TCP or NCCL."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from onemesh.comm.failure import ABORTED, CLOSED, LOST, TIMED_OUT, CommError, Failure
from onemesh.comm.lowering.planner import Planner
from onemesh.comm.request import Request
from onemesh.comm.work import Work

Finish = Callable[[], None] | None
Transfers = list[tuple[int, Tensor]]


@dataclass(frozen=True)
class Members:
    workers: tuple[int, ...]
    rank: int
    noun: str  # what messages call a member: "worker", or "rank" under torch.distributed

    def name(self, rank: int) -> str:
        return f"{self.noun} {self.workers[rank]}"

    def error(self, failure: Failure) -> CommError:
        cause, culprit, other = failure.cause, self.name(failure.rank), self.name(failure.other)
        if cause == ABORTED:
            return CommError(f"The group was aborted by {culprit}.")
        if cause == CLOSED:
            return CommError("The group has been closed.")
        if cause == LOST:
            error = CommError(f"The group lost {culprit}: it ended, or cannot be reached.")
            error.lost = self.workers[failure.rank]
            return error
        if cause == TIMED_OUT:
            awaited = "the others" if culprit == other else culprit
            return CommError(f"The group timed out while {other} waited for {awaited}.")
        return CommError(
            f"What {culprit} sent is not what {other} expected: "
            "they disagree on the call, its size or its dtype."
        )


class Transport(ABC):
    """Tensors that come here are contiguous, on `device`, and do not overlap but as the request says."""

    is_shared_memory = False  # whether all ranks reach one another that way
    sums_bfloat16 = False  # see `dtypes.accumulator`

    def __init__(self, members: Members, device: torch.device, planner: Planner, checked: bool) -> None:
        self.members = members
        self.rank = members.rank
        self.size = len(members.workers)
        self.device = device
        self.planner = planner
        self.checked = checked
        self.bytes_sent = 0
        self.repeatable: dict[Hashable, Callable[[int], None]] = {}

    def make_repeatable(self, key: Hashable, request: Request) -> None:  # noqa: B027
        """Offer a function of a tensor's address that runs this all-reduce, if there is a quicker way."""

    def repeated_exchange(self, sends: Transfers, recvs: Transfers) -> Callable[[], object]:
        return lambda: self.exchange(sends, recvs, False, None, False)

    def connect(self) -> None:  # noqa: B027
        """See `Communicator.connect`."""

    def confirm(self) -> None:  # noqa: B027
        """See `Communicator.confirm`."""

    @abstractmethod
    def run(
        self, request: Request, whole: Tensor | None, part: Tensor | None, finish: Finish, async_op: bool
    ) -> Work | None:
        """Run a collective, and then `finish`."""

    @abstractmethod
    def exchange(
        self, sends: Transfers, recvs: Transfers, collective: bool, finish: Finish, async_op: bool
    ) -> Work | None:
        """Run transfers, and then `finish`. With `collective`, all ranks call."""

    @abstractmethod
    def fail(self, failure: Failure) -> None:
        """Make all waits raise, here and on the other members. From any thread."""

    @abstractmethod
    def depart(self, rank: int) -> None:
        """A member's process has ended: fail once something is needed of it."""

    @abstractmethod
    def waiting(self) -> tuple[int, int | None] | None:
        """None if no call is in flight. Otherwise a number that grows as calls end, and a rank waited for."""

    @abstractmethod
    def close(self, grace: float = 0.0) -> None:
        """Release the group without disturbing members that are still finishing."""

    def has_message(self, rank: int) -> bool:
        raise ValueError(f"A group on {self.device} cannot tell whether a message has come.")

    def suspects(self) -> Sequence[int]:
        """The ranks whose death would leave a call waiting, unnoticed."""
        return range(self.size)

    def blamed(self, awaited: int) -> int:
        """Who holds up a call that waits for that rank, which may itself be waiting for another."""
        return awaited

    def abort(self) -> None:
        self.fail(Failure(ABORTED, self.rank))

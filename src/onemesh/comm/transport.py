"""What a communicator needs of whatever moves its bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from onemesh.comm.failure import ABORTED, LOST, CommError
from onemesh.comm.planner import Planner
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

    def error(self, cause: int, rank: int, other: int = 0) -> CommError:
        if cause == ABORTED:
            return CommError(f"The group was aborted by {self.name(rank)}.")
        if cause == LOST:
            return CommError(f"The group lost {self.name(rank)}: it ended, or cannot be reached.")
        return CommError(
            f"What {self.name(rank)} sent is not what {self.name(other)} expected: "
            "they disagree on the call, its size or its dtype."
        )


class Transport(ABC):
    """Tensors that come here are contiguous, on `device`, and do not overlap but as the request says."""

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
    def fail(self, cause: int, rank: int) -> None:
        """Make all waits raise, here and on the other members. From any thread."""

    @abstractmethod
    def depart(self, rank: int) -> None:
        """A member's process has ended: fail once something is needed of it."""

    @abstractmethod
    def close(self) -> None:
        """Release the group without disturbing members that are still finishing."""

    def abort(self) -> None:
        self.fail(ABORTED, self.rank)

"""Why a group failed, and the error that its calls then raise."""

from typing import NamedTuple

from onemesh.native import _lib

# Why a group failed. native/engine.h has the first three too.
ABORTED, LOST, OUT_OF_STEP, TIMED_OUT, CLOSED = range(1, 6)
BY_RANK = 8  # marks a cause in the engine that names ranks, not local ranks


class CommError(RuntimeError):
    """A call could not finish: its group was aborted, a member was lost, or the members disagree."""

    lost = -1  # the worker, if one was lost


class Failure(NamedTuple):
    cause: int
    rank: int
    other: int = 0  # who expected something else of `rank`, or waited for it


def fail(group: _lib.Group, failure: Failure) -> None:
    group.fail(failure.cause | BY_RANK, failure.rank << 16 | failure.other)

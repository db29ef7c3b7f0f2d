"""What a failed call raises."""

from typing import NamedTuple

# Why a group failed. native/engine.h has the first three too.
ABORTED, LOST, OUT_OF_STEP, TIMED_OUT = 1, 2, 3, 4


class CommError(RuntimeError):
    """A call could not finish: its group was aborted, a member was lost, or the members disagree."""


class Failure(NamedTuple):
    cause: int
    rank: int
    other: int = 0  # who expected something else of `rank`, or waited for it

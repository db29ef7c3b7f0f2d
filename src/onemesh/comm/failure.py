"""What a failed call raises."""

# Why a group failed. native/engine.h has the same numbers.
ABORTED, LOST, OUT_OF_STEP = 1, 2, 3


class CommError(RuntimeError):
    """A call could not finish: its group was aborted, a member was lost, or the members disagree."""

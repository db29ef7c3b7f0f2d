"""One rank's share of a call, in terms of its own buffers."""

from typing import NamedTuple


class Place(NamedTuple):
    buffer: int
    offset: int  # bytes


class Action(NamedTuple):
    """Moves `size` bytes. With no `target` they go to `peer`; with no `source` they come from it.

    With `operand`, what is stored is the reduction of the moved bytes and those.
    """

    size: int
    peer: int | None = None
    source: Place | None = None
    target: Place | None = None
    operand: Place | None = None


# A round's actions mean what they would if run in order. Its sends and receives must be in flight together.
Round = list[Action]

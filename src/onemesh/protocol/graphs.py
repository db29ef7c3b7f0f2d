"""A compiled graph: one worker's straight-line list of steps and moves. Values are named by slot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onemesh.protocol.commands import RUN, Site


@dataclass
class Instruction:
    code: int  # RUN, MOVE or TAINT
    parts: Sequence[Any]  # a RUN's one Step, or the Routes that travel together
    inputs: Sequence[int]
    outputs: Sequence[int]
    scalars: Sequence[Any] = ()  # a `Scalar` among them stands for one of the run's numbers
    site: Site | None = None  # None for the line that runs the graph
    share: bool = False

    @property
    def is_view(self) -> bool:
        return self.code == RUN and self.parts[0].is_view


@dataclass
class Graph:
    """Slots number the inputs, then the outputs, and then the values that last for one run."""

    instructions: Sequence[Instruction]
    temporaries: int
    spent: Sequence[int] = ()  # inputs that a last run frees as it goes


class Notice(NamedTuple):
    """From a worker: something that the user should be told once, whichever workers say it."""

    topic: str
    text: str

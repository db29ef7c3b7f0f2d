"""What the controller tells workers, and what they answer.

A batch is a list of commands. For speed a command is a plain tuple: a bit mask of the workers that get it,
one of the codes below, and that code's fields. Handles name values and plans on the workers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from onemesh.layout.moves import Stage

if TYPE_CHECKING:
    import torch

RUN = 0  # plan, input handles, output handles, scalars, site
FREE = 1  # handle
MOVE = 2  # plans, input handles, output handles, whether a result may share its input's memory, site
UPLOAD = 3  # handle, Packed, Piece, device type
DEFINE = 4  # plan, Step, Route or Graph
FORGET = 5  # plan
FETCH = 6  # request, handle, mask of the workers that send their piece, whether as a Python number
TAINT = 7  # handle, the handle that shares its memory and must fail with it
CALL = 8  # request or None, Task
ASK = 9  # request, a question of `worker.loop.QUESTIONS`, its arguments
MEET = 10  # addresses by worker id, threads for each worker
BIND = 11  # device type, GPU index, whether other workers use it too
GRAPH = 12  # plan, input handles, output handles, numbers, whether it may free what it was saved for, site
SETTINGS = 13  # torch's settings, the kernels that attention may use

EVERY_WORKER = -1  # as a mask

Command = tuple[Any, ...]
Site = tuple[str, int]  # the user's file and line


@dataclass(frozen=True)
class Input:
    """Stands for a command's tensor in a step's arguments."""

    index: int


@dataclass(frozen=True)
class Scalar:
    """Stands for a number that may change from one run of a plan to the next."""

    index: int


@dataclass(frozen=True)
class LocalDevice:
    """Stands for the worker's device."""


@dataclass(frozen=True)
class PerRank:
    """An argument of a task with one entry for each rank."""

    values: Sequence[Any]


class Piece(NamedTuple):
    """One worker's part of a tensor. Views have no strides of their own."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class Step:
    """One worker's part of a plan: a local call."""

    name: str
    function: str | Callable[..., Any] | bytes  # an aten op's name, a function, or a cloudpickled one
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    outputs: Sequence[Piece | None]  # for each result, flattened; None for those that get no handle
    writes: Sequence[int]
    device_type: str

    @property
    def is_view(self) -> bool:
        return len(self.outputs) == 1 and self.outputs[0] is not None and self.outputs[0].strides is None


@dataclass
class Route:
    """One worker's part of a move."""

    stages: Sequence[Stage]
    source: Piece | None
    target: Piece | None
    device_types: tuple[str, str]
    # Workers that hold the source but not the target tell one that does if their piece has failed.
    leaving: tuple[int, ...] = ()
    heir: int = -1

    @property
    def sizes(self) -> tuple[int, int]:
        """The bytes of this worker's piece before the move, and after it."""
        return self.source.nbytes if self.source else 0, self.target.nbytes if self.target else 0


@dataclass
class Task:
    """A function that all workers of a mesh run together, with a communicator."""

    name: str
    call: bytes  # the cloudpickled function and arguments
    workers: tuple[int, ...]
    device_type: str
    inputs: Sequence[int]
    site: Site
    # The function returns: its pieces; an object to keep; a reply; or a pair of the last two.
    returns: Literal["pieces", "kept", "reply", "both"]
    outputs: Sequence[int] = ()
    pieces: Sequence[Piece] = ()
    writes: Sequence[int] = ()
    checked: bool = False
    path: Sequence[str] = field(default_factory=list)


class Failure(NamedTuple):
    """Why a value could not be computed. The least failure is the cause of the others."""

    follows: bool  # whether it was only a wait for another worker that failed
    time: float
    headline: str
    details: str
    lost: int = -1  # the worker that had ended, or could not be reached


class Start(NamedTuple):
    """The first message to a worker."""

    worker: int
    towards: str | None  # see `controller.launcher.Arrival`
    topology: Any
    calibration: Any
    algorithm: str | None


class Cores(NamedTuple):
    kernel: str  # the same for workers whose CPU numbers mean the same cores
    cpus: frozenset[int]
    quota: float  # the cores' worth of time that its container has
    most_threads: float


class Hello(NamedTuple):
    pid: int
    host: str
    address: Any
    cores: Cores


class Reply(NamedTuple):
    request: int
    value: Any


class Printed(NamedTuple):
    stream: Literal["stdout", "stderr"]
    text: str


class LastWords(NamedTuple):
    """Why the worker is about to end."""

    text: str


class Lost(NamedTuple):
    """On the health channel: stop waiting for this worker."""

    worker: int


class Pace(NamedTuple):
    """On the health channel: beat this often."""

    seconds: float


class Goodbye(NamedTuple):
    """On the health channel: the job is over."""


def mask_of(workers: Sequence[int]) -> int:
    return sum(1 << worker for worker in set(workers))

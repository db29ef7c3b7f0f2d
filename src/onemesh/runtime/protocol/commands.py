"""What the controller tells workers, and what they answer.

The controller queues commands, and sends them in batches. Handles name values and plans on the workers.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from onemesh.layout.moves import Stage

if TYPE_CHECKING:
    import torch

    from onemesh.collectives.calibration.file import Calibration
    from onemesh.comm.address import Address
    from onemesh.runtime.protocol.packing import Packed
    from onemesh.topology.model import Topology
    from onemesh.torch_compat.settings import Settings

EVERY_WORKER = -1  # as a mask
HEALING = "making room to overwrite"  # the name and the function of a step: see `ops/creation/healing.py`

Site = tuple[str, int]  # the user's file and line

# A handle's low bits name its memory, so a command shows which of the values that it uses may be aliases.
_MEMORY_BITS = 48
_MEMORY = (1 << _MEMORY_BITS) - 1


class Command(Struct, gc=False):
    """A `Struct` is made nearly as quickly as a tuple, and a `NamedTuple` takes several times as long."""

    mask: int  # a bit for each worker that gets it


class Define(Command):
    """Work out this worker's part of a plan, and keep it for the commands that run it."""

    plan: int
    pickled: bytes  # a `plans.Plan`


class Forget(Command):
    plan: int


class Run(Command):
    """Run a plan's `Step`."""

    plan: int
    inputs: Sequence[int]
    outputs: Sequence[int]
    scalars: Sequence[object]
    site: Site


class Move(Command):
    """Start the `Route`s of several plans, which travel together."""

    plans: Sequence[int]
    inputs: Sequence[int]
    outputs: Sequence[int]
    share: bool  # whether a result may share its input's memory
    site: Site


class RunGraph(Command):
    plan: int
    inputs: Sequence[int]
    outputs: Sequence[int]
    numbers: Sequence[object]
    last: bool  # whether it may free what was saved for it
    site: Site


class Replay(Command):
    """Run a sequence of commands that workers keep under this `number`: see `replays.py`."""

    number: int
    patterns: Sequence[Any] | None  # given the first time
    handles: Sequence[int]
    arguments: Sequence[Any]


class RunSpmd(Command):
    request: int | None  # None if no reply is wanted
    call: SpmdCall


class Upload(Command):
    handle: int
    packed: Packed
    piece: Piece
    device_type: str


class Fetch(Command):
    """All workers reply, so that none's failure is missed, but only `senders` with their piece's bytes."""

    request: int
    handle: int
    senders: int  # a mask
    as_number: bool


class Free(Command):
    handle: int


class Taint(Command):
    """`sharer` has the memory of `handle`, and must fail if that has."""

    handle: int
    sharer: int


class Ask(Command):
    request: int
    question: str  # one of `worker.loop.QUESTIONS`
    args: Sequence[object]


class Meet(Command):
    """Where the other workers are, and how many threads this one may use beside them."""

    addresses: Mapping[int, Address]
    threads: int


class Regroup(Command):
    """Later moves among these workers get a new communicator, in the place of one that was `Aborted`."""

    group: tuple[int, ...]
    generation: int


class Bind(Command):
    device_type: str
    gpu: int
    shared: bool  # whether other workers use it too


class ApplySettings(Command):
    settings: Settings
    attention_backends: tuple[int, ...]


def mask_of(workers: Sequence[int]) -> int:
    return _mask_of(tuple(workers))


@functools.lru_cache(maxsize=64)
def _mask_of(workers: tuple[int, ...]) -> int:
    return sum(1 << worker for worker in set(workers))


def memory_name(handle: int) -> int:
    """Equal for all values that may share memory on a worker."""
    return handle & _MEMORY


def alias_handle(fresh: int, source: int) -> int:
    """The handle, in place of a `fresh` one, for a value that may share the memory of `source`."""
    return fresh << _MEMORY_BITS | source & _MEMORY


Batch = tuple[list[type[Command]], list[tuple[object, ...]]]


def to_batch(commands: Sequence[Command]) -> Batch:
    """Classes and tuples, which pickle in half the time that the commands themselves would."""
    return list(map(type, commands)), list(map(astuple, commands))


def to_unmasked_batch(commands: Sequence[Command]) -> Batch:
    """For many workers, whose mask is longer than the rest of a command. A worker does not read it."""
    return list(map(type, commands)), [(EVERY_WORKER,) + row[1:] for row in map(astuple, commands)]  # noqa: RUF005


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
    """An argument of an SPMD call with one entry for each rank."""

    values: Sequence[object]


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
    function: str | Callable[..., object] | bytes  # an aten op's name, a function, or a cloudpickled one
    args: Sequence[object]
    kwargs: Mapping[str, object]
    outputs: Sequence[Piece | None]  # for each result, flattened; None for those that get no handle
    writes: Sequence[int]
    device_type: str
    group: tuple[int, ...] = ()  # for a joint step: the workers that run it together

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
    informed: int = -1

    @property
    def name(self) -> str:
        """Such as "all-gather"."""
        kinds = (re.sub(r"(?<=.)([A-Z])", r"-\1", type(stage).__name__).lower() for stage in self.stages)
        return " and ".join(kind for kind in kinds if kind != "neutral") or "local copy"


@dataclass
class SpmdCall:
    """A function that all workers of a mesh run together, with a communicator."""

    name: str
    pickled: bytes  # the function and its arguments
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


@dataclass
class Instruction:
    kind: type[Run | Move | Taint]
    parts: Sequence[Any]  # a `Run`'s one Step, or the Routes that travel together
    inputs: Sequence[int]
    outputs: Sequence[int]
    scalars: Sequence[object] = ()  # a `Scalar` among them stands for one of the run's numbers
    site: Site | None = None  # None for the line that runs the graph
    share: bool = False

    @property
    def is_view(self) -> bool:
        return self.kind is Run and self.parts[0].is_view


@dataclass
class Graph:
    """One worker's part of a compiled function: a straight-line list of steps and moves.

    Values are named by slot. Slots number the inputs, then the outputs, and then the values that last for one run.
    """

    interpreter: Callable[..., object]  # made once for each worker; see `compiler/worker/running.py`
    instructions: Sequence[Instruction]
    temporaries: int
    spent: Sequence[int] = ()  # inputs that a last run frees as it goes
    writes: Sequence[int] = ()  # inputs whose memory it changes
    fusing: int = 1  # how often it runs in one call, or 0 if it is not worth the wait for Inductor


class Failure(NamedTuple):
    """Why a value could not be computed. The least failure is the cause of the others."""

    follows: bool  # whether it was only a wait for another worker that failed
    time: float
    headline: str
    details: str
    lost: int = -1  # the worker that had ended, or could not be reached
    others: tuple[float, ...] = ()  # the times of other workers' failures that it stands for


class Failed(NamedTuple):
    """From a worker, unasked: the first failure of an op since the controller last asked for all."""

    worker: int
    failure: Failure


class Aborted(NamedTuple):
    """From a worker that could not take its part in a move, and has released the others of this group."""

    group: tuple[int, ...]
    generation: int


class Start(NamedTuple):
    """The first message to a worker."""

    worker: int
    towards: str | None  # see `launchers.launcher.NewWorker`
    topology: Topology | None
    calibration: Calibration | None
    algorithm: str | None


class Cores(NamedTuple):
    kernel: str  # the same for workers whose CPU numbers mean the same cores
    cpus: frozenset[int]
    quota: float  # the cores' worth of time that its container has
    most_threads: float


class Hello(NamedTuple):
    pid: int
    host: str
    address: Address
    cores: Cores


class Reply(NamedTuple):
    request: int
    value: object


class Event(NamedTuple):
    name: str
    kind: str  # compute, communication (the worker stood still for it), hidden, or wait (for commands)
    start: float
    stop: float
    site: Site | None = None  # a module's name may follow the line: see `controller/attribution.py`


class Record(NamedTuple):
    events: list[Event]  # of one worker, while a profile was open
    peak_bytes: int
    memory: list[tuple[float, int]]  # when each command ended, and the most bytes in use during it


class Printed(NamedTuple):
    stream: Literal["stdout", "stderr"]
    text: str


class Exit(NamedTuple):
    """Why the worker is about to end."""

    text: str


class Lost(NamedTuple):
    """On the health channel: stop waiting for this worker."""

    worker: int


class Pace(NamedTuple):
    """On the health channel: send a heartbeat this often."""

    seconds: float


class Goodbye(NamedTuple):
    """On the health channel: the job is over."""


class Notice(NamedTuple):
    """From a worker: something that the user should be told once, whichever workers say it."""

    topic: str
    text: str

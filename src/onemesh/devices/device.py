"""What the controller, workers and transports may ask of a device."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.attention import SDPBackend

from onemesh.torch_compat.attention import FusedAttention

Kernel = Callable[..., Sequence[Tensor]]


class Event(Protocol):
    """A point in a stream."""

    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class Stream(Protocol):
    """A queue of work that runs in order. To wait is to order later work, and does not stop the host."""

    def record_event(self) -> Event: ...
    def wait_event(self, event: Any) -> None: ...
    def wait_stream(self, other: Any) -> None: ...
    def synchronize(self) -> None: ...


class Card(NamedTuple):
    uuid: str
    bus: str


class Check(NamedTuple):
    """Whether some work was sound, which is known only once the device has run it."""

    done: Callable[[], bool]
    verify: Callable[[], None]  # waits, and raises if it was not


# The checks that kernels have begun. Whoever runs a kernel takes them, and ties them to its results.
begun_checks: list[Check] = []


class Device(ABC):
    # What plans depend on. These need no hardware.

    # Whether ops run in turn on the calling thread, in its own memory. If not, they are queued: the host must not
    # wait to read a value, and a kernel that meets a bad index cannot raise.
    is_host: ClassVar[bool]
    # Whether kernels for normalisation take a half input with float32 weights, and a channels-last group norm.
    flexible_norms: ClassVar[bool]
    # Whether compiled kernels take in matrix products and attention, to be launched as one.
    fuses_products: ClassVar[bool]
    # Ops that have a kernel here, but not for integers.
    float_only_ops: ClassVar[frozenset[str]]
    # The kernels for attention whose backward pass uses what the forward one saved.
    fused_attention: ClassVar[Mapping[SDPBackend, FusedAttention]]

    def __init__(self, where: torch.device) -> None:
        self.where = where

    @abstractmethod
    def statistics_dtype(self, x: torch.dtype, weights: torch.dtype) -> torch.dtype:
        """The dtype of the mean and deviation that a normalisation saves."""

    # The hardware

    @abstractmethod
    def count(self) -> int:
        """How many this process may use: cores, or cards."""

    @abstractmethod
    def memory_bytes(self) -> int: ...

    @abstractmethod
    def card(self) -> Card | None: ...

    @abstractmethod
    def missing_kernels(self) -> frozenset[str]:
        """The aten ops that this process's torch can run on the CPU, but not here."""

    @abstractmethod
    def is_started(self) -> bool: ...

    @abstractmethod
    def current(self) -> torch.device:
        """The one of this kind that this thread uses."""

    @abstractmethod
    def select(self) -> torch.device:
        """Make this the current one. A thread that has not would open a context on the first card."""

    @abstractmethod
    def is_lost(self) -> bool:
        """After an error: whether every later op would fail too."""

    @abstractmethod
    def generator(self) -> torch.Generator: ...

    # Memory

    @abstractmethod
    def upload(self, tensor: Tensor) -> Tensor:
        """A CPU tensor's values here, without waiting for earlier work. It may be the tensor itself."""

    def constant(self, values: ArrayLike, dtype: torch.dtype | None = None) -> Tensor:
        """`upload` for a list or an array."""
        return self.upload(torch.as_tensor(values, dtype=dtype, device="cpu"))

    @abstractmethod
    def download(self, tensor: Tensor) -> tuple[Tensor, Event]:
        """Start a copy to the CPU, which may be read after the event."""

    @abstractmethod
    def check(self, values: Tensor, validate: Callable[[Any], None]) -> None:
        """Have `validate(values.tolist())` called, which may raise: now, or else by way of `begun_checks`."""

    @abstractmethod
    def watching_memory(self, report: Callable[[int], None]) -> contextlib.AbstractContextManager[None]:
        """At the end of the block, `report` gets the most by which allocated bytes rose in it."""

    @abstractmethod
    def keep_for_current_stream(self, tensor: Tensor) -> None:
        """Keep a tensor's memory from reuse until the current stream has run what it has been given."""

    # Streams

    @abstractmethod
    def current_stream(self) -> Stream: ...

    @abstractmethod
    def new_stream(self) -> Stream:
        """A stream for thin work, such as transfers, that is to run beside the bulk and ahead of it."""

    @abstractmethod
    def using(self, stream: Stream) -> contextlib.AbstractContextManager[object]: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    # Kernels

    @abstractmethod
    def replayed(self, kernel: Kernel, written: Sequence[int], launches: int) -> Kernel:
        """A kernel of so many launches, made cheap to call again. `written` are places among its arguments."""

    @abstractmethod
    def has_grouped_mm(self, a: Tensor, b: Tensor) -> bool:
        """Whether torch has one kernel for the grouped product of these, which reads the groups on the device."""

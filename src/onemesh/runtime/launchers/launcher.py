"""The interface between the pool and whatever starts its workers."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from onemesh.runtime.launchers.relay_link import RelayLink
from onemesh.runtime.protocol.channel import Channel


class Sockets(NamedTuple):
    """The way to a worker that the controller has started on its own host."""

    channel: Channel
    health: Channel


class Seat(NamedTuple):
    """The way to a worker that has joined."""

    relay: RelayLink
    slot: int


@dataclass(eq=False)
class NewWorker:
    """The way to a worker that has started, and its whereabouts. The pool gives it its id."""

    way: Sockets | Seat
    host: str
    rack: str | None = None
    # An address that the worker's peers are reached through the same interface as. None: it opens no port.
    towards: str | None = None
    ip: str | None = None
    quota: float = math.inf  # the cores that all workers of its host may use


class Launcher(Protocol):
    def start(self, count: int, running: int, for_gpus: bool) -> list[NewWorker]:
        """`count` workers more, beside `running` live ones. Raises ValueError if there cannot be so many."""

    def stop(self) -> None:
        """End every worker that was started, and give back what was reserved."""

    def disown(self) -> None:
        """In a forked copy of the controller: let go of the workers without ending them."""

"""What passes between the controller and the relays, and between relays.

A relay unpickles no command and no answer: they travel as the frames that it passes on.
"""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from onemesh.runtime.protocol.channel import Channel, Frames, embeddable, encode
from onemesh.runtime.protocol.commands import Hello, Reply

# The bytes of a fetched piece, or the frames of any other value.
Answer = bytes | bytearray | memoryview | Frames


class Parcel(NamedTuple):
    """A batch of commands on its way down."""

    number: int  # rises, so a relay that gets one twice can tell
    tree: int  # the tree that it travels through, or 0 if it is sent straight to each relay
    runs: list[tuple[int, Frames]]  # a mask, and the encoded commands that follow one another with that mask
    asked: list[tuple[int, int]]  # the mask and the request of each command that is answered
    settled: list[tuple[int, int]]  # the same, for requests whose answers are needed no longer
    wants_receipt: bool

    def split(self, masks: Mapping[Channel, int]) -> Iterator[tuple[Channel, Frames]]:
        """For each channel that leads to workers whom this concerns, their share of it, encoded."""
        encoded: dict[tuple[int, ...], Frames] = {}
        others = 0
        for mask, _ in (*self.asked, *self.settled):
            others |= mask
        for channel, below in masks.items():
            own = tuple(index for index, (mask, _) in enumerate(self.runs) if mask & below)
            if own or others & below or self.wants_receipt:
                if own not in encoded:
                    runs: list[Any] = [(self.runs[i][0], embeddable(self.runs[i][1])) for i in own]
                    encoded[own] = encode(self._replace(runs=runs))
                yield channel, encoded[own]


class Folded(NamedTuple):
    """Many workers' answers to one request, on their way up."""

    request: int
    done: int  # a mask of the workers that have answered, here or straight to the controller
    included: int  # a mask of those whose answers are here
    answers: dict[int, Answer]  # by worker, without those that are None


class RelayedChannel(Channel):
    """A worker's channel to its relay, which has no torch to unpickle an answer with."""

    def send(self, message: object) -> None:
        if type(message) is Reply and not isinstance(message.value, pickle.PickleBuffer | None):
            message = Reply(message.request, embeddable(encode(message.value)))
        super().send(message)


class Joined(NamedTuple):
    """From a relay: a worker waits to be admitted. Its slot is the relay's own number for it."""

    slot: int
    rack: str | None


class Admit(NamedTuple):
    slot: int
    worker: int
    start: Frames


class Dismiss(NamedTuple):
    """To a relay: a waiting worker is not wanted."""

    slot: int


class Greeted(NamedTuple):
    worker: int
    hello: Hello


class Left(NamedTuple):
    """From a relay: one of its workers is lost."""

    slot: int
    cause: str


class Probe(NamedTuple):
    """From a relay. The controller sends it back, which shows that it is not suspended."""


class Receipt(NamedTuple):
    """From a relay: it has all parcels up to this one."""

    number: int


class Place(NamedTuple):
    """To each relay: leave the last tree, and expect these children in the next."""

    tree: int
    children: dict[str, int]  # by a relay's key, the mask of its workers and of all below it
    towards: str | None  # see `launchers.launcher.NewWorker`


class Listening(NamedTuple):
    """From a relay that expects children. The controller passes it on to them."""

    tree: int
    address: tuple[str, int]


class Ready(NamedTuple):
    """From a relay: all of its children have connected."""

    tree: int


class Switch(NamedTuple):
    """To a relay, behind the last parcel that is sent straight to it: the next come from its parent."""

    tree: int


class Broken(NamedTuple):
    """From a relay: its connection to a parent or a child has ended."""

    tree: int

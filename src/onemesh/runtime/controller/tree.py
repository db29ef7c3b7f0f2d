"""The tree of relays, through which the controller reaches the workers of other hosts.

The controller has channels of its own to every relay, and uses them until a tree has formed. If a relay of the tree
is late or lost, it goes back to them, sends again what may not have arrived, and has a new tree formed meanwhile.
"""

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, TypeVar

from onemesh.runtime.launchers.launcher import NewWorker, Seat
from onemesh.runtime.launchers.relay_link import RelayLink
from onemesh.runtime.protocol import relaying
from onemesh.runtime.protocol.channel import Channel, decode, encode, size_of
from onemesh.runtime.protocol.commands import Ask, Command, Fetch, Lost, RunSpmd, Start, to_unmasked_batch
from onemesh.runtime.protocol.connection import beat_interval
from onemesh.runtime.protocol.relaying import Folded, Parcel

T = TypeVar("T")

FAN_OUT = 8  # the most children of the controller, and of a relay
_RECEIPT_BYTES = 8 << 20  # of parcels, between one round of receipts and the next
_MOST_LOGGED_BYTES = 64 << 20
_PARCEL_BYTES = 4096  # what each counts for, beside its commands
_ANSWERED = {Fetch, Ask, RunSpmd}


def parents_of(nodes: Sequence[T], fan_out: int, root: T | None = None) -> dict[T, T | None]:
    """A shallow tree in which each subtree is a run of neighbours. Parents come before their children."""
    count = len(nodes) if len(nodes) <= fan_out else min(fan_out, -(-len(nodes) // fan_out))
    parents: dict[T, T | None] = {}
    for index in range(count):
        head, *rest = nodes[len(nodes) * index // count : len(nodes) * (index + 1) // count]
        parents |= {head: root, **parents_of(rest, fan_out, head)}
    return parents


@dataclass(eq=False)
class _Node:
    relay: RelayLink
    towards: str | None
    workers: dict[int, int] = field(default_factory=dict)  # by slot
    mask: int = 0
    receipt: int = 0
    parent: "_Node | None" = None
    children: list["_Node"] = field(default_factory=list)


class Tree:
    def __init__(
        self,
        timeout: float,
        on_answers: Callable[[int, int, Mapping[int, object]], None],
        on_message: Callable[[int, object], None],
        on_loss: Callable[[int, str], None],
    ) -> None:
        self._timeout, self._on_answers, self._on_message, self._on_loss = (
            timeout,
            on_answers,
            on_message,
            on_loss,
        )
        self._lock = threading.RLock()
        self._log_shrunk = threading.Condition(self._lock)
        self.nodes: dict[RelayLink, _Node] = {}
        self.formed = False  # whether parcels go through the tree
        self._tree = 0
        self._unready: set[_Node] = set()
        self._targets: dict[Channel, int] = {}  # where parcels are written, with the mask that each leads to
        self._behind: dict[Channel, int] = {}  # the same, for the channels that the log has filled
        self._numbers = itertools.count(1)
        self._settled: deque[tuple[int, int]] = deque()
        self._log: deque[tuple[Parcel, int]] = deque()  # those that a relay may still lack, with their sizes
        self._logged_bytes = self._unconfirmed_bytes = 0

    @property
    def width(self) -> int:
        """How many relays the controller writes to."""
        return len(self._targets)

    def add(self, workers: Mapping[int, tuple[NewWorker, Start]]) -> None:
        """Admit workers, by id. Relays that get neighbouring ids become neighbours in the tree."""
        with self._lock:
            self._dissolve()
            for worker, (new, start) in workers.items():
                assert isinstance(new.way, Seat)
                relay, slot = new.way
                node = self.nodes.setdefault(relay, _Node(relay, new.towards))
                node.workers[slot] = worker
                node.mask |= 1 << worker
                relay.on_message = functools.partial(self._heard, node)
                relay.on_trouble = functools.partial(self._check, node)
                relay.connection.channel.post(encode(relaying.Admit(slot, worker, encode(start))))
            self._arrange()
        for node in list(self.nodes.values()):
            self._check(node)  # for what has happened to them while they waited

    def send(self, batch: Sequence[Command]) -> None:
        """For the stream's sender alone. It waits only if a relay that the batch must pass is far behind."""
        groups = itertools.groupby(batch, attrgetter("mask"))
        runs = [(mask, encode(to_unmasked_batch(list(run)))) for mask, run in groups]
        asking: list[Any] = [command for command in batch if type(command) in _ANSWERED]
        asked = [(command.mask, command.request) for command in asking if command.request is not None]
        settled = [self._settled.popleft() for _ in range(len(self._settled))]
        size = _PARCEL_BYTES + sum(size_of(frames) for _, frames in runs)
        for channel, below in (*self._targets.items(), *self._behind.items()):
            if channel.is_full and (own := sum(size_of(frames) for mask, frames in runs if mask & below)):
                channel.wait_for_room(own)
        with self._lock:
            self._log_shrunk.wait_for(lambda: self._logged_bytes < _MOST_LOGGED_BYTES)
            parcel = Parcel(
                next(self._numbers), self._tree if self.formed else 0, runs, asked, settled, False
            )
            if self.formed:
                self._log.append((parcel, size))
                self._logged_bytes += size
                self._unconfirmed_bytes += size
                if self._unconfirmed_bytes > _RECEIPT_BYTES:
                    parcel, self._unconfirmed_bytes = parcel._replace(wants_receipt=True), 0
            for channel, frames in parcel.split(self._targets):
                channel.post(frames)

    def settle(self, request: int, mask: int) -> None:
        """With the next parcel, let the relays drop their copies of a request's answers."""
        if self.nodes:
            self._settled.append((mask, request))

    def tell_of_loss(self, worker: int) -> None:
        for relay in list(self.nodes):
            relay.connection.tell(Lost(worker))

    def close(self) -> None:
        with self._lock:
            self.nodes = {}
            self._dissolve()

    def _heard(self, node: _Node, message: object) -> None:
        match message:
            case Folded(request, _, included, answers):
                values: dict[int, object] = dict(answers)
                for worker, frames in [(w, answer) for w, answer in answers.items() if type(answer) is list]:
                    try:
                        values[worker] = decode(frames)
                    except Exception as error:
                        self._on_loss(worker, f"its reply could not be read ({error!r})")
                self._on_answers(request, included, values)
            case relaying.Greeted():
                self._on_message(*message)
            case relaying.Receipt(number):
                self._confirm(node, number)
            case relaying.Listening() | relaying.Ready() | relaying.Broken():
                with self._lock:
                    if message.tree == self._tree:
                        self._follow(node, message)
            case _:
                self._on_message(-1, message)

    def _follow(self, node: _Node, news: relaying.Listening | relaying.Ready | relaying.Broken) -> None:
        if isinstance(news, relaying.Listening):
            for child in node.children:
                child.relay.connection.tell(news)
        elif isinstance(news, relaying.Broken):
            self._arrange()
        elif node in self._unready:
            self._unready.remove(node)
            if not self._unready:
                self._switch()

    def _check(self, node: _Node) -> None:
        relay = node.relay
        with self._lock:
            gone = relay.lost and self.nodes.pop(relay, None) is not None
            if gone or (node.children and relay.connection.late and relay in self.nodes):
                self._arrange()
            lost = {slot: cause for slot in node.workers if (cause := relay.cause_of_loss(slot))}
            causes = {node.workers.pop(slot): cause for slot, cause in lost.items()}
        for worker, cause in causes.items():
            self._on_loss(worker, cause)

    def _confirm(self, node: _Node, number: int) -> None:
        with self._lock:
            node.receipt = max(node.receipt, number)
            least = min((other.receipt for other in self.nodes.values() if other.parent), default=0)
            while self._log and self._log[0][0].number <= least:
                self._logged_bytes -= self._log.popleft()[1]
                self._log_shrunk.notify_all()

    def _dissolve(self) -> None:
        """Write straight to each relay from now on, beginning with the log for those that have a parent."""
        below = {node.relay.connection.channel: node.mask for node in self.nodes.values() if node.parent}
        for parcel, _ in self._log:
            for channel, frames in parcel._replace(tree=0).split(below):
                channel.post(frames)
        self._log.clear()
        self._targets = {node.relay.connection.channel: node.mask for node in self.nodes.values()}
        self._behind = {channel: mask for channel, mask in self._targets.items() if channel.is_full}
        self.formed, self._logged_bytes, self._unconfirmed_bytes = False, 0, 0
        self._log_shrunk.notify_all()

    def _arrange(self) -> None:
        """Have the relays form a new tree, without those that are late."""
        self._dissolve()
        self._tree += 1
        nodes = list(self.nodes.values())
        parents = parents_of([node for node in nodes if not node.relay.connection.late], FAN_OUT)
        for node in nodes:
            node.parent, node.children = parents.get(node), []
        for node in nodes:
            if node.parent:
                node.parent.children.append(node)
        self._unready = {node for node in nodes if node.children}
        for node in nodes:
            children = {child.relay.key: _mask_below(child) for child in node.children}
            node.relay.connection.tell(relaying.Place(self._tree, children, node.towards))
            # Only a parent can hold other hosts up, so only a parent's silence must be noticed early.
            node.relay.connection.pace(
                beat_interval(self._timeout) if children else min(self._timeout / 8, 60)
            )

    def _switch(self) -> None:
        self.formed, nodes = True, self.nodes.values()
        self._targets = {
            node.relay.connection.channel: _mask_below(node) for node in nodes if not node.parent
        }
        for node in nodes:
            if node.parent:
                node.relay.connection.channel.post(encode(relaying.Switch(self._tree)))


def _mask_below(node: _Node) -> int:
    return node.mask | sum(map(_mask_below, node.children))

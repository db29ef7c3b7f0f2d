"""Queues the controller's commands, within a bound, and sends them to the workers in batches from a thread.

But for a lone fetch, the user's thread only appends to a deque, so neither Ctrl-C nor a finaliser can cut a
message in half. The sender also reorders a pipeline's micro-batches, and makes one command of a compiled call's.
"""

import contextlib
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter

from onemesh.runtime.controller.interleaving import ByDepth, Interleaver, Parts
from onemesh.runtime.controller.replaying import Replayer
from onemesh.runtime.controller.tree import Tree
from onemesh.runtime.protocol.channel import Channel, encode, size_of
from onemesh.runtime.protocol.commands import Ask, Command, Fetch, Forget, Free, RunSpmd, to_batch

_MOST_COMMANDS = 4096
_MOST_BYTES = 32 << 20
# The first batch after a pause leaves early, since workers are idle; later ones gather for longer.
_FIRST_LINGER, _LINGER = 2e-4, 2e-3
# Each relay that is written to costs a batch an encryption and a TCP send, so with many the batches are larger.
_LINGER_PER_RELAY, _MOST_LINGER = 1e-3, 16e-3


class _Boundary(Command):
    """Comes before each micro-batch, and after the last. Its mask is 0, since it is for the sender alone."""

    last: bool


class _DepthMark(Command):
    """Comes before and after the commands of a list of experts. It too is for the sender alone."""

    begins: bool


class _CallMark(Command):
    """Comes before and after a compiled call. It too is for the sender alone."""

    begins: bool


def _masks(batch: Sequence[Command]) -> set[int]:
    """Hashing a mask takes time in proportion to the workers, and most are the very same as the one before."""
    return {mask for mask, _ in itertools.groupby(batch, attrgetter("mask"))}


class Stream:
    def __init__(
        self, channels: Mapping[int, Channel], plans: Mapping[int, Parts], tree: Tree | None = None
    ) -> None:
        """`channels` lead to the workers that have no relay, and `tree` to the others."""
        self._channels, self._plans, self._tree = channels, plans, tree
        self._interleaver: Interleaver | None = None  # the sender's
        self._on_drain: dict[int, Callable[[Command], None]] = {}  # by the threads that run micro-batches
        self._replayer = Replayer()  # the sender's
        self._in_call: set[int] = set()  # the threads that are in a compiled call
        self.sent = 0  # how many commands, frees aside
        self._commands: deque[Command] = deque()
        # For the sender. False: gather a batch. True: send now. A function: send now, and then call it.
        self._wakeups: queue.SimpleQueue[Callable[[], None] | bool] = queue.SimpleQueue()
        self._asleep, self._sending = True, False
        self._bytes = 0
        self._closed = False
        # Never blocks and never wakes the sender, so it is safe in a finaliser.
        self.append: Callable[[Command], None] = self._commands.append
        threading.Thread(target=self._serve, name="onemesh-stream", daemon=True).start()

    def emit(self, command: Command) -> None:
        self._commands.append(command)
        if self._asleep or len(self._commands) > _MOST_COMMANDS:
            self._queued()

    def _queued(self) -> None:
        if self._asleep:
            self._wakeups.put(False)
        elif len(self._commands) > _MOST_COMMANDS:
            self.drain()

    def extend(self, commands: Sequence[Command]) -> None:
        """Queue commands that must not be parted, as when each worker gets its own share of one task."""
        on_drain = self._on_drain and self._on_drain.get(threading.get_ident())
        if on_drain and commands and isinstance(commands[0], Fetch | RunSpmd | Ask):
            on_drain(commands[0])
        if not (len(commands) == 1 and type(commands[0]) is Fetch and self._sent_at_once(commands[0])):
            self._commands.extend(commands)
            self._queued()

    def _sent_at_once(self, fetch: Command) -> bool:
        """With nothing ahead of it, a fetch need not wake the sender. Half sent, it would change nothing."""
        if (
            self._commands
            or self._sending
            or self._interleaver
            or self._replayer.in_call
            or not self._channels
        ):
            return False
        (message,), unsent = encode(to_batch([fetch])), 0
        for worker, channel in list(self._channels.items()):
            if fetch.mask >> worker & 1 and not channel.offer(message):
                unsent |= 1 << worker
        fetch.mask = unsent
        self.sent += not unsent
        return not unsent

    @contextlib.contextmanager
    def interleaved(self, on_drain: Callable[[Command], None]) -> Iterator[Callable[[], None]]:
        """Commands given inside are those of micro-batches. It gives a function to call between two of them.

        `on_drain` is told of each command of this thread's that cannot wait for its turn.
        """
        thread = threading.get_ident()
        try:
            self._on_drain[thread] = on_drain
            self._mark(last=False)
            yield lambda: self._mark(last=False)
        finally:
            self._mark(last=True)
            self._on_drain.pop(thread, None)

    def _mark(self, last: bool) -> None:
        self.append(_Boundary(0, last))
        self.flush()

    def order_by_depth(self, begins: bool) -> None:
        """See `ByDepth`. Micro-batches keep their own order."""
        if not self._on_drain:
            self.append(_DepthMark(0, begins))
            self.flush()

    def hold(self) -> None:
        """Until `release`, commands are a compiled call's. Within a micro-batch they must stay apart."""
        if (thread := threading.get_ident()) not in self._on_drain:
            self._in_call.add(thread)
            self.append(_CallMark(0, True))

    def release(self) -> None:
        if (thread := threading.get_ident()) in self._in_call:
            self.append(_CallMark(0, False))
            self._in_call.discard(thread)
        self.flush()

    def hurry(self) -> None:
        """`flush`, unless the commands would only be held."""
        if not self._in_call:
            self.flush()

    def carried(self, size: int) -> None:
        """Count tensor bytes that have just been queued, and wait if there are many."""
        self._bytes += size
        if self._bytes > _MOST_BYTES:
            self.drain()

    def flush(self) -> None:
        if self._commands:
            self._wakeups.put(True)

    def drain(self) -> None:
        """Wait until all that is queued has been sent, or waits in a channel's bounded backlog."""
        sent = threading.Lock()  # Ctrl-C could leave an Event locked, and the sender stuck in `set`.
        sent.acquire()
        self._wakeups.put(sent.release)
        while not sent.acquire(timeout=0.5) and not self._closed:
            pass
        self._bytes = 0

    def close(self) -> None:
        self._closed = True
        self.append = lambda command: None
        self._wakeups.put(True)

    def _serve(self) -> None:
        linger: float | None = None
        while not self._closed:
            try:
                wakeup = self._wakeups.get(timeout=linger)
            except queue.Empty:
                wakeup = True
            if wakeup is False:
                self._asleep, linger = False, _FIRST_LINGER
                continue
            self._sending = True
            linger = self._linger() if self._send() else None
            self._sending = False
            if callable(wakeup):
                wakeup()
            self._asleep = linger is None
            if self._asleep and self._commands:
                linger = _FIRST_LINGER
        self._commands.clear()

    def _linger(self) -> float:
        return (
            min(max(_LINGER, _LINGER_PER_RELAY * self._tree.width), _MOST_LINGER) if self._tree else _LINGER
        )

    def _send(self) -> bool:
        batch = list(itertools.starmap(self._commands.popleft, itertools.repeat((), len(self._commands))))
        busy, masks = bool(batch), _masks(batch)
        if self._interleaver or self._replayer.in_call or 0 in masks:
            batch = self._rewritten(batch)
            masks = _masks(batch)
        kinds = list(map(type, batch))
        self.sent += len(kinds) - kinds.count(Free) - kinds.count(Forget)
        if batch and self._tree and self._tree.nodes:
            self._tree.send(batch)
        encoded = {}
        for worker, channel in list(self._channels.items()):
            mine = frozenset(mask for mask in masks if mask >> worker & 1)
            if not mine:
                continue
            if mine not in encoded:
                own = batch if mine == masks else [command for command in batch if command.mask in mine]
                encoded[mine] = encode(to_batch(own))
            channel.wait_for_room(size_of(encoded[mine]))
            channel.post(encoded[mine])
        return busy

    def _rewritten(self, commands: list[Command]) -> list[Command]:
        """What can be sent now, of these and of the commands that have been held."""
        replayer = self._replayer
        for command in commands:
            if not command.mask and type(self._interleaver) is ByDepth:
                self._end_interleaving()
            if type(command) is _CallMark:
                replayer.mark(command.begins)
            elif type(command) is _DepthMark:
                if command.begins and self._interleaver is None:
                    self._interleaver = ByDepth(self._plans)
            elif type(command) is not _Boundary:
                (self._interleaver or replayer).add(command)
            elif self._interleaver is None:
                self._interleaver = None if command.last else Interleaver(self._plans)
            elif command.last:
                self._end_interleaving()
            else:
                self._interleaver.next_micro_batch()
        if self._interleaver:
            replayer.extend(self._interleaver.take())
        return replayer.take()

    def _end_interleaving(self) -> None:
        assert self._interleaver is not None
        self._interleaver.finish()
        self._replayer.extend(self._interleaver.take())
        self._interleaver = None

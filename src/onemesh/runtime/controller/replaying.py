"""Holds the commands of a compiled call, and sends them as one `Replay`. It needs no process.

Workers keep the patterns of each sequence, so one that comes again is sent as its handles and numbers alone.
The controller still gives every command, which is why a replay cannot go stale.
"""

import functools
import operator
from collections import OrderedDict
from collections.abc import Iterable

from onemesh.runtime.protocol.commands import Command, Define, Forget, Free, Replay, Upload
from onemesh.runtime.protocol.replays import REPLAYABLE, Pattern, parted

# Workers stand idle while commands are held, and the controller gives this many in about 10 ms.
_MOST_HELD = 512
# All workers of a replay get all its data, so a larger upload goes ahead by itself.
_MOST_UPLOAD_BYTES = 1 << 16
_MOST_SEQUENCES = 64


class Replayer:
    def __init__(self) -> None:
        self.in_call = False
        self._holding = False
        self._ready: list[Command] = []
        self._held: list[Command] = []
        self._forgets: list[Command] = []
        self._work = 0  # held commands, frees aside
        self._known: OrderedDict[tuple[Pattern, ...], int] = OrderedDict()  # the least recently used first

    def mark(self, in_call: bool) -> None:
        """A compiled call begins or ends."""
        self._release(replay=True)
        self.in_call = self._holding = in_call

    def add(self, command: Command) -> None:
        kind = type(command)
        if kind is Free and self._work:
            self._held.append(command)
        elif kind is Forget and self._work:
            self._forgets.append(command)
        elif kind is Define:
            # The call has met something new. Planning is slow, so the workers had better get on meanwhile.
            self._release(replay=False)
            self._ready.append(command)
            self._holding = False
        elif kind not in REPLAYABLE:  # such as a fetch
            self._release(replay=True)
            self._ready.append(command)
        elif not self._holding or kind is Free or _is_large_upload(command):
            self._ready.append(command)
        else:
            self._held.append(command)
            self._work += 1
            if self._work >= _MOST_HELD:
                self._release(replay=True)

    def extend(self, commands: Iterable[Command]) -> None:
        for command in commands:
            self.add(command)

    def take(self) -> list[Command]:
        """The commands that have become ready since the last call."""
        commands, self._ready = self._ready, []
        return commands

    def _release(self, replay: bool) -> None:
        if self._work:
            self._ready += [self._replay()] if replay and self._work > 1 else self._held
            self._ready += self._forgets
            self._held, self._forgets, self._work = [], [], 0

    def _replay(self) -> Replay:
        patterns, handles, arguments = parted(self._held)
        known = self._known
        number = known.pop(patterns, None)
        is_new = number is None
        if number is None:
            number = len(known) if len(known) < _MOST_SEQUENCES else known.popitem(last=False)[1]
        known[patterns] = number
        mask = functools.reduce(operator.or_, {pattern.mask for pattern in patterns})
        return Replay(mask, number, patterns if is_new else None, handles, arguments)


def _is_large_upload(command: Command) -> bool:
    return isinstance(command, Upload) and command.packed.data.size > _MOST_UPLOAD_BYTES

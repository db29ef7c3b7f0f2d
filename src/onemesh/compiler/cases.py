"""Decides which cases of a graph are recorded, kept and fused. A case is the shapes, layouts and modes of a call."""

from collections import OrderedDict
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# A graph keeps as many recordings as hold this many lines in all, within bounds.
_KEPT_LINES, _LEAST_KEPT, _MOST_KEPT = 4096, 32, 1024
# Recording costs a few runs op by op, so a case must have come this often. More is asked if another must go for it.
_CALLS, _CALLS_WHEN_FULL = 2, 4
# Fusing takes seconds, so particular sizes must have come this often, and in this share of all calls.
_FUSING_CALLS, _FUSING_SHARE = 32, 0.1


def room_for(lines: int) -> int:
    return min(max(_KEPT_LINES // lines, _LEAST_KEPT), _MOST_KEPT)


class Kept(NamedTuple, Generic[T]):
    recording: T
    fused: bool


class Cases(Generic[T]):
    """`symbolic` says whether the graph's sizes are known to change. What was used longest ago goes first."""

    def __init__(self, lines: int, symbolic: bool) -> None:
        self._room = room_for(lines)
        self._symbolic, self._calls = symbolic, 0
        self._kept: OrderedDict[object, Kept[T]] = OrderedDict()
        self._counts: OrderedDict[int, int] = OrderedDict()  # by a case's hash

    def find(self, key: object) -> Kept[T] | None:
        if (kept := self._kept.get(key)) is not None:
            self._calls += kept.fused
            if len(self._kept) > 1:
                self._kept.move_to_end(key)
        return kept

    def count(self, key: object) -> int:
        """Notes a call whose case has no fused recording. Says how many of those it has had of late."""
        self._calls += 1
        name = hash(key)
        seen = self._counts[name] = self._counts.pop(name, 0) + 1
        if len(self._counts) > self._room:
            self._counts.popitem(last=False)
        return seen

    def deserves_recording(self, seen: int) -> bool:
        if len(self._kept) >= self._room:
            return seen >= _CALLS_WHEN_FULL
        # The first case comes straight from a trace, which has taken far longer.
        return seen >= _CALLS or not self._symbolic or self._calls == 1

    def deserves_fusing(self, seen: int) -> bool:
        return seen >= _FUSING_CALLS and seen >= _FUSING_SHARE * self._calls

    def add(self, key: object, recording: T, fused: bool) -> T:
        self._kept[key] = Kept(recording, fused)
        if len(self._kept) > self._room:
            old, _ = self._kept.popitem(last=False)
            self._counts.pop(hash(old), None)
        return recording

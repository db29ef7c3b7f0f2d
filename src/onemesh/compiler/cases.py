"""Decides which cases of a graph are recorded, kept and fused. A case is the shapes, layouts and modes of a call."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

# A graph keeps as many recordings as hold this many lines in all, within bounds.
_KEPT_LINES, _LEAST_KEPT, _MOST_KEPT = 8192, 32, 1024
# Recording costs a few runs op by op, so a case must have come this often. More is asked if another must go for it.
_SIGHTS, _SIGHTS_WHEN_FULL = 2, 4
# Fusing takes seconds, so particular sizes must have come this often, and in this share of all calls.
_FUSING_CALLS, _FUSING_SHARE = 32, 0.1


@dataclass(slots=True)
class Kept(Generic[T]):
    recording: T
    fused: bool
    runs: int = 0


class Cases(Generic[T]):
    """`copies` says how often the lines run in one call, and `symbolic` whether their sizes are known to change."""

    def __init__(self, lines: int, copies: int, symbolic: bool) -> None:
        self._room = min(max(_KEPT_LINES // lines, _LEAST_KEPT), _MOST_KEPT)
        self._copies, self._symbolic, self._runs = copies, symbolic, 0
        self._kept: OrderedDict[Hashable, Kept[T]] = OrderedDict()
        self._sights: OrderedDict[Hashable, int] = OrderedDict()

    def find(self, key: Hashable) -> Kept[T] | None:
        if (kept := self._kept.get(key)) is not None:
            if len(self._kept) > 1:
                self._kept.move_to_end(key)
            kept.runs += 1
            self._runs += 1
        return kept

    def deserves_recording(self, key: Hashable) -> bool:
        """Counts a sight of a case that has no recording."""
        self._runs += 1
        full = len(self._kept) >= self._room
        sights = self._sights.pop(key, 0) + self._copies
        if sights >= (_SIGHTS_WHEN_FULL if full else _SIGHTS if self._symbolic and self._kept else 1):
            return True
        self._sights[key] = sights
        if len(self._sights) > self._room:
            self._sights.popitem(last=False)
        return False

    def deserves_fusing(self, kept: Kept[T]) -> bool:
        return kept.runs >= _FUSING_CALLS * self._copies and kept.runs >= _FUSING_SHARE * self._runs

    def add(self, key: Hashable, recording: T, fused: bool) -> Kept[T]:
        kept = self._kept[key] = Kept(recording, fused)
        if len(self._kept) > self._room:
            self._kept.popitem(last=False)
        return kept

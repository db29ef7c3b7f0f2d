"""The three patterns of traffic that every algorithm is made of, held as arrays over all ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Message = tuple[int, bool, int, int, int]  # round, is it sent, peer, first cell, one past the last cell


@dataclass(frozen=True, eq=False)
class Edges:
    """One round in which `source[i]` sends the cells `first[i]` to `last[i]` to `target[i]`."""

    source: Ints
    target: Ints
    first: Ints
    last: Ints
    rounds = 1

    def messages(self, rank: int) -> Iterator[Message]:
        for sending, mine, peers in ((True, self.source, self.target), (False, self.target, self.source)):
            for edge in np.flatnonzero(mine == rank):
                yield 0, sending, int(peers[edge]), int(self.first[edge]), int(self.last[edge])


def edges(source: Ints | int, target: Ints | int, first: Ints | int, last: Ints | int) -> Edges:
    """Edges from arrays or numbers, without those that carry nothing or stay on one rank."""
    columns = np.broadcast_arrays(*map(np.atleast_1d, (source, target, first, last)))
    real = (columns[0] != columns[1]) & (columns[2] < columns[3])
    return Edges(*(column[real] for column in columns))


@dataclass(frozen=True, eq=False)
class Rings:
    """Each row of `members` passes cells to the right until member i has `bounds[i]` to `bounds[i + 1]`."""

    members: Ints
    bounds: Ints

    @property
    def rounds(self) -> int:
        return self.members.shape[1] - 1

    def messages(self, rank: int) -> Iterator[Message]:
        for row, place in np.argwhere(self.members == rank).tolist():
            ring, bounds = self.members[row].tolist(), self.bounds[row].tolist()
            for when in range(self.rounds):
                sent, received = (place - 1 - when) % len(ring), (place - 2 - when) % len(ring)
                yield when, True, ring[(place + 1) % len(ring)], bounds[sent], bounds[sent + 1]
                yield when, False, ring[place - 1], bounds[received], bounds[received + 1]


@dataclass(frozen=True, eq=False)
class AllPairs:
    """One round in which each row of `members` sends `bounds[i]` to `bounds[i + 1]` straight to member i."""

    members: Ints
    bounds: Ints
    rounds = 1

    def messages(self, rank: int) -> Iterator[Message]:
        for row, place in np.argwhere(self.members == rank).tolist():
            group, bounds = self.members[row].tolist(), self.bounds[row].tolist()
            # Each member starts with another peer, so that they do not all queue at the first.
            for shift in range(1, len(group)):
                other = (place + shift) % len(group)
                yield 0, True, group[other], bounds[other], bounds[other + 1]
                yield 0, False, group[place - shift], bounds[place], bounds[place + 1]


Pattern = Edges | Rings | AllPairs


@dataclass(frozen=True)
class Stage:
    """A pattern that starts in a given round. Played `backwards`, every message goes the other way."""

    pattern: Pattern
    start: int = 0
    reduce: bool = True
    channel: int = 0
    backwards: bool = False

    @property
    def end(self) -> int:
        return self.start + self.pattern.rounds

    def messages(self, rank: int) -> Iterator[Message]:
        for when, sending, peer, first, last in self.pattern.messages(rank):
            if first < last:
                when = self.end - 1 - when if self.backwards else self.start + when
                yield when, sending != self.backwards, peer, first, last


def end_of(stages: list[Stage]) -> int:
    return max((stage.end for stage in stages), default=0)


def mirrored(stages: list[Stage], start: int = 0) -> list[Stage]:
    """The same traffic backwards in time, as copies: a reduce-scatter becomes an all-gather."""
    end = start + end_of(stages)
    return [
        replace(stage, start=end - stage.end, reduce=False, backwards=not stage.backwards)
        for stage in reversed(stages)
    ]

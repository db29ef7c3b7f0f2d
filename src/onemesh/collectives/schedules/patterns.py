"""The three patterns of traffic that every algorithm is made of, held as arrays over all ranks."""

from collections.abc import Iterator
from dataclasses import dataclass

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
    """Edges from arrays or numbers, without those that stay on one rank."""
    columns = np.broadcast_arrays(*map(np.atleast_1d, (source, target, first, last)))
    return Edges(*(column[columns[0] != columns[1]] for column in columns))


@dataclass(frozen=True, eq=False)
class Rings:
    """Each row of `members` passes cells to the right, until each member has its own `first` to `last`."""

    members: Ints
    first: Ints
    last: Ints

    @property
    def rounds(self) -> int:
        return self.members.shape[1] - 1

    def messages(self, rank: int) -> Iterator[Message]:
        for row, place in np.argwhere(self.members == rank).tolist():
            ring, first, last = self.members[row].tolist(), self.first[row].tolist(), self.last[row].tolist()
            for when in range(self.rounds):
                sent, received = place - 1 - when, place - 2 - when
                yield when, True, ring[(place + 1) % len(ring)], first[sent], last[sent]
                yield when, False, ring[place - 1], first[received], last[received]


@dataclass(frozen=True, eq=False)
class AllPairs:
    """One round in which each row of `members` sends each member its own `first` to `last`."""

    members: Ints
    first: Ints
    last: Ints
    rounds = 1

    def messages(self, rank: int) -> Iterator[Message]:
        for row, place in np.argwhere(self.members == rank).tolist():
            group, first, last = self.members[row].tolist(), self.first[row].tolist(), self.last[row].tolist()
            # Each member starts with another peer, so that they do not all queue at the first.
            for shift in range(1, len(group)):
                other = (place + shift) % len(group)
                yield 0, True, group[other], first[other], last[other]
                yield 0, False, group[place - shift], first[place], last[place]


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
        Stage(_turned(stage.pattern), end - stage.end, False, stage.channel, not stage.backwards)
        for stage in reversed(stages)
    ]


def _turned(pattern: Pattern) -> Pattern:
    """A ring is listed the other way round, so that played backwards it keeps its direction and its links."""
    if not isinstance(pattern, Rings):
        return pattern
    return Rings(pattern.members[:, ::-1], pattern.first[:, ::-1], pattern.last[:, ::-1])

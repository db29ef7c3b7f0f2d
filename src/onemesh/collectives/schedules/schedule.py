"""A collective as data: which chunks each rank sends and receives in each step.

The executor, the verifier, the simulator and the report read `Schedule.steps`. The cost model reads the
patterns that the steps are made from, because 10,000 hosts have too many steps to list.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onemesh.collectives.schedules.patterns import Stage

# The buffer of these is one block for each rank, in rank order. That of the others is a single block.
BLOCKED = frozenset({"reduce_scatter", "all_gather", "gather", "scatter", "all_to_all"})


class Transfer(NamedTuple):
    """Chunks `start` to `stop` go to, or come from, `peer`. A receiver reduces them in, or copies them."""

    peer: int
    start: int
    stop: int
    reduce: bool


class Step(NamedTuple):
    """Transfers that start together. All end before the rank's next step starts.

    Messages between two ranks match in order. Receives are applied in the order listed, which fixes the
    rounding. No chunk is both sent and received in a step, so a copy may go straight into the buffer.
    """

    sends: tuple[Transfer, ...]
    receives: tuple[Transfer, ...]


@dataclass(frozen=True, eq=False)
class Schedule:
    """One algorithm for one group of ranks, for any number of elements.

    Each rank has a flat buffer of the collective's full size, and may overwrite all of it. all_to_all
    alone has two: sends read the input, receives write the output, and a rank copies its own block itself.

    The data is cut into `channels` parts that travel side by side, each by its own stages. Each of those
    is cut into `segments` that follow each other one round apart, and each segment into `cells`.
    """

    collective: str
    algorithm: str
    size: int
    stages: tuple[Stage, ...]
    cells: int
    channels: int = 1
    segments: int = 1
    root: int = 0
    owners: tuple[int, ...] | None = None  # for a blocked collective, the rank whose block each cell is

    @property
    def chunks(self) -> int:
        return self.cells * self.channels * self.segments

    def offsets(self, counts: int | Sequence[int]) -> list[int]:
        """The first element of each chunk, then the buffer's length. Chunks may be empty.

        `counts` is the buffer's length or, for a blocked collective, the length of each rank's block.
        """
        if isinstance(counts, int):
            return [counts * chunk // self.chunks for chunk in range(self.chunks + 1)]
        parts = self.chunks // len(counts)
        offsets = [0]
        for count in counts:
            base = offsets[-1]
            offsets += [base + count * part // parts for part in range(1, parts + 1)]
        return offsets

    def steps(self, rank: int) -> tuple[Step, ...]:
        """What `rank` does, in order. Costs time in proportion to the group's size: keep the result."""
        return tuple(self.rounds(rank).values())

    def rounds(self, rank: int) -> dict[int, Step]:
        """The steps of `rank` by round. A send and its receive are in the same round."""
        rounds: dict[int, tuple[list[Transfer], list[Transfer]]] = defaultdict(lambda: ([], []))
        for stage in self.stages:
            for when, sending, peer, first, last in stage.messages(rank):
                if self.collective == "all_to_all":
                    first, last = peer, peer + 1
                for segment in range(self.segments):
                    rounds[when + segment][0 if sending else 1].extend(
                        Transfer(peer, start, stop, stage.reduce)
                        for start, stop in self._chunks(stage.channel * self.segments + segment, first, last)
                    )
        return {when: Step(tuple(both[0]), tuple(both[1])) for when, both in sorted(rounds.items())}

    def _chunks(self, part: int, first: int, last: int) -> Iterator[tuple[int, int]]:
        if self.owners is None:
            yield part * self.cells + first, part * self.cells + last
            return
        parts = self.channels * self.segments
        chunks = sorted(owner * parts + part for owner in self.owners[first:last])
        start = chunks[0]
        for chunk, following in zip(chunks, [*chunks[1:], None]):
            if following != chunk + 1:
                yield start, chunk + 1
                start = following or 0

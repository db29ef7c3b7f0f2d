"""What one worker holds, computes and moves in a dry run, as tables. A step of other sizes has the same rows."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from onemesh.planner.dry_run import Segment

Table = NDArray[np.void]


def _columns(indices: str, flags: str, amounts: str) -> np.dtype[np.void]:
    kinds = ((indices, np.int64), (flags, np.bool_), (amounts, np.float64))
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()])


# In every table, `part` is the part of the model that a row belongs to, and `shard` says that its bytes are one
# replica's share of a parameter's. `born` and `freed` are instants: numbers of the changes in memory.
# A `passing` buffer is gone a layer later, so there are no more of them when there are more layers.
BUFFER = _columns("born freed part use", "shard passing", "bytes")
# `keys` is the length of the sequence that attention looks at.
KERNEL = _columns("segment part launches", "shard half", "products attention keys bytes")
# `start` and `wait` are the numbers of kernels that have run by then. `total` sums `bytes` over all workers.
MOVE = _columns("segment part start wait kind launches", "shard", "bytes total")
# A segment's first use of a buffer that the `source` segment has made, which a pipeline may have to send.
# It is `common` if all `tp` workers have the same piece of it.
HANDOVER = _columns("segment source buffer", "common", "bytes total")

USES = ("weights", "gradients", "optimizer", "activations")
WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS = range(len(USES))
_TABLES = ("buffers", "kernels", "moves", "handovers")


@dataclass(frozen=True)
class Trace:
    microbatch: int
    replicas: int
    segments: list[Segment]
    instants: NDArray[np.int64]  # the segment of each
    buffers: Table
    kernels: Table
    moves: Table
    handovers: Table
    kinds: list[tuple[str, tuple[int, ...]]]  # of moves: a collective, and its axes in a stage
    commands: NDArray[np.int64]  # in each segment
    scales: bool  # whether only parameters and sums pass between replicas, so that it holds for any number of them
    notes: list[str]

    def is_like(self, other: "Trace") -> bool:
        """Whether the two differ in amounts alone."""
        tables = [(getattr(self, name), getattr(other, name)) for name in _TABLES]
        return (self.segments, self.kinds) == (other.segments, other.kinds) and all(
            np.array_equal(mine[name], theirs[name])
            for mine, theirs in tables
            for name in mine.dtype.names
            if mine.dtype[name] != np.float64
        )

    def extrapolated(self, other: "Trace", microbatch: int) -> "Trace":
        """Every amount is linear in the rows, so two like traces give all the others."""
        along = (microbatch - self.microbatch) / (other.microbatch - self.microbatch)
        tables = {name: getattr(self, name).copy() for name in _TABLES}
        for name, table in tables.items():
            for column in table.dtype.names:
                if table.dtype[column] == np.float64:
                    table[column] += along * (getattr(other, name)[column] - table[column])
        return replace(self, microbatch=microbatch, **tables)

"""The shape of a mesh that is being considered, and the micro-batches that go with it."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from onemesh.errors import InputError

# From the slowest links to the fastest.
KINDS = ("pp", "ep", "dp", "fsdp", "cp", "tp")
EP, REPLICAS, CP, TP = range(4)  # the axes of a stage's mesh


class MeshShape(NamedTuple):
    """`dp` beside `fsdp` acts as one `fsdp` dimension, so the replicas are one number."""

    pp: int
    ep: int
    replicas: int
    cp: int
    tp: int
    sharded: bool  # whether the replicas are `fsdp`

    @property
    def sizes(self) -> dict[str, int]:
        names = ("pp", "ep", "fsdp" if self.sharded else "dp", "cp", "tp")
        return {name: size for name, size in zip(names, self[:5]) if size > 1} or {"dp": 1}

    @property
    def shares(self) -> int:
        """Of the batch's rows."""
        return self.ep * self.replicas

    def microbatches(self, batch: int, microbatch: int) -> int:
        return batch // (self.shares * microbatch)


def shape_of(sizes: Mapping[str, int], devices: int, batch: int, microbatch: int | None) -> MeshShape:
    """The shape of a mesh that the user has named, which must suit the cluster and the batch."""
    for name, size in sizes.items():
        if name not in KINDS:
            raise InputError(f"{name!r:.20} is not a dimension of a mesh: choose from {', '.join(KINDS)}")
        if not isinstance(size, int) or size < 1:
            raise InputError(f"the mesh's {name} is {size!r:.20}, not a whole number of at least 1")
    if (count := math.prod(sizes.values())) != devices:
        raise InputError(f"the mesh has {count:,} workers, but the hosts have {devices:,} devices")
    pp, ep, dp, fsdp, cp, tp = (sizes.get(name, 1) for name in KINDS)
    if batch % (shares := ep * dp * fsdp):
        raise InputError(f"the batch's {batch:,} rows cannot be shared evenly by {shares:,} replicas")
    if microbatch and (rows := batch // shares) % microbatch:
        raise InputError(
            f"a replica's {rows:,} rows cannot be cut evenly into micro-batches of {microbatch:,}"
        )
    return MeshShape(pp, ep, dp * fsdp, cp, tp, fsdp > 1)


def divisors(number: int) -> list[int]:
    low = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*low, *(number // factor for factor in low)})


def shapes(devices: int, tp: int, cp: int, ep: int, layers: int, rows: int) -> Iterator[MeshShape]:
    """All that use every device, and give each stage a layer, and share the rows evenly."""
    rest = devices // (tp * cp)
    for pp in divisors(rest):
        if pp <= layers and rest // pp % ep == 0 and rows % (rest // pp) == 0:
            replicas = rest // pp // ep
            for sharded in (False, True) if replicas > 1 else (False,):
                yield MeshShape(pp, ep, replicas, cp, tp, sharded)

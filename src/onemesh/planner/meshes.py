"""The shape of a mesh that is being considered, and the micro-batches that go with it."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from onemesh.errors import InputError

# From the slowest links to the fastest.
KINDS = ("pp", "dp", "fsdp", "cp", "tp")


class MeshShape(NamedTuple):
    """`dp` beside `fsdp` acts as one `fsdp` dimension, so the replicas are one number."""

    pp: int
    replicas: int
    cp: int
    tp: int
    sharded: bool  # whether the replicas are `fsdp`

    @property
    def sizes(self) -> dict[str, int]:
        names = ("pp", "fsdp" if self.sharded else "dp", "cp", "tp")
        return {name: size for name, size in zip(names, self[:4]) if size > 1} or {"dp": 1}

    def microbatches(self, batch: int, microbatch: int) -> int:
        return batch // (self.replicas * microbatch)


def shape_of(sizes: Mapping[str, int], devices: int, batch: int, microbatch: int | None) -> MeshShape:
    """The shape of a mesh that the user has named, which must suit the cluster and the batch."""
    for name, size in sizes.items():
        if name not in KINDS:
            raise InputError(f"{name!r:.20} is not a dimension of a mesh: choose from {', '.join(KINDS)}")
        if not isinstance(size, int) or size < 1:
            raise InputError(f"the mesh's {name} is {size!r:.20}, not a whole number of at least 1")
    if (count := math.prod(sizes.values())) != devices:
        raise InputError(f"the mesh has {count:,} workers, but the hosts have {devices:,} devices")
    pp, dp, fsdp, cp, tp = (sizes.get(name, 1) for name in KINDS)
    if batch % (dp * fsdp):
        raise InputError(f"the batch's {batch:,} rows cannot be shared evenly by {dp * fsdp:,} replicas")
    if microbatch and (rows := batch // (dp * fsdp)) % microbatch:
        raise InputError(
            f"a replica's {rows:,} rows cannot be cut evenly into micro-batches of {microbatch:,}"
        )
    return MeshShape(pp, dp * fsdp, cp, tp, fsdp > 1)


def divisors(number: int) -> list[int]:
    low = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*low, *(number // factor for factor in low)})


def shapes(devices: int, tp: int, cp: int, layers: int, rows: int) -> Iterator[MeshShape]:
    """All that use every device, and give each stage a layer, and share the rows evenly."""
    rest = devices // (tp * cp)
    for pp in divisors(rest):
        if pp <= layers and rows % (replicas := rest // pp) == 0:
            for sharded in (False, True) if replicas > 1 else (False,):
                yield MeshShape(pp, replicas, cp, tp, sharded)

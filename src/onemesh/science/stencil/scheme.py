"""A traced stencil on a grid of a given shape: all that a worker needs to know, but for the data."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from onemesh.layout.blocks import Block, Margins, grown
from onemesh.layout.halos import Tiling
from onemesh.science.expressions.program import Program

# A number, "periodic", "replicate" or "reflect".
Side = float | str
# A (low, high) pair for each axis.
Boundary = tuple[tuple[Side, Side], ...]


@dataclass(frozen=True)
class Scheme:
    """Output i of the program is the next value of field i. Later fields are coefficients."""

    program: Program
    shape: tuple[int, ...]
    dtype: torch.dtype
    boundaries: tuple[Boundary, ...]

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # Without the cached hash, which differs between processes.
        return Scheme, (self.program, self.shape, self.dtype, self.boundaries)

    @cached_property
    def _hash(self) -> int:
        return hash((self.program, self.shape, self.dtype, self.boundaries))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def num_outputs(self) -> int:
        return len(self.program.outputs)

    @cached_property
    def reaches(self) -> dict[int, Margins]:
        """How far one step reads, for each field that it reads at all."""
        reaches = {}
        for field, boundary in enumerate(self.boundaries):
            if offsets := self.program.offsets(field):
                pairs = [(max(0, -min(along)), max(0, max(along))) for along in zip(*offsets)]
                # A read beyond a mirror reaches the cell's other side.
                reaches[field] = tuple(
                    (max(low, high * (above == "reflect")), max(high, low * (below == "reflect")))
                    for (low, high), (below, above) in zip(pairs, boundary)
                )
        return reaches

    @cached_property
    def _wrapping(self) -> list[set[bool]]:
        """For each axis, whether the sides that matter are periodic."""
        return [
            {
                side == "periodic"
                for field, reach in self.reaches.items()
                if any(reach[axis])
                for side in self.boundaries[field][axis]
            }
            for axis in range(self.ndim)
        ]

    @property
    def can_fuse_steps(self) -> bool:
        """Cells across a periodic edge can be computed on this side only if it is an edge for no field."""
        return all(len(kinds) < 2 for kinds in self._wrapping)

    @cached_property
    def sides(self) -> tuple[Boundary, ...]:
        """The boundaries, where a field read only in place follows the others round a periodic axis."""
        return tuple(
            tuple(
                pair
                if field in self.reaches and any(self.reaches[field][axis])
                else ("periodic", "periodic") if self._wrapping[axis] == {True} else (0.0, 0.0)
                for axis, pair in enumerate(boundary)
            )
            for field, boundary in enumerate(self.boundaries)
        )  # fmt: skip

    @cached_property
    def aliases(self) -> dict[int, int]:
        """The outputs that only hand a field on, as a wave's does with its present state, and that field."""
        aliases = {}
        for output, at in enumerate(self.program.outputs):
            node = self.program.nodes[at]
            if node.op == "load" and not any(node.offset):
                pairs = zip(self.reaches.get(output, ()), self.sides[output], self.sides[node.index])
                if all(ours == theirs for reach, ours, theirs in pairs if any(reach)):
                    aliases[output] = node.index
        return aliases

    @cached_property
    def computed(self) -> tuple[int, ...]:
        return tuple(output for output in range(self.num_outputs) if output not in self.aliases)

    @cached_property
    def kernel_program(self) -> Program:
        """The program with only its `computed` outputs."""
        return self.program._replace(outputs=tuple(self.program.outputs[at] for at in self.computed))

    def reads_corners(self, field: int) -> bool:
        return any(sum(map(bool, offset)) > 1 for offset in self.program.offsets(field))

    def around(self, field: int, block: Block, margins: Margins) -> Block:
        """The cells of `field` within `margins` of `block`. They go on past a periodic edge, and no other."""
        axes = zip(grown(block, margins), self.sides[field], self.shape)
        return tuple(
            (start if low == "periodic" else max(start, 0), stop if high == "periodic" else min(stop, size))
            for (start, stop), (low, high), size in axes
        )


class StencilCall(NamedTuple):
    """A scheme on some workers. What is None the workers choose, all alike."""

    scheme: Scheme
    tiling: Tiling
    halo_depth: int | None = None
    steps_per_pass: int | None = None

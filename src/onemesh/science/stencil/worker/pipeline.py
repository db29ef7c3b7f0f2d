"""Several steps of a stencil in one pass: which cells of which version each step reads, and how many steps."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from onemesh.layout.blocks import Block, Margins, shape_of, widest
from onemesh.science.stencil.scheme import Scheme, StencilCall

# Seconds: for one operation on one cell, for one byte of a pass over memory, and to set an exchange going.
_COSTS = {"cpu": (3e-11, 5e-11, 1.5e-4), "cuda": (5e-14, 3.5e-13, 3e-4)}
# The widest halo of one pass, and its most steps, by the number of dimensions. Beyond them tiles overlap
# too much, or a GPU runs out of registers.
_LIMITS = {"cpu": {1: (64, 32), 2: (16, 16), 3: (8, 4)}, "cuda": {1: (16, 8), 2: (8, 8), 3: (4, 4)}}


class Version(NamedTuple):
    """A field as step `step` computed it; step 0 is the input."""

    field: int
    step: int


class Stage(NamedTuple):
    """One step. It must cover the target and `margins` around it, for the steps after it."""

    reads: dict[int, Version]
    writes: tuple[Version, ...]
    margins: Margins


@dataclass(frozen=True, eq=False)
class Pipeline:
    scheme: Scheme
    steps: int
    stages: tuple[Stage, ...]
    results: tuple[Version, ...]
    margins: dict[Version, Margins]

    @functools.cached_property
    def halos(self) -> dict[int, Margins]:
        """How much of each input is needed around the target. Inputs that are not needed are left out."""
        return {field: margins for (field, step), margins in sorted(self.margins.items()) if not step}

    @functools.cached_property
    def halo(self) -> Margins:
        return widest(((0, 0),) * self.scheme.ndim, *self.margins.values())

    def window(self, version: Version) -> int:
        """How many planes of a version are in use at once, when the first axis is streamed through."""
        oldest = [0] if version in self.results else []
        for stage in self.stages:
            for field, read in stage.reads.items():
                if read == version:
                    oldest.append(stage.margins[0][1] - self.scheme.reaches[field][0][0])
        newest = self.margins[version][0][1]
        return newest - min(oldest, default=newest) + 1


@functools.lru_cache(maxsize=256)
def pipeline_of(scheme: Scheme, steps: int) -> Pipeline:
    states = [[Version(field, 0) for field in range(len(scheme.boundaries))]]
    for step in range(1, steps + 1):
        state = states[-1]
        outputs = [
            state[scheme.aliases[field]] if field in scheme.aliases else Version(field, step)
            for field in range(scheme.num_outputs)
        ]
        states.append(outputs + state[scheme.num_outputs :])

    results = tuple(states[-1][: scheme.num_outputs])
    margins: dict[Version, Margins] = dict.fromkeys(results, ((0, 0),) * scheme.ndim)
    stages = []
    for step in range(steps, 0, -1):
        writes = tuple(Version(field, step) for field in scheme.computed)
        if needed := [margins[version] for version in writes if version in margins]:
            reads = {field: states[step - 1][field] for field in scheme.reaches}
            stages.append(stage := Stage(reads, writes, widest(*needed)))
            margins.update(dict.fromkeys(writes, stage.margins))
            for field, version in stage.reads.items():
                read = tuple((a + c, b + d) for (a, b), (c, d) in zip(stage.margins, scheme.reaches[field]))
                margins[version] = widest(read, margins.get(version, read))
    return Pipeline(scheme, steps, tuple(reversed(stages)), results, margins)


@functools.lru_cache(maxsize=256)
def choose_depths(run: StencilCall, device_type: str) -> tuple[int, int]:
    """The steps between two exchanges, and in one pass, where the run leaves them open. Alike on all workers."""
    scheme, tiling, halo_depth, steps_per_pass = run
    if not scheme.can_fuse_steps:
        return 1, 1
    reach = widest(((0, 0),) * scheme.ndim, *scheme.reaches.values())
    max_halo, most = _LIMITS[device_type][scheme.ndim]
    per_pass = steps_per_pass or max(1, min(most, max_halo // max(1, *map(max, reach))))
    if halo_depth:
        return halo_depth, min(per_pass, halo_depth)

    sizes = max(map(shape_of, tiling.pieces), key=math.prod)
    growth = [sum(pair) * (size < whole) for pair, size, whole in zip(reach, sizes, scheme.shape)]
    per_operation, per_byte, per_exchange = _COSTS[device_type]
    cells, itemsize = math.prod(sizes), scheme.dtype.itemsize

    def seconds_per_step(depth: int) -> float:
        halo = math.prod(size + depth * more for size, more in zip(sizes, growth)) - cells
        # Messages and the saved rim take five halos of memory.
        if depth > 1 and 5 * halo > max(0.3 * cells, (4 << 20) / itemsize):
            return math.inf
        # On average half the halo is computed, and as much again where rim and interior overlap.
        computing = (cells + 1.5 * halo) * len(scheme.program.nodes) * per_operation
        moving = (math.ceil(depth / per_pass) * cells + 5 * halo) * 2 * itemsize * len(scheme.reaches)
        return computing + (moving * per_byte + per_exchange) / depth

    depths = [per_pass * passes for passes in ((1, 2, 4) if any(growth) else (1,))]
    depth = min(depths if steps_per_pass else [*range(1, per_pass), *depths], key=seconds_per_step)
    return depth, min(per_pass, depth)


def without_halos(pipeline: Pipeline, known: Block, piece: Block) -> Block:
    """The part of `known` that a pass can compute from `known` alone."""
    scheme, interior = pipeline.scheme, []
    for axis, ((start, stop), (low, high), size) in enumerate(zip(known, pipeline.halo, scheme.shape)):
        if piece[axis] != (0, size):
            below, above = (any(sides[axis][end] == "periodic" for sides in scheme.sides) for end in (0, 1))
            start, stop = start + low * (start > 0 or below), stop - high * (stop < size or above)
        interior.append((start, max(start, stop)))
    return tuple(interior)

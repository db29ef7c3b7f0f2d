"""Chooses how many steps go between two exchanges, and into one pass. Every worker must choose alike."""

import functools
import math

from onemesh.layout import blocks
from onemesh.science.stencil.scheme import Run

# Seconds: for one operation on one cell, for one byte of a pass over memory, and to set an exchange going.
_COSTS = {"cpu": (3e-11, 5e-11, 1.5e-4), "cuda": (5e-14, 3.5e-13, 3e-4)}
# The widest halo of one pass, and its most steps, by the number of dimensions. Beyond them tiles overlap
# too much, or a GPU runs out of registers.
_LIMITS = {"cpu": {1: (64, 32), 2: (16, 16), 3: (8, 4)}, "cuda": {1: (16, 8), 2: (8, 8), 3: (4, 4)}}


@functools.lru_cache(maxsize=256)
def choose_depths(run: Run, device_type: str) -> tuple[int, int]:
    """The halo's depth, and the steps per pass, where those given are None."""
    scheme, tiling, halo_depth, steps_per_pass = run
    if not scheme.can_fuse_steps:
        return 1, 1
    reach = blocks.widest(((0, 0),) * scheme.ndim, *scheme.reaches.values())
    widest, most = _LIMITS[device_type][scheme.ndim]
    per_pass = steps_per_pass or max(1, min(most, widest // max(1, *map(max, reach))))
    if halo_depth:
        return halo_depth, min(per_pass, halo_depth)

    sizes = max(map(blocks.shape_of, tiling.pieces), key=math.prod)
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

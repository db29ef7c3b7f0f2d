"""Times a step of a star-shaped stencil on real workers, for the scaling curves."""

import functools
import math
import statistics
import time

import torch

from onemesh import devices
from onemesh.errors import InputError
from onemesh.ops.creation.factories import ones
from onemesh.runtime.controller.api import init_device_mesh, synchronize
from onemesh.science.expressions.tracing import Expression
from onemesh.science.stencil.decompose import decompose
from onemesh.science.stencil.decomposition.scaling import Problem
from onemesh.science.stencil.stencil import stencil
from onemesh.science.stencil.trace import Field

# A timing lasts about this long, so that starting it is a small part.
_SECONDS = 0.2


def star(u: Field, radius: int) -> Expression:
    """The mean of the cells up to `radius` away along each axis."""
    axes, distances = range(u.ndim), range(-radius, radius + 1)
    offsets = dict.fromkeys(tuple(by * (at == axis) for at in axes) for axis in axes for by in distances)
    return sum(u[offset] for offset in offsets) * (1 / len(offsets))


class Stopwatch:
    """A `Measure` for as many workers as this host has cores, or GPUs. Each step has its own exchange."""

    def __init__(self, problem: Problem, workers: int, device_type: str) -> None:
        device = devices.get(device_type)
        if not device.count():
            raise InputError("there is no GPU to measure on")
        needed, free = 2.5 * math.prod(problem.shape) * problem.itemsize, device.memory_bytes()
        if needed > free:
            raise InputError(
                f"measuring this grid needs {needed / 2**30:,.1f} GiB, but there are {free / 2**30:,.1f}: "
                "measure a smaller one, and give its --rate"
            )
        self._problem, self._device_type, self._most = problem, device_type, min(workers, device.count())
        self._time = functools.cache(self._timed)
        # All start now, so that each has the same threads however many take part.
        init_device_mesh(device_type, (self._most,))

    def __call__(self, shape: tuple[int, ...], workers: int) -> float | None:
        return self._time(shape, workers) if workers <= self._most else None

    def rate(self) -> float:
        """The cells that one worker updates in a second."""
        return math.prod(self._problem.shape) / self._time(self._problem.shape, 1)

    def _timed(self, shape: tuple[int, ...], workers: int) -> float:
        problem = self._problem
        mesh, placements = decompose(shape, workers, self._device_type, problem.halo)
        dtype = torch.float32 if problem.itemsize == 4 else torch.float64
        u = ones(shape, dtype=dtype, device_mesh=mesh, placements=placements)
        smooth = stencil(star, boundary="periodic" if problem.periodic else 1)

        def seconds(steps: int) -> float:
            synchronize()
            start = time.perf_counter()
            smooth.iterate(u, problem.halo, steps=steps, halo_depth=1)
            synchronize()
            return (time.perf_counter() - start) / steps

        seconds(2)  # compiles
        steps = max(4, round(_SECONDS / seconds(2)))
        return statistics.median(seconds(steps) for _ in range(3))

"""A worker's share of a multigrid hierarchy, and its V-cycle. That is symmetric, so it suits conjugate gradients."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onemesh.comm.communicator import Communicator
from onemesh.science.sparse.worker.block import Block
from onemesh.science.sparse.worker.kernels import Fused

Call = Callable[[], object]


class Level(NamedTuple):
    matrix: Block
    weights: tuple[float, float]  # of two Jacobi sweeps
    down: Block | None  # to the next level
    up: Block | None


class Hierarchy:
    """If it `is_inverted`, one worker has the coarsest level, and its `inverse`."""

    def __init__(
        self, comm: Communicator, levels: Sequence[Level], inverse: np.ndarray | None, is_inverted: bool
    ) -> None:
        self._levels, self._is_inverted = [Level(*level) for level in levels], is_inverted
        self._inverse = None if inverse is None else torch.tensor(inverse, device=comm.device)
        self._bound: tuple[object, Tensor, Tensor, list[Call]] | None = None

    @property
    def nbytes(self) -> int:
        blocks = [block for level in self._levels for block in (level.matrix, level.down, level.up) if block]
        return sum(block.nbytes for block in blocks[1:])

    def apply(self, comm: Communicator, r: Tensor, z: Tensor) -> None:
        if self._bound is None or self._bound[0] != (comm, r.dtype):
            b, x = torch.empty_like(r), torch.empty_like(r)
            self._bound = (comm, r.dtype), b, x, self._cycle(comm, 0, b, x)
        _, b, x, calls = self._bound
        b.copy_(r)
        for call in calls:
            call()
        z.copy_(x)

    def _cycle(self, comm: Communicator, depth: int, b: Tensor, x: Tensor) -> list[Call]:
        matrix, weights, down, up = self._levels[depth]
        if down is None and self._is_inverted:
            inverse = None if self._inverse is None else self._inverse.to(b.dtype)
            return [] if inverse is None else [lambda: torch.mv(inverse, b, out=x)]
        t, scales = torch.empty_like(x), matrix.inverse_diagonal(x.dtype)
        multiply = matrix.bind(comm, x, t)

        def sweep(weight: float, is_first: bool = False) -> list[Call]:
            k = Fused()
            factor = k[x.new_tensor(weight)] * k[scales]
            if is_first:
                return [k.bind([(x, factor * k[b])])]
            return [multiply, k.bind([(x, k[x] + factor * (k[b] - k[t]))])]

        calls, last = [*sweep(weights[0], True), *(second := sweep(weights[1]))], sweep(weights[0])
        if down is not None and up is not None:
            coarse_b, coarse_x = x.new_empty(down.height), x.new_empty(down.height)
            calls += [multiply, lambda: torch.sub(b, t, out=t), down.bind(comm, t, coarse_b)]
            calls += [
                *self._cycle(comm, depth + 1, coarse_b, coarse_x),
                up.bind(comm, coarse_x, t),
                lambda: x.add_(t),
            ]
        return [*calls, *second, *last]

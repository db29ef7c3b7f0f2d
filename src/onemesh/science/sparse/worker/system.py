"""What the methods of `solvers.py` work on: A x = b, with the current x and its residual r.

With a matrix, each worker runs the method on its own rows. With a function, the controller runs it on whole tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onemesh import devices
from onemesh.comm.communicator import Communicator
from onemesh.science.expressions.tracing import Symbol
from onemesh.science.sparse.worker.block import Block
from onemesh.science.sparse.worker.kernels import Fused, dot
from onemesh.science.sparse.worker.multigrid import Hierarchy

Function = Callable[[Tensor], Tensor]


class System:
    """On whole tensors, of any shape. Its scalars are the controller's own."""

    inverse: Tensor | None = None  # of the diagonal, for Jacobi's preconditioner, which joins other passes
    # Any other preconditioner, from its first argument into its second.
    precondition: Callable[[Tensor, Tensor], object] | None = None

    def __init__(self, operator: Function, b: Tensor, preconditioner: Function | None) -> None:
        self._operator, self._device = operator, torch.device("cpu")
        self.b, self.x, self.r = b, torch.zeros_like(b), torch.zeros_like(b)
        if preconditioner is not None:
            self.precondition = lambda r, z: z.copy_(preconditioner(r))

    def multiplier(
        self, x: Tensor, y: Tensor, w: Tensor | None = None, sums: Tensor | None = None
    ) -> Callable[[], None]:
        """As `Block.bind`."""

        def multiply() -> None:
            y.copy_(self._operator(x))
            if w is not None and sums is not None:
                sums.copy_(dot(w, y).cpu())

        return multiply

    def fused(self) -> Fused:
        return Fused(is_local=False)

    def reduce(self, sums: Tensor, op: str = "sum") -> None:
        """Totals the shares of those who run the method."""

    def basis(self, count: int) -> Any:
        return self.vectors(count)

    def dots(self, basis: Any, count: int, w: Tensor) -> Tensor:
        """Of the first vectors of a basis with `w`."""
        return torch.stack([dot(v, w) for v in basis[:count]]).cpu()

    def combine(self, basis: Any, weights: Tensor, w: Tensor) -> None:
        """Adds to `w`."""
        for v, weight in zip(basis, weights.tolist()):
            w.add_(v, alpha=weight)

    def preconditioned(self, fused: Fused, value: Symbol) -> Symbol:
        return value if self.inverse is None else fused[self.inverse] * value

    def vectors(self, count: int) -> list[Tensor]:
        return [torch.zeros_like(self.x) for _ in range(count)]

    def scalars(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.promote_types(self.x.dtype, torch.float64), device=self._device)

    def norm(self, vector: Tensor) -> float:
        squared = torch.linalg.vector_norm(vector, dtype=self.scalars(0).dtype).square()
        self.reduce(squared)
        return math.sqrt(squared.item())

    def start_reading(self, sums: Tensor) -> Callable[[], Sequence[complex]]:
        copy, ready = devices.get(sums.device).download(sums)

        def read() -> list[complex]:
            ready.synchronize()
            return copy.tolist()

        return read


class Rows(System):
    """On one worker. Its scalars stay on the device."""

    def __init__(
        self, comm: Communicator, block: Block, b: Tensor, preconditioner: Hierarchy | str | None
    ) -> None:
        self._comm, self._block, self._device = comm, block, b.device
        self.b, self.x, self.r = b, b.new_zeros(len(b)), b.new_empty(len(b))
        if isinstance(preconditioner, Hierarchy):
            self.precondition = lambda r, z: preconditioner.apply(comm, r, z)
        elif preconditioner == "jacobi":
            self.inverse = block.inverse_diagonal(b.dtype)

    def multiplier(
        self, x: Tensor, y: Tensor, w: Tensor | None = None, sums: Tensor | None = None
    ) -> Callable[[], None]:
        return self._block.bind(self._comm, x, y, w, sums)

    def fused(self) -> Fused:
        return Fused()

    def reduce(self, sums: Tensor, op: str = "sum") -> None:
        self._comm.all_reduce(sums, op)

    def basis(self, count: int) -> Tensor:
        return self.x.new_empty((count, len(self.x)))

    def dots(self, basis: Tensor, count: int, w: Tensor) -> Tensor:
        self.reduce(sums := torch.mv(basis[:count], w.conj().resolve_conj()).conj().resolve_conj())
        return sums

    def combine(self, basis: Tensor, weights: Tensor, w: Tensor) -> None:
        w.addmv_(basis[: len(weights)].T, weights.to(w))

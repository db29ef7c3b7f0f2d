"""The user's side of the iterative solvers: each solve is one command to the workers."""

import operator
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from onemesh.science.irregular.tensor import IrregularTensor
from onemesh.science.sparse.matrix import Matrix
from onemesh.science.sparse.worker import solvers
from onemesh.tensors.spmd import collect, keep, launch


class ConvergenceWarning(RuntimeWarning):
    """A solver stopped short of its tolerance."""


@dataclass(frozen=True)
class Solution:
    """`residual` is |b - A x| / |b|, computed afresh from `x`. `message` says why the solver stopped."""

    x: IrregularTensor
    iterations: int
    converged: bool
    residual: float
    message: str


def cg(
    A: Matrix,
    b: Any,
    rtol: float = 1e-8,
    preconditioner: str | None = "jacobi",
    *,
    x0: Any = None,
    maxiter: int | None = None,
) -> Solution:
    """Solve A x = b by conjugate gradients. A must be symmetric (or Hermitian) and positive definite."""
    return _solve("cg", A, b, rtol, preconditioner, x0, maxiter)


def bicgstab(
    A: Matrix,
    b: Any,
    rtol: float = 1e-8,
    preconditioner: str | None = "jacobi",
    *,
    x0: Any = None,
    maxiter: int | None = None,
) -> Solution:
    """Solve A x = b by stabilised biconjugate gradients, for any square A."""
    return _solve("bicgstab", A, b, rtol, preconditioner, x0, maxiter)


def _solve(
    method: str, A: Matrix, b: Any, rtol: float, preconditioner: str | None, x0: Any, maxiter: int | None
) -> Solution:
    if not isinstance(A, Matrix):
        raise TypeError(f"{method} needs a matrix from sparse.distribute, not {type(A).__name__}.")
    if A.shape[0] != A.shape[1]:
        raise ValueError(f"{method} needs a square matrix, but this one is {A.shape[0]} by {A.shape[1]}.")
    if preconditioner not in ("jacobi", "none", None):
        raise ValueError(f'preconditioner is {preconditioner!r}: give "jacobi" or None.')
    limit = min(100 + 10 * A.shape[0], 100_000) if maxiter is None else operator.index(maxiter)
    if not (rtol >= 0 and limit >= 0):
        raise ValueError(f"rtol and maxiter must not be negative, but they are {rtol} and {maxiter}.")
    mesh, rows = A.device_mesh, A._rows
    b = A._operand(b, rows, "b")
    if x0 is not None:
        x0 = A._operand(x0, rows, "x0")
        b = rows.placed(b.to(torch.promote_types(b.dtype, x0.dtype)))
    if b.ndim != 1 or (x0 is not None and x0.ndim != 1):
        raise ValueError(f"{method} solves for one vector at a time: b and x0 must have one dimension.")
    solved = keep(
        solvers.solve, mesh, method, A._block, b, x0, preconditioner == "jacobi", float(rtol), limit
    )
    (x,) = launch(solvers.part, mesh, solved, 0, outputs=[(rows.layout(), b.dtype)])
    iterations, residual, failure = collect(solvers.part, mesh, solved, 1).result()[0]
    message = (
        f"{method} {failure or 'converged'} (relative residual {residual:.3g} after {iterations} iterations)."
    )
    if failure:
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return Solution(IrregularTensor(x, rows), iterations, not failure, residual, message)

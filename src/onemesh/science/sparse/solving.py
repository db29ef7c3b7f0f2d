"""`om.sparse`'s solvers. With a matrix a solve is one command; with a function, the controller runs the method."""

import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import ArrayLike

from onemesh.science.irregular.numbering import Numbering
from onemesh.science.irregular.tensor import IrregularTensor, as_rows, as_tensor, stored_in
from onemesh.science.sparse.matrix import Matrix
from onemesh.science.sparse.stored import Stored
from onemesh.science.sparse.worker import solvers
from onemesh.science.sparse.worker.solvers import Outcome, Settings
from onemesh.science.sparse.worker.system import Function, System
from onemesh.tensors.spmd import collect, keep, launch
from onemesh.tensors.tensor import Tensor

Operator = Matrix | Callable[[Any], Any]
Preconditioner = str | Callable[[Any], Any] | None


class ConvergenceWarning(RuntimeWarning):
    """A solver stopped short of its tolerance."""


@dataclass(frozen=True)
class Solution:
    """`residual` is |b - A x| / |b|, computed afresh from `x`. `message` says why the solver stopped."""

    x: Any
    iterations: int
    converged: bool
    residual: float
    message: str


def cg(
    A: Operator,
    b: ArrayLike,
    rtol: float = 1e-8,
    preconditioner: Preconditioner = "jacobi",
    *,
    x0: ArrayLike | None = None,
    maxiter: int | None = None,
) -> Solution:
    """Solve A x = b by conjugate gradients. A must be symmetric (or Hermitian) and positive definite."""
    return _solve("cg", A, b, rtol, preconditioner, x0, maxiter)


def bicgstab(
    A: Operator,
    b: ArrayLike,
    rtol: float = 1e-8,
    preconditioner: Preconditioner = "jacobi",
    *,
    x0: ArrayLike | None = None,
    maxiter: int | None = None,
) -> Solution:
    """Solve A x = b by stabilised biconjugate gradients, for any square A."""
    return _solve("bicgstab", A, b, rtol, preconditioner, x0, maxiter)


def gmres(
    A: Operator,
    b: ArrayLike,
    rtol: float = 1e-8,
    preconditioner: Preconditioner = "jacobi",
    *,
    x0: ArrayLike | None = None,
    maxiter: int | None = None,
    restart: int = 30,
) -> Solution:
    """Solve A x = b for any square A, by least residuals. It keeps `restart` vectors. `maxiter` counts products."""
    if operator.index(restart) < 1:
        raise ValueError(f"restart must be at least 1, not {restart}.")
    return _solve("gmres", A, b, rtol, preconditioner, x0, maxiter, operator.index(restart))


def _solve(
    method: str,
    A: Operator,
    b: Any,
    rtol: float,
    preconditioner: Preconditioner,
    x0: Any,
    maxiter: int | None,
    restart: int = 0,
) -> Solution:
    if not (isinstance(A, Matrix) or callable(A)):
        raise TypeError(
            f"{method} needs a matrix from sparse.distribute, or a function, not {type(A).__name__}."
        )
    if not callable(preconditioner) and preconditioner not in ("jacobi", "amg", "none", None):
        raise ValueError(f'preconditioner is {preconditioner!r}: give "jacobi", "amg", a function or None.')
    if isinstance(A, Matrix):
        b, x0, rows = _rows_of(method, A, b, x0)
    elif preconditioner == "amg":
        raise ValueError('preconditioner="amg" needs a matrix from sparse.distribute, but A is a function.')
    else:
        b, x0, rows = _tensors_of(b, x0)
    limit = min(100 + 10 * b.numel(), 100_000) if maxiter is None else operator.index(maxiter)
    if not (rtol >= 0 and limit >= 0):
        raise ValueError(f"rtol and maxiter must not be negative, but they are {rtol} and {maxiter}.")
    settings = Settings(method, float(rtol), limit, min(restart, max(b.numel(), 1)))
    own = A._stored if isinstance(A, Matrix) else _on_tensors(A, rows, "A")
    given = (
        _on_tensors(preconditioner, rows, "The preconditioner")
        if callable(preconditioner)
        else preconditioner
    )
    with torch.no_grad():
        x, outcome = _solved(own, b, x0, given, settings)
    message = _reported(method, outcome)
    if torch.is_grad_enabled() and (
        not isinstance(own, Stored) or b.requires_grad or own.tracked is not None
    ):
        # To first order, x changes by the solution for this residual, whatever that depends on.
        residual = b - (own.multiply(x) if isinstance(own, Stored) else own(x))
        x = _Implicit.apply(residual, x, own, given, settings) if residual.requires_grad else x
    solved = x if rows is None else IrregularTensor(x, rows)
    return Solution(solved, outcome.iterations, not outcome.failure, outcome.residual, message)


def _rows_of(method: str, A: Matrix, b: Any, x0: Any) -> tuple[Any, Any, Numbering | None]:
    if A.shape[0] != A.shape[1]:
        raise ValueError(f"{method} needs a square matrix, but this one is {A.shape[0]} by {A.shape[1]}.")
    rows = A._stored.pattern.rows
    b = A._operand(b, rows, "b")
    if x0 is not None:
        x0 = A._operand(x0, rows, "x0")
        b = rows.placed(b.to(torch.promote_types(b.dtype, x0.dtype)))
    if b.ndim != 1 or (x0 is not None and x0.ndim != 1):
        raise ValueError(f"{method} solves for one vector at a time: b and x0 must have one dimension.")
    return b, x0, rows


def _tensors_of(b: Any, x0: Any) -> tuple[Any, Any, Numbering | None]:
    rows, b = b._numbering if isinstance(b, IrregularTensor) else None, as_rows(b)
    if x0 is not None and (x0 := as_rows(x0)).shape != b.shape:
        raise ValueError(f"x0 has shape {tuple(x0.shape)}, but b has {tuple(b.shape)}.")
    b, x0 = (x if x is None else as_tensor(x) if rows is None else stored_in(rows, x) for x in (b, x0))
    if not b.ndim:
        raise ValueError("b must have at least one dimension.")
    return (
        b.to(
            torch.promote_types(b.dtype, torch.float32)
            if b.is_floating_point() or b.is_complex()
            else torch.float64
        ),
        x0,
        rows,
    )


def _on_tensors(function: Callable[[Any], Any], rows: Numbering | None, name: str) -> Function:
    """The user's function gets a copy, which it may keep or write to."""

    def call(x: torch.Tensor) -> torch.Tensor:
        result = function(x.clone() if rows is None else IrregularTensor(x.clone(), rows))
        if getattr(result, "shape", None) != x.shape:
            found = f"shape {tuple(result.shape)}" if hasattr(result, "shape") else type(result).__name__
            raise ValueError(
                f"{name} must return a vector of its argument's shape, {tuple(x.shape)}, not {found}."
            )
        y = as_tensor(result) if rows is None else stored_in(rows, result)
        if y.is_complex() and not x.is_complex():
            raise TypeError(f"{name} gives complex values, so b must be complex too.")
        if isinstance(y, Tensor) and not isinstance(x, Tensor):
            y = y.cpu()
        return y.to(x.dtype)

    return call


def _solved(
    A: Stored | Function, b: Any, x0: Any, preconditioner: Function | str | None, settings: Settings
) -> tuple[torch.Tensor, Outcome]:
    function = preconditioner if callable(preconditioner) else None
    if not isinstance(A, Stored):
        return solvers.solve(System(A, b, function), x0, settings)
    rows = A.pattern.rows
    if function is not None:
        x, outcome = solvers.solve(System(lambda x: A.multiply(rows.placed(x)), b, function), x0, settings)
        return rows.placed(x), outcome
    given = A.hierarchy if preconditioner == "amg" and rows.size else preconditioner
    solved = keep(solvers.solve_rows, rows.mesh, A.blocks, b, x0, given, settings)
    (x,) = launch(solvers.part, rows.mesh, solved, 0, outputs=[(rows.layout(), b.dtype)])
    return x, collect(solvers.part, rows.mesh, solved, 1).result()[0]


def _reported(name: str, outcome: Outcome) -> str:
    iterations, residual, failure = outcome
    message = (
        f"{name} {failure or 'converged'} (relative residual {residual:.3g} after {iterations} iterations)."
    )
    if failure:
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    return message


class _Implicit(torch.autograd.Function):
    """Gives `x`. Its backward pass is a solve with the adjoint."""

    @staticmethod
    def forward(ctx: Any, residual: torch.Tensor, x: torch.Tensor, *problem: object) -> torch.Tensor:
        ctx.problem, ctx.x = problem, x
        return x.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        A, preconditioner, settings = ctx.problem
        gradient = torch.zeros_like(ctx.x).copy_(gradient)
        if settings.method != "cg":
            A = A.adjoint if isinstance(A, Stored) else _adjoint(A, ctx.x)
            if callable(preconditioner):
                preconditioner = _adjoint(preconditioner, ctx.x, needed=False)
        x, outcome = _solved(A, gradient, None, preconditioner, settings)
        _reported(f"The backward pass of {settings.method}", outcome)
        return x, None, None, None, None


def _adjoint(function: Function, like: torch.Tensor, needed: bool = True) -> Function:
    """Of a linear function, by autograd. If that is not `needed` and cannot be had, the function itself."""
    with torch.enable_grad():
        x = torch.zeros_like(like).requires_grad_()
        try:
            y = function(x)
        except RuntimeError:
            if needed:
                raise
            return function
    if y.requires_grad:
        return lambda gradient: torch.autograd.grad(y, x, gradient, retain_graph=True)[0]
    if needed:
        raise RuntimeError(
            "A gradient through this solve needs the adjoint of A, but autograd cannot follow A."
        )
    return function

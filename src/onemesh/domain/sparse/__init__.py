"""Sparse matrices whose rows are split among workers, and iterative solvers for them."""

from onemesh.domain.sparse.matrix import Matrix, distribute
from onemesh.domain.sparse.solvers import ConvergenceWarning, Solution, bicgstab, cg

__all__ = ["ConvergenceWarning", "Matrix", "Solution", "bicgstab", "cg", "distribute"]

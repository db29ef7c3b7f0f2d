"""Sparse matrices whose rows are split among workers, and iterative solvers for them."""

from onemesh.science.sparse.matrix import Matrix, distribute
from onemesh.science.sparse.solvers import ConvergenceWarning, Solution, bicgstab, cg

__all__ = ["ConvergenceWarning", "Matrix", "Solution", "bicgstab", "cg", "distribute"]

"""The controller's side of `om.sparse`: a matrix split by rows, and solvers that each run whole on the workers."""

import operator
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.spans import even_counts
from onemesh.runtime.protocol.commands import PerRank
from onemesh.science.irregular.numbering import Numbering
from onemesh.science.irregular.tensor import IrregularTensor, as_rows, stored_in
from onemesh.science.partition import Partition, graph
from onemesh.science.partition.graphs import CsrArray, MatrixLike, as_csr, row_of_each_entry
from onemesh.science.partition.mapping import ranks_of_parts
from onemesh.science.partition.readers import read_matrix
from onemesh.science.partition.result import checked_labels, ghost_counts
from onemesh.science.proximity import distances
from onemesh.science.sparse.worker import block, solvers
from onemesh.tensors.spmd import collect, keep, launch


def distribute(matrix: MatrixLike, mesh: DeviceMesh, partition: Partition | ArrayLike = "metis") -> "Matrix":
    """Split a SciPy matrix, or a Matrix Market file, by rows.

    `partition` is "metis", "block" for ranges of rows, the result of a partitioner, or a rank for each row.
    """
    apart = distances(mesh)
    csr = read_matrix(Path(matrix)) if isinstance(matrix, str | os.PathLike) else as_csr(matrix)
    if csr.dtype.kind not in "biufc":
        raise TypeError(f"the matrix must hold numbers, not {csr.dtype}.")
    height = csr.shape[0]
    if isinstance(partition, str):
        if partition not in ("metis", "block"):
            raise ValueError(f'partition is {partition!r}: give "metis", "block" or a partitioner\'s result.')
        if partition == "metis" and height >= mesh.size:
            partition = graph(csr, mesh.size)
        else:
            partition = np.repeat(np.arange(mesh.size), even_counts(height, mesh.size))
    labels, ranks = checked_labels(partition, height, mesh.size), np.arange(mesh.size)
    if apart.any() and isinstance(partition, Partition):
        columns = labels if height == csr.shape[1] else _following(_readers(csr), labels, mesh.size)
        ranks = ranks_of_parts(ghost_counts(csr, labels, columns, mesh.size).toarray(), apart)
    return Matrix(csr, mesh, labels, ranks, partition)


class Matrix:
    """Made by `distribute`. `partition` is the one that it follows, if a partitioner made it."""

    def __init__(
        self, matrix: CsrArray, mesh: DeviceMesh, labels: np.ndarray, ranks: np.ndarray, partition: object
    ) -> None:
        if matrix.dtype not in (np.float32, np.float64, np.complex64, np.complex128):
            matrix = matrix.astype(np.complex128 if matrix.dtype.kind == "c" else np.float64)
        self.shape: tuple[int, int] = matrix.shape
        self.nnz: int = matrix.nnz
        self.dtype = torch.from_numpy(np.empty(0, matrix.dtype)).dtype
        self.device_mesh = mesh
        self.partition = partition if isinstance(partition, Partition) else None
        self._rank_of_part = ranks.astype(np.int32)
        # A column of a rectangular matrix lives with one of the rows that read it, wherever that goes.
        self._readers = None if self.shape[0] == self.shape[1] else _readers(matrix)
        row_owners, column_owners = self._renumber(labels)
        shares = [matrix[row_owners == rank] for rank in range(mesh.size)]
        arrays = [PerRank([getattr(csr, name) for csr in shares]) for name in ("indptr", "indices", "data")]
        self._block = keep(block.build, mesh, *arrays, column_owners)

    def vector(self, values: ArrayLike) -> IrregularTensor:
        """A copy of `values`, laid out to be multiplied. It has an entry for each column, or else for each row."""
        values = as_rows(values)
        numbering = self._rows if values.shape[:1] == (self.shape[0],) else self._columns
        return IrregularTensor(self._operand(values, numbering, "the vector").clone(), numbering)

    def __matmul__(self, x: ArrayLike) -> IrregularTensor:
        x = self._operand(x, self._columns, "x")
        outputs = [(self._rows.layout(x.shape[1:]), x.dtype)]
        (product,) = launch(block.multiply, self.device_mesh, self._block, x, outputs=outputs)
        return IrregularTensor(product, self._rows)

    def migrate(self, partition: Partition | ArrayLike) -> None:
        """Follow a new partition. Only rows whose part has changed move. Older vectors still work."""
        labels, ids = checked_labels(partition, self.shape[0], self.device_mesh.size), self._rows.ids
        self._block = keep(block.migrate, self.device_mesh, self._block, ids, *self._renumber(labels))
        self.partition = partition if isinstance(partition, Partition) else None

    @property
    def owners(self) -> np.ndarray:
        """The rank that holds each row."""
        return self._rows.owners()

    def __repr__(self) -> str:
        return f"Matrix({self.shape[0]} by {self.shape[1]}, {self.nnz} entries, {self.dtype}, {self.device_mesh})"

    def _renumber(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row_owners = column_owners = self._rank_of_part[labels]
        self._rows = self._columns = Numbering.of_owners(self.device_mesh, row_owners)
        if self._readers is not None:
            column_owners = _following(self._readers, row_owners, self.device_mesh.size)
            self._columns = Numbering.of_owners(self.device_mesh, column_owners)
        return row_owners, column_owners

    def _operand(self, values: ArrayLike, numbering: Numbering, name: str) -> torch.Tensor:
        values = as_rows(values)
        if values.ndim not in (1, 2) or len(values) != numbering.size:
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}, but the matrix is {self.shape[0]} by {self.shape[1]}: "
                f"it needs {numbering.size} entries."
            )
        if values.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, but sparse products have none: detach it.")
        return stored_in(numbering, values.to(torch.promote_types(self.dtype, values.dtype)))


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
    b: ArrayLike,
    rtol: float = 1e-8,
    preconditioner: str | None = "jacobi",
    *,
    x0: ArrayLike | None = None,
    maxiter: int | None = None,
) -> Solution:
    """Solve A x = b by conjugate gradients. A must be symmetric (or Hermitian) and positive definite."""
    return _solve("cg", A, b, rtol, preconditioner, x0, maxiter)


def bicgstab(
    A: Matrix,
    b: ArrayLike,
    rtol: float = 1e-8,
    preconditioner: str | None = "jacobi",
    *,
    x0: ArrayLike | None = None,
    maxiter: int | None = None,
) -> Solution:
    """Solve A x = b by stabilised biconjugate gradients, for any square A."""
    return _solve("bicgstab", A, b, rtol, preconditioner, x0, maxiter)


def _solve(
    method: str,
    A: Matrix,
    b: ArrayLike,
    rtol: float,
    preconditioner: str | None,
    x0: ArrayLike | None,
    maxiter: int | None,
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
    jacobi = preconditioner == "jacobi"
    solved = keep(solvers.solve, mesh, method, A._block, b, x0, jacobi, float(rtol), limit)
    (x,) = launch(solvers.part, mesh, solved, 0, outputs=[(rows.layout(), b.dtype)])
    iterations, residual, failure = collect(solvers.part, mesh, solved, 1).result()[0]
    outcome = failure or "converged"
    message = f"{method} {outcome} (relative residual {residual:.3g} after {iterations} iterations)."
    if failure:
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return Solution(IrregularTensor(x, rows), iterations, not failure, residual, message)


def _readers(matrix: CsrArray) -> np.ndarray:
    """For each column, a row that has an entry in it, or -1."""
    readers = np.full(matrix.shape[1], -1)
    readers[matrix.indices] = row_of_each_entry(matrix)
    return readers


def _following(readers: np.ndarray, labels: np.ndarray, parts: int) -> np.ndarray:
    columns = (np.arange(len(readers)) % parts).astype(np.int32)
    columns[readers >= 0] = labels[readers[readers >= 0]]
    return columns

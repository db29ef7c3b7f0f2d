"""The controller's side of `om.sparse`: a matrix split by rows."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse

from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.spans import even_counts
from onemesh.science.irregular.numbering import Numbering
from onemesh.science.irregular.tensor import IrregularTensor, as_rows, stored_in
from onemesh.science.partition import Partition, graph
from onemesh.science.partition.graphs import CsrArray, MatrixLike, as_csr, row_of_each_entry
from onemesh.science.partition.mapping import ranks_of_parts
from onemesh.science.partition.readers import read_matrix
from onemesh.science.partition.result import checked_labels, ghost_counts
from onemesh.science.proximity import distances
from onemesh.science.sparse.stored import Pattern, Stored
from onemesh.science.sparse.worker import block
from onemesh.tensors.spmd import keep


def distribute(
    matrix: MatrixLike,
    mesh: DeviceMesh,
    partition: Partition | ArrayLike = "metis",
    *,
    near_null_space: ArrayLike | None = None,
) -> "Matrix":
    """Split a SciPy matrix, or a Matrix Market file, by rows.

    `partition` is "metis", "block" for ranges of rows, the result of a partitioner, or a rank for each row.
    `near_null_space` has a column for each vector that the matrix nearly annuls, as rigid motions are in elasticity.
    """
    apart = distances(mesh)
    csr, tracked = _entries(matrix)
    csr, height = _floats(csr), csr.shape[0]
    if near_null_space is not None:
        near_null_space = np.array(near_null_space)
        if near_null_space.ndim not in (1, 2) or len(near_null_space) != height or not near_null_space.size:
            raise ValueError(f"near_null_space has shape {near_null_space.shape}, but needs {height} rows.")
        near_null_space = near_null_space.reshape(height, -1)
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
    result = Matrix(csr, mesh, labels, ranks, partition)
    result._stored = replace(result._stored, near_null_space=near_null_space, tracked=tracked)
    return result


class Matrix:
    """Made by `distribute`. `partition` is the one that it follows, if a partitioner made it."""

    def __init__(
        self, matrix: CsrArray, mesh: DeviceMesh, labels: np.ndarray, ranks: np.ndarray, partition: object
    ) -> None:
        self.shape: tuple[int, int] = matrix.shape
        self.nnz: int = matrix.nnz
        self.device_mesh = mesh
        self.partition = partition if isinstance(partition, Partition) else None
        self._rank_of_part = ranks.astype(np.int32)
        # A column of a rectangular matrix lives with one of the rows that read it, wherever that goes.
        self._readers = None if self.shape[0] == self.shape[1] else _readers(matrix)
        self._stored = Stored.of(matrix, *self._numberings(labels))

    @property
    def dtype(self) -> torch.dtype:
        return self._stored.dtype

    def vector(self, values: ArrayLike) -> IrregularTensor:
        """A copy of `values`, laid out to be multiplied. It has an entry for each column, or else for each row."""
        values, pattern = as_rows(values), self._stored.pattern
        numbering = pattern.rows if values.shape[:1] == (self.shape[0],) else pattern.columns
        return IrregularTensor(self._operand(values, numbering, "the vector").clone(), numbering)

    def __matmul__(self, x: ArrayLike) -> IrregularTensor:
        pattern = self._stored.pattern
        return IrregularTensor(self._stored.multiply(self._operand(x, pattern.columns, "x")), pattern.rows)

    def update(self, matrix: MatrixLike) -> None:
        """Take new values for the same pattern, from a matrix or as one for each entry, row by row."""
        values, tracked = _values_in(self._stored.pattern, matrix)
        self._stored = self._stored.with_values(_floats(values), tracked)

    def migrate(self, partition: Partition | ArrayLike) -> None:
        """Follow a new partition. Only rows whose part has changed move. Older vectors still work."""
        labels, old = checked_labels(partition, self.shape[0], self.device_mesh.size), self._stored
        pattern = Pattern(old.pattern.starts, old.pattern.indices, *self._numberings(labels))
        owners = pattern.row_owners, pattern.column_owners
        blocks = keep(block.migrate, self.device_mesh, old.blocks, old.pattern.rows.ids, *owners)
        self._stored = replace(old, pattern=pattern, blocks=blocks)
        self.partition = partition if isinstance(partition, Partition) else None

    @property
    def owners(self) -> np.ndarray:
        """The rank that holds each row."""
        return self._stored.pattern.row_owners.astype(np.int64)

    def __repr__(self) -> str:
        return f"Matrix({self.shape[0]} by {self.shape[1]}, {self.nnz} entries, {self.dtype}, {self.device_mesh})"

    def _numberings(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, Numbering, Numbering]:
        row_owners = column_owners = self._rank_of_part[labels]
        rows = columns = Numbering.of_owners(self.device_mesh, row_owners)
        if self._readers is not None:
            column_owners = _following(self._readers, row_owners, self.device_mesh.size)
            columns = Numbering.of_owners(self.device_mesh, column_owners)
        return row_owners, column_owners, rows, columns

    def _operand(self, values: ArrayLike, numbering: Numbering, name: str) -> torch.Tensor:
        values = as_rows(values)
        if values.ndim not in (1, 2) or len(values) != numbering.size:
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}, but the matrix is {self.shape[0]} by {self.shape[1]}: "
                f"it needs {numbering.size} entries."
            )
        return stored_in(numbering, values.to(torch.promote_types(self.dtype, values.dtype)))


def _entries(matrix: Any) -> tuple[CsrArray, torch.Tensor | None]:
    """With the values as a tensor, if they need a gradient. Then the zeros of a dense matrix are entries too."""
    if not (_is_tracked(matrix) and matrix.ndim == 2):
        return (read_matrix(Path(matrix)) if isinstance(matrix, str | os.PathLike) else as_csr(matrix)), None
    if matrix.layout == torch.strided:
        values, places = matrix.cpu().flatten(), np.indices(matrix.shape).reshape(2, -1)
    else:
        entries = matrix.cpu().to_sparse_coo().coalesce()
        values, places = entries.values(), entries.indices().numpy()
    starts = np.searchsorted(places[0], np.arange(matrix.shape[0] + 1))
    return sparse.csr_array(
        (values.numpy(force=True), places[1], starts), tuple(matrix.shape)
    ), values.clone()


def _is_tracked(values: object) -> bool:
    return isinstance(values, torch.Tensor) and values.requires_grad and torch.is_grad_enabled()


def _floats(values: Any) -> Any:
    if values.dtype.kind not in "biufc":
        raise TypeError(f"the matrix must hold numbers, not {values.dtype}.")
    if values.dtype in (np.float32, np.float64, np.complex64, np.complex128):
        return values
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _has_pattern(matrix: Any, pattern: Pattern) -> bool:
    if not sparse.issparse(matrix) or (matrix.format, matrix.shape) != ("csr", pattern.shape):
        return False
    return np.array_equal(matrix.indptr, pattern.starts) and np.array_equal(matrix.indices, pattern.indices)


def _values_in(pattern: Pattern, given: Any) -> tuple[np.ndarray, torch.Tensor | None]:
    """One for each entry of the pattern, as `_entries` gives them. SciPy's arithmetic drops zeros, so some may lack."""
    count = len(pattern.indices)
    if isinstance(given, torch.Tensor | np.ndarray) and given.ndim == 1:
        if len(given) != count:
            raise ValueError(f"update needs a value for each of the {count} entries, not {len(given)}.")
        if isinstance(given, np.ndarray):
            return given, None
        return given.numpy(force=True), given.cpu().clone() if _is_tracked(given) else None
    if _has_pattern(given, pattern):
        return given.data, None
    matrix, tracked = _entries(given)
    if matrix.shape != pattern.shape:
        raise ValueError(f"update needs a matrix of shape {pattern.shape}, not {matrix.shape}.")
    width, rows = pattern.shape[1], row_of_each_entry(matrix).astype(np.int64)
    known = np.append(pattern.row_of_each_entry() * width + pattern.indices, -1)
    places = np.searchsorted(known[:-1], keys := rows * width + matrix.indices)
    places[known[places] != keys] = count
    for entry in np.flatnonzero((places == count) & (matrix.data != 0))[:1]:
        raise ValueError(
            f"update keeps the pattern, which has no entry at ({rows[entry]}, {matrix.indices[entry]}): call "
            "sparse.distribute again, with partition=A.owners."
        )
    values = np.zeros(count + 1, matrix.dtype)
    values[places] = matrix.data
    if tracked is not None:
        tracked = tracked.new_zeros(count + 1).index_add(0, torch.from_numpy(places), tracked)[:-1]
    return values[:-1], tracked


def _readers(matrix: CsrArray) -> np.ndarray:
    """For each column, a row that has an entry in it, or -1."""
    readers = np.full(matrix.shape[1], -1)
    readers[matrix.indices] = row_of_each_entry(matrix)
    return readers


def _following(readers: np.ndarray, labels: np.ndarray, parts: int) -> np.ndarray:
    columns = (np.arange(len(readers)) % parts).astype(np.int32)
    columns[readers >= 0] = labels[readers[readers >= 0]]
    return columns

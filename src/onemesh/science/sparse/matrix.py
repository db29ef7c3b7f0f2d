"""The user's side of a distributed sparse matrix."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.spans import even_counts
from onemesh.runtime.protocol.commands import PerRank
from onemesh.science.irregular.numbering import Numbering
from onemesh.science.irregular.tensor import IrregularTensor, as_tensor, stored_in
from onemesh.science.partition import Partition, graph
from onemesh.science.partition.graphs import as_csr, row_of_each_entry
from onemesh.science.partition.mapping import ranks_of_parts
from onemesh.science.partition.readers import read_matrix
from onemesh.science.partition.result import checked_labels, ghost_counts
from onemesh.science.proximity import distances
from onemesh.science.sparse.worker import block
from onemesh.tensors.spmd import keep, launch


def distribute(matrix: Any, mesh: DeviceMesh, partition: Any = "metis") -> "Matrix":
    """Split a SciPy matrix, or a Matrix Market file, by rows.

    `partition` is "metis", "block" for ranges of rows, the result of a partitioner, or a rank for each row.
    """
    apart = distances(mesh)
    matrix = read_matrix(Path(matrix)) if isinstance(matrix, str | os.PathLike) else as_csr(matrix)
    if matrix.dtype.kind not in "biufc":
        raise TypeError(f"the matrix must hold numbers, not {matrix.dtype}.")
    height = matrix.shape[0]
    if isinstance(partition, str):
        if partition not in ("metis", "block"):
            raise ValueError(f'partition is {partition!r}: give "metis", "block" or a partitioner\'s result.')
        if partition == "metis" and height >= mesh.size:
            partition = graph(matrix, mesh.size)
        else:
            partition = np.repeat(np.arange(mesh.size), even_counts(height, mesh.size))
    labels, ranks = checked_labels(partition, height, mesh.size), np.arange(mesh.size)
    if apart.any() and isinstance(partition, Partition):
        traffic = ghost_counts(matrix, labels, _column_labels(matrix, labels, mesh.size), mesh.size)
        ranks = ranks_of_parts(traffic.toarray(), apart)
    return Matrix(matrix, mesh, labels, ranks, partition)


class Matrix:
    """Made by `distribute`. `partition` is the one that it follows, if a partitioner made it."""

    def __init__(
        self,
        matrix: Any,
        mesh: DeviceMesh,
        labels: np.ndarray,
        ranks: np.ndarray,
        partition: Any,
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
        arrays = [
            PerRank([getattr(share, name) for share in shares]) for name in ("indptr", "indices", "data")
        ]
        self._block = keep(block.build, mesh, *arrays, column_owners)

    def vector(self, values: Any) -> IrregularTensor:
        """A copy of `values`, laid out to be multiplied. It has an entry for each column, or else for each row."""
        values = values if isinstance(values, IrregularTensor) else as_tensor(values)
        numbering = self._rows if values.shape[:1] == (self.shape[0],) else self._columns
        return IrregularTensor(self._operand(values, numbering, "the vector").clone(), numbering)

    def __matmul__(self, x: Any) -> IrregularTensor:
        x = self._operand(x, self._columns, "x")
        outputs = [(self._rows.layout(x.shape[1:]), x.dtype)]
        return IrregularTensor(
            launch(block.multiply, self.device_mesh, self._block, x, outputs=outputs)[0], self._rows
        )

    def migrate(self, partition: Any) -> None:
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

    def _operand(self, values: Any, numbering: Numbering, name: str) -> torch.Tensor:
        values = values if isinstance(values, IrregularTensor) else as_tensor(values)
        if values.ndim not in (1, 2) or len(values) != numbering.size:
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}, but the matrix is {self.shape[0]} by {self.shape[1]}: "
                f"it needs {numbering.size} entries."
            )
        if values.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, but sparse products have none: detach it.")
        return stored_in(numbering, values.to(torch.promote_types(self.dtype, values.dtype)))


def _readers(matrix: Any) -> np.ndarray:
    """For each column, a row that has an entry in it, or -1."""
    readers = np.full(matrix.shape[1], -1)
    readers[matrix.indices] = row_of_each_entry(matrix)
    return readers


def _following(readers: np.ndarray, labels: np.ndarray, parts: int) -> np.ndarray:
    columns = (np.arange(len(readers)) % parts).astype(np.int32)
    columns[readers >= 0] = labels[readers[readers >= 0]]
    return columns


def _column_labels(matrix: Any, labels: np.ndarray, parts: int) -> np.ndarray:
    return labels if matrix.shape[0] == matrix.shape[1] else _following(_readers(matrix), labels, parts)

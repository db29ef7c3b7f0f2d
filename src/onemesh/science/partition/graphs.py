"""An undirected graph with weights, and the graphs of matrices and of points."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from onemesh.errors import InputError, require

if TYPE_CHECKING:
    from scipy.sparse import csr_array, sparray, spmatrix

sparse = require("scipy.sparse", "sparse")
CsrArray: TypeAlias = "csr_array"
MatrixLike: TypeAlias = "sparray | spmatrix | ArrayLike | os.PathLike[str]"

# A column of k entries would join k² pairs of rows, and says little about where any of them belongs.
_LONGEST_COLUMN = 64


@dataclass(frozen=True, eq=False)
class Graph:
    adjacency: CsrArray  # symmetric, of positive edge weights, with no diagonal
    weights: np.ndarray | None = None  # vertices by constraints
    points: np.ndarray | None = None
    outlines: tuple[tuple[np.ndarray, np.ndarray], ...] = ()  # of a flat mesh: (vertices, their polygons)

    @property
    def size(self) -> int:
        return self.adjacency.shape[0]


def of_matrix(given: MatrixLike, edge_weights: bool = False) -> Graph:
    """A vertex for each row. Rows i and j are joined if entry (i, j) or (j, i) is not zero.

    The rows of a matrix that is not square are joined if they share a column.
    """
    matrix = as_csr(given)
    if edge_weights:
        if matrix.shape[0] != matrix.shape[1] or matrix.dtype.kind == "c":
            raise InputError("edge weights need a square, real matrix.")
        if not (np.isfinite(matrix.data).all() and (matrix.data >= 0).all()):
            raise InputError("edge weights must be finite and not negative.")
        links = matrix.astype(np.int64 if (matrix.data % 1 == 0).all() else np.float64)
    else:
        links = matrix != 0
    if matrix.shape[0] != matrix.shape[1]:
        short = np.bincount(links.indices, minlength=links.shape[1]) <= _LONGEST_COLUMN
        links = links[:, np.flatnonzero(short)]
        links = links @ links.T
    return Graph(symmetrised(links))


def of_points(points: np.ndarray) -> Graph:
    """Joins each point to its nearest few."""
    count = min(len(points), 3 + 2 * points.shape[1])
    _, nearest = require("scipy.spatial", "sparse").KDTree(points).query(points, count)
    starts = np.arange(len(points) + 1) * count
    links = sparse.csr_array((np.ones(nearest.size, bool), nearest.ravel(), starts), shape=(len(points),) * 2)
    return Graph(symmetrised(links), points=points)


def symmetrised(links: CsrArray) -> CsrArray:
    links = sparse.csr_array(links.maximum(links.T))
    links.data[links.indices == row_of_each_entry(links)] = 0
    links.eliminate_zeros()
    return links.astype(np.int32) if links.dtype == bool else links


def row_of_each_entry(matrix: CsrArray) -> np.ndarray:
    return np.repeat(np.arange(matrix.shape[0], dtype=matrix.indices.dtype), np.diff(matrix.indptr))


def as_csr(matrix: Any) -> CsrArray:
    """A valid CSR array with sorted, distinct entries. It may share memory with `matrix`: do not write."""
    if hasattr(matrix, "to_sparse_coo"):  # a torch tensor, told without importing torch
        entries = matrix.detach().cpu().to_sparse_coo().coalesce()
        places = tuple(entries.indices().numpy())
        matrix = sparse.coo_array((entries.values().numpy(), places), shape=tuple(entries.shape))
    elif isinstance(matrix, list | tuple):
        matrix = np.asarray(matrix)
    if not (sparse.issparse(matrix) or isinstance(matrix, np.ndarray)) or matrix.ndim != 2:
        given = (
            f"a {matrix.ndim}-dimensional array" if getattr(matrix, "ndim", 2) != 2 else type(matrix).__name__
        )
        raise TypeError(f"expected a SciPy sparse matrix, a 2-dimensional array or a path, not {given}.")
    try:
        # SciPy builds compressed matrices without looking at their indices, and its loops trust them.
        if hasattr(matrix, "check_format"):
            type(matrix)(matrix).check_format()
    except ValueError as error:
        raise InputError(f"the sparse matrix is malformed: {error}.") from None
    matrix = sparse.csr_array(matrix)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix

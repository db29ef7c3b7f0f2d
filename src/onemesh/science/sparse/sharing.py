"""Sends each worker its rows of a matrix."""

import numpy as np
import torch

from onemesh.layout.mesh import DeviceMesh
from onemesh.runtime.protocol.commands import PerRank
from onemesh.science.irregular.numbering import row_layout
from onemesh.science.partition.graphs import CsrArray
from onemesh.science.sparse.worker import block
from onemesh.tensors.spmd import Resident, in_layout, keep


def shared_out(matrix: CsrArray, mesh: DeviceMesh, rows: np.ndarray, columns: np.ndarray) -> Resident:
    """Gives the `Block`s. `rows` and `columns` have the rank that holds each."""
    if (np.diff(rows) < 0).any():
        matrix = matrix[np.argsort(rows, kind="stable")]
    lengths = np.split(np.diff(matrix.indptr), np.bincount(rows, minlength=mesh.size).cumsum()[:-1])
    layout = row_layout(mesh, [int(own.sum()) for own in lengths])
    arrays = (np.require(x[: matrix.nnz], requirements=["W", "C"]) for x in (matrix.indices, matrix.data))
    entries = (in_layout(torch.from_numpy(x), layout) for x in arrays)
    return keep(block.build, mesh, PerRank(lengths), *entries, columns)

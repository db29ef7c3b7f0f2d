"""A matrix on the workers, with one set of values. It never changes, so a backward pass can use it after an update."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse

from onemesh.science.irregular.numbering import Numbering, row_layout
from onemesh.science.partition.graphs import CsrArray
from onemesh.science.sparse import multigrid
from onemesh.science.sparse.sharing import shared_out
from onemesh.science.sparse.worker import block
from onemesh.tensors.spmd import Resident, in_layout, keep, launch
from onemesh.tensors.tensor import Tensor


@dataclass(eq=False)
class Pattern:
    """Where the entries are, and which ranks hold the rows and the columns."""

    starts: np.ndarray
    indices: np.ndarray
    row_owners: np.ndarray
    column_owners: np.ndarray
    rows: Numbering
    columns: Numbering

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size

    @functools.cached_property
    def order(self) -> np.ndarray | None:
        """The entries by rank, or None if they are so already."""
        if self.rows.in_order:
            return None
        return np.argsort(
            np.repeat(self.row_owners.astype(np.min_scalar_type(self.rows.mesh.size)), np.diff(self.starts)),
            kind="stable",
        )

    @functools.cached_property
    def counts(self) -> list[int]:
        """Of each rank's entries."""
        return np.bincount(self.row_owners, np.diff(self.starts), self.rows.mesh.size).astype(int).tolist()

    def row_of_each_entry(self) -> np.ndarray:
        return np.repeat(np.arange(self.shape[0]), np.diff(self.starts))

    def uploaded(self, entries: np.ndarray) -> Tensor:
        ordered = np.require(entries if self.order is None else entries[self.order], requirements=["W", "C"])
        return in_layout(torch.from_numpy(ordered), row_layout(self.rows.mesh, self.counts))


@dataclass(eq=False)
class Stored:
    pattern: Pattern
    blocks: Resident
    dtype: torch.dtype
    near_null_space: np.ndarray | None = None
    tracked: torch.Tensor | None = None  # the values, if they need a gradient
    values: np.ndarray | None = (
        None  # as they were first given, so that multigrid need not wait for the workers
    )

    @staticmethod
    def of(
        matrix: CsrArray,
        row_owners: np.ndarray,
        column_owners: np.ndarray,
        rows: Numbering,
        columns: Numbering,
    ) -> "Stored":
        pattern = Pattern(
            matrix.indptr.copy(), matrix.indices.copy(), row_owners, column_owners, rows, columns
        )
        blocks = shared_out(matrix, rows.mesh, row_owners, column_owners)
        return Stored(
            pattern, blocks, torch.from_numpy(np.empty(0, matrix.dtype)).dtype, values=matrix.data.copy()
        )

    def with_values(self, values: np.ndarray, tracked: torch.Tensor | None) -> "Stored":
        pieces = self.pattern.uploaded(values)
        blocks = keep(block.refill, pieces.device_mesh, self.blocks, pieces)
        return replace(self, blocks=blocks, dtype=pieces.dtype, tracked=tracked, values=None)

    def fetched(self) -> CsrArray:
        """The first values are given up here: only the workers need them after that."""
        pattern, mesh, values, self.values = self.pattern, self.pattern.rows.mesh, self.values, None
        if values is None:
            outputs = [(row_layout(mesh, pattern.counts), self.dtype)]
            values = launch(block.values, mesh, self.blocks, outputs=outputs)[0].to_torch().numpy()
            if pattern.order is not None:
                values[pattern.order] = values.copy()
        return sparse.csr_array((values, pattern.indices.copy(), pattern.starts.copy()), pattern.shape)

    @functools.cached_property
    def adjoint(self) -> "Stored":
        own = self.pattern
        matrix = sparse.csr_array(self.fetched().conj().T)
        turned = Stored.of(matrix, own.column_owners, own.row_owners, own.columns, own.rows)
        return replace(turned, near_null_space=self.near_null_space)

    @functools.cached_property
    def hierarchy(self) -> Resident:
        pattern = self.pattern
        return multigrid.build(
            self.fetched(), self.blocks, pattern.rows.mesh, pattern.row_owners, self.near_null_space
        )

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        """Stored rows of the columns' numbering give those of the rows'."""
        if torch.is_grad_enabled() and (x.requires_grad or self.tracked is not None):
            return _Product.apply(self, x, self.tracked)
        rows = self.pattern.rows
        return launch(
            block.multiply, rows.mesh, self.blocks, x, outputs=[(rows.layout(x.shape[1:]), x.dtype)]
        )[0]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Stored, x: torch.Tensor, values: torch.Tensor | None) -> torch.Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(None if values is None else x)
        return matrix.multiply(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        matrix, pattern, of_values = ctx.matrix, ctx.matrix.pattern, None
        gradient = pattern.rows.placed(gradient)
        if ctx.needs_input_grad[2]:  # The values are the controller's, so their gradient is computed here.
            left = pattern.rows.fetch(gradient)[pattern.row_of_each_entry()]
            products = left * pattern.columns.fetch(*ctx.saved_tensors)[pattern.indices].conj()
            of_values = products.sum(1) if products.ndim == 2 else products
            of_values = (of_values if matrix.tracked.is_complex() else of_values.real).to(matrix.tracked)
        return None, matrix.adjoint.multiply(gradient) if ctx.needs_input_grad[1] else None, of_values

"""The controller's side of `deposit` and `sample`. Each is the other's adjoint."""

from typing import Any, NamedTuple

import torch

from onemesh.layout.halos import Tiling
from onemesh.layout.layout import Layout, Split
from onemesh.layout.mesh import DeviceMesh
from onemesh.science.irregular.numbering import Numbering
from onemesh.science.particles import cells
from onemesh.science.particles.cloud import Space
from onemesh.tensors.spmd import in_layout, launch
from onemesh.tensors.tensor import Tensor, layout_of


def grid_of(x: object, mesh: DeviceMesh, space: Space, name: str) -> Layout:
    """The layout of a tensor's last dimensions, which are the box's axes."""
    ndim = len(space.low)
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}.")
    if x.ndim < ndim or any(size < 2 - periodic for size, periodic in zip(x.shape[-ndim:], space.periodic)):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but the box needs a dimension for each of its {ndim} axes, with a "
            "point at each closed wall."
        )
    if isinstance(x, Tensor) and (layout := layout_of(x)).mesh.workers == mesh.workers:
        return Layout(layout.mesh, layout.splits[-ndim:]).ordered()
    return Layout.replicated(mesh, x.shape[-ndim:])


class Transfer(NamedTuple):
    """Between a grid that has its components in one first dimension, and stored rows with a column for each."""

    space: Space
    grid: Layout
    numbering: Numbering
    positions: torch.Tensor

    def deposit(self, weights: torch.Tensor) -> torch.Tensor:
        if weights.requires_grad and torch.is_grad_enabled():
            return _Linear.apply(self, True, weights)
        mesh, given = self.grid.mesh, (self.positions, self.numbering.placed(weights))
        # Each copy of a replicated grid gets its own workers' particles.
        copies = tuple(axis for axis in range(mesh.ndim) if axis not in self.grid.split_axes)
        layout = Layout(mesh, self._with_components(weights.shape[1]).splits, copies)
        return launch(
            cells.deposit, mesh, self.space, Tiling.of(self.grid), *given, outputs=[(layout, weights.dtype)]
        )[0]

    def sample(self, field: torch.Tensor) -> torch.Tensor:
        placed = in_layout(field, self._with_components(len(field)))
        if placed.requires_grad and torch.is_grad_enabled():
            return _Linear.apply(self, False, placed)
        given, output = (
            (self.space, Tiling.of(self.grid), self.positions, placed),
            self.numbering.layout([len(field)]),
        )
        return launch(cells.sample, self.grid.mesh, *given, outputs=[(output, field.dtype)])[0]

    def _with_components(self, count: int) -> Layout:
        return self.grid.with_splits([Split.whole(count), *self.grid.splits])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: Transfer, deposits: bool, x: torch.Tensor) -> torch.Tensor:
        ctx.transfer, ctx.deposits = transfer._replace(positions=transfer.positions.clone()), deposits
        return transfer.deposit(x) if deposits else transfer.sample(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None, torch.Tensor]:
        return None, None, ctx.transfer.sample(gradient) if ctx.deposits else ctx.transfer.deposit(gradient)

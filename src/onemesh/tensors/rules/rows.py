"""Reorders the rows of a split dimension, as a shuffle or a beam search does, and leaves the result split."""

from typing import Any

import torch

from onemesh.layout.layout import Layout, Split
from onemesh.layout.mesh import ranks_along
from onemesh.protocol.commands import PerRank
from onemesh.tensors import pieces
from onemesh.tensors.calls import Call, Composite, Operand
from onemesh.tensors.rules.shares import funnelled, placed, settled_layout
from onemesh.worker.kernels import lookup

# For fewer elements, an all-reduce of the whole result costs no more than the latency of an exchange.
_LEAST = 1 << 14


def reordering(call: Call, x: Operand, dim: int, index: Operand, wraps: bool) -> Composite | None:
    """For a result about as large as `x`. A much larger one is better made from a gathered `x`."""
    if not (index.ndim == 1 and x.is_split(dim) and _LEAST <= call.result.numel() <= 2 * x.numel()):
        return None

    def reordered(x: torch.Tensor, *args: Any) -> torch.Tensor:
        index = args[0][dim] if wraps else args[1]
        before = funnelled(settled_layout(x), dim, [dim])
        mesh, axes = before.mesh, before.splits[dim].axes
        after = before.with_split(dim, Split.whole(len(index)).over(mesh, axes))
        edges = [layout.splits[dim].edges for layout in (before, after)]
        peers = PerRank([ranks_along(mesh, rank, axes) for rank in range(mesh.size)])
        arguments = (
            placed(x, before),
            dim,
            placed(index, Layout.replicated(mesh, index.shape)),
            wraps,
            peers,
            edges,
        )
        return pieces.launch(lookup.exchange_rows, mesh, *arguments, outputs=[(after, x.dtype)])[0]

    return Composite(reordered)

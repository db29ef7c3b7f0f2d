"""Reorders the rows of a split dimension, as a shuffle or a beam search does, and leaves the result split."""

from collections.abc import Sequence
from typing import Any

import torch

from onemesh import devices
from onemesh.layout.layout import Layout, Split
from onemesh.layout.mesh import ranks_along
from onemesh.ops.indexing.lookup import _localised
from onemesh.ops.shares import funnelled, placed, reduced_layout
from onemesh.runtime.protocol.commands import PerRank
from onemesh.sharding.calls import Call, Composite, Operand
from onemesh.tensors import spmd


def exchange_rows(
    comm: Any, x: torch.Tensor, dim: int, index: torch.Tensor, wraps: bool, peers: Sequence[int], edges: Any
) -> torch.Tensor:
    """This worker's part of `x.index_select(dim, index)`. Each row travels straight to where it is wanted.

    `edges` are two lists: where each of `peers` begins in `x`, and in the result.
    """
    held, wanted = edges
    me = peers.index(comm.rank)
    # The sizes of the messages depend on the index, so the host must read it.
    index, upload = _localised(index.cpu(), x, dim, (0, held[-1]), wraps)[0], devices.get(x.device).upload
    owners = torch.bucketize(index, index.new_tensor(held[1:]), right=True)
    rows = x.movedim(dim, 0)
    sources, order = owners[wanted[me] : wanted[me + 1]].sort(stable=True)
    arrived = rows.new_empty(len(order), *rows.shape[1:])
    sends, receives = [arrived[:0]] * comm.size, [arrived[:0]] * comm.size
    for place, room in enumerate(arrived.split(sources.bincount(minlength=len(peers)).tolist())):
        part = slice(wanted[place], wanted[place + 1])
        sends[peers[place]] = rows.index_select(0, upload(index[part][owners[part] == me] - held[me]))
        receives[peers[place]] = room
    comm.all_to_all(receives, sends)
    return torch.empty_like(arrived).index_copy_(0, upload(order), arrived).movedim(0, dim)


# For fewer elements, an all-reduce of the whole result costs no more than the latency of an exchange.
_LEAST = 1 << 14


def reordering(call: Call, x: Operand, dim: int, index: Operand, wraps: bool) -> Composite | None:
    """For a result about as large as `x`. A much larger one is better made from a gathered `x`."""
    if not (index.ndim == 1 and x.is_split(dim) and _LEAST <= call.result.numel() <= 2 * x.numel()):
        return None

    def reordered(x: torch.Tensor, *args: Any) -> torch.Tensor:
        index = args[0][dim] if wraps else args[1]
        before = funnelled(reduced_layout(x), dim, [dim])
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
        return spmd.launch(exchange_rows, mesh, *arguments, outputs=[(after, x.dtype)])[0]

    return Composite(reordered)

"""Which of the user's rows each worker holds, when a partition or migration has scattered them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import onemesh.ops  # noqa: F401  (The tensors made here may be a script's first, and need `__torch_dispatch__`.)
from onemesh.layout.layout import Layout, Split
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.spans import even_counts
from onemesh.science.irregular import shuffles
from onemesh.tensors.spmd import in_layout, launch
from onemesh.tensors.tensor import Tensor, as_plain


def row_layout(mesh: DeviceMesh, counts: Sequence[int], trailing: Sequence[int] = ()) -> Layout:
    """Each rank holds the next `counts[rank]` rows."""
    rows = Split.of_lengths(tuple(range(mesh.ndim)), counts)
    return Layout(mesh, (rows, *map(Split.whole, trailing)))


@dataclass(frozen=True, eq=False)
class Numbering:
    """Stored row k is the user's row `ids[k]`. Each rank holds `counts[rank]` stored rows."""

    mesh: DeviceMesh
    counts: tuple[int, ...]
    ids: Tensor
    in_order: bool = False

    @staticmethod
    def of_owners(mesh: DeviceMesh, owners: np.ndarray) -> "Numbering":
        counts = tuple(np.bincount(owners, minlength=mesh.size).tolist())
        ids = np.argsort(owners, kind="stable")
        stored = in_layout(torch.from_numpy(ids), row_layout(mesh, counts))
        return Numbering(mesh, counts, stored, bool((np.diff(owners) >= 0).all()))

    @property
    def size(self) -> int:
        return sum(self.counts)

    def layout(self, trailing: Sequence[int] = ()) -> Layout:
        return row_layout(self.mesh, self.counts, trailing)

    def placed(self, stored: torch.Tensor) -> Tensor:
        """Stored rows at their owners. Ops are free to leave their results elsewhere."""
        return in_layout(stored, self.layout(stored.shape[1:]))

    def stored(self, rows: torch.Tensor) -> Tensor:
        """A new tensor of stored rows, from rows in the user's order."""
        return _Renumber.apply(rows, self, False)

    def user_order(self, stored: torch.Tensor) -> Tensor:
        return _Renumber.apply(stored, self, True)

    def fetch(self, stored: Tensor) -> torch.Tensor:
        """Stored rows as a plain tensor in the user's order."""
        rows = stored.to_torch()
        return rows if self.in_order else rows[shuffles.inverse(self.ids.to_torch())]

    def owners(self) -> np.ndarray:
        """The rank that holds each of the user's rows."""
        owners = np.empty(self.size, np.int64)
        owners[self.ids.numpy()] = np.repeat(np.arange(self.mesh.size), self.counts)
        return owners


class _Renumber(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, numbering: Numbering, to_user: bool) -> torch.Tensor:
        ctx.numbering, ctx.to_user = numbering, to_user
        ctx.plain = rows.device if type(rows) in (torch.Tensor, torch.nn.Parameter) else None
        if numbering.in_order:
            return numbering.placed(rows.detach()).clone()
        counts = even_counts(numbering.size, numbering.mesh.size)
        source, target = row_layout(numbering.mesh, counts, rows.shape[1:]), numbering.layout(rows.shape[1:])
        source, target = (target, source) if to_user else (source, target)
        shuffle = shuffles.to_user_order if to_user else shuffles.from_user_order
        starts = list(itertools.accumulate(counts[:-1], initial=0))
        arguments = (in_layout(rows.detach(), source), numbering.ids, starts)
        return launch(shuffle, numbering.mesh, *arguments, outputs=[(target, rows.dtype)])[0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        gradient = _Renumber.apply(gradients[0], ctx.numbering, not ctx.to_user)
        return gradient if ctx.plain is None else as_plain(gradient, ctx.plain), None, None

"""What a mask picks out of this worker's piece. Results of unknown length come with that length."""

from typing import Any

import torch

Found = tuple[list[torch.Tensor], int]


def nonzero(comm: Any, mask: torch.Tensor, dim: int, start: int) -> Found:
    places = mask.nonzero()
    places[:, dim] += start
    return [places], len(places)


def repeated(comm: Any, repeats: torch.Tensor, start: int) -> Found:
    owners = torch.repeat_interleave(repeats) + start
    return [owners], len(owners)


def select(comm: Any, x: torch.Tensor, mask: torch.Tensor, dim: int) -> Found:
    chosen = torch.ops.aten.index(x, [*[None] * dim, mask])
    return [chosen], chosen.shape[dim]


def count(comm: Any, mask: torch.Tensor) -> int:
    return int(mask.sum())


def fill(comm: Any, x: torch.Tensor, mask: torch.Tensor, dim: int, values: torch.Tensor, add: bool) -> Any:
    return torch.ops.aten.index_put(x, [*[None] * dim, mask], values, add)

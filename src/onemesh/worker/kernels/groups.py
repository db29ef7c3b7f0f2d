"""Kernels for rows that belong to groups of different lengths."""

from collections.abc import Sequence
from typing import Any

import torch

from onemesh.worker.steps import resolve


def grouped_mm(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, start: int) -> torch.Tensor:
    """Group by group, since a piece's strides may not be the multiples that the fused kernel demands.

    The groups run along the rows of `a` if `b` has a matrix for each, or else along the inner dimension.
    This worker's share of them begins at `start`.
    """
    edges = [0, *(ends - start).clamp(min=0).tolist()]
    groups = list(map(slice, edges, edges[1:]))
    if b.ndim == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    result = a.new_zeros(len(a), b.shape[-1])
    for group, matrix in zip(groups, b):
        result[group] = a[group] @ matrix
    return result


def ctc(function: str, rows: tuple[int, int], width: int, *args: Any) -> Any:
    """A CTC loss or its gradient for some rows of a batch. `width` is that of the whole batch's table."""
    place = 2 if "backward" in function else 1
    targets, inputs, lengths = args[place : place + 3]
    own = (_targets_of(targets, lengths, *rows), inputs[slice(*rows)], lengths[slice(*rows)])
    result = resolve(function)(*args[:place], *own, *args[place + 3 :])
    if "backward" in function:
        return result
    return result[0], torch.nn.functional.pad(result[1], (0, width - result[1].shape[-1]), value=-torch.inf)


def _targets_of(targets: torch.Tensor, lengths: Sequence[int], start: int, stop: int) -> torch.Tensor:
    return targets if targets.ndim == 2 else targets[sum(lengths[:start]) : sum(lengths[:stop])]

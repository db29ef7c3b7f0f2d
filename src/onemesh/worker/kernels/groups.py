"""Kernels for rows that belong to groups of different lengths."""

from collections.abc import Sequence
from typing import Any

import torch

from onemesh import devices
from onemesh.worker.steps import resolve


def grouped_mm(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, start: int) -> torch.Tensor:
    """The groups run along the rows of `a` if `b` has a matrix for each, or else along the inner dimension.

    This worker's share of them begins at `start`.
    """
    device, length = devices.get(a.device), len(a) if b.ndim == 3 else len(b)
    ends = (ends - start).clamp_(0, length)
    if device.is_host:
        return _group_by_group(a, b, ends.tolist())
    ends = ends.cummax(0).values  # as slices would take them, and so that no kernel asserts
    # Along the inner dimension, the fused kernel asserts unless each group starts on an aligned row.
    if not (device.has_grouped_mm(a, b) and (b.ndim == 3 or (a.stride(0), b.stride(1)) == (1, 1))):
        return _block_by_block(a, b, ends.long(), length)
    result = torch.ops.aten._grouped_mm(a, b, ends.int())
    if b.ndim == 2:
        return result.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    return result.masked_fill_(torch.arange(length, device=a.device)[:, None] >= ends[-1], 0)


def _group_by_group(a: torch.Tensor, b: torch.Tensor, ends: list[int]) -> torch.Tensor:
    groups = list(map(slice, [0, *ends], ends))
    if b.ndim == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    result = a.new_zeros(len(a), b.shape[-1])
    for group, matrix in zip(groups, b):
        result[group] = a[group] @ matrix
    return result


def _block_by_block(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, length: int) -> torch.Tensor:
    """Each group is padded to whole blocks of the mean group's size. That at most doubles the work, whatever the
    groups are, so the host need not know them.
    """
    count, size = len(ends), max(1, -(-length // len(ends)))
    blocks = min(length, length // size + count)
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    needed = (ends - starts + size - 1) // size
    after = needed.cumsum(0)
    numbers = torch.arange(blocks, device=a.device)
    group = torch.searchsorted(after, numbers, right=True).clamp_(max=count - 1)
    first = starts[group] + (numbers - (after - needed)[group]) * size
    places = first[:, None] + torch.arange(size, device=a.device)
    places = places.masked_fill_(places >= ends[group, None], length)  # a spare row

    def in_blocks(rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([rows, rows.new_zeros(1, rows.shape[1])])[places]

    if b.ndim == 2:
        return a.new_zeros(count, len(a), b.shape[1]).index_add_(0, group, in_blocks(a.T).mT @ in_blocks(b))
    result = a.new_zeros(length + 1, b.shape[-1])
    return result.index_copy_(0, places.flatten(), (in_blocks(a) @ b[group]).flatten(0, 1))[:length]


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

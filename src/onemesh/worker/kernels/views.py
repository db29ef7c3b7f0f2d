"""Views whose local form is more than the op itself."""

from collections.abc import Sequence
from typing import Any

import torch

from onemesh.torch_private import lazy_bits
from onemesh.worker.steps import resolve
from onemesh.worker.values import memory_of


def as_strided(whole: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> torch.Tensor:
    """A kernel's result need not begin where its memory does."""
    return whole.as_strided(size, stride, int(whole.storage_offset()) + offset)


def restore(base: torch.Tensor, reshaped: torch.Tensor) -> None:
    """Carry a write to a reshaped piece over to its base, if the reshape had to copy."""
    if memory_of(base) != memory_of(reshaped):
        base.copy_(reshaped.reshape(base.shape))


def view_with_bits(function: Any, bits: int, tensor: torch.Tensor, /, *args: Any) -> Any:
    """A view that depends on memory. Moves and copies resolve the lazy bits that the user's tensor still has."""
    if lazy_bits(tensor) != bits:
        tensor = tensor.resolve_conj().resolve_neg()
        tensor = tensor.conj_physical().conj() if bits & 1 else tensor
        tensor = torch.ops.aten._neg_view(-tensor) if bits & 2 else tensor
    if not tensor.numel():
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return resolve(function)(tensor, *args)

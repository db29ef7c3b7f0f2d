"""Views whose local form is more than the op itself."""

from collections.abc import Sequence

import torch


def as_strided(whole: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> torch.Tensor:
    """A kernel's result need not begin where its memory does."""
    return whole.as_strided(size, stride, int(whole.storage_offset()) + offset)

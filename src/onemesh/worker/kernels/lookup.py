"""Look-ups by global index in a table of which this worker holds one range."""

from typing import Any

import torch

from onemesh.worker.steps import resolve


def embedding(weight: torch.Tensor, indices: torch.Tensor, start: int, rows: int) -> torch.Tensor:
    """Zeros for the rows that other workers hold. An index that none holds fails as it does in torch."""
    local = indices - start
    elsewhere = (indices >= 0) & (indices < rows) & ((local < 0) | (local >= len(weight)))
    return torch.embedding(weight, local.masked_fill_(elsewhere, 0)).masked_fill_(elsewhere[..., None], 0)


def on_classes(function: Any, place: int, span: tuple[int, int], classes: int, /, *args: Any) -> Any:
    """A negative log likelihood that ignores other workers' classes. `args[place]` is the target."""
    target, weight, reduction, ignored, *rest = args[place:]
    target = target.long()
    elsewhere = (target >= 0) & (target < classes) & ((target < span[0]) | (target >= span[1]))
    skip = -classes - 1
    local = (target - span[0]).clamp_(min=-classes).masked_fill_(elsewhere | (target == ignored), skip)
    return resolve(function)(*args[:place], local, weight, reduction, skip, *rest)

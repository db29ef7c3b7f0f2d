"""Meta tensors for `call.result`, where torch's own meta kernel is missing, slow or wrong."""

from collections.abc import Sequence
from typing import Any

import torch

from onemesh import torch_private
from onemesh.tensors.calls import Operand


def blank(shape: Sequence[int], dtype: torch.dtype, order: Any = torch.contiguous_format) -> torch.Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta", memory_format=order)


def image_format(*images: Operand | torch.Tensor) -> torch.memory_format:
    """The order in memory that torch gives a result: channels last, if one of these has them last."""
    for image in images:
        meta = image.meta() if isinstance(image, Operand) else image
        if (found := torch_private.suggested_format(meta)) != torch.contiguous_format:
            return found
    return torch.contiguous_format

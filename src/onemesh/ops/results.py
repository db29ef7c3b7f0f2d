"""The shapes, dtypes and memory formats of results, for rules where torch's meta kernel is missing, slow or wrong."""

from collections.abc import Sequence

import torch

from onemesh.sharding.calls import Operand
from onemesh.torch_compat import internals

HALVES = (torch.float16, torch.bfloat16)
_META = torch.device("meta")


def blank(
    shape: Sequence[int], dtype: torch.dtype, order: torch.memory_format = torch.contiguous_format
) -> torch.Tensor:
    """A meta tensor, for `call.result`."""
    return torch.empty(tuple(shape), dtype=dtype, device=_META, memory_format=order)


def image_format(*images: Operand | torch.Tensor) -> torch.memory_format:
    """The order in memory that torch gives a result: channels last, if one of these has them last."""
    for image in (image for image in images if image.ndim > 3):
        meta = image.meta() if isinstance(image, Operand) else image
        if (found := internals.suggested_format(meta)) != torch.contiguous_format:
            return found
    return torch.contiguous_format


def wide(dtype: torch.dtype, least: torch.dtype = torch.float32) -> torch.dtype:
    return torch.promote_types(dtype, least) if dtype.is_floating_point or dtype.is_complex else dtype


def widened(x: torch.Tensor) -> torch.Tensor:
    """Half types are accumulated in float32, as torch's own kernels do."""
    return x.float() if x.dtype in HALVES else x

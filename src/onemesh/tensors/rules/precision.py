"""The dtypes in which rules accumulate."""

import torch

HALVES = (torch.float16, torch.bfloat16)


def wide(dtype: torch.dtype, least: torch.dtype = torch.float32) -> torch.dtype:
    return torch.promote_types(dtype, least) if dtype.is_floating_point or dtype.is_complex else dtype


def widened(x: torch.Tensor) -> torch.Tensor:
    """Half types are accumulated in float32, as torch's own kernels do."""
    return x.float() if x.dtype in HALVES else x

"""Mixed precision."""

import torch


def autocast(dtype: torch.dtype, enabled: bool = True) -> torch.autocast:
    """Mixed precision on either device type. Our tensors say `cpu`, so torch's lists for the CPU apply."""
    if dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"autocast takes torch.bfloat16 or torch.float16, not {dtype!r}.")
    return torch.autocast("cpu", dtype, enabled)

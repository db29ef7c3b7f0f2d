"""Attention for this worker's queries. torch chooses the kernel for the device."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from onemesh.protocol.pieces import indices


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, causal: Any, scale: Any
) -> torch.Tensor:
    """For causal attention, `causal` is the span of the queries' global positions."""
    if causal and causal != ((0, q.shape[-2]),):
        seen = min(causal[-1][1], k.shape[-2])
        k, v = k[..., :seen, :], v[..., :seen, :]
        mask, causal = indices(causal, q.device)[:, None] >= torch.arange(seen, device=q.device), False
    grouped = q.shape[:-2] != k.shape[:-2]
    return scaled_dot_product_attention(
        q, k, v, mask, is_causal=bool(causal), scale=scale, enable_gqa=grouped
    )


def attend_backward(
    q: Any, k: Any, v: Any, mask: Any, causal: Any, scale: Any, gradient: torch.Tensor
) -> Any:
    """Runs the forward pass again, since what a kernel saves differs from one kernel to the next."""
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    with torch.enable_grad():
        return torch.autograd.grad(attend(q, k, v, mask, causal, scale), (q, k, v), gradient)

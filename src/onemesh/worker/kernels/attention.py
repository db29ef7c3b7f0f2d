"""Attention for this worker's queries. torch chooses the kernel, among the `backends` that the call allowed.

For causal attention, `causal` is the span of the queries' global positions.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from onemesh import devices
from onemesh.layout.spans import Span
from onemesh.torch_private.attention import FusedAttention, Problem, chosen_backend
from onemesh.worker.kernels.creation import indices
from onemesh.worker.settings import settings

Causal = Span | Literal[False]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: Causal,
    scale: float,
    backends: Sequence[int],
) -> Tensor:
    q, k, v, mask, is_causal, _ = _problem(q, k, v, mask, causal, scale)
    with _allowing(backends):
        grouped = q.shape[:-2] != k.shape[:-2]
        return scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=grouped
        )


def attend_saving(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: Causal,
    scale: float,
    backends: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Also gives the log-sum-exp of each query's scores, which with the result is all that backward needs."""
    problem = _problem(q, k, v, mask, causal, scale)
    result, total = _kernel(problem, backends).forward(problem)
    return result, total.unsqueeze(-1)


def attend_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: Causal,
    scale: float,
    backends: Sequence[int],
    gradient: Tensor,
    result: Tensor,
    total: Tensor,
) -> tuple[Tensor, ...]:
    problem = _problem(q, k, v, mask, causal, scale)
    by_q, *others = _kernel(problem, backends).backward(problem, gradient, result, total.squeeze(-1))
    unseen = k.shape[-2] - problem.k.shape[-2]
    return by_q, *(pad(x, (0, 0, 0, unseen)) if unseen else x for x in others)


def _problem(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: Causal, scale: float) -> Problem:
    if causal and causal != ((0, q.shape[-2]),):
        seen = min(causal[-1][1], k.shape[-2])
        mask = indices(causal, q.device)[:, None] >= torch.arange(seen, device=q.device)
        return Problem(q, k[..., :seen, :], v[..., :seen, :], mask, False, scale)
    return Problem(q, k, v, mask, bool(causal), scale)


def _allowing(backends: Sequence[int]) -> contextlib.AbstractContextManager[Any]:
    """A backward pass, or a compiled graph, may run under other settings than its call was made under."""
    if tuple(backends) == settings.attention_backends:
        return contextlib.nullcontext()
    return sdpa_kernel([SDPBackend(backend) for backend in backends], set_priority=True)


def _kernel(problem: Problem, backends: Sequence[int]) -> FusedAttention:
    with _allowing(backends):
        return devices.get(problem.q.device).fused_attention.get(chosen_backend(problem), _UNFUSED)


def _operands(p: Problem) -> list[Tensor]:
    """In at least float32, with keys and values for each head."""
    group = p.q.shape[-3] // p.k.shape[-3] if p.q.ndim > 2 else 1
    k, v = (x.repeat_interleave(group, -3) if group > 1 else x for x in (p.k, p.v))
    return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in (p.q, k, v)]


def _scores(p: Problem, q: Tensor, k: Tensor) -> Tensor:
    scores = (q * p.scale) @ k.mT
    if p.causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        return scores.masked_fill(later, -torch.inf)
    return scores if (bias := p.bias()) is None else scores + bias


def _unfused(p: Problem) -> tuple[Tensor, Tensor]:
    q, k, v = _operands(p)
    scores = _scores(p, q, k)
    return (torch.ops.aten._safe_softmax(scores, -1) @ v).to(p.q.dtype), scores.logsumexp(-1)


def _unfused_backward(p: Problem, gradient: Tensor, result: Tensor, total: Tensor) -> tuple[Tensor, ...]:
    """The weights come from the scores, as in a fused kernel, but not by `total`, in which a huge bias drowns them."""
    q, k, v = _operands(p)
    weights, gradient = torch.ops.aten._safe_softmax(_scores(p, q, k), -1), gradient.to(q.dtype)
    by_scores = torch.ops.aten._softmax_backward_data(gradient @ v.mT, weights, -1, q.dtype) * p.scale
    shared = [by_scores.mT @ q, weights.mT @ gradient]
    if k.shape != p.k.shape:
        shared = [x.unflatten(-3, (p.k.shape[-3], -1)).sum(-3) for x in shared]
    return tuple(x.to(p.q.dtype) for x in (by_scores @ k, *shared))


_UNFUSED = FusedAttention(_unfused, _unfused_backward)

"""Attention on one worker's own tensors: the fused kernel that torch would choose, or else plain products."""

import contextlib
import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from onemesh import devices
from onemesh.runtime.worker.settings import settings
from onemesh.torch_compat.attention import FusedAttention, Problem, chosen_backend


def empty_result(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> Tensor:
    """In memory, heads lie inside queries, as with torch's fused kernels."""
    if q.ndim != 4 or q.is_contiguous():
        return q.new_empty((*q.shape[:-1], v.shape[-1]))
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[-1])).transpose(1, 2)


def allowing(backends: Sequence[int]) -> contextlib.AbstractContextManager[object]:
    """A backward pass, or a compiled graph, may run under other settings than its call was made under."""
    if tuple(backends) == settings.attention_backends:
        return contextlib.nullcontext()
    return sdpa_kernel([SDPBackend(backend) for backend in backends], set_priority=True)


def backend_for(problem: Problem, backends: Sequence[int], in_blocks: bool = False) -> FusedAttention:
    """`in_blocks` says that the keys are only some of those that `total` and the result are of."""
    with allowing(backends):
        fused = devices.get(problem.q.device).fused_attention.get(chosen_backend(problem))
    if fused is None:
        return FusedAttention(_unfused, functools.partial(_unfused_backward, in_blocks=in_blocks))
    return fused.without_batch() if problem.q.ndim == 3 else fused


def _widened_qkv(p: Problem) -> list[Tensor]:
    """q, k and v in at least float32, with keys and values for each head."""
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
    q, k, v = _widened_qkv(p)
    scores = _scores(p, q, k)
    return (torch.ops.aten._safe_softmax(scores, -1) @ v).to(p.q.dtype), scores.logsumexp(-1)


def _unfused_backward(
    p: Problem, gradient: Tensor, result: Tensor, total: Tensor, in_blocks: bool
) -> tuple[Tensor, ...]:
    """The weights come from the scores, as in a fused kernel. If it can be, not by `total`: a huge bias drowns them."""
    q, k, v = _widened_qkv(p)
    scores, gradient = _scores(p, q, k), gradient.to(q.dtype)
    if in_blocks:
        weights = (scores - total[..., None]).exp()
        by_scores = weights * (gradient @ v.mT - (gradient * result).sum(-1, keepdim=True)) * p.scale
    else:
        weights = torch.ops.aten._safe_softmax(scores, -1)
        by_scores = torch.ops.aten._softmax_backward_data(gradient @ v.mT, weights, -1, q.dtype) * p.scale
    shared = [by_scores.mT @ q, weights.mT @ gradient]
    if k.shape != p.k.shape:
        shared = [x.unflatten(-3, (p.k.shape[-3], -1)).sum(-3) for x in shared]
    return tuple(x.to(p.q.dtype) for x in (by_scores @ k, *shared))

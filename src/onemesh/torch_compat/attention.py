"""torch's fused kernels for attention, called one by one, so that the backward pass can be given what it needs.

Each gets its arguments as `scaled_dot_product_attention` would prepare them (see ATen's attention.cpp). Tensors are
(batch, heads, positions, features), and `total` is the log-sum-exp of each query's scores: (batch, heads, positions).
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad
from torch.utils._python_dispatch import _disable_current_modes

from onemesh.torch_compat.internals import is_fake

aten = torch.ops.aten


class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    causal: bool
    scale: float

    def bias(self, hidden: float = -torch.inf) -> Tensor | None:
        """The mask as what is added to the scores."""
        if self.mask is None or self.mask.dtype != torch.bool:
            return self.mask
        return torch.full_like(self.mask, hidden, dtype=self.q.dtype).masked_fill_(self.mask, 0)


class FusedAttention(NamedTuple):
    forward: Callable[[Problem], tuple[Tensor, Tensor]]  # the result and `total`
    backward: Callable[[Problem, Tensor, Tensor, Tensor], tuple[Tensor, ...]]  # from a gradient and those

    def without_batch(self) -> "FusedAttention":
        """For (heads, positions, features). From 2.14, torch gives those a batch of one, and so a fused kernel."""

        def batched(p: Problem) -> Problem:
            mask = p.mask[None] if p.mask is not None and p.mask.ndim == 3 else p.mask
            return Problem(p.q[None], p.k[None], p.v[None], mask, p.causal, p.scale)

        def forward(p: Problem) -> tuple[Tensor, Tensor]:
            result, total = self.forward(batched(p))
            return result[0], total[0]

        def backward(p: Problem, *saved: Tensor) -> tuple[Tensor, ...]:
            return tuple(x[0] for x in self.backward(batched(p), *(x[None] for x in saved)))

        return FusedAttention(forward, backward)


def chosen_backend(problem: Problem) -> SDPBackend:
    """The kernel that torch would use in training, under its present settings."""
    q, k, v, mask, causal, scale = problem
    with _disable_current_modes(), torch.enable_grad():
        q, k, v = (_real(x).detach().requires_grad_() for x in (q, k, v))
        mask = None if mask is None else _real(mask)
        grouped = q.shape[:-2] != k.shape[:-2]
        choice = torch._fused_sdp_choice(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=grouped)
    return SDPBackend(choice)


def _real(x: Tensor) -> Tensor:
    """While Inductor traces, tensors are fake, and torch would choose no fused kernel for those."""
    if not is_fake(x):
        return x
    return torch.empty_strided(x.shape, (*[0] * (x.ndim - 1), x.stride(-1)), dtype=x.dtype, device=x.device)


def _laid_out_as(x: Tensor, like: Tensor) -> Tensor:
    """`x` dense, with its dimensions in the order in memory that `like` has."""
    order = sorted(range(x.ndim), key=lambda dim: -(like.stride()[dim] or torch.inf))
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def _no_seed(x: Tensor) -> Tensor:
    """Without dropout the kernels read none."""
    return x.new_empty((), dtype=torch.int64)


def _cpu(p: Problem) -> tuple[Tensor, Tensor]:
    kernel = aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(*p[:3], 0.0, p.causal, attn_mask=p.bias(), scale=p.scale)


def _cpu_backward(p: Problem, gradient: Tensor, result: Tensor, total: Tensor) -> tuple[Tensor, ...]:
    kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return kernel(gradient, *p[:3], result, total, 0.0, p.causal, attn_mask=p.bias(), scale=p.scale)


def _widened(*tensors: Tensor) -> list[Tensor]:
    """FlashAttention takes features in eights."""
    return [pad(x, (0, -x.shape[-1] % 8)) if x.shape[-1] % 8 else x for x in tensors]


def _flash(p: Problem) -> tuple[Tensor, Tensor]:
    kernel = aten._scaled_dot_product_flash_attention
    result, total, *_ = kernel(*_widened(*p[:3]), 0.0, p.causal, scale=p.scale)
    return result[..., : p.v.shape[-1]], total


def _flash_backward(p: Problem, gradient: Tensor, result: Tensor, total: Tensor) -> tuple[Tensor, ...]:
    lengths, state = (None, None, p.q.shape[2], p.k.shape[2]), p.q.new_empty(2, dtype=torch.uint64)
    tensors = (*_widened(gradient, *p[:3], result), total.contiguous())
    kernel = aten._scaled_dot_product_flash_attention_backward
    gradients = kernel(*tensors, *lengths, 0.0, p.causal, state, _no_seed(p.q), scale=p.scale)
    return tuple(x[..., : p.q.shape[-1]] for x in gradients)


def _efficient_inputs(p: Problem) -> tuple[Tensor | None, ...]:
    """Keys and values for each head, and a full bias whose rows start on multiples of 8."""
    group, length = p.q.shape[1] // p.k.shape[1], p.k.shape[2]
    k, v = (x.repeat_interleave(group, 1) if group > 1 else x for x in (p.k, p.v))
    if (bias := p.bias()) is not None:
        aligned = p.q.new_empty((*bias.shape[:-1], length + -length % 8))[..., :length]
        bias = aligned.copy_(bias).expand(*p.q.shape[:3], length)
    return p.q, k, v, bias


def _efficient(p: Problem) -> tuple[Tensor, Tensor]:
    kernel = aten._scaled_dot_product_efficient_attention
    result, total, *_ = kernel(*_efficient_inputs(p), True, 0.0, p.causal, scale=p.scale)
    return result, total[..., : p.q.shape[2]]


def _efficient_backward(p: Problem, gradient: Tensor, result: Tensor, total: Tensor) -> tuple[Tensor, ...]:
    # The kernel takes the layouts of its own forward pass for granted: heads inside positions, and whole warps.
    result = result.transpose(1, 2).contiguous().transpose(1, 2)
    total = pad(total, (0, 0 if torch.version.hip else -total.shape[2] % 32), value=torch.inf).contiguous()
    seed, wanted = _no_seed(p.q), [True, True, True, False]
    by_q, *shared, _ = aten._scaled_dot_product_efficient_attention_backward(
        gradient, *_efficient_inputs(p), result, total, seed, seed, 0.0, wanted, p.causal, scale=p.scale
    )
    heads = p.k.shape[1]
    return by_q, *(x if x.shape[1] == heads else x.unflatten(1, (heads, -1)).sum(2) for x in shared)


_HIDDEN_FOR_CUDNN = -65504.0  # it mishandles -inf


def _cudnn(p: Problem) -> tuple[Tensor, Tensor]:
    kernel = aten._scaled_dot_product_cudnn_attention
    result, total, *_ = kernel(*p[:3], p.bias(_HIDDEN_FOR_CUDNN), True, 0.0, p.causal, scale=p.scale)
    return result, total.reshape(p.q.shape[:3])


def _cudnn_backward(p: Problem, gradient: Tensor, result: Tensor, total: Tensor) -> tuple[Tensor, ...]:
    # cuDNN's plans are cached by the queries' strides, and take the result's to follow from those.
    gradient, result, seed = _laid_out_as(gradient, p.q), _laid_out_as(result, p.q), _no_seed(p.q)
    saved = (result, total.contiguous()[..., None], seed, seed, p.bias(_HIDDEN_FOR_CUDNN))
    return aten._scaled_dot_product_cudnn_attention_backward(
        gradient, *p[:3], *saved, None, None, p.q.shape[2], p.k.shape[2], 0.0, p.causal, scale=p.scale
    )


ON_CPU = {SDPBackend.FLASH_ATTENTION: FusedAttention(_cpu, _cpu_backward)}
ON_CUDA = {
    SDPBackend.FLASH_ATTENTION: FusedAttention(_flash, _flash_backward),
    SDPBackend.EFFICIENT_ATTENTION: FusedAttention(_efficient, _efficient_backward),
    SDPBackend.CUDNN_ATTENTION: FusedAttention(_cudnn, _cudnn_backward),
}

"""CUDA's three fused kernels for attention: what each takes and gives, round the textbook formula."""

import torch
from torch.nn.attention import SDPBackend

from .ops import kernel

_HALVES = (torch.float16, torch.bfloat16)


@kernel("_fused_sdp_choice")
def _choice(q, k, v, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    flags, sizes = torch.backends.cuda, (q.shape[-1], v.shape[-1])
    regular = q.ndim == 4 and all(x.stride(-1) == 1 for x in (q, k, v))
    aligned = regular and not any(size % 8 for size in sizes)
    square = not causal or q.shape[-2] == k.shape[-2]
    usable = {
        SDPBackend.FLASH_ATTENTION: flags.flash_sdp_enabled()
        and (regular and q.dtype in _HALVES and mask is None and square and sizes[0] == sizes[1]),
        SDPBackend.EFFICIENT_ATTENTION: flags.mem_efficient_sdp_enabled()
        and (aligned and q.dtype != torch.float64 and q.shape[1] == k.shape[1]),
        SDPBackend.CUDNN_ATTENTION: flags.cudnn_sdp_enabled() and aligned and q.dtype in _HALVES,
        SDPBackend.MATH: flags.math_sdp_enabled(),
    }
    for backend in torch._C._get_sdp_priority_order():
        if usable.get(SDPBackend(backend)):
            return backend
    raise RuntimeError("No available kernel. Aborting execution.")


def _scores(q, k, bias, causal, scale):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = q.float() @ k.float().mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if bias is None else scores + bias
    return scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -torch.inf) if causal else scores


def _forward(q, k, v, bias, causal, scale):
    """The result has its heads inside its queries."""
    scores = _scores(q, k, bias, causal, scale)
    total = scores.logsumexp(-1).nan_to_num(neginf=0)
    result = (scores - total[..., None]).exp() @ v.repeat_interleave(q.shape[1] // k.shape[1], 1).float()
    return result.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2), total


def _backward(gradient, q, k, v, bias, result, total, causal, scale):
    """It relies on the forward pass's result and log-sum-exp, as the real ones do."""
    assert total.dtype == torch.float32 and total.shape == q.shape[:3]
    assert gradient.dtype == result.dtype == q.dtype and gradient.shape == result.shape
    group, gradient = q.shape[1] // k.shape[1], gradient.float()
    weights = (_scores(q, k, bias, causal, scale) - total[..., None]).exp()
    keys, values = (x.repeat_interleave(group, 1).float() for x in (k, v))
    by_scores = weights * (gradient @ values.mT - (gradient * result).sum(-1, keepdim=True))
    by_scores *= q.shape[-1] ** -0.5 if scale is None else scale
    shared = (x.unflatten(1, (-1, group)).sum(2) for x in (by_scores.mT @ q.float(), weights.mT @ gradient))
    return tuple(x.to(q.dtype) for x in (by_scores @ keys, *shared))


def _seed():
    return torch.zeros((), dtype=torch.int64)


@kernel("_scaled_dot_product_flash_attention")
def _flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    assert q.dtype in _HALVES and q.shape[-1] % 8 == 0
    state = torch.zeros(2, dtype=torch.uint64)
    return *_forward(q, k, v, None, causal, scale), None, None, q.shape[2], k.shape[2], state, _seed(), None


@kernel("_scaled_dot_product_flash_attention_backward")
def _flash_backward(
    gradient, q, k, v, result, total, starts, _, queries, keys, dropout, causal, *seeds, scale=None
):
    assert q.shape[-1] % 8 == 0 and total.is_contiguous() and starts is None
    assert (queries, keys) == (q.shape[2], k.shape[2])
    return _backward(gradient, q, k, v, None, result, total, causal, scale)


def _require_aligned(bias, q, k):
    if bias is not None:
        assert bias.dtype == q.dtype and bias.shape == (*q.shape[:3], k.shape[2]) and bias.stride(-1) == 1
        assert not any(stride % 8 for stride in bias.stride()[:-1]) and not bias.storage_offset() % 8


@kernel("_scaled_dot_product_efficient_attention")
def _efficient(q, k, v, bias, with_total, dropout=0.0, causal=False, *, scale=None):
    _require_aligned(bias, q, k)
    result, total = _forward(q, k, v, bias, causal, scale)
    padded = torch.nn.functional.pad(total, (0, -q.shape[2] % 32), value=torch.inf)
    return result, padded if with_total else padded[..., :0], _seed(), _seed()


@kernel("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(
    gradient, q, k, v, bias, result, total, seed, offset, dropout, _, causal=False, *, scale=None
):
    _require_aligned(bias, q, k)
    assert result.transpose(1, 2).is_contiguous() and total.shape[2] % 32 == 0
    return *_backward(gradient, q, k, v, bias, result, total[..., : q.shape[2]], causal, scale), None


def _order(x):
    return sorted((dim for dim in range(4) if x.shape[dim] > 1), key=x.stride)


@kernel("_scaled_dot_product_cudnn_attention")
def _cudnn(q, k, v, bias, with_total, dropout=0.0, causal=False, debug=False, *, scale=None):
    result, total = _forward(q, k, v, bias, causal, scale)
    return result, total[..., None], None, None, q.shape[2], k.shape[2], _seed(), _seed(), None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(gradient, q, k, v, result, total, seed, offset, bias, *rest, scale=None):
    assert _order(result) == _order(gradient) == _order(q) and total.shape[3:] == (1,)
    return _backward(gradient, q, k, v, bias, result, total[..., 0], rest[-1], scale)

"""Attention, caught whole: decomposed, it would build the full score matrix.

Batches, heads and queries may be split. Each worker needs all keys and values of its own batches and heads.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from onemesh import torch_private
from onemesh.layout.layout import Layout, Split
from onemesh.one_gpu import autocast
from onemesh.tensors.calls import Call, Kernel, Local, Operand
from onemesh.tensors.factors import Factors, Place, aligned
from onemesh.tensors.rules.precision import wide
from onemesh.tensors.rules.registry import define
from onemesh.tensors.tensor import Tensor, layout_of
from onemesh.torch_private.settings import attention_backends
from onemesh.worker.kernels import attention


def _factors(
    call: Call, q: Operand, k: Operand, v: Operand, mask: Any, causal: bool, *rest: Any
) -> Factors | Local:
    """`rest` has the scale and the kernels allowed and, for the backward pass, tensors that are split as `q` is."""
    if k.shape[:-2] != q.shape[:-2] and (heads := _key_heads(q.layout, k.shape[-3])):
        return _by_groups(call, heads, q, k, v, mask, causal, *rest)
    batch: list[Any] = list(range(q.ndim - 2))
    if k.shape[:-2] != q.shape[:-2]:
        batch[-1] = None  # grouped heads
    queries, keys = [*batch, "q", None], [*batch, None, None]
    inputs = {q: queries, k: keys, v: keys, **dict.fromkeys(rest[2:], queries)}
    if mask is not None:
        inputs[mask] = aligned(mask.ndim, queries)

    def kernel(place: Place) -> Kernel:
        return Kernel(call.op.function, q, k, v, mask, causal and place.spans["q"], *rest)

    return Factors(inputs, [queries, keys, keys] if rest[2:] else [queries, queries], kernel=kernel)


@lru_cache(maxsize=256)
def _key_heads(queries: Layout, count: int) -> Split | None:
    """The split of `count` grouped heads that goes with the queries', if every worker has whole groups."""
    heads, size = queries.splits[-3], queries.shape[-3] // count
    edges = (edge for part in heads.parts for pair in part for edge in pair)
    if not heads.axes or any(edge % size for edge in edges) or any(0 in s for s in queries.local_shapes):
        return None
    return Split(heads.axes, tuple(tuple((a // size, b // size) for a, b in part) for part in heads.parts))


def _by_groups(
    call: Call, heads: Split, q: Operand, k: Operand, v: Operand, mask: Any, causal: bool, *rest: Any
) -> Local:
    splits = q.layout.splits

    def like_queries(shape: Sequence[int]) -> Layout:
        pairs = zip(splits[q.ndim - len(shape) : -1], shape)
        return Layout(
            call.mesh, (*(s if s.size == n else Split.whole(n) for s, n in pairs), Split.whole(shape[-1]))
        )

    keys = {x: Layout(call.mesh, (*splits[:-3], heads, *map(Split.whole, x.shape[-2:]))) for x in (k, v)}
    inputs = [keys.get(x) or like_queries(x.shape) for x in call.operands]
    outputs = [like_queries(result.shape) for result in call.outputs]
    if call.op.function is attention.attend_backward:
        outputs[1:] = [replace(layout, partial=splits[-2].axes) for layout in keys.values()]
    return Local(
        inputs,
        outputs,
        lambda rank: Kernel(call.op.function, q, k, v, mask, causal and q.layout.box(rank)[-2], *rest),
    )


def _result(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> torch.Tensor:
    """In memory, heads lie inside queries, as with torch's fused kernels."""
    if q.ndim != 4 or q.is_contiguous():
        return q.new_empty((*q.shape[:-1], v.shape[-1]))
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[-1])).transpose(1, 2)


def _gradients(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    return tuple(_result(x, x, x) for x in (q, k, v))


def _saved(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    return _result(q, k, v), q.new_empty((*q.shape[:-1], 1), dtype=wide(q.dtype))


attend = define(attention.attend, _factors, _result)
attend_saving = define(attention.attend_saving, _factors, _saved)
attend_backward = define(attention.attend_backward, _factors, _gradients)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: float) -> torch.Tensor:
        ctx.options = causal, scale, backends = causal, scale, attention_backends()
        result, total = attend_saving(q, k, v, mask, *ctx.options)
        ctx.save_for_backward(q, k, v, mask, result, total)
        # Only torch's fused kernels save their result. Elsewhere the caller is free to write to it.
        regular = q.ndim == 4 and q.shape[-1] == v.shape[-1] and all(x.stride(-1) == 1 for x in (q, k, v))
        return result if regular and backends != (SDPBackend.MATH.value,) else result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        *inputs, mask, result, total = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return *attend_backward(*inputs, mask, *ctx.options, gradient, result, total), None, None, None
        q, k, v = (x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs)
        result = _in_steps(q, k, v, mask, 0.0, *ctx.options[:2])
        return *torch.autograd.grad(result, (q, k, v), gradient, create_graph=True), None, None, None


def _in_steps(q: Any, k: Any, v: Any, mask: Any, dropout: float, causal: bool, scale: Any) -> torch.Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -torch.inf)
    grouped = q.ndim > 2 and k.ndim > 2 and k.shape[-3] not in (1, q.shape[-3]) and q.shape[-3] != 1
    math = torch.ops.aten._scaled_dot_product_attention_math
    return math(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped)[0]


def _caught(
    usual: Any,
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if autocast.applies_to((q, k, v, mask)):
        dtype = torch.get_autocast_dtype("cpu")
        low = (torch.float32, torch.float16, torch.bfloat16)
        q, k, v, mask = (x.to(dtype) if x is not None and x.dtype in low else x for x in (q, k, v, mask))
    if not _fits(q, k, v, mask, causal, enable_gqa):
        return usual(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)
    with (
        torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext()
    ):
        learned_mask = mask is not None and mask.requires_grad and torch.is_grad_enabled()
        if dropout or learned_mask or torch_private.forward_ad_active():
            return _in_steps(q, k, v, mask, dropout, causal, scale)
        if q.ndim > 2 and k.shape[-3] != q.shape[-3] and _cuts_groups(q, k, v):
            k, v = (
                x.unsqueeze(-3).expand(*x.shape[:-2], q.shape[-3] // x.shape[-3], -1, -1).flatten(-4, -3)
                for x in (k, v)
            )
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            return _Attention.apply(q, k, v, mask, causal, scale)
        return attend(q, k, v, mask, causal, scale, attention_backends())


def _cuts_groups(q: Any, k: Any, v: Any) -> bool:
    """Whether heads are split in a way that needs a copy of the keys for each query head."""
    if isinstance(q, Tensor) and _key_heads(layout_of(q), k.shape[-3]):
        return False
    return any(isinstance(x, Tensor) and layout_of(x).splits[-3].axes for x in (q, k, v))


def _fits(q: Any, k: Any, v: Any, mask: Any, causal: bool, grouped: bool) -> bool:
    """Whether this is the regular case. torch's own way takes the others, and words their errors."""
    if not (q.ndim == k.ndim == v.ndim >= 2 and q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        return False
    if (
        k.shape[:-1] != v.shape[:-1]
        or q.shape[-1] != k.shape[-1]
        or not (q.numel() and k.numel() and v.numel())
    ):
        return False
    if q.shape[:-2] != k.shape[:-2] and not (
        grouped and q.shape[:-3] == k.shape[:-3] and q.shape[-3] % k.shape[-3] == 0
    ):
        return False
    if mask is None:
        return True
    scores = (*q.shape[:-1], k.shape[-2])
    broadcasts = 2 <= mask.ndim <= q.ndim and all(n in (1, m) for n, m in zip(mask.shape[::-1], scores[::-1]))
    return broadcasts and not causal and mask.dtype in (torch.bool, torch.float32, q.dtype)


torch_private.catch_whole("scaled_dot_product_attention", _caught)

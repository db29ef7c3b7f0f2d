"""Scaled dot-product attention as one op: decomposed, it would build the full score matrix.

Batches, heads and queries may be split. Each worker needs all keys and values of its own batches and heads,
and gathers them, unless `cp` splits them: see `ring_attention.py`.
Kernels, which workers run, come first, and rules after. A user's call enters at `_attention`, near the end.
"""

import contextlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad, scaled_dot_product_attention

from onemesh.layout.layout import Layout, Split
from onemesh.layout.spans import Span
from onemesh.one_gpu import autocast
from onemesh.ops.nn import ring_attention
from onemesh.ops.nn.attention_kernels import allowing, backend_for, empty_result
from onemesh.ops.registry import define
from onemesh.ops.results import wide
from onemesh.ops.shares import indices
from onemesh.sharding.calls import Call, Kernel, Local, Operand
from onemesh.sharding.factors import Factors, Labels, Place, aligned
from onemesh.tensors.tensor import Tensor as MeshTensor
from onemesh.tensors.tensor import layout_of
from onemesh.torch_compat import internals
from onemesh.torch_compat.attention import Problem
from onemesh.torch_compat.settings import attention_backends

Mask = Tensor | None
Causal = Span | bool  # under a causal mask, the global indices of a worker's queries, or True if it has all

# The planner prices a GPU's attention as one kernel, with dropout or not. It sets this to collect the rates.
fused_dropouts: ContextVar[list[float] | None] = ContextVar("fused_dropouts", default=None)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, causal: Causal, scale: float, backends: Sequence[int]
) -> Tensor:
    q, k, v, mask, is_causal, _ = _problem(q, k, v, mask, causal, scale)
    with allowing(backends):
        grouped = q.shape[:-2] != k.shape[:-2]
        return scaled_dot_product_attention(q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=grouped)


def attend_saving(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, causal: Causal, scale: float, backends: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Also gives `total`, the log-sum-exp of each query's scores: with the result, all that backward needs."""
    problem = _problem(q, k, v, mask, causal, scale)
    result, total = backend_for(problem, backends).forward(problem)
    return result, total.unsqueeze(-1)


def attend_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    causal: Causal,
    scale: float,
    backends: Sequence[int],
    gradient: Tensor,
    result: Tensor,
    total: Tensor,
) -> tuple[Tensor, ...]:
    problem = _problem(q, k, v, mask, causal, scale)
    by_q, *others = backend_for(problem, backends).backward(problem, gradient, result, total.squeeze(-1))
    unseen = k.shape[-2] - problem.k.shape[-2]
    return by_q, *(pad(x, (0, 0, 0, unseen)) if unseen else x for x in others)


def _problem(q: Tensor, k: Tensor, v: Tensor, mask: Mask, causal: Causal, scale: float) -> Problem:
    if isinstance(causal, tuple) and causal and causal != ((0, q.shape[-2]),):
        seen = min(causal[-1][1], k.shape[-2])
        mask = indices(causal, q.device)[:, None] >= torch.arange(seen, device=q.device)
        return Problem(q, k[..., :seen, :], v[..., :seen, :], mask, False, scale)
    return Problem(q, k, v, mask, bool(causal), scale)


def _rule(
    call: Call, q: Operand, k: Operand, v: Operand, mask: Operand | None, causal: bool, *rest: object
) -> Factors | Local:
    """`rest` has the scale and the backends and, for the backward pass, tensors that are split as `q` is."""
    grouped = k.shape[:-2] != q.shape[:-2]
    heads = _key_heads(q.layout, k.shape[-3]) if grouped else None
    if ring_attention.suits(q.layout, k.layout) and (heads or not (grouped and q.is_split(-3))):
        leading = (
            (*q.layout.splits[:-3], heads or Split.whole(k.shape[-3])) if grouped else q.layout.splits[:-2]
        )
        return _in_a_ring(call, leading, q, k, v, mask, causal, *rest)
    if heads:
        return _by_groups(call, heads, q, k, v, mask, causal, *rest)
    batch: list[int | str | None] = list(range(q.ndim - 2))
    if grouped:
        batch[-1] = None  # grouped heads
    queries, keys = [*batch, "q", None], [*batch, "k", None]
    inputs: dict[Operand, Labels] = {x: keys if x in (k, v) else queries for x in call.operands}
    if mask is not None:
        inputs[mask] = aligned(mask.ndim, [*batch, "q", "k"])

    def kernel(place: Place) -> Kernel:
        return Kernel(call.op.function, q, k, v, mask, causal and _own(place.spans["q"], q), *rest)

    outputs = [queries, keys, keys] if rest[2:] else [queries, queries]
    return Factors(inputs, outputs, whole="k", kernel=kernel, placed="q", any_length="qk")


def _own(queries: Span, q: Operand) -> Causal:
    return queries == ((0, q.shape[-2]),) or queries


@lru_cache(maxsize=256)
def _key_heads(queries: Layout, count: int) -> Split | None:
    """The split of `count` grouped heads that goes with the queries', if every worker has whole groups."""
    heads, size = queries.splits[-3], queries.shape[-3] // count
    edges = (edge for part in heads.parts for pair in part for edge in pair)
    if not heads.axes or any(edge % size for edge in edges) or queries.has_empty_piece:
        return None
    return Split(heads.axes, tuple(tuple((a // size, b // size) for a, b in part) for part in heads.parts))


def _like(layout: Layout, shape: Sequence[int]) -> Layout:
    """For a tensor that broadcasts against another but for its last dimension, which is whole."""
    pairs = zip(layout.splits[len(layout.splits) - len(shape) : -1], shape)
    leading = (split if split.size == size else Split.whole(size) for split, size in pairs)
    return Layout(layout.mesh, (*leading, Split.whole(shape[-1])))


def _in_a_ring(
    call: Call,
    leading: Sequence[Split],
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None,
    causal: bool,
    *rest: object,
) -> Local:
    """`leading` are the splits of the keys' batches and heads."""
    queries, keys = q.layout.splits[-2], k.layout.splits[-2]
    shares = ring_attention.Shares(queries, keys, causal or mask is not None)
    layouts = {x: _like(q.layout, x.shape) for x in call.operands}
    layouts |= {x: Layout(call.mesh, (*leading, keys, Split.whole(x.shape[-1]))) for x in (k, v)}
    if mask is not None:
        layouts[mask] = _like(q.layout.with_split(-2, shares.dealt(queries)), mask.shape)
    if call.op.function is attend_backward:
        kernel = Kernel(ring_attention.backward, q, k, v, mask, causal, shares, *rest)
        outputs = [layouts[x] for x in (q, k, v)]
    else:
        saving = call.op.function is attend_saving
        kernel = Kernel(ring_attention.forward, q, k, v, mask, causal, shares, *rest, saving)
        outputs = [_like(q.layout, result.shape) for result in call.outputs]
    return Local([layouts[x] for x in call.operands], outputs, kernel, joint=queries.axes)


def _by_groups(
    call: Call, heads: Split, q: Operand, k: Operand, v: Operand, mask: object, causal: bool, *rest: object
) -> Local:
    """Grouped-query attention, with keys and values split by `heads` and everything else as `q` is."""
    splits = q.layout.splits
    keys = {x: Layout(call.mesh, (*splits[:-3], heads, *map(Split.whole, x.shape[-2:]))) for x in (k, v)}
    inputs = [keys.get(x) or _like(q.layout, x.shape) for x in call.operands]
    outputs = [_like(q.layout, result.shape) for result in call.outputs]
    if call.op.function is attend_backward:
        outputs[1:] = [Layout(call.mesh, layout.splits, splits[-2].axes) for layout in keys.values()]

    def kernel(rank: int) -> Kernel:
        return Kernel(call.op.function, q, k, v, mask, causal and _own(q.layout.box(rank)[-2], q), *rest)

    return Local(inputs, outputs, kernel if causal and splits[-2].axes else kernel(0))


def _meta_gradients(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, ...]:
    return tuple(empty_result(x, x, x) for x in (q, k, v))


def _meta_saved(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, ...]:
    return empty_result(q, k, v), q.new_empty((*q.shape[:-1], 1), dtype=wide(q.dtype))


_attend = define(attend, _rule, empty_result)
_attend_saving = define(attend_saving, _rule, _meta_saved)
_attend_backward = define(attend_backward, _rule, _meta_gradients)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, causal: bool, scale: float) -> Tensor:
        ctx.options = causal, scale, backends = causal, scale, attention_backends()
        result, total = _attend_saving(q, k, v, mask, *ctx.options)
        ctx.save_for_backward(q, k, v, mask, result, total)
        # Only torch's fused kernels save their result. Elsewhere the caller is free to write to it.
        regular = q.ndim == 4 and q.shape[-1] == v.shape[-1] and all(x.stride(-1) == 1 for x in (q, k, v))
        return result if regular and backends != (SDPBackend.MATH.value,) else result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, mask, result, total = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return *_attend_backward(*inputs, mask, *ctx.options, gradient, result, total), None, None, None
        q, k, v = (x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs)
        result = _decomposed(q, k, v, mask, 0.0, *ctx.options[:2])
        return *torch.autograd.grad(result, (q, k, v), gradient, create_graph=True), None, None, None


def _decomposed(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, dropout: float, causal: bool, scale: float | None
) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -torch.inf)
    grouped = q.ndim > 2 and k.ndim > 2 and k.shape[-3] not in (1, q.shape[-3]) and q.shape[-3] != 1
    math = torch.ops.aten._scaled_dot_product_attention_math
    return math(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped)[0]


def _attention(
    usual: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if autocast.applies_to((q, k, v, mask)):
        dtype = torch.get_autocast_dtype("cpu")
        low = (torch.float32, torch.float16, torch.bfloat16)
        q, k, v = (x.to(dtype) if x.dtype in low else x for x in (q, k, v))
        mask = mask.to(dtype) if mask is not None and mask.dtype in low else mask
    if not _is_regular(q, k, v, mask, causal, enable_gqa):
        return usual(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)
    autocasting = torch.is_autocast_enabled("cpu")
    with torch.autocast("cpu", enabled=False) if autocasting else contextlib.nullcontext():
        mask_needs_grad = mask is not None and mask.requires_grad and torch.is_grad_enabled()
        if dropout and (rates := fused_dropouts.get()) is not None:
            rates.append(dropout)
            dropout = 0.0
        if dropout or mask_needs_grad or internals.forward_ad_active():
            return _decomposed(q, k, v, mask, dropout, causal, scale)
        if q.ndim > 2 and k.shape[-3] != q.shape[-3] and _cuts_groups(q, k, v):
            k, v = (
                x.unsqueeze(-3).expand(*x.shape[:-2], q.shape[-3] // x.shape[-3], -1, -1).flatten(-4, -3)
                for x in (k, v)
            )
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            return _Attention.apply(q, k, v, mask, causal, scale)
        return _attend(q, k, v, mask, causal, scale, attention_backends())


def _cuts_groups(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether heads are split in a way that needs a copy of the keys for each query head."""
    if isinstance(q, MeshTensor) and _key_heads(layout_of(q), k.shape[-3]):
        return False
    return any(isinstance(x, MeshTensor) and layout_of(x).splits[-3].axes for x in (q, k, v))


def _is_regular(q: Tensor, k: Tensor, v: Tensor, mask: Mask, causal: bool, grouped: bool) -> bool:
    """Whether our op takes these arguments. torch's own code takes the others, and raises their errors."""
    if not (q.ndim == k.ndim == v.ndim >= 2 and q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        return False
    if k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1] or 0 in (q.numel(), k.numel(), v.numel()):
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


internals.catch_whole("scaled_dot_product_attention", _attention)

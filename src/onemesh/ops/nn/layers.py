"""Layers that torch fuses into one op."""

from collections.abc import Sequence
from typing import Any

import torch

from onemesh.layout import spans
from onemesh.ops.registry import composite, dims_of, rule
from onemesh.ops.results import blank, widened
from onemesh.sharding.calls import Call, Composite, Kernel, Operand
from onemesh.sharding.factors import Factors, Place
from onemesh.sharding.op_table import Op, aten, handler
from onemesh.tensors.fallback import run_here
from onemesh.torch_compat import internals


@rule(aten.glu.default)
def _glu(call: Call, x: Operand, dim: int) -> Factors | Composite:
    labels = [None if d in dims_of(x.ndim, dim) else d for d in range(x.ndim)]
    if x.is_split(dim):
        return Composite(lambda x, dim: (halves := widened(x).chunk(2, dim))[0] * halves[-1].sigmoid())
    return Factors({x: labels}, [labels])


@composite(aten.glu_backward.default)
def _glu_backward(gradient: torch.Tensor, x: torch.Tensor, dim: int) -> torch.Tensor:
    value, gate = widened(x).split([x.shape[dim] // 2] * 2, dim)
    gate = gate.sigmoid()
    return torch.cat([gradient * gate, gradient * value * gate * (1 - gate)], dim)


@composite(aten.log_sigmoid_forward.default)
def _log_sigmoid(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The second result is scratch space, whose shape differs from one device type to the next."""
    return -torch.nn.functional.softplus(-x, threshold=50), torch.empty_like(x)


@composite(aten.log_sigmoid_backward.default)
def _log_sigmoid_backward(gradient: torch.Tensor, x: torch.Tensor, scratch: torch.Tensor) -> torch.Tensor:
    return gradient * torch.sigmoid(-widened(x))


def _others(x: torch.Tensor, dim: int) -> Sequence[int]:
    return [d for d in range(x.ndim) if d != dim % x.ndim]


@composite(aten._weight_norm_interface.default)
def _weight_norm(v: torch.Tensor, g: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    v = widened(v)
    norms = torch.linalg.vector_norm(v, 2, _others(v, dim), keepdim=True) if v.ndim > 1 else v.abs()
    return v * (g / norms), norms


@composite(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(gradient: Any, v: Any, g: Any, norms: Any, dim: int) -> tuple[Any, Any]:
    along = widened(gradient) * v
    along = (along.sum(_others(v, dim), keepdim=True) if v.ndim > 1 else along) / norms
    return (gradient - v * (along / norms)) * (g / norms), along


rule(aten.grid_sampler_2d.default, "nchw,nijk->ncij", whole="hwk")
rule(aten.grid_sampler_3d.default, "ncdhw,nijkl->ncijk", whole="dhwl")
rule(aten.grid_sampler_2d_backward.default, "ncij,nchw,nijk->nchw,nijk", whole="hwk")
rule(aten.grid_sampler_3d_backward.default, "ncijk,ncdhw,nijkl->ncdhw,nijkl", whole="dhwl")


@rule(aten.affine_grid_generator.default)
def _affine_grid(call: Call, theta: Operand, size: Sequence[int], aligned: bool) -> Factors:
    def kernel(place: Place) -> Kernel:
        return call.kernel(size=[spans.length(place.spans["n"]), *size[1:]])

    return Factors({theta: ["n", None, None]}, [["n", *[None] * (len(size) - 1)]], kernel=kernel)


@handler(aten._nested_tensor_from_mask.default)
def _nest(op: Op, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A nested tensor has no shape to split, so it lives in this process."""
    return run_here(op, args, kwargs)


def _lstm(usual: Any, *args: Any) -> Any:
    """Step by step, in ops that split by batch. oneDNN's fused layer does not, and GPUs lack it."""
    with internals.without_onednn():
        return usual(*args)


internals.catch_whole("lstm.input", _lstm)


def _pack(usual: Any, x: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
    """The sizes of the steps stay plain, since torch's recurrent layers read their memory."""
    x, lengths = x.transpose(0, 1) if batch_first else x, lengths.cpu()
    places = torch.arange(x.shape[:2].numel()).view(x.shape[:2])
    places, sizes = aten._pack_padded_sequence(places, lengths, False)
    return x[places // x.shape[1], places % x.shape[1]], sizes


internals.catch_whole("_pack_padded_sequence", _pack)


@rule([aten._native_multi_head_attention.default, aten._transformer_encoder_layer_fwd.default])
def _fused_attention(call: Call, x: Operand, *args: Any) -> Factors:
    """What `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` run in inference."""
    mask, rows = call.argument("mask"), ["n", None, None]
    inputs: dict[Any, Any] = {x: rows}
    if mask is not None and (mask.ndim == 4 or call.argument("mask_type") == 1):
        inputs[mask] = ["n", *[None] * (mask.ndim - 1)]
    result = blank(x.shape, x.dtype)
    if call.op.func is aten._transformer_encoder_layer_fwd.default:
        call.result = result
        return Factors(inputs, [rows])
    batch, length, _ = x.shape
    heads = [] if call.argument("average_attn_weights") else [call.argument("num_head")]
    call.result = (
        result,
        result.new_empty(batch, *heads, length, length) if call.argument("need_weights") else None,
    )
    return Factors({**inputs, args[0]: rows, args[1]: rows}, [rows, [*rows, *[None] * len(heads)]])

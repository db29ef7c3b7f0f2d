"""Rules for the smaller layers: GLU, log-sigmoid, weight norm, grid sampling, RNNs and fused inference."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from onemesh.layout import spans
from onemesh.ops.registry import composite, dims_of, rule
from onemesh.ops.results import blank, widened
from onemesh.sharding.calls import Call, Composite, Kernel, Operand
from onemesh.sharding.factors import Factors, Place
from onemesh.sharding.op_table import Op, aten, handler
from onemesh.tensors.fallback import run_on_controller
from onemesh.torch_compat import internals


@rule(aten.glu.default)
def _glu(call: Call, x: Operand, dim: int) -> Factors | Composite:
    labels = [None if d in dims_of(x.ndim, dim) else d for d in range(x.ndim)]
    if x.is_split(dim):
        return Composite(lambda x, dim: (halves := widened(x).chunk(2, dim))[0] * halves[-1].sigmoid())
    return Factors({x: labels}, [labels])


@composite(aten.glu_backward.default)
def _glu_backward(gradient: Tensor, x: Tensor, dim: int) -> Tensor:
    value, gate = widened(x).split([x.shape[dim] // 2] * 2, dim)
    gate = gate.sigmoid()
    return torch.cat([gradient * gate, gradient * value * gate * (1 - gate)], dim)


@composite(aten.log_sigmoid_forward.default)
def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    """The second result is scratch space, whose shape differs from one device type to the next."""
    return -torch.nn.functional.softplus(-x, threshold=50), torch.empty_like(x)


@composite(aten.log_sigmoid_backward.default)
def _log_sigmoid_backward(gradient: Tensor, x: Tensor, scratch: Tensor) -> Tensor:
    return gradient * torch.sigmoid(-widened(x))


def _other_dims(x: Tensor, dim: int) -> list[int]:
    return [d for d in range(x.ndim) if d != dim % x.ndim]


@composite(aten._weight_norm_interface.default)
def _weight_norm(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    v = widened(v)
    norms = torch.linalg.vector_norm(v, 2, _other_dims(v, dim), keepdim=True) if v.ndim > 1 else v.abs()
    return v * (g / norms), norms


@composite(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(
    gradient: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, ...]:
    along = widened(gradient) * v
    along = (along.sum(_other_dims(v, dim), keepdim=True) if v.ndim > 1 else along) / norms
    return (gradient - v * (along / norms)) * (g / norms), along


@rule(aten.affine_grid_generator.default)
def _affine_grid(call: Call, theta: Operand, size: Sequence[int], aligned: bool) -> Factors:
    def kernel(place: Place) -> Kernel:
        return call.kernel(size=[spans.length(place.spans["n"]), *size[1:]])

    return Factors({theta: ["n", None, None]}, [["n", *[None] * (len(size) - 1)]], kernel=kernel)


@handler(aten._nested_tensor_from_mask.default)
def _nest(op: Op, *args: object, **kwargs: object) -> Tensor:
    """A nested tensor has no shape to split, so it lives in this process."""
    return run_on_controller(op, args, kwargs)


def _lstm(usual: Callable[..., tuple[Tensor, ...]], *args: object) -> tuple[Tensor, ...]:
    """One time step after another, in ops that split by batch. oneDNN's fused layer does not, and GPUs lack it."""
    with internals.without_onednn():
        return usual(*args)


internals.catch_whole("lstm.input", _lstm)


def _pack(usual: object, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """The batch sizes stay a plain tensor, since torch's recurrent layers read their memory."""
    x, lengths = x.transpose(0, 1) if batch_first else x, lengths.cpu()
    places = torch.arange(x.shape[:2].numel()).view(x.shape[:2])
    places, sizes = aten._pack_padded_sequence(places, lengths, False)
    return x[places // x.shape[1], places % x.shape[1]], sizes


internals.catch_whole("_pack_padded_sequence", _pack)


@rule([aten._native_multi_head_attention.default, aten._transformer_encoder_layer_fwd.default])
def _fused_attention(call: Call, x: Operand, *args: object) -> Factors:
    """What `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` run in inference."""
    mask, rows = call.argument("mask"), ["n", None, None]
    inputs = {x: rows}
    if mask is not None and (mask.ndim == 4 or call.argument("mask_type") == 1):
        inputs[mask] = ["n", *[None] * (mask.ndim - 1)]
    result = blank(x.shape, x.dtype)
    if call.op.func is aten._transformer_encoder_layer_fwd.default:
        call.result = result
        return Factors(inputs, [rows])
    inputs[call.argument("key")] = inputs[call.argument("value")] = rows
    batch, length, _ = x.shape
    heads = [] if call.argument("average_attn_weights") else [call.argument("num_head")]
    weights = result.new_empty(batch, *heads, length, length) if call.argument("need_weights") else None
    call.result = result, weights
    return Factors(inputs, [rows, [*rows, *[None] * len(heads)]])

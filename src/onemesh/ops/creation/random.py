"""Random ops. A value depends on the op's key and on its global index, so no layout can change it.

The kernels, which workers run, come first; the rules and handlers follow.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from onemesh.layout.spans import Box
from onemesh.layout.strides import dense_strides
from onemesh.ops.creation import philox
from onemesh.ops.creation.kernels import Shape
from onemesh.ops.registry import define, rule
from onemesh.ops.results import blank
from onemesh.ops.shares import required
from onemesh.runtime.protocol.commands import LocalDevice, Scalar
from onemesh.sharding.calls import Call, Kernel, Local, Operand
from onemesh.sharding.factors import Factors, aligned
from onemesh.sharding.index_checks import within
from onemesh.sharding.op_table import Op, aten, handler
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat import internals

Rng = torch.Generator | None  # None is torch's default generator


def drawn(
    box: Box, dtype: torch.dtype, device: torch.device, kind: str, shape: Shape, a: float, b: float, key: int
) -> torch.Tensor:
    return philox.draw(kind, key, shape, box, dtype, device, a, b)


def local_dropout(
    x: torch.Tensor, box: Box, shape: Shape, p: float, key: int
) -> tuple[torch.Tensor, torch.Tensor]:
    mask = philox.draw("bernoulli", key, shape, box, torch.bool, x.device, 1 - p)
    return torch.ops.aten.native_dropout_backward(x, mask, 1 / (1 - p) if p < 1 else 0.0), mask


def below(noise: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
    """A Bernoulli sample for each probability, from uniform noise."""
    message = "bernoulli expects every probability to be between 0 and 1"
    return noise < within(p, 0, 1, lambda _: RuntimeError(message))


def _draw_rule(
    call: Call, like: Operand, kind: str, dtype: torch.dtype, a: Scalar, b: Scalar, generator: Rng
) -> Local:
    layout = like.layout.reduced()

    def kernel(rank: int) -> Kernel:
        return Kernel(drawn, layout.box(rank), dtype, LocalDevice(), kind, like.shape, a, b, call.key)

    return Local([None], [layout], kernel)


def _draw_meta(like: torch.Tensor, kind: str, dtype: torch.dtype, *rest: object) -> torch.Tensor:
    return blank(like.shape, dtype)


# draw(like, kind, dtype, a, b, generator): a random tensor in the layout of `like`.
draw = define(drawn, _draw_rule, _draw_meta, scalars=(3, 4), is_random=True)


def _check_arguments(op: Op, x: torch.Tensor, *args: object) -> None:
    """Let torch itself refuse bad parameters and dtypes, without touching its generator."""
    op.func(torch.empty(1, dtype=x.dtype, device="cpu"), *args, generator=torch.Generator())


def _opmath(x: torch.Tensor) -> torch.dtype:
    return x.dtype if x.dtype in (torch.float32, torch.float64) else torch.float32


@handler(aten.uniform_)
def _uniform(
    op: Op, x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Rng = None
) -> torch.Tensor:
    _check_arguments(op, x, low, high)
    return x.copy_(draw(x, "uniform", x.dtype, low, high, generator))


@handler(aten.normal_)
def _normal(op: Op, x: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Rng = None) -> torch.Tensor:
    _check_arguments(op, x, mean, std)
    return x.copy_(draw(x, "normal", x.dtype, mean, std, generator))


@handler(aten.bernoulli_.float)
def _bernoulli(op: Op, x: Tensor, p: float = 0.5, *, generator: Rng = None) -> torch.Tensor:
    _check_arguments(op, x, p)
    return x.copy_(draw(x, "bernoulli", x.dtype, p, 1, generator))


@handler(aten.bernoulli_.Tensor)
def _bernoulli_each(op: Op, x: torch.Tensor, p: torch.Tensor, *, generator: Rng = None) -> torch.Tensor:
    like = x if isinstance(x, Tensor) else p.expand(x.shape)
    return x.copy_(_below(draw(like, "uniform", _opmath(p), 0, 1, generator), p))


def _below_rule(call: Call, noise: Operand, p: Operand) -> Factors:
    labels = range(noise.ndim)
    return Factors({noise: labels, p: aligned(p.ndim, labels)}, [labels])


_below = define(below, _below_rule, torch.lt)


def check_integers(low: int, high: int, dtype: torch.dtype) -> None:
    torch.empty(1, dtype=dtype, device="cpu").random_(low, high, generator=torch.Generator())


@handler(aten.random_)
def _integers(op: Op, x: Tensor, *bounds: int | None, generator: Rng = None) -> torch.Tensor:
    _check_arguments(op, x, *bounds)
    low, high = (0, 0, *bounds)[-2:] if bounds else (0, None)
    if high is None:
        exact = 2 / torch.finfo(x.dtype).eps if x.is_floating_point() else None
        high = int(exact or (1 if x.dtype == torch.bool else torch.iinfo(x.dtype).max)) + 1
    return x.copy_(draw(x, "integer", x.dtype, low, high, generator))


# The others come from a uniform or a normal number. In double precision, so that their tails are not cut short.
_TRANSFORMED: dict[internals.OpOverloadPacket, tuple[str, Callable[..., torch.Tensor]]] = {
    aten.exponential_: ("uniform", lambda u, rate=1.0: -torch.log1p(-u) / rate),
    aten.geometric_: ("uniform", lambda u, p: (torch.log1p(-u) / math.log1p(-p)).floor() + 1),
    aten.cauchy_: ("uniform", lambda u, median=0.0, sigma=1.0: median + sigma * (math.pi * (u - 0.5)).tan()),
    aten.log_normal_: ("normal", lambda z, mean=1.0, std=2.0: torch.exp(mean + std * z)),
}


@handler(*_TRANSFORMED)
def _transformed(op: Op, x: Tensor, *args: float, generator: Rng = None) -> torch.Tensor:
    _check_arguments(op, x, *args)
    kind, transform = _TRANSFORMED[op.func.overloadpacket]
    return x.copy_(transform(draw(x, kind, torch.float64, 0, 1, generator), *args))


_IN_PLACE = {
    aten.rand_like: "uniform_",
    aten.randn_like: "normal_",
    aten.randint_like: "random_",
    aten.uniform: "uniform_",
    aten.normal_functional: "normal_",
    aten.random: "random_",
    aten.exponential: "exponential_",
    aten.geometric: "geometric_",
    aten.cauchy: "cauchy_",
    aten.log_normal: "log_normal_",
}


@handler(*_IN_PLACE)
def _out_of_place(op: Op, x: Tensor, *args: object, generator: Rng = None, **options: Any) -> torch.Tensor:
    numbers = [arg.item() if isinstance(arg, torch.Tensor) else arg for arg in args]
    fill = getattr(torch.empty_like(x, **options), _IN_PLACE[op.func.overloadpacket])
    return fill(*numbers, generator=generator)


@handler(aten.bernoulli)
def _bernoulli_out_of_place(
    op: Op, x: Tensor, p: torch.Tensor | float | None = None, *, generator: Rng = None
) -> torch.Tensor:
    result = torch.empty_like(x, memory_format=torch.contiguous_format)
    return result.bernoulli_(x if p is None else p, generator=generator)


@handler(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def _normal_each(
    op: Op, mean: torch.Tensor | float, std: torch.Tensor | float = 1.0, *, generator: Rng = None
) -> torch.Tensor:
    if not bool(torch.as_tensor(std >= 0).all()):
        raise RuntimeError("normal expects all elements of std >= 0.0")
    dtype = next(x.dtype for x in (mean, std) if isinstance(x, torch.Tensor))
    return (draw(mean + std, "normal", dtype, 0, 1, generator) * std + mean).to(dtype)


@handler(aten.multinomial.default)
def _multinomial(
    op: Op, weights: Tensor, count: int, replacement: bool = False, *, generator: Rng = None
) -> torch.Tensor:
    if not weights.is_floating_point():
        raise RuntimeError(f"multinomial only supports floating-point dtypes for input, got: {weights.dtype}")
    if weights.ndim not in (1, 2):
        raise RuntimeError("prob_dist must be 1 or 2 dim")
    if count <= 0 or (count > weights.shape[-1] and not replacement):
        raise RuntimeError(f"cannot sample {count} of {weights.shape[-1]} categories with {replacement=}")
    valid = (weights.amin(-1) >= 0) & ((largest := weights.amax(-1)) > 0) & (largest < math.inf)
    if replacement and count > 1:
        edges = weights.double().cumsum(-1)
        totals = edges[..., -1:].expand(*weights.shape[:-1], count)
        targets = draw(totals, "uniform", torch.float64, 0, 1, generator) * totals
        chosen = torch.searchsorted(edges, targets, right=True)
    else:
        # Each category waits an exponential time at its weight's rate, and the first ones win.
        waits = -torch.log1p(-draw(weights, "uniform", torch.float64, 0, 1, generator))
        speeds = weights / waits.clamp_(min=1e-20)
        chosen = speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices
    message = "probability tensor contains either `inf`, `nan` or element < 0, or sums to 0"
    return required(chosen, valid, message)


@handler(aten.rrelu_with_noise.default, aten.rrelu_with_noise_.default)
def _rrelu(
    op: Op,
    x: Tensor,
    noise: torch.Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: Rng = None,
) -> torch.Tensor:
    if training:
        result = x * noise.copy_(torch.where(x <= 0, draw(x, "uniform", x.dtype, low, high, generator), 1))
    else:
        result = aten.leaky_relu(x, (low + high) / 2)
    return x.copy_(result) if op.func is aten.rrelu_with_noise_.default else result


@rule(aten.native_dropout.default)
def _dropout_rule(call: Call, x: Operand, p: float, train: bool | None) -> Local:
    layout = x.layout.reduced()
    if train and 0 < p < 1 and x.dtype.is_floating_point and x.strides == dense_strides(x.shape, x.strides):
        call.result = x.meta(), replace(x, dtype=torch.bool).meta()  # The meta kernel takes a millisecond.

    key = call.key  # so that the kernel travels without the call

    def kernel(rank: int) -> Kernel:
        return Kernel(local_dropout, x, layout.box(rank), x.shape, p, key)

    return Local([layout], [layout, layout], None if train is False else kernel)


def _dropout(usual: Callable[..., torch.Tensor], x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """One op, as on a GPU, where the CPU's way takes four."""
    fused = train and 0 < p < 1 and x.numel() and x.is_floating_point()
    return torch.native_dropout(x, p, train)[0] if fused else usual(x, p, train)


internals.catch_whole("dropout", _dropout)

"""`torch.autocast("cuda")` for tensors on a mesh of GPUs, by CUDA's lists of ops."""

import threading
from collections.abc import Callable, Iterable

import torch

from onemesh.devices.autocast_lists import CUDA_CASTS, Cast
from onemesh.nested import leaves, mapped
from onemesh.one_gpu.residence import on_gpus
from onemesh.torch_compat import autocast, capture, internals
from onemesh.torch_compat.internals import OpOverload

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
_casts: dict[OpOverload, Cast] = {}


class _Weights(threading.local):
    """As in torch, a weight is cast once in a block, however often it is used."""

    def __init__(self) -> None:
        self.cast: dict[tuple[int, int, bool, torch.dtype], tuple[torch.Tensor, torch.Tensor]] = {}


_weights = _Weights()


def adapt() -> None:
    for name in autocast.cast_ops("CUDA") & {*CUDA_CASTS}:
        _casts[internals.op_named(name)] = CUDA_CASTS[name]
    autocast.tie(_run, lambda: _weights.cast.clear())


def current() -> tuple[str, torch.dtype, bool]:
    """The arguments of a `torch.autocast` that gives another thread this one's state."""
    enabled = torch.is_autocast_enabled("cpu")
    return "cuda" if enabled and autocast.is_tied() else "cpu", torch.get_autocast_dtype("cpu"), enabled


def applies_to(arguments: Iterable[object]) -> bool:
    """Whether autocast is on for an op on these."""
    return torch.is_autocast_enabled("cpu") and (not autocast.is_tied() or any(map(_is_for_gpus, arguments)))


def _is_for_gpus(x: object) -> bool:
    """While `compile` traces a function, fake tensors stand for its inputs and all that comes of them."""
    return on_gpus(capture.traced.tensor if internals.is_fake(x) else x)


def _run(op: OpOverload, usual: Callable[..., object], *args: object, **kwargs: object) -> object:
    cast = _casts.get(op)
    if cast is None or not applies_to(leaves(args, kwargs)):
        return usual(*args, **kwargs)
    with autocast.suspended():
        if cast is Cast.FLOAT32_RESULT:
            return _with_float32_result(op, args, kwargs)
        dtype = torch.get_autocast_dtype("cpu")
        widens = cast is Cast.WIDEST and any(_dtype(x) not in (None, dtype) for x in leaves(args))
        if widens or cast is Cast.FLOAT32:
            dtype = torch.float32
        args, kwargs = mapped((args, kwargs), lambda x: x if _dtype(x) in (None, dtype) else _cast(x, dtype))
        return op(*args, **kwargs)


def _dtype(x: object) -> torch.dtype | None:
    """None for what is never cast."""
    return x.dtype if isinstance(x, torch.Tensor) and x.dtype in _CASTABLE else None


def _cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    is_weight = x.dtype == torch.float32 and x.requires_grad and x.is_leaf and not internals.is_view(x)
    if not (is_weight and torch.is_autocast_cache_enabled()) or x.is_inference() or internals.is_fake(x):
        return x.to(dtype)
    key = (id(x), internals.version(x), torch.is_grad_enabled(), dtype)
    if key not in _weights.cast:
        _weights.cast[key] = x, x.to(dtype)
    return _weights.cast[key][1]


def _with_float32_result(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Unless the caller has named a dtype."""
    names = [argument.name for argument in internals.schema(op).arguments]
    given = dict(zip(names[1:], args[1:])) | kwargs
    if _dtype(args[0]) is None or given.get("dtype") is not None:
        return op(*args, **kwargs)
    if "dtype" not in names:  # `norm`, whose overloads with a dtype have no defaults
        given = {"p": 2, **({"keepdim": False} if "dim" in names else {}), **given}
        return op.overloadpacket(args[0], **given, dtype=torch.float32)
    return op(args[0], **given | {"dtype": torch.float32})

"""An op's `out=`, in-place and `_copy` forms, in terms of its functional one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from onemesh.nested import leaves, mapped
from onemesh.sharding.op_table import Op, aten, sibling
from onemesh.tensors.fallback import run_on_controller
from onemesh.tensors.tensor import Tensor, layout_of
from onemesh.torch_compat import internals
from onemesh.torch_compat.internals import OpOverload

Usual = Callable[..., torch.Tensor]  # torch's own way to run an op


def become(tensor: Tensor, other: torch.Tensor) -> Tensor:
    """Give a tensor another's storage, shape and strides. Autograd has been told already."""
    with internals.catching():
        tensor.data = other
    return tensor


def in_place_view(view: OpOverload, op: Op, tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
    return become(tensor, view(tensor, *args, **kwargs))


def in_place_form(
    functional: OpOverload, op: Op, tensor: torch.Tensor, *args: object, **kwargs: object
) -> torch.Tensor:
    if "dtype" in op.names and kwargs.get("dtype") is None:
        kwargs["dtype"] = tensor.dtype
    result = functional(tensor, *args, **kwargs)
    if result.shape != tensor.shape:
        raise RuntimeError(
            f"output with shape {list(tensor.shape)} doesn't match the result's shape {list(result.shape)}"
        )
    return _store(tensor, result)


def copy_form(view: OpOverload, op: Op, *args: object, **kwargs: object) -> torch.Tensor | list[torch.Tensor]:
    return mapped(view(*args, **kwargs), lambda tensor: tensor.clone(memory_format=torch.contiguous_format))


def out_form(functional: OpOverload, op: Op, *args: object, **kwargs: Any) -> object:
    outs = [kwargs[name] for name in op.outs]
    if not all(isinstance(out, Tensor) for out in leaves(outs)):
        return run_on_controller(op, args, kwargs)
    kwargs = {name: value for name, value in kwargs.items() if name not in op.outs}
    takes_dtype = any(a.name == "dtype" and a.kwarg_only for a in internals.schema(functional).arguments)
    if takes_dtype and kwargs.get("dtype") is None and len(outs) == 1:
        # A reduction or a factory computes in its `out`'s dtype.
        first = next(leaves(args), None)
        if not (isinstance(first, torch.Tensor) and first.is_complex()):
            kwargs["dtype"] = outs[0].dtype
    for out, result in zip(leaves(outs), leaves(functional(*args, **kwargs))):
        _fill(out, result)
    returns = len(internals.schema(op.func).returns)
    return None if not returns else outs[0] if returns == 1 else tuple(outs)


def _caught_out_form(
    functional: OpOverload, usual: Usual, *args: object, out: torch.Tensor, **kwargs: object
) -> torch.Tensor:
    """For ops whose own `out=` form goes wrong on a tensor subclass."""
    if torch.is_grad_enabled() and any(getattr(leaf, "requires_grad", False) for leaf in leaves(args, out)):
        return usual(*args, out=out, **kwargs)  # which refuses
    with torch.autocast("cpu", enabled=False):
        return _fill(out, functional(*args, **kwargs))


def _fill(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if out.shape == result.shape:
        return _store(out, result)
    mesh = layout_of(result).mesh if isinstance(result, Tensor) else None
    if isinstance(out, Tensor) and out.numel() == 0 and layout_of(out).mesh is mesh:
        become(out, torch.empty_like(result, dtype=out.dtype))
    else:
        out.resize_(result.shape)
    return _store(out, result)


def _store(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {out.dtype}")
    return out.copy_(result)


def _catch_out_forms(name: str) -> None:
    packet = getattr(aten, name)
    for overload in packet.overloads():
        if "out" in overload:
            functional = sibling(getattr(packet, overload), name)
            internals.catch_whole(f"{name}.{overload}", partial(_caught_out_form, functional))


_catch_out_forms("matmul")
_catch_out_forms("linalg_matrix_rank")

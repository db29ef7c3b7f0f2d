"""The `_foreach` and fused ops of optimizers: one command for a whole list of tensors."""

from collections.abc import Callable

import torch

from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh
from onemesh.nested import leaves
from onemesh.ops.registry import rule
from onemesh.sharding.calls import Call, Local, Operand
from onemesh.sharding.op_table import Op, aten, base_name, handler
from onemesh.tensors.dispatch import run
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, layout_of
from onemesh.torch_compat.internals import op_names

_REDUCING: dict[str, Callable[..., torch.Tensor]] = {
    "_foreach_norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "_foreach_powsum": lambda x, order=2, dtype=None: x.to(dtype or x.dtype).abs().pow(order).sum(),
    "_foreach_max": torch.max,
}
_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
_NAMES = [name for name in op_names() if name.startswith("_foreach_") and name != "_foreach_mm"]
_ELEMENTWISE = [getattr(aten, name) for name in (*_NAMES, *_FUSED) if name not in _REDUCING]


@handler(*(getattr(aten, name) for name in _NAMES if name in _REDUCING))
def _reduce_each(op: Op, tensors: list[torch.Tensor], *args: object, **kwargs: object) -> list[torch.Tensor]:
    return [_REDUCING[base_name(op.func)](tensor, *args, **kwargs) for tensor in tensors]


@handler(*_ELEMENTWISE)
def _by_mesh(op: Op, *args: object, **kwargs: object) -> list[torch.Tensor] | None:
    """One call for each mesh. A view or a plain tensor goes alone, since its write needs care of its own."""
    if "scalars" in op.names and isinstance(args[-1], torch.Tensor):
        return op.func.overloadpacket.ScalarList(*args[:-1], args[-1].tolist())
    groups: dict[DeviceMesh | int, list[int]] = {}
    for place, tensor in enumerate(next(arg for arg in args if isinstance(arg, list))):
        whole = isinstance(tensor, Tensor) and type(tensor._node) is Storage
        groups.setdefault(layout_of(tensor).mesh if whole else place, []).append(place)
    if len(groups) == 1 and any(isinstance(leaf, Tensor) for leaf in leaves(args, kwargs)):
        return run(op, args, kwargs)
    results: dict[int, torch.Tensor] = {}
    for places in groups.values():
        part = [[arg[place] for place in places] if isinstance(arg, list) and arg else arg for arg in args]
        results.update(zip(places, op.func(*part, **kwargs) or ()))
    return [results[place] for place in sorted(results)] or None


@rule(_ELEMENTWISE, free=True)
def _elementwise(call: Call, *args: object, **kwargs: object) -> Local | None:
    inputs = {x: Layout.replicated(call.mesh, x.shape) for x in call.operands}
    layouts = []
    for row in zip(*(arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], Operand))):
        shape = tuple(torch.broadcast_shapes(*(x.shape for x in row)))
        full = [x for x in row if x.shape == shape]
        lead = full[0] if full and call.written else max(full, key=Operand.is_split, default=None)
        if lead is None or any(x.ndim and x.shape != shape for x in row):
            layouts.append(Layout.replicated(call.mesh, shape))
        else:
            layouts.append(lead.layout.reduced())
            inputs.update(dict.fromkeys(full, layouts[-1]))
    if call.written:
        call.result = None  # A meta run would take longer than the ops, and has nothing to tell.
    return Local(list(inputs.values()), [None] if call.written else layouts)


@handler(aten._amp_foreach_non_finite_check_and_unscale_.default)
def _unscale(op: Op, gradients: list[torch.Tensor], found: torch.Tensor, factor: torch.Tensor) -> None:
    """The check of a `GradScaler`."""
    finite = [gradient.isfinite().all() for gradient in gradients]
    if finite:
        found.masked_fill_(~torch.stack(finite).all(), 1)
    for gradient in gradients:
        gradient.mul_(factor.reshape(()))

"""The `_foreach` and fused ops of optimizers: one command for a whole list of tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch

from onemesh.layout.layout import Layout, Split
from onemesh.layout.mesh import DeviceMesh
from onemesh.nested import leaves
from onemesh.ops.registry import define, rule
from onemesh.ops.results import HALVES, blank, wide
from onemesh.sharding.calls import Call, Kernel, Local, Operand
from onemesh.sharding.op_table import Op, aten, base_name, handler
from onemesh.tensors.dispatch import run
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat.foreach import allow_in_clipping
from onemesh.torch_compat.internals import op_names

_REDUCING: dict[str, Callable[..., torch.Tensor]] = {
    "_foreach_powsum": lambda x, order=2, dtype=None: x.to(dtype or x.dtype).abs().pow(order).sum(),
    "_foreach_max": torch.max,
}
_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
_NAMES = [
    name
    for name in op_names()
    if name.startswith("_foreach_") and name not in ("_foreach_mm", "_foreach_norm")
]
_REAL = (*HALVES, torch.float32, torch.float64)
_ELEMENTWISE = [getattr(aten, name) for name in (*_NAMES, *_FUSED) if name not in _REDUCING]

allow_in_clipping(Tensor)


@handler(*(getattr(aten, name) for name in _NAMES if name in _REDUCING))
def _reduce_each(op: Op, tensors: list[torch.Tensor], *args: object, **kwargs: object) -> list[torch.Tensor]:
    return [_REDUCING[base_name(op.func)](tensor, *args, **kwargs) for tensor in tensors]


def power_sums(tensors: list[torch.Tensor], order: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.stack(aten._foreach_norm.Scalar(tensors, order, dtype)).pow_(order)


def _power_sums_rule(call: Call, tensors: list[Operand], order: float, dtype: torch.dtype) -> Local:
    call.result = blank([len(tensors)], dtype)
    total = Layout(call.mesh, (Split.whole(len(tensors)),), tensors[0].layout.split_axes)
    return Local([x.layout.reduced() for x in tensors], [total])


def roots(sums: torch.Tensor, order: float) -> list[torch.Tensor]:
    return aten._foreach_pow.Scalar(sums.unbind(), 1 / order)


def _roots_rule(call: Call, sums: Operand, order: float, dtype: torch.dtype) -> Local:
    call.result = [blank([], dtype)] * sums.shape[0]
    return Local([sums.layout.reduced()], [Layout(call.mesh, ())] * sums.shape[0], Kernel(roots, sums, order))


def whole_norms(tensors: list[torch.Tensor], order: float, dtype: torch.dtype) -> list[torch.Tensor]:
    return aten._foreach_norm.Scalar(tensors, order, dtype)


def _whole_norms_rule(call: Call, tensors: list[Operand], order: float, dtype: torch.dtype) -> Local:
    call.result = [blank([], dtype)] * len(tensors)
    return Local([x.layout.reduced() for x in tensors], [Layout(call.mesh, ())] * len(tensors), small=True)


_power_sums, _roots = define(power_sums, _power_sums_rule), define(roots, _roots_rule)
_whole_norms = define(whole_norms, _whole_norms_rule)


@handler(aten._foreach_norm.Scalar)
def _norms(
    op: Op, tensors: list[torch.Tensor], order: float = 2, dtype: torch.dtype | None = None
) -> list[torch.Tensor]:
    """Tensors that are split along the same mesh dimensions share their commands, and one reduction."""
    regular = type(order) in (int, float) and 0 < order < math.inf and dtype is None
    groups: dict[Any, list[int]] = {}
    for place, tensor in enumerate(tensors):
        spec = tensor._node.current().spec if regular and isinstance(tensor, Tensor) else None
        # What awaits a reduction may yet be split otherwise, and a parameter may be gathered.
        if spec and spec.dtype in _REAL and not (spec.layout.partial or spec.gathered_on_use or spec.bits):
            groups.setdefault((spec.layout.mesh, spec.layout.split_axes, spec.dtype), []).append(place)
    norms: dict[int, torch.Tensor] = {}
    for (_, axes, own), places in groups.items():
        group = [tensors[place] for place in places]
        found = (
            _roots(_power_sums(group, order, wide(own)), order, own)
            if axes
            else _whole_norms(group, order, own)
        )
        norms.update(zip(places, found))
    return [
        norms[place] if place in norms else torch.linalg.vector_norm(tensor, order, dtype=dtype)
        for place, tensor in enumerate(tensors)
    ]


@handler(*_ELEMENTWISE)
def _by_mesh(op: Op, *args: object, **kwargs: object) -> list[torch.Tensor] | None:
    """One call for each mesh. A view or a plain tensor goes alone, since its write needs care of its own."""
    if "scalars" in op.names and isinstance(args[-1], torch.Tensor):
        return op.func.overloadpacket.ScalarList(*args[:-1], args[-1].tolist())
    first = next(arg for arg in args if isinstance(arg, list))
    nodes: list[Any] = [getattr(tensor, "_node", None) for tensor in first]
    meshes = [
        node.value.spec.layout.mesh if type(node) is Storage else place for place, node in enumerate(nodes)
    ]
    if len(set(meshes)) == 1 and any(isinstance(leaf, Tensor) for leaf in leaves(args, kwargs)):
        return run(op, args, kwargs)
    groups: dict[DeviceMesh | int, list[int]] = {}
    for place, mesh in enumerate(meshes):
        groups.setdefault(mesh, []).append(place)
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

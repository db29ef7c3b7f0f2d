"""Gives meta tensors their values on a mesh, by running the calls in their history. Workers draw only their pieces."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from onemesh.layout.layout import Layout
from onemesh.layout.placements import Shard
from onemesh.layout.strides import dense_strides, same_strides
from onemesh.nested import leaves, mapped
from onemesh.ops.creation import kernels
from onemesh.ops.creation.factories import created
from onemesh.parallel.meta_init import history
from onemesh.parallel.meta_init.history import Call, Contents, Geometry, Operand
from onemesh.runtime.controller.api import current_pool
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, redistributed, spec_for, wrap
from onemesh.tensors.unset import Unset
from onemesh.torch_compat import meta_device

# A tensor on the way to a result is split if it has more elements than this.
_SPLIT_ABOVE = 1 << 16


def materialised(wanted: Mapping[str, tuple[torch.Tensor, Layout]]) -> dict[str, Tensor]:
    """For each named meta tensor, a new one in its layout, with the values that it was given or else unset."""
    operands = {name: history.operand(tensor) for name, (tensor, _) in wanted.items()}
    replay, pool, results = _Replay(list(operands.values())), current_pool(), {}
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        for name, (tensor, layout) in wanted.items():
            pool.attach(layout.mesh)
            values = replay.values(operands[name], layout) if tensor.numel() else torch.empty(0)
            if values is None:
                results[name] = wrap(Storage(Unset(spec_for(tensor, pool, layout), _why(name, tensor))))
            else:
                results[name] = _empty(layout, dense_strides(tensor.shape, tensor.stride()), tensor.dtype)
                if tensor.numel():
                    results[name].copy_(values)
    return results


def _why(name: str, tensor: torch.Tensor) -> str:
    cause = "and it is not known what values it was meant to have."
    if not meta_device.is_watched(tensor):
        cause += " To have them recorded, import onemesh before the model is built."
    return (
        f"{name} came from the meta device, {cause} Overwrite the whole of it before it is used, with om.load, "
        "load_state_dict, copy_ or torch.nn.init."
    )


def _empty(layout: Layout, strides: tuple[int, ...], dtype: torch.dtype) -> Any:
    tensor = created(kernels.full, layout, dtype, None)
    fits = same_strides(layout.shape, tensor.stride(), strides)
    return tensor if fits else tensor.new_empty_strided(layout.shape, strides)


class _Replay:
    """Runs each call once, when a result needs it, and frees what it gave after the last use.

    Tensors that come from plain ones alone, such as a table of positions, stay in this process until they are needed.
    """

    def __init__(self, results: list[Operand]) -> None:
        self._done: set[Call] = set()
        self._held: dict[tuple[Call | None, int], torch.Tensor] = {}  # by call and place; none if unknown
        operands = [*results, *(operand for call in self._needed(results) for operand in call.operands)]
        self._uses = Counter((operand.contents.call, operand.contents.place) for operand in operands)

    def values(self, result: Operand, layout: Layout) -> torch.Tensor | None:
        for call in self._needed([result]):
            self._run(call, layout)
        base = self._take(result, layout)
        return None if base is None else _viewed(base, result.view)

    def _needed(self, operands: list[Operand]) -> list[Call]:
        found, waiting = set(), list(operands)
        while waiting:
            if (call := waiting.pop().contents.call) and call not in found and call not in self._done:
                found.add(call)
                waiting += call.operands
        return sorted(found, key=lambda call: call.number)

    def _take(self, operand: Operand, layout: Layout) -> torch.Tensor | None:
        """The tensor that covers the operand's storage, or None if the operand's values are not known."""
        contents, key = operand.contents, (operand.contents.call, operand.contents.place)
        if contents.call is None:
            return None if operand.read else _blank(operand, layout)
        self._uses[key] -= 1
        base = self._held.get(key) if self._uses[key] else self._held.pop(key, None)
        if base is None:
            return None
        base = _conformed(base, contents)
        if contents.gaps and operand.read and _viewed(base, operand.view).isnan().any():
            return None
        return base.clone() if operand.written and self._uses[key] else base

    def _run(self, call: Call, layout: Layout) -> None:
        self._done.add(call)
        bases: dict[Operand, Any] = {operand: self._take(operand, layout) for operand in call.operands}
        if any(base is None for base in bases.values()):
            return
        written = [operand for operand in bases if operand.written]
        for operand in written:
            if not isinstance(base := bases[operand], Tensor) and any(
                isinstance(b, Tensor) for b in bases.values()
            ):
                bases[operand] = redistributed(base, _layout_for(base.shape, layout), current_pool())
        args, kwargs = mapped(
            (call.args, call.kwargs), lambda x: _viewed(bases[x], x.view) if isinstance(x, Operand) else x
        )
        result = call.function(*args, **kwargs)
        for place, tensor in enumerate(leaves([bases[operand] for operand in written], result)):
            if self._uses[call, place]:
                self._held[call, place] = tensor


def _layout_for(shape: tuple[int, ...], result: Layout) -> Layout:
    """For a tensor that goes into a result in this layout."""
    if shape == result.shape:
        return result
    if math.prod(shape) <= _SPLIT_ABOVE:
        return Layout.replicated(result.mesh, shape)
    return Layout.of(result.mesh, shape, [Shard(shape.index(max(shape)))] * result.mesh.ndim)


def _blank(operand: Operand, layout: Layout) -> torch.Tensor:
    base = operand.contents.base
    tensor = _empty(_layout_for(base.shape, layout), base.strides, base.dtype)
    return tensor if operand.view == base or not base.dtype.is_floating_point else tensor.fill_(math.nan)


def _conformed(tensor: torch.Tensor, contents: Contents) -> torch.Tensor:
    """A real kernel may choose other strides than a meta one, and the default dtype may have changed since."""
    base = contents.base
    fits = tensor.dtype == base.dtype and same_strides(base.shape, tensor.stride(), base.strides)
    if fits and not tensor.storage_offset():
        return tensor
    return tensor.new_empty_strided(base.shape, base.strides, dtype=base.dtype).copy_(tensor)


def _viewed(base: torch.Tensor, view: Geometry) -> torch.Tensor:
    if base.dtype != view.dtype:
        base = base.as_strided([base.numel()], [1]).view(view.dtype)
    if (base.shape, base.stride(), 0) == (view.shape, view.strides, view.offset):
        return base
    return base.as_strided(view.shape, view.strides, view.offset)

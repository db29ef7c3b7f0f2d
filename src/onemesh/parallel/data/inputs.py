"""Splits what a model is called with: the batch over `dp` and `fsdp`, and the sequence over `cp`."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh, count_along
from onemesh.nested import leaves, mapped
from onemesh.parallel.plan import axes_named
from onemesh.runtime.controller.api import current_pool
from onemesh.tensors.tensor import Tensor, layout_of, redistributed

T = TypeVar("T")


def split_inputs(arguments: T, mesh: DeviceMesh) -> T:
    """The batch is the first dimension of the first tensor. Tensors that do not share it stay as they are."""
    tensors = {id(leaf): leaf for leaf in leaves(arguments) if _is_dense(leaf)}
    shapes = [tensor.shape for tensor in tensors.values()]
    placed = {key: split_input(mesh, tensor, shapes) for key, tensor in tensors.items()}
    return mapped(arguments, lambda leaf: placed.get(id(leaf), leaf))


def split_input(mesh: DeviceMesh, tensor: torch.Tensor, shapes: Sequence[Sequence[int]]) -> torch.Tensor:
    """One of the inputs, given the shapes of them all."""
    if not _is_dense(tensor):
        return tensor
    if not tensor.is_cpu and tensor.device.type == mesh.device_type:
        # A model makes tensors on its inputs' device, which ours give as `cpu`. Those would not mix with this one.
        whole = Layout.replicated(mesh, tensor.shape)
        layout = _split(whole) if len(tensor) == _batch(shapes) else whole
        return redistributed(tensor, layout, current_pool())
    return _placed(tensor, mesh) if len(tensor) == _batch(shapes) else tensor


def _batch(shapes: Sequence[Sequence[int]]) -> int:
    shapes = [shape for shape in shapes if shape]
    return max(shapes[:1] if len(shapes[0]) > 1 else shapes, key=len)[0]


def _is_dense(leaf: object) -> bool:
    if not isinstance(leaf, torch.Tensor):
        return False
    return leaf.ndim > 0 and leaf.layout == torch.strided and not leaf.is_nested


def _split(layout: Layout) -> Layout:
    mesh, shape = layout.mesh, layout.shape
    # Images and masks have their positions after a dimension of channels or heads.
    sequence = 2 if len(shape) > 3 else 1
    for dim, axes in ((0, axes_named(mesh, "dp", "fsdp")), (sequence, axes_named(mesh, "cp"))):
        free = tuple(axis for axis in axes if axis not in layout.split_axes)
        if free and dim < len(shape) and (dim == 0 or shape[dim] >= count_along(mesh, axes)):
            split = layout.splits[dim]
            layout = layout.with_split(dim, split.over(mesh, tuple(sorted((*split.axes, *free)))))
    return layout


def _placed(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    ours = layout_of(tensor) if isinstance(tensor, Tensor) else None
    layout = _split(ours.on(mesh) if ours else Layout.replicated(mesh, tensor.shape))
    if ours.reduced().holds(layout) if ours else not layout.split_axes:
        # With nothing to split, a plain tensor stays plain: the model's checks of it then wait for no worker.
        return tensor
    return redistributed(tensor, layout, current_pool())

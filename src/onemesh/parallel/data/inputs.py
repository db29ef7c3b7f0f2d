"""Finds the batch among the tensors that a module is called with, and says how each of them is split."""

from collections.abc import Sequence

import torch

from onemesh.layout.batches import as_batch
from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh
from onemesh.tensors.tensor import Tensor, layout_of
from onemesh.torch_compat import internals


def can_be_batch(tensor: torch.Tensor) -> bool:
    if not tensor.ndim or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return not (tensor.is_quantized or tensor.is_meta or internals.lazy_bits(tensor))


def input_layout(mesh: DeviceMesh, tensor: torch.Tensor, shapes: Sequence[Sequence[int]]) -> Layout | None:
    """Given the shapes of all the inputs. None for a tensor that is to stay as it is.

    The batch is the first dimension of the first tensor, and every tensor that shares it is split.
    """
    if not can_be_batch(tensor):
        return None
    in_batch, whole = len(tensor) == _batch(shapes), Layout.replicated(mesh, tensor.shape)
    if not tensor.is_cpu and tensor.device.type == mesh.device_type:
        # A model makes tensors on its inputs' device, which ours give as `cpu`. Those would not mix with this one.
        return as_batch(whole) if in_batch else whole
    if not in_batch:
        return None
    if isinstance(tensor, Tensor):
        layout = as_batch(layout_of(tensor).on(mesh))
        return None if layout_of(tensor).reduced().holds(layout) else layout
    # With nothing to split, a plain tensor stays plain: the model's checks of it then wait for no worker.
    return layout if (layout := as_batch(whole)).split_axes else None


def _batch(shapes: Sequence[Sequence[int]]) -> int:
    shapes = [shape for shape in shapes if shape]
    return max(shapes[:1] if len(shapes[0]) > 1 else shapes, key=len)[0]

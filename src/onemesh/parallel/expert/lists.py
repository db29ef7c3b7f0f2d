"""Runs experts that are modules of their own. Each lives on the workers that have one place along `ep`.

Python calls them one after another, with rows that it picks by the router's choice. So that choice is fetched once,
and the commands are reordered: all rows leave, all experts run side by side, and then all results are added up.
"""

import numpy as np
import torch

from onemesh.layout import spans
from onemesh.layout.batches import DATA_KINDS, axes_named
from onemesh.layout.layout import Layout, Split
from onemesh.layout.mesh import DeviceMesh, present
from onemesh.nested import leaves
from onemesh.runtime.controller.api import current_pool
from onemesh.tensors.sharded_parameters import forward
from onemesh.tensors.tensor import Tensor, layout_of
from onemesh.torch_compat import internals


def meshes_for(mesh: DeviceMesh, count: int) -> list[DeviceMesh]:
    """For each of so many experts."""
    (axis,) = axes_named(mesh, "ep")
    slabs = np.split(np.reshape(mesh.workers, mesh.shape), mesh.shape[axis], axis)
    meshes = [DeviceMesh(mesh.device_type, slab, mesh.mesh_dim_names) for slab in slabs]
    return [own for own, share in zip(meshes, spans.even_counts(count, len(meshes))) for _ in range(share)]


def as_rows(mesh: DeviceMesh, tensor: Tensor) -> Layout | None:
    """The layout in which a tensor goes to an expert or comes back, unless it is on that mesh already."""
    if layout_of(tensor).mesh is (mesh := present(mesh)) or internals.lazy_bits(tensor):
        return None
    whole, axes = Layout.replicated(mesh, tensor.shape), axes_named(mesh, *DATA_KINDS)
    return whole.with_split(0, Split.whole(len(tensor)).over(mesh, axes)) if tensor.ndim else whole


def begin(experts: int) -> None:
    """A mixture of so many experts is called."""
    forward.experts = experts
    current_pool().stream.order_by_depth(True)


def end(result: object) -> None:
    forward.experts, stream = 0, current_pool().stream
    stream.order_by_depth(False)

    def in_backward(*_: object) -> None:
        # This ends the order of the mixture that came before it in the pass.
        stream.order_by_depth(True)
        internals.after_backward(lambda: stream.order_by_depth(False))

    first = next(leaves(result), None)
    if isinstance(first, torch.Tensor) and first.grad_fn is not None:
        first.grad_fn.register_prehook(in_backward)

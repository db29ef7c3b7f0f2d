"""How a batch lies on a mesh whose dimensions are named for kinds of parallelism."""

import functools
from collections.abc import Collection

from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh, count_along, real_axes

DATA_KINDS = ("dp", "fsdp", "ep", "cp")


def axes_named(mesh: DeviceMesh, *names: str) -> tuple[int, ...]:
    """Those of more than one worker."""
    return real_axes(mesh, (axis for axis, name in enumerate(mesh.mesh_dim_names or ()) if name in names))


def are_data_axes(mesh: DeviceMesh, axes: Collection[int]) -> bool:
    """Whether there are some, and all split the batch. A sum along them is mostly a weight's gradient."""
    return bool(axes) and set(axes) <= set(axes_named(mesh, *DATA_KINDS))


def expert_axes(layout: Layout, dim: int) -> tuple[int, ...]:
    """The `ep` axis, if it splits this dimension."""
    return tuple(axis for axis in axes_named(layout.mesh, "ep") if axis in layout.splits[dim].axes)


@functools.lru_cache(maxsize=256)
def as_batch(layout: Layout) -> Layout:
    """With the rows split over `dp`, `fsdp` and `ep`, and the sequence over `cp`, where those split nothing yet."""
    mesh, shape = layout.mesh, layout.shape
    # Images and masks have their positions after a dimension of channels or heads.
    sequence = 2 if len(shape) > 3 else 1
    for dim, axes in ((0, axes_named(mesh, "dp", "fsdp", "ep")), (sequence, axes_named(mesh, "cp"))):
        free = tuple(axis for axis in axes if axis not in layout.split_axes)
        if free and dim < len(shape) and (dim == 0 or shape[dim] >= count_along(mesh, axes)):
            split = layout.splits[dim]
            layout = layout.with_split(dim, split.over(mesh, tuple(sorted((*split.axes, *free)))))
    return layout

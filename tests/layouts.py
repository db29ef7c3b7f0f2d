"""Random layouts, and the elements that they name, with no torch and no workers."""

import math

import numpy as np

from onemesh.layout import spans
from onemesh.layout.layout import Layout, Split
from onemesh.layout.mesh import DeviceMesh, count_along


def listed(span):
    return [index for start, stop in span for index in range(start, stop)]


def selector(box):
    return np.ix_(*(np.array(listed(span), int) for span in box))


def random_mesh(rng):
    shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    return DeviceMesh("cpu", np.reshape(rng.sample(range(30), math.prod(shape)), shape))


def random_split(rng, mesh, size, axes):
    """Balanced, uneven or scattered, with empty parts. Each axis divides the parts of those before it."""
    parts, kind = [list(range(size))], rng.randrange(3)
    if not kind:
        return Split.whole(size).over(mesh, axes)
    for axis in axes:
        divided = []
        for part in parts:
            owners = [rng.randrange(mesh.shape[axis]) for _ in part]
            owners = sorted(owners) if kind == 1 else owners
            divided += [[i for i, o in zip(part, owners) if o == owner] for owner in range(mesh.shape[axis])]
        parts = divided
    assert len(parts) == count_along(mesh, axes)
    return Split(axes, tuple(spans.joined((i, i + 1) for i in part) for part in parts))


def random_layout(rng, mesh, shape, op=None):
    roles = [rng.choice([*range(len(shape)), None, op]) for _ in mesh.shape]

    def axes(role):
        return tuple(axis for axis, own in enumerate(roles) if own == role)

    splits = tuple(random_split(rng, mesh, size, axes(dim)) for dim, size in enumerate(shape))
    return Layout(mesh, splits, axes(op), op) if op and axes(op) else Layout(mesh, splits)

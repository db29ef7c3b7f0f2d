"""The views that are worked out without torch's meta kernels must agree with torch, also on what it refuses."""

import math
import random

import pytest
import torch

import onemesh.ops
from onemesh import DeviceMesh
from onemesh.layout.layout import Layout
from onemesh.sharding.op_table import LOCAL_VIEWS

assert onemesh.ops  # which registers them
MESH = DeviceMesh("cpu", [0, 1])


def strided(rng):
    """A tensor with any order in memory, gaps, broadcast dimensions and dimensions of one element or none."""
    x = torch.empty([rng.choice([0, 1, 1, 2, 2, 3, 4, 4, 6]) for _ in range(rng.randrange(5))])
    if rng.random() < 0.4:
        x = x.permute(rng.sample(range(x.ndim), x.ndim))
    if x.ndim and rng.random() < 0.3:
        x = x[..., :: rng.choice([2, 5])]
    if rng.random() < 0.2:
        x = x.expand([3 if n == 1 else n for n in x.shape])
    return x.as_strided(x.shape, x.stride(), 0)


def reshaping(rng, x):
    left, shape = x.numel(), []
    while left > 1 or rng.random() < 0.3:
        shape.append(rng.choice([n for n in range(1, max(left, 1) + 1) if left % n == 0]))
        left //= shape[-1]
    for _ in range(rng.choice([0, 0, 1, 1, 2]) if shape else 0):
        shape[rng.randrange(len(shape))] = rng.choice([-1, -1, -1, -2, 0, 5])
    return shape


def arguments(name, rng, x):
    def dim():
        return rng.randint(-x.ndim - 1, x.ndim + 1)

    def end():
        return rng.choice([None, 2**63 - 1, *range(-7, 8)])

    ahead = [rng.choice([-1, 0, 1, 1, 2]) for _ in range(rng.randrange(3))]
    order = [d - x.ndim * rng.randrange(2) for d in rng.sample(range(x.ndim), x.ndim)]
    return {
        "permute": [order if rng.random() < 0.8 else [dim() for _ in order]],
        "t": [],
        "transpose": [dim(), dim()],
        "unsqueeze": [dim()],
        "select": [dim(), rng.randint(-4, 4)],
        "slice": [dim(), end(), end(), rng.choice([0, 1, 1, 2, 3])][: rng.randint(0, 4)],
        "expand": [[*ahead, *(rng.choice([n, n, n, -1, 1, 3, 0]) for n in x.shape)][rng.random() < 0.1 :]],
    }.get(name, [reshaping(rng, x)])


@pytest.mark.parametrize("op", LOCAL_VIEWS, ids=str)
def test_shape_strides_and_offset_are_torchs(op):
    rng, answered = random.Random(0), 0
    for _ in range(1500):
        x = strided(rng)
        args = arguments(str(op).split(".")[1], rng, x)
        view = LOCAL_VIEWS[op](Layout.replicated(MESH, x.shape), x.stride(), *args)
        if view is not None:  # Otherwise the rule is asked. Here torch must not raise.
            y = op(x, *args)
            ours = view.layout.shape, tuple(view.strides), view.offset
            assert ours == (y.shape, y.stride(), y.storage_offset()), (x.shape, x.stride(), args)
            answered += math.prod(y.shape) > 0
    assert answered > 150

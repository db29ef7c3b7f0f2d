"""Checks a function on distributed tensors against the same function on plain ones."""

import itertools

import torch
from torch.utils._pytree import tree_leaves

import onemesh as om


def plain(value):
    return value.to_torch() if isinstance(value, om.Tensor) else value


def assert_same(ours, expected, **tolerance):
    ours, expected = tree_leaves(ours), tree_leaves(expected)
    assert len(ours) == len(expected)
    for a, b in zip(ours, expected):
        torch.testing.assert_close(
            plain(a), b.detach() if torch.is_tensor(b) else b, equal_nan=True, **tolerance
        )


def placements_of(tensor, mesh, partial=False):
    """Every way to place a tensor on a mesh."""
    choices = [om.Replicate(), *map(om.Shard, range(tensor.ndim))]
    if partial and tensor.is_floating_point():
        choices.append(om.Partial())
    return [list(choice) for choice in itertools.product(choices, repeat=mesh.ndim)]


def place(tensor, mesh, placements):
    """As `distribute_tensor`, but `Partial` pieces have mixed signs, so that no op passes as linear by luck."""
    result = om.distribute_tensor(tensor.detach(), mesh, placements)
    for axis, placement in enumerate(placements):
        if placement == om.Partial():
            along = [om.Shard(0) if i == axis else om.Replicate() for i in range(mesh.ndim)]
            noise = torch.randint(-3, 4, (mesh.shape[axis], *tensor.shape)).to(tensor.dtype)
            noise[0] -= noise.sum(0)
            zero = om.distribute_tensor(noise, mesh, along).sum(0)
            if zero.placements == result.placements:
                result = result + zero
    return result.requires_grad_(tensor.requires_grad)


def check(function, inputs, mesh, placements, *, gradients=True, fallback=False, **tolerance):
    """Values and gradients, for one list of placements for each input. None leaves an input plain."""
    theirs = [x.detach().clone().requires_grad_(gradients and x.is_floating_point()) for x in inputs]
    ours = [
        x.detach().clone().requires_grad_(x.requires_grad) if p is None else place(x, mesh, p)
        for x, p in zip(theirs, placements, strict=True)
    ]
    tolerance = tolerance or {"rtol": 1e-4, "atol": 1e-5}
    with om.strict(not fallback):
        result, expected = function(*ours), function(*theirs)
        pairs = [
            (a, b)
            for a, b in zip(tree_leaves(result), tree_leaves(expected))
            if getattr(b, "requires_grad", False)
        ]
        if pairs:
            weights = [torch.randn_like(b) for _, b in pairs]
            sum((a * w).sum().real for (a, _), w in zip(pairs, weights)).backward()
            sum((b * w).sum().real for (_, b), w in zip(pairs, weights)).backward()
    assert_same(result, expected, **tolerance)
    assert_same([x.grad for x in ours], [x.grad for x in theirs], **tolerance)
    return result


def check_everywhere(function, inputs, mesh, *, partial=False, **options):
    """`check` on every combination of placements."""
    for placements in itertools.product(*(placements_of(x, mesh, partial) for x in inputs)):
        try:
            check(function, inputs, mesh, placements, **options)
        except Exception as error:
            error.add_note(f"placements: {placements}")
            raise

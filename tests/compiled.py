"""Checks a compiled function against the same function run op by op."""

import torch
from torch.utils._pytree import tree_leaves

import onemesh as om
from tests.compare import assert_same, plain


def split(tensor, mesh, dim=0):
    return om.distribute_tensor(tensor, mesh, [om.Shard(dim)])


def outcome(function, args):
    """Results, the arguments afterwards, their gradients, and the next random number."""
    torch.manual_seed(7)
    results = tree_leaves(function(*args))
    tracked = [r for r in results if getattr(r, "requires_grad", False) and r.grad_fn is not None]
    if tracked:
        sum((r * r).sum() for r in tracked).backward()
    tensors = [arg for arg in args if torch.is_tensor(arg)]
    gradients = [t.grad for t in tensors if t.is_leaf]
    flags = [getattr(r, "requires_grad", None) for r in results]
    return [plain(x) for x in (*results, *tensors, *gradients, *flags, torch.rand(()))]


def check(function, make_args, compiled=None):
    """Returns the profile of the compiled call. `make_args` gives equal, fresh arguments each time."""
    torch.manual_seed(1)
    expected = outcome(function, make_args())
    torch.manual_seed(1)
    args = make_args()
    with om.profile() as profile:
        found = outcome(compiled or om.compile(function), args)
    assert_same(found, expected)
    return profile


def assert_whole(profile, backward=1):
    assert profile.not_captured == [], profile.not_captured
    assert (profile.graphs["forward"], profile.graphs["backward"]) == (1, backward), profile.graphs

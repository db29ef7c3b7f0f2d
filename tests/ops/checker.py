"""Tries a rule against plain torch on every kind of layout.

A case is any function of plain tensors. The checker records each call of an op with a rule, in the forward and
the backward pass, and makes that call again with its operands laid out in many ways.
"""

import random
import warnings
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import onemesh as om
import onemesh.ops
from onemesh.sharding.op_table import RULES
from tests.compare import assert_same, place, placements_of

PLAIN, INTERLEAVED = "plain", "interleaved"
# How many results have defined values, where the rest is scratch space or uninitialised.
DEFINED = {
    "aten._ctc_loss.default": 1,
    "aten._embedding_bag.default": 1,
    "aten._embedding_bag_forward_only.default": 1,
    "aten.log_sigmoid_forward.default": 1,
    "aten.empty_like.default": 0,
    "aten.new_empty.default": 0,
    "aten.new_empty_strided.default": 0,
}


class Recorded(NamedTuple):
    op: object
    args: tuple
    kwargs: dict


def _copy(leaf):
    return leaf.detach().clone() if torch.is_tensor(leaf) else leaf


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in RULES and any(map(torch.is_tensor, tree_leaves(args))):
            self.calls.append(Recorded(func, *tree_map(_copy, (args, kwargs or {}))))
        return func(*args, **(kwargs or {}))


def recorded(function, inputs, gradients=True):
    """The calls that `function` and its backward pass make."""
    inputs = [_copy(x).requires_grad_(gradients and x.is_floating_point()) for x in inputs]
    with _Recorder() as recorder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = [y for y in tree_leaves(function(*inputs)) if getattr(y, "requires_grad", False)]
        if results:
            weights = [torch.linspace(-1, 2, y.numel()).view(y.shape).to(y.dtype) for y in results]
            torch.autograd.backward(results, weights)
    return recorder.calls


def _interleaved(x, mesh):
    """Each worker holds two ranges of the longest dimension, as after a `cat`."""
    dim = max(range(x.ndim), key=x.size)
    halves = x.tensor_split(2, dim)
    return torch.cat([om.distribute_tensor(half, mesh, [om.Shard(dim)] * mesh.ndim) for half in halves], dim)


def _laid_out(x, mesh, how):
    if how == PLAIN:
        return x.clone()
    return _interleaved(x, mesh) if how == INTERLEAVED else place(x, mesh, how)


def _ways(x, mesh):
    return placements_of(x, mesh, partial=True) + [INTERLEAVED] * bool(x.ndim)


def layouts(tensors, line, grid, rng):
    """Each operand in each of its layouts on a line, with the others as chance has it; and a few on a grid."""
    found = []
    for index, x in enumerate(tensors[:3]):
        for way in _ways(x, line)[bool(index) :]:  # The first way is to replicate: once is enough.
            # Like-minded operands are the common case, and the only one in which pending sums pass.
            alike = rng.random() < 0.5
            choice = [
                way if alike and way in _ways(y, line) else rng.choice([*_ways(y, line), PLAIN])
                for y in tensors
            ]
            choice[index] = way
            found.append((line, choice))
    found += [(grid, [rng.choice(_ways(x, grid)) for x in tensors]) for _ in range(2)]
    return [pair for index, pair in enumerate(found) if pair not in found[:index]]


def check_call(call, line, grid, seed=0):
    """Results, and the operands after the call, on all of `layouts`."""
    leaves, structure = tree_flatten((call.args, call.kwargs))
    places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
    tensors = [leaves[place] for place in places]

    def outcome(operands):
        given = dict(zip(places, operands))
        args, kwargs = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
        results = tree_leaves(call.op(*args, **kwargs))[: DEFINED.get(str(call.op))]
        return (
            [*results, *operands] if call.op._schema.is_mutable or "batch_norm" in str(call.op) else results
        )

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = outcome([x.clone() for x in tensors])
        for mesh, choice in layouts(tensors, line, grid, random.Random(seed)):
            try:
                ours = outcome([_laid_out(x, mesh, how) for x, how in zip(tensors, choice)])
                # A kernel may give a gradient that nobody asked for.
                pairs = [
                    (a, b)
                    for a, b in zip(ours, expected, strict=True)
                    if a is not None or _wanted(call, b, expected)
                ]
                assert_same(*zip(*pairs) if pairs else ([], []), rtol=2e-4, atol=2e-4)
            except Exception as error:
                shapes = [tuple(x.shape) for x in tensors]
                error.add_note(f"{call.op} on {mesh.label()}, shapes {shapes}, layouts {choice}")
                raise


def _wanted(call, result, results):
    mask = call.args[-1]
    is_mask = isinstance(mask, list) and len(mask) == len(results) and all(type(x) is bool for x in mask)
    return not is_mask or any(wanted and other is result for wanted, other in zip(mask, results))

"""A template must give the plan that the op's rule would, at any sizes that it accepts. No worker is needed."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import onemesh.ops
from onemesh import DeviceMesh, Replicate, Shard
from onemesh.layout.layout import Layout, Split
from onemesh.layout.strides import dense_strides
from onemesh.nested import mapped
from onemesh.runtime.protocol.commands import LocalDevice
from onemesh.sharding import op_table
from onemesh.sharding.calls import Call, Operand
from onemesh.sharding.factors import Factors, solve
from onemesh.sharding.templates import form_of, template_of
from tests.ops.test_checker import calls_by_case

assert onemesh.ops  # which has the rules
MESH = DeviceMesh("cpu", [0, 1])


def call_of(recorded, placements, order):
    operands, supply = [], iter(placements)

    def convert(leaf):
        if not torch.is_tensor(leaf):
            return LocalDevice() if isinstance(leaf, torch.device) else leaf
        layout = Layout.of(MESH, leaf.shape, [next(supply)])
        operands.append(Operand(len(operands), layout, order(leaf), leaf.dtype))
        return operands[-1]

    args, kwargs = tree_map(convert, (recorded.args, recorded.kwargs))
    return Call(op_table.describe(recorded.op), args, kwargs, operands, [], MESH)


def solved(call):
    """The rule's factors and their solution."""
    factors = call.op.rule(call, *call.all_positional(), **call.kwargs)
    return (factors, solve(call, factors)) if isinstance(factors, Factors) else None


def kernels(call, local):
    each = [
        local.kernel(rank) if callable(local.kernel) else local.kernel or call.kernel() for rank in range(2)
    ]
    return repr([(kernel.function, kernel.wire_arguments()) for kernel in each])


def grown(call, template):
    """The same call, with each factor that may change longer by a number of its own."""
    sources, operands = iter(template.sources), {}
    total = sum(x.ndim for x in call.operands)
    for x in call.operands:
        splits = [
            Split.whole(split.size + 1 + source).over(MESH, split.axes)
            if source < total and split.size > 1
            else split
            for split, source in zip(x.layout.splits, sources)
        ]
        layout = x.layout.with_splits(splits)
        operands[x] = replace(x, layout=layout, strides=dense_strides(layout.shape, x.strides))
    args, kwargs = mapped((call.args, call.kwargs), lambda x: operands[x] if isinstance(x, Operand) else x)
    return Call(call.op, args, kwargs, list(operands.values()), [], MESH)


def ways(tensors):
    """All replicated; and for each size, a dimension of that size split in every operand, or in the first."""
    for size in [None, *sorted({n for x in tensors for n in x.shape if n > 1})]:
        yield (split := [Shard(x.shape.index(size)) if size in x.shape else Replicate() for x in tensors])
        if any(isinstance(placement, Shard) for placement in split[1:]):
            yield [split[0], *[Replicate()] * len(split[1:])]


ORDERS = (lambda x: dense_strides(x.shape), lambda x: dense_strides(x.shape, range(1, x.ndim + 1)))


def test_every_rule_gives_what_its_template_does():
    checked = set()
    for recorded in itertools.chain.from_iterable(calls_by_case().values()):
        tensors = list(filter(torch.is_tensor, tree_leaves((recorded.args, recorded.kwargs))))
        for placements, order in itertools.product(ways(tensors), ORDERS):
            call = call_of(recorded, placements, order)
            try:
                template = (before := solved(call)) and template_of(call, *before)
            except (
                RuntimeError,
                NotImplementedError,
            ):  # Some ops refuse these strides, or have no meta kernel.
                continue
            if not template:
                continue
            other = grown(call, template)
            pairs = zip(call.operands, other.operands)
            if any(form_of(a.layout, a.strides) != form_of(b.layout, b.strides) for a, b in pairs):
                continue
            after = solved(other)
            assert after, recorded.op
            expected = [(layout, x.stride()) for layout, x in zip(after[1].outputs, other.outputs) if layout]
            assert template.resized([x.layout for x in other.operands]) == (after[1].inputs, expected), (
                recorded.op
            )
            assert kernels(call, before[1]) == kernels(other, after[1]), recorded.op
            checked.add(recorded.op)
    assert len(checked) > 100


@pytest.mark.parametrize(
    ("shapes", "fits"),
    [([(9, 3), (3, 8)], True), ([(9, 3), (4, 8)], False), ([(9, 9), (9, 9)], True)],
    ids=["other sizes", "sizes that do not match", "sizes that happen to be equal"],
)
def test_a_template_refuses_operands_that_do_not_fit_one_another(shapes, fits):
    def layouts(shapes):
        return [Layout.of(MESH, shape, [place]) for shape, place in zip(shapes, (Shard(0), Replicate()))]

    a, b = (
        Operand(i, x, dense_strides(x.shape), torch.float32) for i, x in enumerate(layouts([(4, 5), (5, 6)]))
    )
    call = Call(op_table.describe(torch.ops.aten.mm.default), (a, b), {}, [a, b], [], MESH)
    shape = shapes[0][0], shapes[1][1]
    expected = [(Layout.of(MESH, shape, [Shard(0)]), dense_strides(shape))] if fits else None
    resized = template_of(call, *solved(call)).resized(layouts(shapes))
    assert (resized and resized.results) == expected

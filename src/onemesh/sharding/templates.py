"""What a plan has that does not depend on sizes, so that a call at new sizes needs no rule, solver or meta kernel.

`Factors` promises that an op runs on any share of a factor that need not be whole, and that its results then have
the share's length. So a plan that takes the operands' splits as they are is also the plan for every other length
of such a factor.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import torch

from onemesh.layout.layout import Layout, Split
from onemesh.layout.mesh import DeviceMesh
from onemesh.sharding.calls import Call, Local
from onemesh.sharding.factors import Factors, as_it_lies, labels_of


def form_of(layout: Layout, strides: Sequence[int]) -> Hashable:
    """All that rules, the solver and torch's choice of strides can tell of a tensor without its sizes."""
    dims = [
        (s.axes, s.size < 2 and s.size + 1, not s.extremes[0], s.runs is None, s.skew) for s in layout.splits
    ]
    order, last, covered = [], 0, 1
    for stride, size, dim in sorted(zip(strides, layout.shape, range(len(dims)))):
        order.append((dim, stride == last, stride == covered, stride > covered))
        last = stride
        if stride and size > 1:
            covered = stride * size
    return layout.mesh, layout.partial, layout.op, tuple(dims), tuple(order)


class _Pattern(NamedTuple):
    """A layout without its sizes."""

    sources: list[int]
    partial: tuple[int, ...]
    op: str

    def filled(self, mesh: DeviceMesh, splits: list[Split]) -> Layout:
        return Layout(mesh, tuple([splits[source] for source in self.sources]), self.partial, self.op)


class Resized(NamedTuple):
    targets: list[Layout]  # that the operands must come in
    results: list[tuple[Layout, tuple[int, ...]]]  # with their strides


class Template(NamedTuple):
    """A *source* is a place in one list: the splits of all operands, and then those that must stay as they were."""

    sources: list[int]  # of the operands' splits
    unsplit: list[int]  # the places of those that are whole, while their source is split
    fixed: list[Split]
    targets: list[_Pattern] | None  # None if the operands are as they must be
    results: list[
        tuple[_Pattern, list[int]]
    ]  # with the order of the dimensions in memory, the innermost first

    def resized(self, operands: list[Layout]) -> Resized | None:
        """For operands of the same forms, if their sizes fit one another."""
        mesh, given = operands[0].mesh, [split for layout in operands for split in layout.splits]
        splits = given + self.fixed
        expected = [splits[source] for source in self.sources]
        for place in self.unsplit:
            expected[place] = Split.whole(expected[place].size)
        if expected != given:
            return None
        results = []
        for pattern, order in self.results:
            layout = pattern.filled(mesh, splits)
            results.append((layout, _strides(layout.shape, order)))
        return Resized(
            [own.filled(mesh, splits) for own in self.targets] if self.targets else operands, results
        )


def _strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)


def template_of(call: Call, factors: Factors, local: Local) -> Template | None:
    """For a solved call, if the solver would choose alike at other sizes, and some of its sizes may change."""
    by_operand = labels_of(call, factors)
    assignment = as_it_lies(call, factors, by_operand)
    if assignment is None or (factors.kernel and factors.placed is None):
        return None
    labels = [label for own in by_operand for label in own]
    given = [split for x in call.operands for split in x.layout.splits]
    kept = {None, *factors.whole, *factors.units, *(factors.placed or ())} - {*factors.any_length}.difference(
        assignment
    )
    # Which worker adds the addends depends on who has the first index.
    kept.update(label for label, split in assignment.items() if factors.addends and not split.in_order)
    leads = {
        label: place
        for place, (label, split) in enumerate(zip(labels, given))
        if label not in kept and split is assignment.get(label, split)
    }
    fixed: list[Split] = []

    def sources(own: Sequence[Hashable], splits: Sequence[Split]) -> list[int]:
        found = []
        for label, split in zip(own, splits):
            found.append(leads.get(label, len(given) + len(fixed)))
            if label not in leads:
                fixed.append(split)
        return found

    def pattern(own: Sequence[Hashable], layout: Layout) -> _Pattern:
        return _Pattern(sources(own, layout.splits), layout.partial, layout.op)

    operands, needed = [x.layout for x in call.operands], cast(list[Layout], list(local.inputs))
    unsplit = [
        place
        for place, label in enumerate(labels)
        if label in leads and given[place] is not given[leads[label]]
    ]
    targets = None if needed == operands else list(map(pattern, by_operand, needed))
    template, expected = Template(sources(labels, given), unsplit, fixed, targets, []), Resized(needed, [])
    for result, own, layout in zip(call.outputs, factors.outputs, local.outputs):
        if isinstance(result, torch.Tensor) and layout is not None:
            order = [dim for *_, dim in sorted(zip(result.stride(), layout.shape, range(result.ndim)))]
            template.results.append((pattern(own, layout), order))
            expected.results.append((layout, result.stride()))
    # It must give back the plan that it was made from.
    return template if leads and template.resized(operands) == expected else None

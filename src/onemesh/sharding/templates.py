"""What a plan has that does not depend on sizes, so that a call at new sizes needs no rule, solver or meta kernel.

`Factors` promises that an op runs on any share of a factor that need not be whole, and that its results then have
the share's length. So a plan in which nothing moves is also the plan for every other length of such a factor.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from onemesh.layout.layout import Layout, Split
from onemesh.sharding.calls import Call, Local
from onemesh.sharding.factors import Factors, labels_of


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


class _Result(NamedTuple):
    sources: list[int]
    order: list[int]  # its dimensions in memory, the innermost first
    partial: tuple[int, ...]
    op: str


class Template(NamedTuple):
    """A *source* is a place in one list: the splits of all operands, and then those that must stay as they were."""

    sources: list[int]  # of the operands' splits
    fixed: list[Split]
    results: list[_Result]

    def resized(self, operands: Sequence[Layout]) -> list[tuple[Layout, tuple[int, ...]]] | None:
        """The results' layouts and strides for operands of the same forms, if their sizes fit one another."""
        given = [split for layout in operands for split in layout.splits]
        splits = given + self.fixed
        if [splits[source] for source in self.sources] != given:
            return None
        results = []
        for sources, order, partial, op in self.results:
            layout = Layout(operands[0].mesh, tuple([splits[source] for source in sources]), partial, op)
            results.append((layout, _strides(layout.shape, order)))
        return results


def _strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)


def template_of(call: Call, factors: Factors, local: Local) -> Template | None:
    """For a solved call whose operands have the boxes that it needs, if any of its sizes may change."""
    if callable(local.kernel) or factors.units or any(0 in x.shape for x in call.operands):
        return None
    labels = [label for own in labels_of(call, factors) for label in own]
    given = [split for x in call.operands for split in x.layout.splits]
    kept = {None, *factors.whole, *(factors.placed or ())}.difference(factors.any_length)
    leads = {label: labels.index(label) for label in labels if label not in kept}
    fixed: list[Split] = []

    def sources(own: Sequence[Hashable], splits: Sequence[Split]) -> list[int]:
        found = []
        for label, split in zip(own, splits):
            found.append(leads.get(label, len(given) + len(fixed)))
            if label not in leads:
                fixed.append(split)
        return found

    template, expected = Template(sources(labels, given), fixed, []), []
    for result, own, layout in zip(call.outputs, factors.outputs, local.outputs):
        if isinstance(result, torch.Tensor) and layout is not None:
            order = [dim for *_, dim in sorted(zip(result.stride(), layout.shape, range(result.ndim)))]
            template.results.append(_Result(sources(own, layout.splits), order, layout.partial, layout.op))
            expected.append((layout, result.stride()))
    # It must give back the plan that it was made from.
    return template if leads and template.resized([x.layout for x in call.operands]) == expected else None

"""The automatic `tp` plan: projections that fan out are split by output, and the one that joins them by input.

Between the two nothing moves, and one sum ends the pair. An adapter is split where it meets the split features, so it
adds only a sum as wide as its rank. A wrong guess here costs moves, never the answer.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from onemesh.layout import spans
from onemesh.layout.spans import Span
from onemesh.parallel.structure import Projection, projections_of, stored_parameter
from onemesh.parallel.tensor.probing import Section, sections_of


class Cut(NamedTuple):
    dim: int
    parts: tuple[Span, ...]


def cuts_of(model: nn.Module, count: int) -> dict[int, Cut]:
    """How `count` workers share parameters, by the parameter's `id`. The others stay whole."""
    cuts: dict[int, Cut] = {}
    known: dict[object, list[list[Section]]] = {}
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    tables = [table for module in embeddings if (table := stored_parameter(module, "weight")) is not None]
    projections = list({id(p.weight): p for p in projections_of(model)}.values())
    heads = [p for p in projections if any(p.weight is table for table in tables)]
    for table in tables:
        if len(table) == max(map(len, tables)) or any(head.weight is table for head in heads):
            cuts[id(table)] = Cut(0, _balanced_spans([Section(0, len(table), 0)], count, 0))
    groups = _groups(_rows_last([p for p in projections if p not in heads]))
    for columns, row in itertools.chain(groups, (([head], None) for head in heads)):
        sections: list[list[Section]] = []
        for _, same in itertools.groupby(columns, lambda p: id(p.parent)):
            siblings = list(same)
            key = (
                type(siblings[0].parent),
                *((name, p.shape) for name, p in siblings[0].parent.named_parameters()),
                *(_place(p) for p in siblings),
            )
            if key not in known:
                known[key] = sections_of(siblings) if row else [[Section(0, p.outputs, 0)] for p in siblings]
            sections += known[key]
        _cut_group(cuts, columns, sections, row, count)
    return cuts


def _place(projection: Projection) -> int:
    return next(i for i, module in enumerate(projection.parent.modules()) if module is projection.module)


def _cut_group(
    cuts: dict[int, Cut],
    columns: Sequence[Projection],
    sections: list[list[Section]],
    row: Projection | None,
    count: int,
) -> None:
    every = [section for own in sections for section in own]
    # Queries go with the keys that they attend to, while there are enough of those for all workers.
    groups = math.gcd(*(section.heads for section in every))
    groups = groups if groups >= count else 0
    most = max(section.heads for section in every)
    for column, own in zip(columns, sections):
        if not groups and len(own) == 1 and 0 < own[0].heads < min(count, most):
            continue
        parts = _balanced_spans(own, count, groups)
        cuts.setdefault(id(column.weight), Cut(column.output_dim, parts))
        cuts.update({id(parameter): Cut(dim, parts) for parameter, dim in column.along_outputs})
    if row is not None:
        parts = _balanced_spans([Section(0, row.inputs, most)], count, groups)
        for parameter, dim in ((row.weight, 1 - row.output_dim), *row.along_inputs):
            cuts[id(parameter)] = Cut(dim, parts)


def _balanced_spans(sections: Sequence[Section], count: int, groups: int) -> tuple[Span, ...]:
    shares = []
    for start, stop, heads in sections:
        units = groups or heads
        unit = (stop - start) // units if units and (stop - start) % units == 0 else 1
        shares.append(spans.balanced(spans.between(start, stop), count, unit))
    return tuple(map(spans.union, zip(*shares)))


def _rows_last(projections: Sequence[Projection]) -> list[Projection]:
    """Turn round the pairs whose joining projection was registered first."""
    ordered = []
    for _, same in itertools.groupby(projections, lambda p: id(p.parent)):
        siblings = list(same)
        if len(siblings) == 2 and not isinstance(siblings[0].parent, nn.Sequential):
            first, second = siblings
            if first.outputs == second.inputs and second.outputs > max(first.inputs, first.outputs):
                siblings.reverse()
        ordered += siblings
    return ordered


def _groups(projections: list[Projection]) -> Iterator[tuple[list[Projection], Projection | None]]:
    """Runs of projections that read the same features, each with the one that takes their results."""
    rest = projections
    while rest:
        size = 3 if _are_qkv(rest[:3]) else 1
        while size < len(rest) and _beside(rest[0], rest[size]) and not _joins(rest[:size], rest[size]):
            size += 1
        columns, rest = rest[:size], rest[size:]
        if rest and _joins(columns, rest[0]) and (size == 3 or not _are_qkv(rest[:3])):
            row, rest = rest[0], rest[1:]
            # A gated layer may register its second column after its row.
            one_more = [p.parent is row.parent for p in rest[:2]] in ([True], [True, False])
            late = len(columns) == 1 and one_more and rest[0].weight.shape == columns[0].weight.shape
            if late and not isinstance(row.parent, nn.Sequential):
                columns, rest = [*columns, rest[0]], rest[1:]
            yield columns, row
        elif wide := [column for column in columns if column.outputs > column.inputs]:
            yield wide, None


def _beside(a: Projection, b: Projection) -> bool:
    return a.parent is b.parent and a.inputs == b.inputs and not isinstance(a.parent, nn.Sequential)


def _are_qkv(three: Sequence[Projection]) -> bool:
    widths = {p.outputs for p in three}
    return len(three) == 3 and len(widths) < 3 and all(_beside(three[0], p) for p in three)


def _joins(columns: Sequence[Projection], row: Projection) -> bool:
    widths = [column.outputs for column in columns]
    returns = row.outputs == columns[0].inputs and row.inputs <= max(widths)
    return returns or (row.inputs in widths and not _beside(columns[0], row))

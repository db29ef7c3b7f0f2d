"""A stencil's derivatives are stencils too, and so are compiled and run as it is.

The adjoint takes two. The first computes, in each cell, what that cell owes to the cells that it reads. The second
has each cell collect what it is owed, also for the cells beyond a wall that are copies of it.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onemesh.science.expressions.derivatives import Term, pulled_back, pushed_forward
from onemesh.science.expressions.program import Offset
from onemesh.science.expressions.tracing import Given, Symbol, Tracer
from onemesh.science.stencil.scheme import Boundary, Scheme, Side

ZEROS = -1  # as a source: a field of zeros


class Stage(NamedTuple):
    """A stencil on some of the values so far. Its results are appended to them."""

    scheme: Scheme
    sources: tuple[int, ...]  # of its fields
    scalars: tuple[Given | float, ...]  # a `Given` is a source too


class Derivative(NamedTuple):
    """The values start as the stencil's fields and scalars, and then their tangents or its results' gradients."""

    stages: tuple[Stage, ...]
    results: tuple[int | None, ...]  # among the values


class _Builder:
    def __init__(self, scheme: Scheme, given: int) -> None:
        self._scheme, self._count, self.tracer = scheme, given, Tracer()
        self._fields: dict[tuple[int, Boundary], int] = {}
        self._outputs: dict[int, Symbol] = {}  # of the stage that is being built
        self.stages: list[Stage] = []
        self.open: Boundary = ((0.0, 0.0),) * scheme.ndim
        fields = len(scheme.boundaries)
        self.inputs = {
            at: node.index + fields * (node.op == "scalar")
            for at, node in enumerate(scheme.program.nodes)
            if node.op in ("load", "scalar")
        }
        self.values = self.tracer.replayed(
            scheme.program,
            lambda field, offset: self.load(field, scheme.boundaries[field], offset),
            lambda scalar: Given(fields + scalar),
        )

    def load(self, source: int, boundary: Boundary, offset: Offset = ()) -> Symbol:
        field = self._fields.setdefault((source, boundary), len(self._fields))
        return self.tracer.load(field, offset or (0,) * self._scheme.ndim)

    def stored(self, symbol: Symbol) -> int:
        """The value that holds it, once this stage has ended."""
        node = self.tracer.node(symbol)
        if node.op == "load" and not any(node.offset):
            return list(self._fields)[node.index][0]
        self._outputs.setdefault(symbol.at, symbol)
        return self._count + list(self._outputs).index(symbol.at)

    def end_stage(self) -> None:
        if not self._outputs:
            return
        program, scalars = self.tracer.finish(list(self._outputs.values()))
        used = sorted({node.index for node in program.nodes if node.op == "load"})
        nodes = (n._replace(index=used.index(n.index)) if n.op == "load" else n for n in program.nodes)
        fields = [list(self._fields)[field] for field in used] or [(0, self.open)]
        fields += fields[-1:] * (len(self._outputs) - len(fields))  # Each output stands where a field does.
        sources, boundaries = zip(*fields)
        scheme = Scheme(
            program._replace(nodes=tuple(nodes)), self._scheme.shape, self._scheme.dtype, boundaries
        )
        self.stages.append(Stage(scheme, sources, tuple(scalars)))  # type: ignore[arg-type]
        self._count, self._outputs = self._count + len(self._outputs), {}


@functools.lru_cache(maxsize=256)
def tangent(scheme: Scheme, given: tuple[bool, ...]) -> Derivative:
    """For the tangents that are `given` of the fields and scalars. There is a result for each output."""
    count, nodes = len(given), scheme.program.nodes
    builder, tangents = _Builder(scheme, 2 * count), {}
    for at, place in builder.inputs.items():
        if given[place] and nodes[at].op == "load":
            sides = [[s if isinstance(s, str) else 0.0 for s in pair] for pair in scheme.boundaries[place]]
            tangents[at] = builder.load(count + place, tuple((a, b) for a, b in sides), nodes[at].offset)
        elif given[place]:
            tangents[at] = builder.tracer.number(Given(count + place))
    outputs = pushed_forward(scheme.program, builder.values, tangents)
    results = tuple(None if output is None else builder.stored(output) for output in outputs)
    builder.end_stage()
    return Derivative(tuple(builder.stages), results)


@functools.lru_cache(maxsize=256)
def adjoint(scheme: Scheme, given: tuple[bool, ...], wanted: tuple[bool, ...]) -> Derivative:
    """For the gradients that are `given` of the outputs. A scalar's result is a field, which is to be summed."""
    builder, nodes = _Builder(scheme, len(wanted) + len(given)), scheme.program.nodes
    gradients = [
        builder.load(len(wanted) + at, builder.open) if has else None for at, has in enumerate(given)
    ]
    starts = [at for at, place in builder.inputs.items() if wanted[place]]
    owed: dict[int, dict[Offset, Term]] = defaultdict(dict)
    for at, term in pulled_back(scheme.program, builder.values, gradients, starts).items():
        owed[builder.inputs[at]][nodes[at].offset] = term

    results, sources = {}, {}
    for place, terms in owed.items():
        if any(map(any, terms)):
            sources[place] = [builder.stored(term.base) for term in terms.values()]
        else:
            results[place] = builder.stored(next(iter(terms.values())).value)
    builder.end_stage()
    for place, bases in sources.items():
        results[place] = builder.stored(_collected(builder, scheme.boundaries[place], owed[place], bases))
    builder.end_stage()
    return Derivative(tuple(builder.stages), tuple(map(results.get, range(len(wanted)))))


def _collected(
    builder: _Builder, boundary: Boundary, terms: dict[Offset, Term], bases: Sequence[int]
) -> Symbol:
    # What is read round one end is owed round the other.
    sides = [["periodic" if side == "periodic" else 0.0 for side in pair] for pair in boundary]
    turned: Boundary = tuple((high, low) for low, high in sides)

    def is_outside(axis: int, by: int) -> Symbol:
        offset = tuple(by * (other == axis) for other in range(len(boundary)))
        return builder.tracer.apply("ne", builder.load(ZEROS, ((1.0, 1.0),) * len(boundary), offset), 0)

    by_factor: dict[int | None, list[Term]] = defaultdict(list)
    for (offset, term), base in zip(terms.items(), bases):
        for readers in itertools.product(*map(_readers, offset, boundary)):
            value = builder.load(
                base, turned if any(offset) else builder.open, tuple(by for by, _ in readers)
            )
            for axis, (by, wall) in enumerate(readers):
                if wall:
                    nearer = wall - (1 if wall > 0 else -1)
                    holds = is_outside(axis, wall) & ~is_outside(axis, nearer) & ~is_outside(axis, by)  # type: ignore[operator]
                    value = builder.tracer.apply("where", holds, value, 0)
            by_factor[None if term.factor is None else term.factor.at].append(Term(value, term.factor))
    total = functools.partial(functools.reduce, operator.add)
    return total(
        Term(total(term.base for term in alike), alike[0].factor).value for alike in by_factor.values()
    )


def _readers(offset: int, sides: tuple[Side, Side]) -> Iterator[tuple[int, int]]:
    """Along one axis: where the cells lie that read this one at `offset`.

    With each comes 0, or else the offset that the first cell beyond a wall must have for that to hold.
    """
    yield -offset, 0
    side, outwards = (sides[1], 1) if offset > 0 else (sides[0], -1)
    for beyond in range(1, abs(offset) + 1) if side in ("replicate", "reflect") else ():
        inside = beyond if side == "reflect" else 0
        yield outwards * (inside + beyond) - offset, outwards * (inside + 1)

"""Derivatives of a Program, recorded as more of it. At kinks and ties they are those of torch."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from onemesh.science.expressions.program import Node, Program
from onemesh.science.expressions.tracing import Symbol

# For each operand: `g` times the derivative by it, from the result `y` and the operands. None where that is 0.
_Rule = Callable[..., Any] | None


def _where(condition: Any, a: Any, b: Any) -> Symbol:
    return condition.tracer.apply("where", condition, a, b)


def _if_chosen(loses: str) -> list[_Rule]:
    def rule(g: Any, own: Any, other: Any) -> Symbol:
        return _where(own.tracer.apply(loses, own, other), 0, _where(own == other, g / 2, g))

    return [lambda g, y, a, b: rule(g, a, b), lambda g, y, a, b: rule(g, b, a)]


_SLOPE_OF_ERF = 2 / math.sqrt(math.pi)
_RULES: dict[str, Sequence[_Rule]] = {
    "add": [lambda g, y, a, b: g, lambda g, y, a, b: g],
    "sub": [lambda g, y, a, b: g, lambda g, y, a, b: -g],
    "mul": [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    "div": [lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)],
    "neg": [lambda g, y, a: -g],
    "abs": [lambda g, y, a: g * a.sign()],
    "where": [None, lambda g, y, c, a, b: _where(c, g, 0), lambda g, y, c, a, b: _where(c, 0, g)],
    "minimum": _if_chosen("gt"),
    "maximum": _if_chosen("lt"),
    "sigmoid": [lambda g, y, a: g * (1 - y) * y],
    "sqrt": [lambda g, y, a: g / (2 * y)],
    "exp": [lambda g, y, a: g * y],
    "exp2": [lambda g, y, a: g * y * math.log(2)],
    "expm1": [lambda g, y, a: g * (y + 1)],
    "log": [lambda g, y, a: g / a],
    "log2": [lambda g, y, a: g / (a * math.log(2))],
    "log10": [lambda g, y, a: g / (a * math.log(10))],
    "log1p": [lambda g, y, a: g / (a + 1)],
    "erf": [lambda g, y, a: g * (-a * a).exp() * _SLOPE_OF_ERF],
    "erfc": [lambda g, y, a: g * (-a * a).exp() * -_SLOPE_OF_ERF],
    "sin": [lambda g, y, a: g * a.cos()],
    "cos": [lambda g, y, a: -g * a.sin()],
    "tan": [lambda g, y, a: g * (1 + y * y)],
    "asin": [lambda g, y, a: g / (1 - a * a).sqrt()],
    "acos": [lambda g, y, a: -g / (1 - a * a).sqrt()],
    "atan": [lambda g, y, a: g / (1 + a * a)],
    "sinh": [lambda g, y, a: g * a.cosh()],
    "cosh": [lambda g, y, a: g * a.sinh()],
    "tanh": [lambda g, y, a: g * (1 - y * y)],
    "asinh": [lambda g, y, a: g / (a * a + 1).sqrt()],
    "acosh": [lambda g, y, a: g / (a * a - 1).sqrt()],
    "atanh": [lambda g, y, a: g / (1 - a * a)],
    "pow": [
        lambda g, y, a, b: _where(b == 0, 0, g * (b * a ** (b - 1))),
        lambda g, y, a, b: g * _where((a == 0) & (b >= 0), 0, y * a.log()),
    ],
    "atan2": [
        lambda g, y, a, b: _where((a == 0) & (b == 0), 0, g * b / (a * a + b * b)),
        lambda g, y, a, b: _where((a == 0) & (b == 0), 0, -g * a / (a * a + b * b)),
    ],
    "hypot": [lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y)],
    "fmod": [lambda g, y, a, b: g, lambda g, y, a, b: -g * (a / b).trunc()],
    "copysign": [lambda g, y, a, b: g * _where(a == 0, 0, y / a), None],
}


class Term(NamedTuple):
    """`factor` times `base`. The factor is the same in every cell, and None stands for 1."""

    base: Symbol
    factor: Symbol | None = None

    @property
    def value(self) -> Symbol:
        return self.base if self.factor is None else self.factor * self.base


def _edges(node: Node) -> list[tuple[int, Callable[..., Any]]]:
    return [(operand, rule) for operand, rule in zip(node.operands, _RULES.get(node.op, ())) if rule]


def pushed_forward(
    program: Program, values: Sequence[Symbol], tangents: Mapping[int, Symbol]
) -> list[Symbol | None]:
    """The outputs' tangents, from those of some loads and scalars. `values` and `tangents` are by node."""
    found = dict(tangents)
    for at, node in enumerate(program.nodes):
        operands = [values[operand] for operand in node.operands]
        if parts := [rule(found[x], values[at], *operands) for x, rule in _edges(node) if x in found]:
            found[at] = sum(parts[1:], parts[0])
    return list(map(found.get, program.outputs))


def pulled_back(
    program: Program, values: Sequence[Symbol], gradients: Sequence[Symbol | None], wanted: Collection[int]
) -> dict[int, Term]:
    """The gradients of the `wanted` loads and scalars. The terms of a weighted sum share one base."""
    active, uniform = set(wanted), set[int]()
    for at, node in enumerate(program.nodes):
        if any(operand in active for operand, _ in _edges(node)):
            active.add(at)
        if node.op != "load" and uniform.issuperset(node.operands):
            uniform.add(at)
    terms: dict[int, Term] = {}

    def add(at: int, term: Term) -> None:
        if at in active:
            terms[at] = _sum(terms[at], term) if at in terms else term

    for at, gradient in zip(program.outputs, gradients):
        if gradient is not None:
            add(at, Term(gradient))
    for at, node in reversed(list(enumerate(program.nodes))):
        if at not in terms or not node.operands:
            continue
        term, operands = terms.pop(at), [values[operand] for operand in node.operands]
        for place, (operand, rule) in enumerate(zip(node.operands, _RULES.get(node.op, ()))):
            if rule is None or operand not in active:
                continue
            scales = node.op == "mul" or (node.op, place) == ("div", 0)
            if node.op == "add" or (node.op, place) == ("sub", 0):
                add(operand, term)
            elif node.op in ("sub", "neg") or (scales and node.operands[1 - place] in uniform):
                add(operand, Term(term.base, rule(_factor(term), None, *operands)))
            else:
                add(operand, Term(rule(term.value, values[at], *operands)))
    return terms


def _factor(term: Term) -> Symbol:
    return term.base.tracer.number(1) if term.factor is None else term.factor


def _sum(a: Term, b: Term) -> Term:
    return Term(a.base, _factor(a) + _factor(b)) if a.base.at == b.base.at else Term(a.value + b.value)

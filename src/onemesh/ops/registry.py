"""How rules are written down: as an einsum, as a function of the call, or with an op of our own."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from onemesh.sharding.calls import Call, Composite
from onemesh.sharding.factors import Factors
from onemesh.sharding.op_table import COMPOSITES, FREE_SCALARS, RULES, F, Op, overloads
from onemesh.tensors.dispatch import run
from onemesh.tensors.viewing import run_view


def rule(ops: object, equation: str | None = None, *, free: bool = False, **options: Any) -> Any:
    """`rule(aten.mm, "ik,kj->ij")`, or a decorator for `function(call, *args, **kwargs)`.

    The function answers with `Factors`, `Local`, `Composite`, or None to gather. It is asked once for each set
    of layouts. With `free`, the op's numbers change no plan, and the function sees placeholders for them.
    """

    def register(function: F) -> F:
        for op in overloads(ops):
            if op in RULES:
                raise ValueError(f"{op} has a rule already: search `ops/` for its name, and change that one.")
            RULES[op] = function
            if free:
                FREE_SCALARS.add(op)
        return function

    return register if equation is None else register(einsum_rule(equation, **options))


def composite(*ops: object) -> Callable[[F], F]:
    """A decorator for a function that computes ops from other ops, whatever the layouts."""

    def register(function: F) -> F:
        rule(list(ops), free=True)(lambda call, *args, **kwargs: Composite(function))
        COMPOSITES.update(overloads(list(ops)))
        return function

    return register


def einsum_rule(equation: str, whole: str = "", **options: Any) -> Callable[..., Factors]:
    """One term for each tensor argument. `...` stands for dimensions that broadcast against each other."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, results = left.split(","), right.split(",")
    if not arrow or not all(
        term.replace("...", "", 1).isalpha() for term in (*terms, *results) if term not in ("", "...")
    ):
        raise ValueError(
            f'{equation!r} is no rule: write it as an einsum with its result, such as "ik,kj->ij".'
        )
    if repeated := [term for term in (*terms, *results) if len(set(_letters(term))) < len(_letters(term))]:
        raise ValueError(f"{equation!r} is no rule: {repeated[0]!r} names one factor twice.")

    def factors(call: Call, *args: object, **kwargs: object) -> Factors:
        if len(terms) != len(call.operands):
            raise ValueError(
                f"The rule {equation!r} does not fit {call.op.name}, with {len(call.operands)} tensors."
            )
        spare = [x.ndim - len(_letters(term)) for x, term in zip(call.operands, terms)]
        most = max((n for n, term in zip(spare, terms) if "..." in term), default=0)
        inputs = {x: _labels(term, n) for x, term, n in zip(call.operands, terms, spare)}
        return Factors(inputs, [_labels(term, most) for term in results], set(whole), **options)

    return factors


def _letters(term: str) -> str:
    return term.replace("...", "")


def _labels(term: str, spare: int) -> list[Hashable]:
    before, dots, after = term.partition("...")
    return [*before, *(range(-spare, 0) if dots else ()), *after]


def dims_of(ndim: int, dims: int | Sequence[int] | None) -> list[int]:
    """A reduction's dimensions from zero up. None, or no dimension at all, means every one."""
    chosen = [dims] if isinstance(dims, int) else dims or range(ndim)
    for dim in chosen:
        if not -max(ndim, 1) <= dim < max(ndim, 1):
            bounds = f"[{-max(ndim, 1)}, {max(ndim, 1) - 1}]"
            raise IndexError(f"Dimension out of range (expected to be in range of {bounds}, but got {dim})")
    return [dim % ndim for dim in chosen] if ndim else []


def define(
    function: Callable[..., object],
    rule: Callable[..., object],
    meta: Callable[..., object] | None = None,
    scalars: Sequence[int] = (),
    **traits: Any,
) -> Callable[..., Any]:
    """An op of our own, outside autograd. `function` is one that workers import; `meta` runs on meta tensors.

    `scalars` are the places of numbers that change no plan. `traits` are further fields of `Op`.
    """
    op = Op(
        f"onemesh.{function.__name__}", meta or function, function, rule, scalars=frozenset(scalars), **traits
    )
    if op.is_view:
        return lambda *args, **kwargs: run_view(op, args, kwargs)
    return lambda *args, **kwargs: run(op, args, kwargs)

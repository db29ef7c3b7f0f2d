"""A user's pointwise function as data: what the controller traces, and workers compile or evaluate."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Offset = tuple[int, ...]

# The functions of <math.h> that torch knows by the same name.
UNARY = (
    *("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("erf", "erfc", "floor", "ceil", "trunc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
BINARY = ("pow", "atan2", "hypot", "fmod", "copysign")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LOGICAL = ("and", "or", "xor", "not")

OPS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in (*UNARY, *BINARY, *COMPARISONS)},
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "neg", "abs", "sign", "round")},
    **{name: getattr(torch, name) for name in ("minimum", "maximum", "sigmoid", "where", "detach")},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert},
}


class CannotCompile(TypeError):
    """A traced function did something that has no pointwise kernel."""


class Node(NamedTuple):
    """One value. `op` is a key of OPS, or one of four others:

    "load" is field `index` at `offset`; "scalar" is scalar `index`; "number" turns a truth into 0 or 1;
    "entry" is the one at its operand among those of all tables, and is only in pair forces.
    """

    op: str
    operands: tuple[int, ...] = ()
    index: int = 0  # type: ignore[assignment]
    offset: Offset = ()

    @property
    def is_truth(self) -> bool:
        return self.op in COMPARISONS or self.op in LOGICAL


class Program(NamedTuple):
    """Nodes in an order in which they can be computed. It holds no numbers: those are its scalars."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @property
    def num_scalars(self) -> int:
        return sum(node.op == "scalar" for node in self.nodes)

    def offsets(self, field: int) -> list[Offset]:
        return [node.offset for node in self.nodes if node.op == "load" and node.index == field]


def evaluate(
    program: Program,
    load: Callable[[int, Offset], torch.Tensor],
    scalars: Sequence[torch.Tensor],
    dtype: torch.dtype,
) -> list[torch.Tensor]:
    """The outputs, by plain torch ops. One that reads no field has no dimensions."""
    last_use = {operand: at for at, node in enumerate(program.nodes) for operand in node.operands}
    values: dict[int, torch.Tensor] = {}
    for at, node in enumerate(program.nodes):
        if node.op == "load":
            values[at] = load(node.index, node.offset)
        elif node.op == "scalar":
            values[at] = scalars[node.index]
        elif node.op == "number":
            values[at] = values[node.operands[0]].to(dtype)
        else:
            values[at] = OPS[node.op](*(values[operand] for operand in node.operands))
        for operand in set(node.operands):
            if last_use[operand] == at and operand not in program.outputs:
                del values[operand]
    return [values[output] for output in program.outputs]

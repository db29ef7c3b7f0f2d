"""Prints a Program as C or CUDA statements, one operation each, in the order in which the user wrote them."""

from collections.abc import Callable

import torch

from onemesh.science.expressions.program import BINARY, UNARY, Offset, Program

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_SYMBOLS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_TEMPLATES = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _SYMBOLS.items()},
    **{op: f"MATH1({op}, {{0}})" for op in UNARY},
    **{op: f"MATH2({op}, {{0}}, {{1}})" for op in BINARY},
    "neg": "-{0}",
    "not": "{0} == 0",
    "detach": "{0}",
    "abs": "MATH1(fabs, {0})",
    "round": "MATH1(nearbyint, {0})",
    "entry": "entries[(int){0}]",
    "where": "SELECT({0}, {1}, {2})",
    "number": "SELECT({0}, SPLAT(1), SPLAT(0))",
    "sign": "SELECT({0} > 0, SPLAT(1), SELECT({0} < 0, SPLAT(-1), SPLAT(0)))",
    "sigmoid": "SPLAT(1) / (SPLAT(1) + MATH1(exp, -{0}))",
    "minimum": "SELECT(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "maximum": "SELECT(({0} > {1}) | ({0} != {0}), {0}, {1})",
}


def scalar_prelude(dtype: torch.dtype) -> str:
    """What the statements need in order to work on single numbers. C also needs <math.h>."""
    real, suffix = {torch.float32: ("float", "##f"), torch.float64: ("double", "")}[dtype]
    return f"""
typedef {real} real;
typedef real value;
typedef int truth;
#define SPLAT(x) ((real)(x))
#define SELECT(condition, a, b) ((condition) ? (a) : (b))
#define MATH1(name, a) name{suffix}(a)
#define MATH2(name, a, b) name{suffix}(a, b)
"""


class Printer:
    """Collects the statements of one block. What several `emit` calls have in common is computed once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}

    def emit(
        self, program: Program, load: Callable[[int, Offset], str], scalar: Callable[[int], str]
    ) -> list[str]:
        """Add `program`, given the source text of its loads and scalars. Returns its outputs' names."""
        names: list[str] = []
        for node in program.nodes:
            if node.op == "load":
                text = load(node.index, node.offset)
            elif node.op == "scalar":
                text = scalar(node.index)
            else:
                text = _TEMPLATES[node.op].format(*(names[operand] for operand in node.operands))
            names.append(self._define(text, node.is_truth))
        return [names[output] for output in program.outputs]

    def _define(self, text: str, is_truth: bool) -> str:
        if text not in self._names:
            name = self._names[text] = f"v{len(self._names)}"
            self.lines.append(f"const {'truth' if is_truth else 'value'} {name} = {text};")
        return self._names[text]

"""Generates the C for a stencil: its innermost loop, in front of the pass in sweep.c or the step in step.c.

Every cell is computed by the same vector instructions, with no scalar remainder, so where a cell lies in a
tile or on a worker cannot change its bits.
"""

import ctypes
import functools
import platform
from collections import Counter
from importlib import resources
from typing import NamedTuple

import torch

from onemesh.devices.kernel_cache import cpu_features, load_c
from onemesh.science.expressions.printer import Printer
from onemesh.science.expressions.program import BINARY, UNARY, Offset
from onemesh.science.stencil.scheme import Scheme
from onemesh.science.stencil.worker.patches import as_zyx


class Shape(NamedTuple):
    """What is fixed in a kernel besides the stencil."""

    planes: int  # computed together, so that they share loads
    row: int  # the stride of y, which as a constant costs no registers
    prefetches: int


def vector_bytes() -> int:
    return 64 if "avx512f" in cpu_features() else 32 if "avx2" in cpu_features() else 16


def load_sweep(scheme: Scheme, shape: Shape) -> ctypes.CDLL:
    return _load(scheme, _compute(scheme, shape), "sweep.c")


@functools.lru_cache(maxsize=256)
def load_step(scheme: Scheme) -> ctypes.CDLL:
    return _load(scheme, _row(scheme), "step.c")


def rows_read(scheme: Scheme) -> dict[tuple[int, int, int], tuple[int, int]]:
    """By field, z and y: how far a row is read on either side of the cell, with the cells that a mirror shows."""
    rows: dict[tuple[int, int, int], tuple[int, int]] = {}
    for node in scheme.program.nodes:
        if node.op == "load":
            z, y, x = (0, 0, *node.offset)[-3:]
            below, above = rows.get((node.index, z, y), (0, 0))
            mirrored = abs(x) * (scheme.sides[node.index][-1][x > 0] == "reflect")
            rows[node.index, z, y] = max(below, -x, mirrored), max(above, x, mirrored)
    return rows


def _row(scheme: Scheme) -> str:
    printer, rows, newline = Printer(), rows_read(scheme), "\n"

    def load(field: int, offset: Offset) -> str:
        z, y, x = (0, 0, *offset)[-3:]
        return f"AT(in{list(rows).index((field, z, y))} + at + {x})"

    names = printer.emit(scheme.kernel_program, load, "scalar{}".format)
    setup = [
        *(f"const real *in{index} = in[{index}];" for index in range(len(rows))),
        *(f"real *out{index} = out[{index}];" for index in range(len(names))),
        *(
            f"const value scalar{index} = SPLAT(scalars[{index}]);"
            for index in range(scheme.program.num_scalars)
        ),
    ]
    # Memory would idle while a tile is computed, so each field's next plane is asked for meanwhile.
    fronts = {row[0]: list(rows).index(row) for row in sorted(rows)} if scheme.ndim == 3 else {}
    prefetches = [f"__builtin_prefetch(in{index} + at + ahead, 0, 2);" for index in fronts.values()]
    table = "".join("{{{}, {}, {}, {}, {}}}, ".format(*row, *reach) for row, reach in rows.items())
    return f"""
enum {{ READS = {len(rows)}, OUTPUTS = {len(names)}, WIDEST = {max(map(max, rows.values()), default=0)} }};
typedef struct {{ int field, z, y, below, above; }} Read;
static const Read READ[READS + 1] = {{{table}}};

static __attribute__((noinline))
void compute(const real **in, real **out, const real *scalars,
             int64_t start, int64_t stop, int64_t step, int64_t ahead) {{
{newline.join(setup)}
for (int64_t at = start; at < stop; at += step) {{
{newline.join([*prefetches, *printer.lines])}
{newline.join(f"AT(out{index} + at) = {name};" for index, name in enumerate(names))}
}}}}
"""


def _load(scheme: Scheme, compute: str, file: str) -> ctypes.CDLL:
    used = {node.op for node in scheme.program.nodes}
    used |= {name for op, name in (("sigmoid", "exp"), ("round", "nearbyint")) if op in used}
    functions = {op: _vector_symbol(op, scheme.dtype) for op in (*UNARY, *BINARY, "nearbyint") if op in used}
    parts = (
        _prelude(scheme.dtype),
        *(_function(name, symbol, scheme.dtype) for name, symbol in functions.items()),
        compute,
        *(resources.files(__package__).joinpath(name).read_text() for name in ("patches.c", file)),
    )
    return load_c("\n".join(parts), (":libmvec.so.1", "m") if any(functions.values()) else ("m",))


def _prelude(dtype: torch.dtype) -> str:
    real, integer = ("float", "int32_t") if dtype == torch.float32 else ("double", "int64_t")
    return f"""
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#define LANES {vector_bytes() // dtype.itemsize}
typedef {real} real;
typedef real value __attribute__((vector_size({vector_bytes()})));
typedef real unaligned __attribute__((vector_size({vector_bytes()}), aligned(sizeof(real)), may_alias));
typedef {integer} truth __attribute__((vector_size({vector_bytes()})));
#define AT(address) (*(unaligned *)(address))
#define SPLAT(x) ((real)(x) - (value){{0}})
#define SELECT(condition, a, b) ((value)(((condition) & (truth)(a)) | (~(condition) & (truth)(b))))
#define MATH1(name, a) vector_##name(a)
#define MATH2(name, a, b) vector_##name(a, b)
/* Left alone, GCC loads a value again for each use, and loads are what the loop waits for. */
static inline value held(value a) {{
#ifdef __x86_64__
    __asm__("" : "+v"(a));
#endif
    return a;
}}
static inline value vector_fabs(value a) {{ return (value)((truth)a & ~(truth)SPLAT(-0.0)); }}
"""


@functools.cache
def _vector_symbol(name: str, dtype: torch.dtype) -> str | None:
    """The function in glibc's vector maths library, if it has one for this CPU."""
    if platform.machine() != "x86_64":
        return None
    isa, lanes = {16: "b", 32: "d", 64: "e"}[vector_bytes()], vector_bytes() // dtype.itemsize
    symbol = f"_ZGV{isa}N{lanes}{'vv' if name in BINARY else 'v'}_{name}{'f' * (dtype == torch.float32)}"
    try:
        return symbol if hasattr(ctypes.CDLL("libmvec.so.1"), symbol) else None
    except OSError:
        return None


def _function(name: str, symbol: str | None, dtype: torch.dtype) -> str:
    parameters, lanes = ("value a, value b", "a[i], b[i]") if name in BINARY else ("value a", "a[i]")
    if symbol:
        return f'value vector_{name}({parameters}) __asm__("{symbol}") __attribute__((const));'
    return f"""static inline value vector_{name}({parameters}) {{
    value result;
#pragma omp simd
    for (int i = 0; i < LANES; i++) result[i] = {name}{"f" * (dtype == torch.float32)}({lanes});
    return result;
}}"""


def _compute(scheme: Scheme, shape: Shape) -> str:
    printer = Printer()
    reads: dict[tuple[int, int], int] = {}
    program = scheme.kernel_program
    # Loads that differ only along z are shared by the planes that are computed together.
    operands = (program.nodes[at] for node in program.nodes for at in node.operands)
    uses = Counter((node.index, node.offset[1:]) for node in operands if node.op == "load")

    def load(plane: int, field: int, offset: Offset) -> str:
        z, y, x = as_zyx(offset, 0)
        index = reads.setdefault((field, plane + z), len(reads))
        text = f"AT(in{index} + at + {y * shape.row + x})"
        return f"held({text})" if uses[field, offset[1:]] > 1 else text

    stores = []
    for plane in range(shape.planes):
        names = printer.emit(program, functools.partial(load, plane), "scalar{}".format)
        stores += [f"AT(out{k * shape.planes + plane} + at) = {name};" for k, name in enumerate(names)]
    # A field that is read only in place may be read where it lies, with its own stride.
    in_place = [not any(map(any, scheme.reaches[field])) for field, _ in reads]
    table = "".join(f"{{{field}, {plane}, {flag:d}}}, " for (field, plane), flag in zip(reads, in_place))
    setup = [
        *(f"const real *in{index} = rows->in[{index}];" for index, flag in enumerate(in_place) if not flag),
        *(f"real *out{index} = rows->out[{index}];" for index in range(len(stores))),
        *(f"const value scalar{index} = SPLAT(scalars[{index}]);" for index in range(program.num_scalars)),
    ]
    ahead = range(shape.prefetches)
    moving = [*(("ahead", i) for i in ahead), *(("in", i) for i, flag in enumerate(in_place) if flag)]
    per_row = [
        f"const real *{name}{i} = rows->{name}[{i}] + y * (rows->{name}_row[{i}] - {shape.row});"
        for name, i in moving
    ]
    body = [*(f"__builtin_prefetch(ahead{i} + at, 0, 2);" for i in ahead), *printer.lines, *stores]
    newline = "\n"
    return f"""
enum {{
    FIELDS = {len(scheme.boundaries)}, OUTPUTS = {scheme.num_outputs}, COMPUTED = {len(scheme.computed)},
    READS = {len(reads)}, PLANES = {shape.planes}, PREFETCHES = {shape.prefetches},
    TILED = {1 if scheme.ndim == 3 else 2}
}};
/* The field and the plane of each input row, and whether that field is read only in place. */
static const int READ[READS + 1][3] = {{{table}}};
typedef struct {{
    const real *in[READS + 1], *ahead[PREFETCHES];
    real *out[OUTPUTS * PLANES];
    int64_t in_row[READS + 1], ahead_row[PREFETCHES];
}} Rows;

static __attribute__((noinline))
void compute(const Rows *rows, const real *scalars, int64_t height, int64_t width) {{
{newline.join(setup)}
for (int64_t y = 0; y < height; y++) {{
{newline.join(per_row)}
for (int64_t at = y * {shape.row}, stop = at + width; at < stop; at += LANES) {{
{newline.join(body)}
}}}}}}
"""

"""Finds the pairs of particles that are close, by cell lists, and sums a user's force over them."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onemesh.science.expressions import for_each
from onemesh.science.expressions.printer import Printer, scalar_prelude
from onemesh.science.expressions.program import Node, Offset, Program

_MOST_CELLS = 2**20  # along an axis, so that a cell's number fits in 63 bits
_BATCH, _LANES = 128, 8
_INVERSE = 3  # as a field of a program: 1 over the distance
_NAMES = {0: "r", _INVERSE: "inverse"}


class Neighbours(NamedTuple):
    """Particle i's neighbours are `others[starts[i]:starts[i + 1]]`. Each pair is listed from both ends."""

    starts: Tensor
    others: Tensor
    inner: Tensor  # the particles that have no ghost for a neighbour
    border: Tensor


def cell_numbers(positions: Tensor, reach: float) -> tuple[Tensor, list[int]]:
    """Each particle's cell, and the steps in that number along the axes. Empty cells take no memory."""
    if not len(positions):
        return positions.new_zeros(0, dtype=torch.int64), [1] * positions.shape[1]
    offsets = positions.double() - positions.amin(0)
    cells = (offsets / (offsets.amax(0) / _MOST_CELLS).clamp(min=reach * (1 + 1e-9))).long() + 1
    steps = [1]
    for size in reversed((cells.amax(0)[1:] + 2).tolist()):
        steps.insert(0, steps[0] * size)
    return (cells * cells.new_tensor(steps)).sum(1), steps


def find_neighbours(positions: Tensor, owned: int, reach: float) -> Neighbours:
    """For each of the first `owned` particles, the others within `reach`."""
    numbers, steps = cell_numbers(positions, reach)
    in_order, order = numbers.sort()
    occupied, cell = numbers[:owned].unique(return_inverse=True)
    # Three cells in a row along the last axis are one span of the sorted particles.
    around = itertools.product(*([-step, 0, step] for step in steps[:-1]))
    middles = occupied[:, None] + occupied.new_tensor([sum(offsets) for offsets in around])
    spans = torch.searchsorted(in_order, torch.stack([middles - 1, middles + 2], 2), out_int32=True)
    arrays = {"own": positions, "cell": cell, "spans": spans, "limit": positions.new_tensor([reach**2])}
    arrays |= {f"x{axis}": column[order] for axis, column in enumerate(positions.unbind(1))}
    dimensions, rows = range(len(steps)), middles.shape[1]
    squared = " + ".join(f"(x{a}[j] - p{a}) * (x{a}[j] - p{a})" for a in dimensions)
    start = "".join(f"const real p{a} = own[{len(steps)} * i + {a}];" for a in dimensions)
    start += f"const real within = limit[0]; const int *span = spans + {2 * rows} * cell[i];"
    each_span = f"for (int row = 0; row < {rows}; row++, span += 2)"
    prelude = scalar_prelude(positions.dtype)

    starts = cell.new_zeros(owned + 1)
    count = f"""{start} int found = -1;  /* it finds itself */
        {each_span} {{
            const int first = span[0], stop = span[1];
            SIMD("omp simd reduction(+: found)")
            for (int j = first; j < stop; j++) found += {squared} <= within;
        }}
        starts[i + 1] = found;"""
    for_each.bind(count, owned, arrays | {"starts": starts}, None, prelude)()
    starts = starts.cumsum(0)
    others = spans.new_empty(int(starts[-1]))
    # A CPU takes distances by the vector, into the bits of a word: a branch for each would be mispredicted too often.
    batch = 64 if positions.is_cpu else 1
    fill = f"""{start} long long at = starts[i]; const long long end = starts[i + 1];
        {each_span}
            for (long long first = span[0], stop = span[1]; first < stop; first += {batch}) {{
                const long long until = stop - first < {batch} ? stop : first + {batch};
                unsigned long long hits = 0;
                SIMD("omp simd reduction(|: hits)")
                for (long long j = first; j < until; j++)
                    hits |= (unsigned long long)({squared} <= within) << (j - first);
                for (; hits && at < end; hits &= hits - 1) {{
                    const int other = order[first + LOWEST_BIT(hits)];
                    others[at] = other;
                    at += other != i;
                }}
            }}
        int most = 0;
        SIMD("omp simd reduction(max: most)")
        for (long long k = starts[i]; k < end; k++) most = others[k] > most ? others[k] : most;
        last[i] = most;"""
    last = others.new_empty(owned)
    arrays |= {"starts": starts, "order": order.int(), "others": others, "last": last}
    for_each.bind(fill, owned, arrays, None, prelude)()
    return Neighbours(starts, others, (last < owned).nonzero()[:, 0], (last >= owned).nonzero()[:, 0])


def sum_forces(
    neighbours: Neighbours,
    table: Tensor,
    dimensions: int,
    cutoff: float,
    program: Program,
    scalars: Sequence[float],
    entries: Sequence[float] = (),
    wait_for_ghosts: Callable[[], None] = lambda: None,
) -> list[Tensor]:
    """The force on each owned particle and, if `program` has a second output, its half of its pairs' energy.

    A row of `table` has a particle's position, then its other values. Field 0 of the program is the distance;
    field 1 or 2 at offset (c,) is column c of the particle or of its neighbour. `entries` are those of its tables.
    """
    owned, width, axes = len(neighbours.starts) - 1, table.shape[1], range(dimensions)
    printer, program = Printer(), _without_divisions(program)
    read = sorted({node.offset[0] for node in program.nodes if node.op == "load" and node.index == 2})

    def load(field: int, at: Offset) -> str:
        return (
            f"table[{width} * own + {at[0]}]"
            if field == 1
            else f"c{at[0]}[k]"
            if field == 2
            else _NAMES[field]
        )

    names = printer.emit(program, load, lambda index: f"s{index + 1}")
    results = [table.new_empty((owned, dimensions)), table.new_empty(owned)][: len(names)]
    arrays = {"table": table, "starts": neighbours.starts, "others": neighbours.others}
    arrays["scalars"] = table.new_tensor([cutoff**2, *scalars])
    arrays["entries"] = table.new_tensor([*entries, 0])
    arrays.update(zip(("forces", "energies"), results))
    totals = [f"f{a}" for a in axes] + ["energy"]
    # A CPU first gathers a batch of neighbours, so that its vector loop waits for no memory and has no remainder.
    batch, lanes = (_BATCH, _LANES) if table.is_cpu else (1, 1)
    gathered = {f"c{column}": column for column in (*axes, *read)}
    body = f"""const long long own = rows[i];
        {"".join(f"const real s{k} = scalars[{k}];" for k in range(len(scalars) + 1))}
        {"".join(f"const real p{a} = table[{width} * own + {a}];" for a in axes)}
        real {", ".join(f"{total} = 0" for total in totals)};
        for (long long first = starts[own], stop = starts[own + 1]; first < stop; first += {batch}) {{
            const int count = stop - first < {batch} ? stop - first : {batch};
            const int padded = (count + {lanes - 1}) / {lanes} * {lanes};
            real {", ".join(f"{name}[{batch}]" for name in gathered)};
            for (int k = 0; k < padded; k++) {{
                const real *other = table + {width}LL * others[first + (k < count ? k : 0)];
                {" ".join(f"{name}[k] = other[{column}];" for name, column in gathered.items())}
            }}
            SIMD("omp simd reduction(+: {", ".join(totals)})")
            for (int k = 0; k < padded; k++) {{
                {"".join(f"const real d{a} = p{a} - c{a}[k];" for a in axes)}
                const real squared = {" + ".join(f"d{a} * d{a}" for a in axes)};
                const real r = MATH1(sqrt, squared), inverse = 1 / r;
                {" ".join(printer.lines)}
                const int counts = (squared < s0) & (k < count);
                const real ratio = {names[0]} * inverse, push = SELECT(counts & (squared > 0), ratio, 0);
                {"".join(f"f{a} += push * d{a};" for a in axes)}
                {f"energy += SELECT(counts, {names[1]}, 0);" if names[1:] else ""}
            }}
        }}
        {"".join(f"forces[{dimensions} * own + {a}] = f{a};" for a in axes)}
        {"energies[own] = energy / 2;" if names[1:] else ""}"""
    inner, border = (
        for_each.bind(body, len(rows), arrays | {"rows": rows}, None, scalar_prelude(table.dtype))
        for rows in (neighbours.inner, neighbours.border)
    )
    inner()
    wait_for_ghosts()
    border()
    return results


def _without_divisions(program: Program) -> Program:
    """Dividing by a power of the distance becomes multiplying by that of its inverse, which is computed once."""
    nodes, places, inverses = [Node("load", (), _INVERSE)], list[int](), dict[int, int]()

    def added(node: Node) -> int:
        nodes.append(node)
        return len(nodes) - 1

    for at, node in enumerate(program.nodes):
        if node.op == "load" and node.index == 0:
            inverses[at] = 0
        elif node.op == "mul" and inverses.keys() >= set(node.operands):
            inverses[at] = added(Node("mul", tuple(inverses[operand] for operand in node.operands)))
        if node.op == "div" and node.operands[1] in inverses:
            places.append(added(Node("mul", (places[node.operands[0]], inverses[node.operands[1]]))))
        else:
            places.append(added(node._replace(operands=tuple(places[operand] for operand in node.operands))))
    return Program(tuple(nodes), tuple(places[output] for output in program.outputs))

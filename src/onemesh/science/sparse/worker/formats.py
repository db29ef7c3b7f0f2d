"""Three ways to store rows of a sparse matrix, and their products with a vector."""

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from onemesh.devices.kernel_cache import NoCompiler
from onemesh.science.expressions import for_each
from onemesh.science.sparse.worker.kernels import add_dot, loop

Entries = tuple[Tensor, Tensor, Tensor]  # rows, columns and values

_LANES = 8
# Entries. The CPU's own prefetching is thrown by short rows: asking ahead saves about a quarter of the time.
_AHEAD = 256
_WINDOW, _LONG_ROW = 1024, 40  # rows that are sorted by length together; entries


def starts_of(lengths: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths]).cumsum(0, dtype=dtype)


class _Format:
    def parts(self) -> list[Any]:
        return [self, *([self.rest] if hasattr(self, "rest") else [])]

    def filled(self, values: Tensor) -> Self:
        """The same matrix, where its own values are places among these."""
        own: Any = self
        rest = {"rest": own.rest.filled(values)} if hasattr(own, "rest") else {}
        return replace(own, values=values.index_select(0, own.values), **rest)


@dataclass
class Csr(_Format):
    """Compressed rows. With `rows` it holds only those rows of a taller matrix, and its product is added."""

    starts: Tensor
    columns: Tensor
    values: Tensor
    rows: Tensor | None = None

    def entries(self) -> Entries:
        rows = torch.repeat_interleave(self.starts.diff()).long()
        return rows if self.rows is None else self.rows[rows], self.columns, self.values

    def bind(self, x: Tensor, y: Tensor, w: Tensor | None, sums: Tensor | None) -> Callable[[], None]:
        """A call that puts the product with x in y, and its dot product with w in `sums[0]`."""
        count, values, rows = len(self.starts) - 1, self.values.to(x.dtype), self.rows
        if x.is_cpu:
            arrays = {"starts": self.starts, "columns": self.columns, "values": values, "x": x, "y": y}
            arrays |= {} if rows is None else {"rows": rows}
            row = "i" if rows is None else "rows[i]"
            body = f"""value total = 0;
                {_add_row("i", "total")}
                y[{row}] {"=" if rows is None else "+="} total;
                {_weigh(arrays, w, row, "total")}"""
            with contextlib.suppress(NoCompiler):
                return loop(body, count, arrays, sums, x.dtype)
        with warnings.catch_warnings(action="ignore"):  # that torch's CSR is in beta
            size = (count, len(x))
            matrix = torch.sparse_csr_tensor(self.starts, self.columns, values, size, check_invariants=False)
        product = y if rows is None else y.new_empty(count)

        def by_torch_ops() -> None:  # On a GPU, this is cuSPARSE.
            torch.mv(matrix, x, out=product) if len(values) else product.zero_()
            if rows is not None:
                y.index_add_(0, rows, product)
            if w is not None and sums is not None:
                sums.copy_(torch.vdot(w if rows is None else w[rows], product))

        return by_torch_ops


@dataclass
class Runs(_Format):
    """Rows in groups of eight. A run is eight entries down a diagonal, one in each row of a group.

    It needs one index and no gather, so banded matrices multiply faster. Other entries are in `rest`.
    """

    starts: Tensor  # of each group's runs
    heads: Tensor  # the column at which each run begins
    values: Tensor
    rest: Csr

    def entries(self) -> Entries:
        lanes, firsts = torch.arange(_LANES), _LANES * torch.repeat_interleave(self.starts.diff()).long()
        own = (firsts[:, None] + lanes, self.heads[:, None] + lanes, self.values)
        rows, columns, values = (torch.cat([a.view(-1), b]) for a, b in zip(own, self.rest.entries()))
        return rows, columns, values

    def bind(self, x: Tensor, y: Tensor, w: Tensor | None, sums: Tensor | None) -> Callable[[], None]:
        """As `Csr.bind`."""
        rest = self.rest
        arrays = {"starts": rest.starts, "columns": rest.columns, "values": rest.values.to(x.dtype)}
        arrays |= {"run_starts": self.starts, "heads": self.heads, "runs": self.values.to(x.dtype)}
        arrays |= {"height": torch.tensor([len(y)]), "x": x, "y": y}
        body = f"""value totals[{_LANES}] = {{0}};
            const long long top = {_LANES} * i, below = height[0] - top;
            const int rows = below < {_LANES} ? below : {_LANES};
            for (long long k = run_starts[i], stop = run_starts[i + 1]; k < stop; k++) {{
                const value *run = runs + {_LANES} * k, *from = x + heads[k];
                __builtin_prefetch(run + {3 * _AHEAD}, 0, 1);
                SIMD("GCC unroll {_LANES}")
                for (int lane = 0; lane < {_LANES}; lane++) totals[lane] += run[lane] * from[lane];
            }}
            if (rows == {_LANES} && starts[top] == starts[top + {_LANES}]) {{
                value *out = y + top;
                SIMD("GCC unroll {_LANES}")
                for (int lane = 0; lane < {_LANES}; lane++) out[lane] = totals[lane];
            }} else
                for (int lane = 0; lane < rows; lane++) {{
                    value total = totals[lane];
                    {_add_row("top + lane", "total")}
                    y[top + lane] = total;
                }}
            for (long long row = top; row < top + rows; row++) {{ {_weigh(arrays, w, "row", "y[row]")} }}"""
        return loop(body, len(self.starts) - 1, arrays, sums, x.dtype)


@dataclass
class Slices(_Format):
    """Rows of like length in groups of eight, whose entries take turns. Those beyond the shortest's are in `rest`.

    Eight sums run side by side, and a loop's length seldom changes, so the CPU is not held up by short rows.
    """

    starts: Tensor  # of each group's turns
    rows: Tensor
    columns: Tensor
    values: Tensor
    rest: Csr  # also the last rows, which fill no group

    def entries(self) -> Entries:
        rows = self.rows.view(-1, _LANES).repeat_interleave(self.starts.diff(), 0).view(-1).long()
        rows, columns, values = map(torch.cat, zip((rows, self.columns, self.values), self.rest.entries()))
        return rows, columns, values

    def bind(self, x: Tensor, y: Tensor, w: Tensor | None, sums: Tensor | None) -> Callable[[], None]:
        """As `Csr.bind`."""
        arrays = {"starts": self.starts, "rows": self.rows, "columns": self.columns}
        arrays |= {"values": self.values.to(x.dtype), "x": x, "y": y}
        body = f"""value totals[{_LANES}] = {{0}};
            for (long long k = {_LANES}LL * starts[i], stop = {_LANES}LL * starts[i + 1]; k < stop; k += {_LANES}) {{
                __builtin_prefetch(values + k + {_AHEAD}), __builtin_prefetch(columns + k + {2 * _AHEAD});
                SIMD("GCC unroll {_LANES}")
                for (int lane = 0; lane < {_LANES}; lane++) totals[lane] += values[k + lane] * x[columns[k + lane]];
            }}
            SIMD("GCC unroll {_LANES}")
            for (int lane = 0; lane < {_LANES}; lane++) {{
                const long long row = rows[{_LANES} * i + lane];
                y[row] = totals[lane];
                {_weigh(arrays, w, "row", "totals[lane]")}
            }}"""
        more = None if sums is None else torch.zeros_like(sums)
        most, rest = loop(body, len(self.starts) - 1, arrays, sums, x.dtype), self.rest.bind(x, y, w, more)
        last = y[len(self.rows) :]

        def multiply() -> None:
            most()
            last.zero_()
            rest()
            if sums is not None and more is not None:
                sums.add_(more)

        return multiply


def _sliced(csr: Csr) -> Slices:
    index, lengths = csr.starts.dtype, csr.starts.diff().long()
    count = len(lengths) // _LANES * _LANES
    rows = (torch.arange(count) // _WINDOW * (lengths.max() + 1) + lengths[:count]).argsort(stable=True)
    turns = lengths[rows].view(-1, _LANES).amin(1)
    starts = starts_of(turns, index)
    places = starts.new_empty(_LANES * int(starts[-1]))
    body = f"""for (long long k = turns[i]; k < turns[i + 1]; k++) for (int lane = 0; lane < {_LANES}; lane++)
        places[{_LANES} * k + lane] = starts[rows[{_LANES} * i + lane]] + k - turns[i];"""
    for_each.bind(body, len(turns), {"turns": starts, "starts": csr.starts, "rows": rows, "places": places})()
    left = lengths.index_add(0, rows, turns.repeat_interleave(_LANES), alpha=-1)
    others = left.nonzero()[:, 0]
    rest_starts = starts_of(left[others], index)
    kept = (csr.starts[others + 1] - rest_starts[1:]).repeat_interleave(left[others])
    kept += torch.arange(len(kept), dtype=index)
    rest = Csr(rest_starts, csr.columns[kept], csr.values[kept], others)
    return Slices(
        starts, rows.to(index), csr.columns.index_select(0, places), csr.values.index_select(0, places), rest
    )


def quickest(csr: Csr) -> Csr | Runs | Slices:
    """Where they can be compiled: as runs, if most of the matrix is in runs, and as slices if its rows are short."""
    height, index = len(csr.starts) - 1, csr.starts.dtype
    if not csr.values.is_cpu or height < _LANES:
        return csr
    counts = csr.starts.new_zeros(-(-height // _LANES))
    arrays = {"starts": csr.starts, "columns": csr.columns, "counts": counts}
    try:
        for_each.bind(_for_each_run("counts[i]++;"), height // _LANES, arrays)()
    except NoCompiler:
        return csr
    starts = starts_of(counts, index)
    if 2 * _LANES * int(starts[-1]) <= len(csr.values):
        return _sliced(csr) if height >= _WINDOW and len(csr.values) <= _LONG_ROW * height else csr
    places, left = starts.new_empty(_LANES * int(starts[-1])), torch.ones(len(csr.values), dtype=torch.bool)
    note = f"""for (int lane = 0; lane < {_LANES}; lane++)
        places[{_LANES}LL * (run_starts[i] + found) + lane] = at[lane], left[at[lane]] = 0;"""
    arrays |= {"run_starts": starts, "places": places, "left": left}
    for_each.bind(_for_each_run(note), height // _LANES, arrays)()
    lengths, kept = csr.starts.diff() - counts.repeat_interleave(_LANES)[:height], left.nonzero()[:, 0]
    rest = Csr(starts_of(lengths, index), csr.columns[kept], csr.values[kept])
    return Runs(starts, csr.columns[places[::_LANES]], csr.values.index_select(0, places), rest)


def _for_each_run(action: str) -> str:
    """C that does `action` for each run of group i, whose entries are `at`, after `found` others."""
    return f"""long long at[{_LANES}], found = 0;
        for (int lane = 0; lane < {_LANES}; lane++) at[lane] = starts[{_LANES} * i + lane];
        for (; at[0] < starts[{_LANES} * i + 1]; at[0]++) {{
            int lane = 1;
            for (; lane < {_LANES}; lane++) {{
                const long long stop = starts[{_LANES} * i + lane + 1], wanted = columns[at[0]] + 0LL + lane;
                while (at[lane] < stop && columns[at[lane]] < wanted) at[lane]++;
                if (at[lane] == stop || columns[at[lane]] != wanted) break;
            }}
            if (lane == {_LANES}) {{ {action} found++; }}
        }}"""


def _add_row(row: str, total: str) -> str:
    return f"""long long k = starts[{row}];
        __builtin_prefetch(values + k + {_AHEAD}), __builtin_prefetch(columns + k + {2 * _AHEAD});
        for (const long long stop = starts[{row} + 1]; k < stop; k++) {total} += values[k] * x[columns[k]];"""


def _weigh(arrays: dict[str, Tensor], w: Tensor | None, row: str, total: str) -> str:
    """C that adds a row's share of the dot product with w, which joins `arrays`."""
    if w is None:
        return ""
    name = "x" if w is arrays["x"] else "w"
    arrays[name] = w
    return add_dot(0, f"{name}[{row}]", total, w.dtype)

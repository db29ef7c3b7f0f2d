"""A picture of a layout: the tensor's indices as a grid, with the workers that hold each cell."""

import colorsys
import html
import itertools
from collections.abc import Sequence

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from onemesh.layout.layout import Layout

# With more rows or columns than this, those in the middle are left out.
_MOST_BANDS = 12

# A range of each of some dimensions. None stands for the bands that are left out.
Band = dict[int, tuple[int, int]] | None


class Picture:
    """Columns are the last split dimension, and rows the others. A lone split of an outer dimension gives rows."""

    def __init__(self, layout: Layout, dtype: str) -> None:
        self._layout = layout
        dims = [dim for dim, split in enumerate(layout.splits) if len(split.parts) > 1]
        across = dims[-1:] if len(dims) > 1 or dims == [len(layout.shape) - 1] else []
        rows, columns = self._bands([dim for dim in dims if dim not in across]), self._bands(across)
        self.title = f"{layout.shape} {dtype} as {list(layout.placements)} on {layout.mesh.label()}"
        self.columns = [_label(band) for band in columns]
        self.rows = [(_label(row), [self._holders(row, column) for column in columns]) for row in rows]
        self.notes = []
        if layout.partial:
            note = f"Each value is the {layout.op} of what the workers hold, and is not yet reduced."
            self.notes.append(note)
        if idle := [w for w, shape in zip(layout.mesh.workers, layout.local_shapes) if 0 in shape]:
            self.notes.append(f"Nothing is on {_named(idle)}.")

    def _bands(self, dims: Sequence[int]) -> list[Band]:
        ranges = [sorted(pair for part in self._layout.splits[dim].parts for pair in part) for dim in dims]
        half = _MOST_BANDS // 2
        first, last = (
            [dict(zip(dims, band)) for band in itertools.islice(itertools.product(*lists), _MOST_BANDS + 1)]
            for lists in (ranges, [pairs[::-1] for pairs in ranges])
        )
        return [*first] if len(first) <= _MOST_BANDS else [*first[:half], None, *last[:half][::-1]]

    def _holders(self, row: Band, column: Band) -> list[int]:
        if row is None or column is None:
            return []
        pieces = zip(self._layout.mesh.workers, self._layout.boxes)
        return [w for w, held in pieces if all(pair in held[dim] for dim, pair in (row | column).items())]

    def __rich__(self) -> Group:
        table = Table(box=box.SQUARE, show_lines=True, show_header=any(self.columns))
        for label in ["", *self.columns]:
            table.add_column(Text(label), overflow="fold")
        for label, cells in self.rows:
            texts = (Text(_named(cell), f"black on {_colour(cell)}" if cell else "") for cell in cells)
            table.add_row(Text(label), *texts)
        return Group(Text(self.title), table, *map(Text, self.notes))

    def __repr__(self) -> str:
        console = Console(color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return capture.get()

    def _repr_html_(self) -> str:
        def tag(name: str, text: str, style: str = "") -> str:
            return f'<{name} style="text-align:center;padding:.6em 1em;{style}">{html.escape(text)}</{name}>'

        def cell(workers: list[int]) -> str:
            paint = f"color:black;border:2px solid white;background:{_colour(workers)}" if workers else ""
            return tag("td", _named(workers), paint)

        rows = [[tag("th", label) for label in ["", *self.columns]]] * any(self.columns)
        rows += [[tag("th", label), *map(cell, cells)] for label, cells in self.rows]
        table = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
        title, *notes = (f"<p>{html.escape(text)}</p>" for text in (self.title, *self.notes))
        return f'<div>{title}<table style="border-collapse:collapse">{table}</table>{"".join(notes)}</div>'


def _label(band: Band) -> str:
    return "…" if band is None else ", ".join(f"dim {d} [{a}:{b}]" for d, (a, b) in band.items())


def _named(workers: Sequence[int]) -> str:
    return f"worker{'s' * (len(workers) > 1)} {', '.join(map(str, workers))}" if workers else "…"


def _colour(workers: Sequence[int]) -> str:
    """Pale, and far from that of the next worker."""
    channels = colorsys.hls_to_rgb((0.58 + workers[0] * 0.382) % 1, 0.82, 0.65)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)

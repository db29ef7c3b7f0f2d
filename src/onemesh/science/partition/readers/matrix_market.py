"""Reads Matrix Market files. Memory follows what the file holds, never what its header claims."""

# Not scipy.io.mmread: in SciPy 1.17 it is 3 times as fast, but reads 1.5D+1 as 1.5 and 1,5 as 1, allocates
# what a header claims, and segfaults on a file that ends in a space with no newline.

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from onemesh.errors import InputError
from onemesh.science.partition.graphs import sparse
from onemesh.science.partition.readers.text import content_lines, fault, header, opened, quoted

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_VALUES = {"real": 1, "double": 1, "integer": 1, "unsigned-integer": 1, "complex": 2, "pattern": 0}
_MIRRORS: dict[str, np.ufunc | None] = {
    "general": None,
    "symmetric": np.positive,
    "skew-symmetric": np.negative,
    "hermitian": np.conjugate,
}


def read_matrix(path: Path) -> "csr_array":
    """A CSR array of float64 or complex128, with both triangles. Repeated entries are summed."""
    with opened(path) as text:
        banner_line, dense, field, symmetry = _banner(path, text)
        form = "rows columns" if dense else "rows columns entries"
        line, (height, width, *stated) = header(path, text, banner_line, form, range(3 - dense, 4 - dense))
        mirror, skew = _MIRRORS[symmetry], int(symmetry == "skew-symmetric")
        if mirror and height != width:
            raise fault(path, line, f"a {symmetry} matrix must be square, not {height} by {width}")
        cells = (height - skew) * (height - skew + 1) // 2 if mirror else height * width
        count = stated[0] if stated else cells
        if max(height, width) > min(2**21 + 100 * count, 2**31 - 1):
            raise fault(path, line, f"{height} by {width} is too large a matrix for {count} entries")
        table = _table(path, text, line, _VALUES[field] + 2 * (not dense))

    def entry_fault(entry: int, cause: str) -> InputError:
        return fault(path, next(itertools.islice(_entries(path, line), entry, None))[0], cause)

    if len(table) < count:
        raise fault(path, line, f"the header promises {count} entries, but the file ends after {len(table)}")
    if len(table) > count:
        raise entry_fault(count, f"there are more entries than the {count} that the header promises")
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    if not dense:
        for noun, size, indices in (("row", height, table[:, 0]), ("column", width, table[:, 1])):
            valid = (indices >= 1) & (indices <= size) & (indices == np.floor(indices))
            for bad in np.flatnonzero(~valid)[:1]:
                raise entry_fault(bad, f"{noun} index {indices[bad]:.15g} is out of range: 1 to {size}")
        rows, columns = table[:, 0].astype(np.int32) - 1, table[:, 1].astype(np.int32) - 1
    elif mirror:
        columns, rows = np.triu_indices(height, skew)
    else:
        columns, rows = np.divmod(np.arange(count), max(height, 1))
    if field == "complex":
        values = np.ascontiguousarray(table[:, -2:]).view(np.complex128)[:, 0]
    else:
        values = np.ones(count) if field == "pattern" else table[:, -1].copy()
    if mirror:
        off = rows != columns
        for bad in np.flatnonzero(~off & (np.abs(values - mirror(values)) > 1e-12 * np.abs(values)))[:1]:
            raise entry_fault(bad, f"a {symmetry} matrix cannot have {values[bad]} on its diagonal")
        if (rows < columns).any() and (rows > columns).any():
            twinned = np.isin(columns * np.int64(width) + rows, rows * np.int64(width) + columns)
            for bad in np.flatnonzero((rows < columns) & twinned)[:1]:
                raise entry_fault(bad, f"this entry is given in both triangles, but the file says {symmetry}")
        rows, columns = np.concatenate([rows, columns[off]]), np.concatenate([columns, rows[off]])
        values = np.concatenate([values, mirror(values[off])])
    matrix = sparse.csr_array((values, (rows, columns)), shape=(height, width))
    if dense:
        matrix.eliminate_zeros()
    return matrix


def _banner(path: Path, text: IO[str]) -> tuple[int, bool, str, str]:
    for line, content in enumerate(iter(lambda: text.readline(100_000), ""), 1):
        words = content.lower().replace("%", " ").split()
        if words[:1] == ["matrixmarket"]:
            choices = (("matrix",), ("coordinate", "array"), tuple(_VALUES), tuple(_MIRRORS))
            for word, allowed in zip([*words[1:], "", "", "", ""], choices):
                if word not in allowed:
                    raise fault(path, line, f"the banner has {quoted([word])} for {' or '.join(allowed)}")
            if words[2:4] == ["array", "pattern"]:
                raise fault(path, line, "an array has values, so it cannot be a pattern")
            return line, words[2] == "array", words[3], words[4]
        if words and not content.lstrip().startswith(("%", "#")):
            found = quoted(content.split())
            raise fault(path, line, f"expected the banner `%%MatrixMarket`, but found {found}")
    raise InputError(f"{path}: the file is empty, or has no `%%MatrixMarket` banner.")


def _table(path: Path, text: IO[str], header_line: int, width: int) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="ignore"):  # about a file with no entries
            table = np.loadtxt(text, comments="%", ndmin=2)
        if table.shape[1] == width:
            return table
    except ValueError:
        pass

    # The slow way names the line, and knows Fortran's exponents.
    def numbers() -> Iterator[float]:
        for line, words in _entries(path, header_line):
            if len(words) != width:
                raise fault(path, line, f"an entry needs {width} number(s), but this line is {quoted(words)}")
            for word in words:
                try:
                    yield float(word.lower().replace("d", "e").replace("_", " "))
                except ValueError:
                    raise fault(path, line, f"{quoted([word])} is not a number") from None

    return np.fromiter(numbers(), np.float64).reshape(-1, width)


def _entries(path: Path, header_line: int) -> Iterator[tuple[int, list[str]]]:
    with opened(path) as text:
        yield from (entry for entry in content_lines(text) if entry[0] > header_line)

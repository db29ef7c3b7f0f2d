"""Runs meshio in a process of its own: `mesh_loader.py FILE BYTES` writes the mesh's arrays to stdout.

meshio believes headers and does not expect a file to end, so a damaged one can make it allocate without
bound, loop for ever or exit. Here it has memory and time in proportion to the file.
"""

import contextlib
import io
import resource
import sys
import time
import warnings
from typing import Any, BinaryIO

import meshio
import numpy as np

_fromfile, _make_mesh = np.fromfile, meshio.Mesh.__init__


def _read_all(file: BinaryIO, dtype: np.dtype | type = float, count: int = -1, sep: str = "") -> np.ndarray:
    """NumPy returns what there is, and meshio would make a smaller mesh of it."""
    values = _fromfile(file, dtype, count, sep)
    if len(values) < count:
        sys.exit(f"a list ends after {len(values)} of its {count} numbers")
    return values


def load(path: str, size: int) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        seconds = int(time.process_time()) + 3 + size // 200_000
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 5))
        resource.setrlimit(resource.RLIMIT_DATA, (2**29 + 100 * size,) * 2)
    with open(path, "rb") as file:
        gmsh = file.read(1) == b"$"
    np.fromfile = _read_all  # type: ignore[assignment]
    if gmsh:  # Tags are of no use here, and meshio refuses a file in which only some elements have one.
        meshio.Mesh.__init__ = lambda self, points, cells, **_: _make_mesh(self, points, cells)
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            warnings.filterwarnings("error", "string or file could not be read")
            mesh = meshio.gmsh.read(path) if gmsh else meshio.read(path)
    except MemoryError:
        sys.exit("a count or a node number is far too large for the file")
    except SystemExit:
        sys.exit(" ".join(printed.getvalue().split()))
    except Exception as error:
        sys.exit(" ".join(f"meshio raised {type(error).__name__} {error}".split()))
    arrays = {"points": np.asarray(mesh.points, np.float64)}
    for number, block in enumerate(mesh.cells):
        nodes = block.data
        if block.type.startswith("polyhedron"):
            nodes = [np.unique(np.concatenate(faces)) for faces in nodes]
        if len(nodes):
            arrays[f"{number} {block.dim} {block.type}"] = np.asarray(nodes)
    return arrays


if __name__ == "__main__":
    packed = io.BytesIO()
    np.savez(packed, **load(sys.argv[1], int(sys.argv[2])))
    sys.stdout.buffer.write(packed.getbuffer())

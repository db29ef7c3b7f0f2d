"""Reads a mesh as the graph of its cells, which are joined where they share a face."""

import contextlib
import io
import os
import re
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from onemesh.errors import InputError, require
from onemesh.science.partition.graphs import Graph, row_of_each_entry, sparse, symmetrised
from onemesh.science.partition.readers.text import opened_bytes

_CORNERS = {"line": 2, "triangle": 3, "quad": 4, "tetra": 4, "pyramid": 5, "wedge": 6, "hexahedron": 8}
_CORNERS |= {"curve": 2, "quadrilateral": 4, "tetrahedron": 4}  # as in VTK_LAGRANGE_CURVE
_GMSH_SECTIONS = b"MeshFormat Nodes Elements Comments"
_GMSH_EXTRAS = b"Comments|PhysicalNames|Entities|PartitionedEntities|Periodic|NodeData|ElementData"


def is_mesh_name(name: str) -> bool:
    return name.endswith(tuple(require("meshio", "sparse").extension_to_filetypes))


def read_mesh(path: Path, name: str) -> Graph:
    """Only cells of the highest dimension count, in the file's order. `name` ends as its format's do."""
    arrays = _load(path, name)
    points = arrays.pop("points")
    if not arrays:
        raise InputError(f"{path}: the mesh has no cells.")
    dimension = max(int(key.split()[1]) for key in arrays)
    blocks = []
    for key, nodes in arrays.items():
        _, cell_dimension, kind = key.split()
        if nodes.ndim != 2 or nodes.dtype.kind not in "iu":
            raise InputError(f"{path}: the list of {kind} cells is malformed.")
        for cell, _ in np.argwhere((nodes < 0) | (nodes >= len(points)))[:1]:
            raise InputError(f"{path}: {kind} {cell + 1} has a node out of range: there are {len(points)}.")
        if int(cell_dimension) == dimension:
            corners = _CORNERS.get(kind.lower().rpartition("_")[2].rstrip("0123456789"))
            blocks.append(nodes[:, :corners].astype(np.int64))
    if points.ndim != 2 or not np.isfinite(points).all():
        raise InputError(f"{path}: the nodes' coordinates are not all finite numbers.")
    nodes = np.concatenate([block.ravel() for block in blocks])
    cells = np.repeat(np.arange(sum(map(len, blocks))), [b.shape[1] for b in blocks for _ in range(len(b))])
    incidence = sparse.csr_array((np.ones(len(nodes), bool), (cells, nodes))).astype(np.int32)
    shared = incidence @ incidence.T
    shared.data[shared.indices == row_of_each_entry(shared)] = 0
    centres = np.concatenate([points[block].mean(1) for block in blocks])
    outlines, axes = [], np.ptp(points, axis=0) > 0
    if dimension == 2 and axes.sum() == 2:
        starts = np.cumsum([0, *map(len, blocks)])
        outlines = [(start + np.arange(len(b)), points[:, axes][b]) for start, b in zip(starts, blocks)]
    return Graph(symmetrised(shared >= max(dimension, 1)), points=centres, outlines=tuple(outlines))


def _load(path: Path, name: str) -> dict[str, np.ndarray]:
    if find_spec("meshio") is None:
        require("meshio", "sparse")
    with opened_bytes(path) as file:
        content = file.read()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, name)
        copy.write_bytes(_tidied(path, content) if name.endswith((".msh", ".vtk")) else content)
        # Other formats may refer to the files beside them.
        standalone = name.endswith((".msh", ".vtk")) or name != path.name.lower()
        beside = [] if standalone else [x for x in path.parent.iterdir() if x.stem == path.stem]
        size = len(content) + sum(other.stat().st_size for other in beside)
        command = [sys.executable, "-P", str(Path(__file__).with_name("mesh_loader.py"))]
        command += [str(copy if standalone else path), str(size)]
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        loader = subprocess.run(command, capture_output=True, env=environment, stdin=subprocess.DEVNULL)
    if loader.returncode:
        last_line = loader.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_line.replace(str(copy), path.name)
        cause = "the reader never reached its end" if loader.returncode == -signal.SIGXCPU else cause
        cause = cause[:200].rstrip(".") or "no reason was given"
        raise InputError(f"{path}: the mesh is cut off, malformed or of a kind that meshio lacks: {cause}.")
    return dict(np.load(io.BytesIO(loader.stdout)))


def _tidied(path: Path, content: bytes) -> bytes:
    """meshio wants Gmsh's and VTK's text exactly as those programs write it."""
    # The codec drops a BOM. All other bytes come back as they were, those of a binary mesh too.
    content = content.decode("utf-8-sig", "surrogateescape").encode("utf-8", "surrogateescape").lstrip()
    gmsh = content.startswith(b"$")
    if gmsh and not re.search(rb"(?i)\$EndElements", content):
        raise InputError(f"{path}: the file is cut off: it ends before $EndElements.")
    if gmsh:  # meshio trips over entities that have no physical group or are partitioned, and none is needed.
        content = re.sub(rb"(?ims)^[ \t]*\$(%s)\s.*?\$End\1[ \t\r]*\n?" % _GMSH_EXTRAS, b"", content).lstrip()
    if re.search(rb"(?im)^\$MeshFormat\s+\S+\s+1\b|^BINARY\s*$", content[:4096]) or b"\0" in content:
        return content
    lines = [line.strip() for line in content.splitlines()]
    if gmsh:
        sections = [end + name for name in _GMSH_SECTIONS.split() for end in (b"$", b"$End")]
        spelling = {section.lower(): section for section in sections}
        lines = [spelling.get(x.lower(), x) for x in lines if x and not x.startswith((b"#", b"//", b"%"))]
        cause = None
        with contextlib.suppress(LookupError, ValueError):  # meshio objects to what is that far off
            # Gmsh calls version 4.0 "4", which meshio takes for 4.1. They differ in the nodes' first line.
            form = lines.index(b"$MeshFormat") + 1
            if lines[form].split()[0] == b"4" and len(lines[lines.index(b"$Nodes") + 1].split()) == 2:
                lines[form] = b"4.0" + lines[form][1:]
            cause = _element_fault(lines)
        if cause:
            raise InputError(f"{path}: {cause}.")
    elif content[:5].lower() == b"# vtk":
        # The title may be blank, and a blank line ends a METADATA block.
        body = b"\n".join(lines[1:]) + b"\n"
        start = re.search(rb"(?im)^ASCII$", body)
        body = re.sub(rb"(?ims)^METADATA$.*?\n\n", b"", body[start.start() :] if start else body)
        version = b"# vtk DataFile Version " + lines[0].split()[-1]
        lines = [version, b"mesh", *(x for x in body.splitlines() if x and not x.startswith(b"#"))]
    return b"\n".join(lines) + b"\n"


def _element_fault(lines: list[bytes]) -> str | None:
    """meshio takes a Gmsh node number below 1 to count from the end, and overlooks elements of the wrong length."""
    old = lines[lines.index(b"$MeshFormat") + 1].startswith(b"2")
    counts, *rows = lines[lines.index(b"$Elements") + 1 : lines.index(b"$EndElements")]
    lengths: dict[bytes, int] = {}
    kind, left_in_block, found = b"", 0, 0
    for words in map(bytes.split, rows):
        if not old and not left_in_block:
            kind, left_in_block = words[2], int(words[3])
            continue
        kind, nodes = (words[1], words[3 + int(words[2]) :]) if old else (kind, words[1:])
        left_in_block, found = left_in_block - 1, found + 1
        if len(nodes) != lengths.setdefault(kind, len(nodes)) or not nodes:
            return f"element {int(words[0])} has {len(nodes)} nodes, unlike others of its type"
        if (least := min(map(int, nodes))) < 1:
            return f"element {int(words[0])} has node {least}, which is out of range"
    stated = int(counts.split()[0 if old else 1])
    return None if found == stated else f"$Elements promises {stated} elements, but has {found}"

"""Reads METIS graphs, Matrix Market files and meshes. Start with `read_graph`, here."""

import os
from pathlib import Path

from onemesh.science.partition.graphs import Graph, of_matrix
from onemesh.science.partition.readers.matrix_market import read_matrix
from onemesh.science.partition.readers.mesh import is_mesh_name, read_mesh
from onemesh.science.partition.readers.metis_graph import read_metis_graph
from onemesh.science.partition.readers.text import opened, plain_name


def read_graph(file: str | os.PathLike[str], edge_weights: bool = False) -> Graph:
    """The kind of file is told by its first words or, failing that, by its name."""
    path = Path(file)
    with opened(path) as text:
        start = text.read(4096).lstrip().lower()
    suffix = Path(plain_name(path)).suffix
    if start.lstrip("% ").startswith("matrixmarket") or suffix in (".mtx", ".mm"):
        return of_matrix(read_matrix(path), edge_weights)
    if start.startswith(("$meshformat", "$comments")):
        return read_mesh(path, "mesh.msh")
    if start.startswith("# vtk"):
        return read_mesh(path, "mesh.vtk")
    if suffix not in ("", ".graph", ".mgraph", ".metis", ".txt") and is_mesh_name(plain_name(path)):
        return read_mesh(path, plain_name(path))
    return read_metis_graph(path)

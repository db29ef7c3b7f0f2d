"""`onemesh partition`: split a graph, a matrix or a mesh, and say how good the split is."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from onemesh.cli.output_file import check_output, check_picture
from onemesh.errors import InputError
from onemesh.science import partition
from onemesh.science.partition.drawing import draw
from onemesh.science.partition.graphs import Graph
from onemesh.science.partition.readers import read_graph
from onemesh.science.partition.readers.text import opened
from onemesh.science.partition.result import checked_points


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a METIS graph, a Matrix Market file or a mesh; it may be compressed")
    parser.add_argument("--parts", "-k", type=int, required=True, metavar="K")
    parser.add_argument("--method", choices=["metis", "rcb", "hilbert"], default="metis")
    parser.add_argument("--coordinates", metavar="FILE", help="one line of coordinates for each vertex")
    parser.add_argument("--output", "-o", metavar="FILE", help="write the part of each vertex, one a line")
    parser.add_argument("--picture", metavar="FILE", help="draw the parts, as PNG, SVG or PDF")
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> None:
    path, parts = arguments.file, arguments.parts
    inputs = path, arguments.coordinates
    if arguments.output:
        check_output(Path(arguments.output), inputs)
    if arguments.picture:
        check_picture(Path(arguments.picture), inputs)
    graph = read_graph(path)
    if arguments.coordinates:
        graph = replace(graph, points=_coordinates(Path(arguments.coordinates), graph), outlines=())
    if graph.points is None and (arguments.picture or arguments.method != "metis"):
        wanting = "--picture" if arguments.picture else f"--method {arguments.method}"
        raise InputError(f"{path}: {wanting} needs coordinates, and the file has none: give --coordinates.")
    try:
        if arguments.method == "metis":
            result = partition.graph(graph, parts)
        else:
            result = getattr(partition, arguments.method)(graph.points, parts, graph.weights)
            result = replace(result, _source=graph)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if arguments.output:
        Path(arguments.output).write_text("\n".join(map(str, result.labels.tolist())) + "\n")
    if arguments.picture:
        title = f"{Path(path).name}: {parts} parts, cut {result.edge_cut}, imbalance {result.imbalance:.3f}"
        draw(graph, result.labels, title, arguments.picture)
    edges, sizes, neighbours = graph.adjacency.nnz // 2, result.sizes, result.neighbours
    if arguments.json:
        facts = {"vertices": graph.size, "edges": edges, "parts": parts, "method": arguments.method}
        facts |= {"edge_cut": result.edge_cut, "ghosts": result.ghosts, "imbalance": result.imbalance}
        print(json.dumps(facts | {"sizes": sizes.tolist(), "neighbours": neighbours.tolist()}))
        return
    print(f"{graph.size:,} vertices and {edges:,} edges in {parts} parts, by {arguments.method}")
    print(f"edge cut    {result.edge_cut:,}")
    print(f"ghosts      {result.ghosts:,}")
    print(f"neighbours  {neighbours.mean():.1f} a part, {neighbours.max()} at most")
    print(f"imbalance   {result.imbalance:.3f} (parts have {sizes.min():,} to {sizes.max():,} vertices)")


def _coordinates(path: Path, graph: Graph) -> np.ndarray:
    with opened(path) as text:
        try:
            lines = [line for line in text if line.partition("%")[0].partition("#")[0].strip()]
            if len(lines) != graph.size:
                raise ValueError(f"there are {len(lines)} points, but the graph has {graph.size} vertices.")
            return checked_points(np.loadtxt(lines, comments=["%", "#"], ndmin=2))
        except ValueError as error:
            raise InputError(f"{path}: {error}") from None

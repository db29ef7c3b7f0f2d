"""A picture of a partition."""

import numpy as np

from onemesh.errors import InputError, require
from onemesh.science.partition.graphs import Graph


def draw(graph: Graph, labels: np.ndarray, title: str, path: str) -> None:
    """Flat meshes are drawn cell by cell; anything else as its points."""
    if graph.points is None:
        raise InputError(f"{path}: nothing can be drawn, because the graph has no coordinates.")
    matplotlib = require("matplotlib", "plot")
    figure = require("matplotlib.figure", "plot").Figure(figsize=(8, 6), layout="constrained")
    parts = np.arange(labels.max() + 1)
    few = len(parts) <= 20
    palette = matplotlib.colormaps["tab20" if few else "turbo"]
    colours = palette((2 * parts + parts // 10) % 20 if few else parts * 0.618034 % 1)[labels]
    extents = np.ptp(graph.points, axis=0)
    area = min(max(6e4 / len(labels), 1), 60)
    if not graph.outlines and np.count_nonzero(extents) >= 3:
        axes = figure.add_subplot(projection="3d")
        axes.scatter(*graph.points[:, extents > 0].T[:3], c=colours, s=area, linewidths=0, depthshade=False)
        axes.set_box_aspect(extents[extents > 0][:3])
    else:
        axes = figure.add_subplot(aspect="equal")
        polygons = require("matplotlib.collections", "plot").PolyCollection
        width = min(8 / len(labels) ** 0.5, 0.5)
        for cells, corners in graph.outlines:
            drawn = polygons(corners, facecolors=colours[cells], edgecolors="w", linewidths=width)
            axes.add_collection(drawn)
        if not graph.outlines:
            flat = np.column_stack([graph.points[:, extents > 0], np.zeros((len(labels), 2))])
            axes.scatter(*flat.T[:2], c=colours, s=area, linewidths=0)
        axes.autoscale_view()
    axes.set_title(title, parse_math=False)
    figure.savefig(path, dpi=150)

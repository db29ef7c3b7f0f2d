"""Reads METIS graph files: a header, then one line of weights and neighbours for each vertex."""

from array import array
from pathlib import Path

import numpy as np

from onemesh.errors import InputError
from onemesh.science.partition.graphs import Graph, sparse
from onemesh.science.partition.readers.text import fault, header, opened, quoted


def read_metis_graph(path: Path) -> Graph:
    numbers, lengths, lines, places = array("q"), array("q"), array("q"), array("q")
    with opened(path) as text:
        first, (size, edges, *options) = header(path, text, 0, "vertices edges [fmt [ncon]]", range(2, 5))
        form, constraints = (*options, 0, 0)[:2]
        if form not in (0, 1, 10, 11, 100, 101, 110, 111):
            raise fault(path, first, f"fmt is {form}, but it has three digits at most, each 0 or 1")
        has_sizes, has_weights, stride = form // 100, form // 10 % 10, 1 + form % 10
        if constraints > 1 and not has_weights:
            raise fault(path, first, f"ncon is {constraints}, but fmt says that vertices have no weights")
        lead, place = has_sizes + has_weights * max(constraints, 1), 0
        for line, content in enumerate(text, first + 1):
            words = content.partition("%")[0].partition("#")[0].split()
            if words:
                if len(words) < lead or (len(words) - lead) % stride:
                    rest = "pairs of a neighbour and a weight" if stride == 2 else "the neighbours"
                    raise fault(path, line, f"expected {lead} vertex value(s), then {rest}: {quoted(words)}")
                try:
                    numbers.extend(map(int, words))
                except (ValueError, OverflowError):
                    raise fault(path, line, f"expected whole numbers, but found {quoted(words)}") from None
                lengths.append(len(words))
                lines.append(line)
                places.append(place)
            place += bool(words) or not content.strip()
    if size > (len(lines) if lead else place):
        found = len(lines) if lead else place
        raise fault(path, first, f"the header promises {size} vertices, but the file ends after {found}")
    if len(lines) > size:
        raise fault(path, lines[size], f"there are more vertices than the {size} that the header promises")
    if not size:
        raise fault(path, first, "the graph has no vertices")

    values, counts = np.asarray(numbers), np.asarray(lengths)
    column = np.arange(len(values)) - np.repeat(np.cumsum(counts) - counts, counts)
    leading = values[column < lead].reshape(len(lines), lead)
    listed = values[column >= lead].reshape(-1, stride)
    entry = np.repeat(np.arange(len(lines)), (counts - lead) // stride)  # which line lists each neighbour
    targets, weights = listed[:, 0] - 1, listed[:, 1] if stride == 2 else np.ones(len(listed), np.int32)

    def refuse(bad: np.ndarray, cause: str) -> None:
        for at in np.flatnonzero(bad)[:1]:
            raise fault(path, lines[entry[at]], cause.format(targets[at] + 1))

    for at in np.flatnonzero((leading < 0).any(1))[:1]:
        raise fault(path, lines[at], "a vertex's size or weight is negative")
    refuse((targets < 0) | (targets >= size), f"neighbour {{}} is out of range: 1 to {size}")
    refuse(weights <= 0, "the edge to {} has a weight that is not positive")
    refuse(weights >= 2**62 // (len(weights) + 1), "the edge to {} has a weight that is too large to add up")
    sources = _vertices(path, size, np.asarray(places), targets)[entry]
    refuse(sources == targets, "vertex {} lists itself")
    keys, mirrored = sources * size + targets, targets * size + sources
    order = np.argsort(keys, kind="stable")
    repeated = np.zeros(len(keys), bool)
    repeated[order[1:]] = np.diff(keys[order]) == 0
    refuse(repeated, "neighbour {} is listed twice")
    back = order[np.minimum(keys[order].searchsorted(mirrored), len(keys) - 1)]
    refuse(keys[back] != mirrored, "the graph is not symmetric: neighbour {} does not list this vertex")
    unequal = weights[back] != weights
    refuse(unequal, "the graph is not symmetric: neighbour {} gives this edge another weight")
    if len(keys) != 2 * edges:
        raise fault(path, first, f"the header promises {edges} edges, but the file has {len(keys) // 2}")
    adjacency = sparse.csr_array((weights, (sources, targets)), shape=(size, size))
    return Graph(adjacency, leading[:, has_sizes:] if has_weights else None)


def _vertices(path: Path, size: int, places: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The vertex of each line that is not blank.

    A blank line may be a vertex with no neighbours, or mean nothing. The others' lists tell which: in a
    symmetric graph, the vertices that have neighbours are those that are listed.
    """
    if len(places) == size:
        return np.arange(size)
    if len(listed := np.unique(targets)) == len(places):
        return listed
    if places[-1] < size:
        return places
    raise InputError(
        f"{path}: the graph is cut off or not symmetric: "
        f"{len(places)} vertices list neighbours, but {len(listed)} are listed."
    )

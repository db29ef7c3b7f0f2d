"""Several reductions of any kinds, in one all-reduce."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from onemesh.comm.communicator import Communicator

# A CPU reduces a piece in parts of about this many cells, so that temporaries stay in its cache.
_PART = 1 << 17


class Reduction(NamedTuple):
    """`of_part` reduces some cells, and `combine` those results."""

    of_part: Callable[[torch.Tensor], torch.Tensor]
    combine: Callable[[torch.Tensor], torch.Tensor]
    neutral: float


_SUM = Reduction(lambda x: x.sum(dtype=torch.float64), torch.sum, 0.0)
REDUCTIONS = {
    "sum": _SUM,
    "mean": _SUM,
    "min": Reduction(torch.amin, torch.amin, math.inf),
    "max": Reduction(torch.amax, torch.amax, -math.inf),
    "norm": Reduction(lambda x: torch.linalg.vector_norm(x.double()), torch.linalg.vector_norm, 0.0),
    "max_abs": Reduction(lambda x: x.abs().amax(), torch.amax, 0.0),
}


class Term(NamedTuple):
    """`owners` are one rank for each distinct piece of a tensor with `cells` cells in all."""

    how: str
    cells: int
    owners: frozenset[int]


def reduce_together(
    comm: Communicator | None, terms: Sequence[tuple[torch.Tensor, torch.Tensor | None, Term]]
) -> list[float]:
    """The reduction of each piece, less the piece beside it if there is one, over all workers."""
    if not terms:
        return []
    rank, size, device = (comm.rank, comm.size, comm.device) if comm else (0, 1, terms[0][0].device)
    # Each rank fills its own column, so one sum carries totals, minima and maxima alike.
    table = torch.zeros(len(terms), size, dtype=torch.float64, device=device)
    for row, (piece, base, term) in zip(table, terms):
        of_part, combine, neutral = REDUCTIONS[term.how]
        counts = rank in term.owners and piece.numel()
        row[rank] = combine(torch.stack(list(map(of_part, _parts(piece, base))))) if counts else neutral
    if comm is not None:
        comm.all_reduce(table)
    totals = [(REDUCTIONS[term.how].combine(row), term) for row, (_, _, term) in zip(table.cpu(), terms)]
    return [float(total / term.cells if term.how == "mean" else total) for total, term in totals]


def _parts(piece: torch.Tensor, base: torch.Tensor | None) -> Iterator[torch.Tensor]:
    piece = torch.atleast_1d(piece if piece.is_floating_point() else piece.double())
    rows = max(1, _PART * len(piece) // piece.numel()) if piece.is_cpu else len(piece)
    for start in range(0, len(piece), rows):
        part = piece[start : start + rows]
        yield part if base is None else part - base[start : start + rows]

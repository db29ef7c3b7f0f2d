"""`om.Monitor`: reductions that are read one sample late, so that a time loop never waits for them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from onemesh.comm.communicator import Communicator
from onemesh.layout.layout import Layout
from onemesh.science.irregular.tensor import IrregularTensor
from onemesh.tensors import spmd
from onemesh.tensors.storage import fully_reduced
from onemesh.tensors.tensor import Tensor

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


Reading = Callable[[], dict[str, float]]
Source = torch.Tensor | Callable[[], torch.Tensor]


class Monitor:
    """Samples some reductions at every `every`-th update, in one all-reduce.

    `monitor[name]` is from the sample before the last, which has long arrived, or from the first while there
    is no other. The lag is fixed, so a run does not depend on timing.
    """

    def __init__(self, every: int = 1) -> None:
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"every must be a positive integer, not {every!r}.")
        self._every, self._updates = every, 0
        self._readings: list[Reading] = []

    def update(self, /, **reductions: tuple[Source, str]) -> None:
        """Each is a tensor and one of "sum", "mean", "min", "max", "norm" and "max_abs". Returns at once.

        In place of a tensor, a function that gives one is called only when a sample is due.
        """
        for name, given in reductions.items():
            if not (isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], str)):
                raise TypeError(f'{name} must be a tensor and a reduction, as in {name}=(u, "max").')
            if given[1] not in REDUCTIONS:
                raise ValueError(f"{name}: the reduction {given[1]!r} is not one of {', '.join(REDUCTIONS)}.")
        if self._updates % self._every == 0:
            with torch.no_grad():
                due = {name: (x() if callable(x) else x, None, how) for name, (x, how) in reductions.items()}
            self._readings = [*self._readings[-1:], sample(due)]
        self._updates += 1

    def __getitem__(self, name: str) -> float:
        values = self._read(0)
        if name not in values:
            raise KeyError(f"{name!r} is not among the monitor's reductions, {list(values)}.")
        return values[name]

    def latest(self) -> dict[str, float]:
        """The last sample, by name. This waits for the workers."""
        return self._read(-1)

    def _read(self, index: int) -> dict[str, float]:
        if not self._readings:
            raise RuntimeError("The monitor has no sample yet: call update first.")
        return self._readings[index]()


def sample(reductions: Mapping[str, tuple[torch.Tensor, torch.Tensor | None, str]]) -> Reading:
    """Start to reduce each (tensor, what to subtract from it, reduction). Returns what waits for them."""
    # No reduction depends on the order of the rows.
    reductions = {
        name: (x._stored if isinstance(x, IrregularTensor) else x, base, how)
        for name, (x, base, how) in reductions.items()
    }
    for name, (tensor, _, how) in reductions.items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_complex():
            raise TypeError(
                f"{name} must be a real tensor, not {tensor.dtype if torch.is_tensor(tensor) else type(tensor)}."
            )
        if how in ("min", "max") and not tensor.numel():
            raise ValueError(f"{name} is empty, so it has no {how}.")
    mesh = next((x.device_mesh for x, _, _ in reductions.values() if isinstance(x, Tensor)), None)
    terms = []
    with torch.no_grad():
        for tensor, base, how in reductions.values():
            owners = [0]
            if mesh is not None:
                layout = Layout.replicated(mesh, tensor.shape)
                if isinstance(tensor, Tensor):
                    layout = fully_reduced(tensor._node).spec.layout
                    layout = layout if layout.mesh is mesh else layout.on(mesh)
                tensor, owners = spmd.in_layout(tensor, layout), layout.owners()
            terms.append((tensor, base, Term(how, tensor.numel(), frozenset(owners))))
        if mesh is None:
            values = dict(zip(reductions, reduce_together(None, terms)))
            return values.copy
    names, future = list(reductions), spmd.collect(reduce_together, mesh, terms)
    return lambda: dict(zip(names, future.result()[0]))

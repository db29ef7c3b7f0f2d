"""Reductions that are read late, so that a time loop never waits for them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from onemesh.layout.layout import Layout
from onemesh.tensors import pieces
from onemesh.tensors.storage import settled
from onemesh.tensors.tensor import Tensor
from onemesh.worker.stencil.reductions import REDUCTIONS, Term, reduce_together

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


def sample(reductions: Mapping[str, tuple[Any, torch.Tensor | None, str]]) -> Reading:
    """Start to reduce each (tensor, what to subtract from it, reduction). Returns what waits for them."""
    for name, (tensor, _, how) in reductions.items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_complex():
            raise TypeError(f"{name} must be a real tensor, not {getattr(tensor, 'dtype', type(tensor))}.")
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
                    layout = settled(tensor._node).spec.layout
                    layout = layout if layout.mesh is mesh else layout.on(mesh)
                tensor, owners = pieces.in_layout(tensor, layout), layout.owners()
            terms.append((tensor, base, Term(how, tensor.numel(), frozenset(owners))))
        if mesh is None:
            values = dict(zip(reductions, reduce_together(None, terms)))
            return values.copy
    names, future = list(reductions), pieces.collect(reduce_together, mesh, terms)
    return lambda: dict(zip(names, future.result()[0]))

"""Gradients of stencils: torch differentiates each step, and halos' gradients go back to their owners."""

import functools
import math
from collections.abc import Sequence

import torch

from onemesh.comm.communicator import Communicator
from onemesh.layout import blocks
from onemesh.science.stencil.scheme import StencilCall
from onemesh.science.stencil.worker.halo_exchange import Exchange
from onemesh.science.stencil.worker.loop import advance, set_scalars
from onemesh.science.stencil.worker.patches import Patch, assembled, copier, repeats, zeros
from onemesh.science.stencil.worker.pipeline import pipeline_of
from onemesh.science.stencil.worker.torch_engine import step
from onemesh.science.stencil.worker.workspace import Workspace


def differentiate(
    comm: Communicator | None,
    run: StencilCall,
    steps: int,
    fields: Sequence[torch.Tensor],
    scalars: Sequence[float | torch.Tensor],
    gradients: Sequence[torch.Tensor | None],
    wanted: Sequence[bool],
) -> list[torch.Tensor]:
    """The gradients of those fields and scalars, in that order, that are `wanted`.

    States are computed again from checkpoints, so about twice the root of the number of steps are held.
    """
    scheme, count, rank = run.scheme, run.scheme.num_outputs, comm.rank if comm else 0
    if comm is not None:
        comm.connect()
    state = [field.detach().to(scheme.dtype) for field in fields]
    values, of_scalars = state[0].new_empty(len(scalars)), any(wanted[len(fields) :])
    set_scalars(values, scalars)
    totals = [
        *(torch.zeros_like(like) if given is None else given for given, like in zip(gradients, state)),
        *map(torch.zeros_like, state[count:]),
        torch.zeros_like(values, dtype=torch.float64),
    ]

    def advanced(state: list[torch.Tensor], steps: int) -> list[torch.Tensor]:
        return advance(comm, run, steps, state, scalars) + state[count:]

    if steps and state[0].numel():
        back = _Step(run, rank, values, [*[True] * count, *wanted[count : len(fields)]], of_scalars)
        stride = math.isqrt(steps)
        starts, checkpoints = range(0, steps, stride), [state]
        for _ in starts[1:]:
            checkpoints.append(advanced(checkpoints[-1], stride))
        for start in reversed(starts):
            states = [checkpoints.pop()]
            for _ in range(min(stride, steps - start) - 1):
                states.append(advanced(states[-1], 1))
            while states:
                totals = back(comm, states.pop(), totals)
    else:
        totals[:count] = [gradient.clone() for gradient in totals[:count]]

    if comm is not None and of_scalars:
        if run.tiling.copies[rank]:
            totals[-1].zero_()
        comm.all_reduce(totals[-1])
    inputs = [*fields, *scalars]
    return [
        total.to(input.dtype, copy=total.ndim == 0).reshape(input.shape)
        for total, input, is_wanted in zip([*totals[:-1], *totals[-1]], inputs, wanted)
        if is_wanted and isinstance(input, torch.Tensor)
    ]


class _Step:
    """Takes the gradients back over one step."""

    def __init__(
        self, run: StencilCall, rank: int, scalars: torch.Tensor, wanted: Sequence[bool], of_scalars: bool
    ) -> None:
        self._scheme, self._piece = run.scheme, run.tiling.pieces[rank]
        self._scalars, self._wanted, self._of_scalars = scalars, wanted, of_scalars
        space = Workspace(scalars.dtype, scalars.device)
        self._exchange = Exchange(pipeline_of(run.scheme, 1), run.tiling, rank, run.scheme.reaches, space)

    def __call__(
        self, comm: Communicator | None, state: Sequence[torch.Tensor], totals: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        scheme, piece, exchange, count = self._scheme, self._piece, self._exchange, self._scheme.num_outputs
        own = {field: Patch(data, piece) for field, data in enumerate(state)}
        copier(exchange.packing(own))()
        self._swap(comm, backwards=False)

        with torch.inference_mode(False), torch.enable_grad():
            windows = {}
            for field, reach in scheme.reaches.items():
                needed = scheme.around(field, piece, reach)
                parts = repeats(own[field], needed, scheme.shape) + exchange.halos.get(field, [])
                window, fill = assembled(parts, needed, functools.partial(zeros, self._scalars))
                fill()
                leaf = window.data.detach().clone().requires_grad_(self._wanted[field])
                windows[field] = Patch(leaf, needed)
            scalars = self._scalars.clone().requires_grad_(self._of_scalars)
            outputs = step(scheme, windows, scalars, piece)
            if pairs := [pair for pair in zip(outputs, totals) if pair[0].requires_grad]:
                torch.autograd.backward([output for output, _ in pairs], [total for _, total in pairs])

        totals = [*map(torch.zeros_like, state[:count]), *totals[count:]]
        sums = {field: Patch(data, piece) for field, data in enumerate(totals[:-1])}
        for field, (data, needed, _) in windows.items():
            gradient = Patch(torch.zeros_like(data) if data.grad is None else data.grad, needed)
            for source, target in blocks.images(piece, needed, scheme.shape):
                sums[field].view(source).add_(gradient.view(target))
            for halo in exchange.halos.get(field, []):
                halo.data.copy_(gradient.view(halo.block))
        self._swap(comm, backwards=True)
        for returned, cells in exchange.packing(sums):
            cells.add_(returned)
        if scalars.grad is not None:
            totals[-1] += scalars.grad
        return totals

    def _swap(self, comm: Communicator | None, backwards: bool) -> None:
        if work := self._exchange.start(comm, backwards):
            work.wait()

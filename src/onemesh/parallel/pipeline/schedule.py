"""`pipeline_step`: a loop over micro-batches.

Each runs its forward and backward pass to the end before the next begins, so Python sees nothing but that loop.
Only their commands are interleaved, by `runtime/controller/interleaving.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh.parallel.containers import with_tensors
from onemesh.parallel.data import gradients
from onemesh.runtime.controller import profiling
from onemesh.runtime.controller.api import current_pool


def pipeline_step(
    loss_fn: Callable[..., torch.Tensor],
    *args: object,
    microbatches: int,
    weights: torch.Tensor | Sequence[float] | None = None,
    **kwargs: object,
) -> torch.Tensor:
    """`loss_fn(*args, **kwargs).backward()` in micro-batches, so that a pipeline's stages work at the same time.

    Tensors among the arguments are cut along the batch, their first dimension. `loss_fn` gives the mean loss of
    its rows. Where rows count differently, as with ignored labels, `weights` has each row's number of terms.
    Returns the loss of the whole batch, detached.
    """
    batch = _Batch(args, kwargs)
    if not isinstance(microbatches, int) or microbatches < 1:
        raise ValueError(f"microbatches must be an integer of at least 1, not {microbatches!r}.")
    rows, count = batch.rows, min(microbatches, batch.rows)
    shares = [1.0] * rows if weights is None else torch.as_tensor(weights).tolist()
    if len(shares) != rows or not (total := sum(shares)) > 0:
        raise ValueError(f"weights must have one entry for each of the {rows} rows, and a positive sum.")
    parts = [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]

    def run(part: slice) -> torch.Tensor:
        own_args, own_kwargs = batch.cut(part)
        loss = loss_fn(*own_args, **own_kwargs) * (sum(shares[part]) / total)
        loss.backward()
        return loss.detach()

    losses: list[torch.Tensor] = []
    interleaved = current_pool().stream.interleaved(profiling.note_drain)
    with interleaved as next_micro_batch, gradients.accumulating(count > 1):
        for part in parts:
            if sum(shares[part]):
                if losses:
                    next_micro_batch()
                losses.append(run(part))
    batch.backward()
    return torch.stack(losses).sum()


class _Batch:
    """The arguments. Those that autograd has made collect their gradients in leaves, to be passed on together."""

    def __init__(self, *arguments: object) -> None:
        self._arguments, self._tensors = arguments, dict[int, torch.Tensor]()
        with_tensors(arguments, lambda x: self._tensors.setdefault(id(x), x))
        sizes = {len(x) for x in self._tensors.values() if x.ndim}
        if len(sizes) != 1 or 0 in sizes:
            raise ValueError(
                f"pipeline_step needs tensors with one batch size that is not 0, but got {sorted(sizes)}."
            )
        [self.rows] = sizes
        self._leaves = {key: x.detach().requires_grad_() for key, x in self._tensors.items() if not x.is_leaf}

    def cut(self, part: slice) -> Any:
        def rows_of(x: torch.Tensor) -> torch.Tensor:
            if id(x) not in self._tensors:  # An earlier micro-batch has put it there.
                return x
            if id(x) in self._leaves:
                x = _Writable.apply(self._leaves[id(x)])
            return x[part] if x.ndim else x

        return with_tensors(self._arguments, rows_of)

    def backward(self) -> None:
        if found := {key: leaf.grad for key, leaf in self._leaves.items() if leaf.grad is not None}:
            torch.autograd.backward([self._tensors[key] for key in found], list(found.values()))


class _Writable(torch.autograd.Function):
    """A leaf's memory as a tensor that is neither a leaf nor a view of one, which torch lets nobody write to."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient

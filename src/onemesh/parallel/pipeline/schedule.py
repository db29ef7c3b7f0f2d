"""`pipeline_step`: micro-batches in the 1F1B order.

Workers run commands in the order given, so the schedule is the order in which the controller gives them. Each
micro-batch runs the user's own forward and backward in a thread that pauses where it reaches another stage. Only
one thread runs at a time, and no graph is cut, so any model gets the gradients of a plain `backward()`.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from onemesh.nested import leaves, mapped
from onemesh.one_gpu import autocast
from onemesh.torch_compat import internals


class _Running(threading.local):
    batch: "_MicroBatch | None" = None  # the micro-batch that this thread runs


running = _Running()


class _Cancelled(BaseException):
    """Ends a micro-batch after another has failed."""


class _MicroBatch:
    def __init__(self, job: Callable[[], torch.Tensor]) -> None:
        self.stage, self.backward = 0, False
        self.depth = self.deepest = 0  # in crossings from the first stage
        self.ready = 0  # when its input will be there, in units of one stage's forward pass
        self.loss: torch.Tensor | None = None
        self.error: BaseException | None = None
        self.done = self.cancelled = False
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._run, args=(job,), daemon=True)
        self._thread.start()

    def _run(self, job: Callable[[], torch.Tensor]) -> None:
        running.batch = self
        try:
            self._wait()
            self.loss = job()
        except BaseException as error:
            self.error = error
        self.done = True
        self._paused.release()

    def _wait(self) -> None:
        if not self.cancelled:
            self._go.acquire()
        if self.cancelled:
            raise _Cancelled

    def pause(self, stage: int, backward: bool) -> None:
        if (stage, backward) != (self.stage, self.backward):
            self.depth += (stage != self.stage) * (-1 if backward else 1)
            self.deepest = max(self.deepest, self.depth)
            self.stage, self.backward = stage, backward
            self._paused.release()
            self._wait()

    def resume(self) -> None:
        self._go.release()
        self._paused.acquire()
        if self.error is not None:
            raise self.error

    def cancel(self) -> None:
        self.cancelled = True
        self._go.release()
        self._thread.join()


def enter_stage(stage: int) -> None:
    """The commands that follow are for this stage."""
    if (batch := running.batch) is not None:
        batch.pause(stage, batch.backward or internals.backward_id() >= 0)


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
    sizes = {len(leaf) for leaf in leaves(args, kwargs) if isinstance(leaf, torch.Tensor) and leaf.ndim}
    if len(sizes) != 1 or not (rows := min(sizes)):
        raise ValueError(
            f"pipeline_step needs tensors with one batch size that is not 0, but got {sorted(sizes)}."
        )
    if not isinstance(microbatches, int) or microbatches < 1:
        raise ValueError(f"microbatches must be an integer of at least 1, not {microbatches!r}.")
    shares = [1.0] * rows if weights is None else torch.as_tensor(weights).tolist()
    if len(shares) != rows or not sum(shares) > 0:
        raise ValueError(f"weights must have one entry for each of the {rows} rows, and a positive sum.")
    precision = autocast.current()

    def job(part: slice) -> Callable[[], torch.Tensor]:
        def run() -> torch.Tensor:
            own = mapped((args, kwargs), lambda x: x[part] if isinstance(x, torch.Tensor) and x.ndim else x)
            with torch.autocast(*precision):
                loss = loss_fn(*own[0], **own[1]) * (sum(shares[part]) / sum(shares))
            if batch := running.batch:
                batch.pause(batch.stage, backward=True)
            loss.backward()
            return loss.detach()

        return run

    count = min(microbatches, rows)
    parts = [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]
    losses = _interleaved([job(part) for part in parts if sum(shares[part])])
    return torch.stack(losses).sum()


def _interleaved(jobs: list[Callable[[], torch.Tensor]]) -> list[torch.Tensor]:
    """Whatever could start first goes first, backward before forward. With unit costs that is 1F1B."""
    batches: list[_MicroBatch] = []
    free: dict[int, int] = defaultdict(int)  # when each stage will be
    try:
        while True:
            unfinished = [batch for batch in batches if not batch.done]
            deepest = batches[0].deepest if batches else 0
            if len(unfinished) <= deepest and len(batches) < len(jobs):
                batches.append(_MicroBatch(jobs[len(batches)]))
                continue
            if not unfinished:
                return [batch.loss for batch in batches if batch.loss is not None]
            # A stage holds as many micro-batches as there are stages from it to the end: more only cost memory.
            allowed = (
                batch
                for place, batch in enumerate(unfinished)
                if batch.backward
                or sum(older.depth >= batch.depth for older in unfinished[:place])
                <= max(deepest - batch.depth, 0)
            )
            batch = min(allowed, key=lambda b: (max(b.ready, free[b.stage]), not b.backward))
            batch.ready = free[batch.stage] = max(batch.ready, free[batch.stage]) + 1 + batch.backward
            batch.resume()
    finally:
        for batch in batches:
            batch.cancel()

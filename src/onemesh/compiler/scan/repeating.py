"""Has the workers repeat a watched step, a stretch of steps for each command, and ties the results to autograd."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from onemesh.compiler.scan.steps import Backward, Captures, WatchedStep
from onemesh.compiler.tape import Uncapturable
from onemesh.compiler.worker import loops
from onemesh.compiler.worker.loops import Body
from onemesh.layout.layout import Layout, Split
from onemesh.ops.shape.points import zeros_in
from onemesh.progress import progress_bar
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.controller.profiling import note_uncaptured
from onemesh.tensors import spmd
from onemesh.tensors.seeding import draw_key
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.values import Handle, Spec
from onemesh.torch_compat import internals

# How long one command should keep the workers busy. After Ctrl-C they finish two.
_FIRST_SECONDS, _SECONDS = 0.15, 0.3
# For a first guess at a step's time.
_SECONDS_PER_STATEMENT, _SECONDS_PER_BYTE = 3e-6, 1e-10

Gradients = Sequence[torch.Tensor | None]
# The same steps, from the carry and the xs, by a Python loop: gives the carry and the stacked ys.
Fallback = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class _Borrowed(Handle):
    """Names pieces that something else keeps alive."""

    def __init__(self, step: WatchedStep, handle: int) -> None:
        self.pool, self.mask, self.handle = current_pool(), current_pool().attach(step.mesh), handle

    def __del__(self) -> None:
        pass


def _stacked(spec: Spec, length: int) -> Layout:
    return spec.layout.with_splits([Split.whole(length), *spec.layout.splits])


class Repetition:
    """`length` more of a step."""

    def __init__(self, step: WatchedStep, length: int, fallback: Fallback) -> None:
        self._step, self._length, self._fallback, self._body = step, length, fallback, step.forward()
        self._count = len(step.tracked) - len(step.y_specs)
        self._stride = math.isqrt(length - 1) + 1  # between checkpoints
        sizes = (math.prod(spec.layout.largest_shape) * spec.dtype.itemsize for spec in step.specs)
        self._guess = len(self._body.statements) * _SECONDS_PER_STATEMENT + sum(sizes) * _SECONDS_PER_BYTE

    def __call__(self, carry: Sequence[Tensor], xs: Sequence[torch.Tensor]) -> Sequence[Tensor]:
        """The carry's tensors, and then the stacked ys."""
        specs = self._step.specs[self._count :]
        xs = [spmd.in_layout(x, _stacked(spec, self._length)).contiguous() for x, spec in zip(xs, specs)]
        if any(self._step.tracked):
            return _Steps.apply(self, *carry, *xs, *self._step.captured.values())
        return self.forward([*carry, *xs], keeps=False)

    def forward(self, inputs: Sequence[Any], keeps: bool) -> list[Tensor]:
        step, mesh, length = self._step, self._step.mesh, self._length
        self._random = torch.get_rng_state()
        carry, xs = inputs[: self._count], inputs[self._count : len(step.specs)]
        given = (*self._sent(self._body), carry, xs, length, self._stride if keeps else 0)
        loop = spmd.keep(loops.Forward, mesh, *given, writes=[] if keeps else carry)
        step.watcher.close()
        for start, stop, follow in self._stretches("scan", 1, self._guess):
            count = step.watcher.keys
            keys = [[draw_key() for _ in range(count)] for _ in range(start, stop)] if count else None
            follow(loop := spmd.keep(loops.scan, mesh, loop, start, stop, keys))
        outputs = [(spec.layout, spec.dtype) for spec in step.specs[: self._count]]
        outputs += [(_stacked(spec, length), spec.dtype) for spec in step.y_specs]
        self._loop = loop
        return spmd.launch(loops.results, mesh, loop, outputs=outputs)

    def backward(self, inputs: Sequence[torch.Tensor], gradients: Gradients) -> Gradients:
        try:
            if torch.is_grad_enabled():
                raise Uncapturable("it is to be differentiated again")
            with contextlib.ExitStack() as stack:
                back = self._step.backward([gradient is not None for gradient in gradients], stack)
                return self._backward(back, len(inputs), gradients, stack)
        except Uncapturable as error:
            note_uncaptured(f"the backward pass of a scan: {error}")
        return self._op_by_op(inputs, gradients)

    def _backward(
        self, back: Backward, inputs: int, gradients: Gradients, stack: contextlib.ExitStack
    ) -> Gradients:
        step, mesh, count, length = self._step, self._step.mesh, self._count, self._length

        def given(place: int, layout: Layout, dtype: torch.dtype) -> torch.Tensor:
            gradient = gradients[place]
            return (
                zeros_in(layout, dtype) if gradient is None else spmd.in_layout(gradient, layout).contiguous()
            )

        outputs = [(step.specs[place].layout, step.specs[place].dtype) for place in back.carried]
        carry = [given(place, *output) for place, output in zip(back.carried, outputs)]
        y_specs = {count + place: step.y_specs[place] for place in back.of_ys}
        ys = [given(place, _stacked(spec, length).reduced(), spec.dtype) for place, spec in y_specs.items()]
        x_specs = [step.specs[count + place] for place in back.of_xs]
        outputs += [(_stacked(spec, length), spec.dtype) for spec in x_specs]
        outputs += [(spec.layout, spec.dtype) for spec in back.totals]
        loop = spmd.keep(
            loops.Backward, mesh, self._loop, back.saving, *self._sent(back.body), carry, ys, len(x_specs)
        )
        stack.close()
        for start, stop, follow in self._stretches("scan, backward", self._stride, 4 * self._guess):
            follow(loop := spmd.keep(loops.scan, mesh, loop, start, stop, None))
        places = [
            *back.carried,
            *(count + p for p in back.of_xs),
            *(len(step.specs) + p for p in back.of_captured),
        ]
        found = dict(zip(places, spmd.launch(loops.results, mesh, loop, outputs=outputs)))
        return list(map(found.get, range(inputs)))

    def _op_by_op(self, inputs: Sequence[torch.Tensor], gradients: Gradients) -> Gradients:
        """Takes the steps again with autograd. Captured tensors may be computed from one another, as may a carry."""
        count, twice = len(self._step.specs), torch.is_grad_enabled()
        with torch.enable_grad(), torch.random.fork_rng([]):
            torch.set_rng_state(self._random)
            own = [x.clone() for x in inputs[:count]]
            copies = [x.clone() for x in own]
            with Captures(self._step.mesh, None, copies) as captures:
                results = self._fallback(copies)
            own += [captures.views[key][0] for key in self._step.captured]
            used = [at for at, x in enumerate(results) if gradients[at] is not None and x.requires_grad]
            ends, given = [results[at] for at in used], [gradients[at] for at in used]
            wanted = [x for x in own if x.requires_grad]
            found = iter(torch.autograd.grad(ends, wanted, given, create_graph=twice, allow_unused=True))
        return [next(found) if x.requires_grad else None for x in own]

    def _sent(self, body: Body) -> tuple[Body, dict[int, Handle]]:
        return body, {x: _Borrowed(self._step, x) for x in body.constants}

    def _stretches(
        self, name: str, unit: int, guess: float
    ) -> Iterator[tuple[int, int, Callable[[spmd.Resident], None]]]:
        """Ranges of whole `unit`s of steps, each with what waits for the one before it. None waits for the last."""
        units, start = max(1, int(_FIRST_SECONDS / guess / unit)), 0
        under_way: list[tuple[int, Any]] = []

        def follow(loop: spmd.Resident) -> None:
            nonlocal units
            if stop < self._length:
                under_way.append((stop, spmd.collect(loops.seconds_per_step, self._step.mesh, loop)))
            if len(under_way) > (stop < self._length):
                done, future = under_way.pop(0)
                units = max(1, min(8 * units, int(_SECONDS / max(*future.result(), 1e-7) / unit)))
                if time.monotonic() > began + 1:
                    show(done / self._length, f"{name}: {done:,} of {self._length:,} steps")

        began = time.monotonic()
        with progress_bar(transient=True) as show:
            while start < self._length:
                stop = min(start + units * unit, self._length)
                yield start, stop, follow
                start = stop


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, repetition: Repetition, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        # Autograd then refuses a backward pass if a captured tensor has changed since.
        ctx.save_for_backward(*inputs, *(x for x in repetition._step.read if not x.is_inference()))
        ctx.repetition, ctx.count = repetition, len(inputs)
        results = repetition.forward(inputs, keeps=True)
        ctx.mark_non_differentiable(
            *(x for x, tracked in zip(results, repetition._step.tracked) if not tracked)
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        found = ctx.repetition.backward(ctx.saved_tensors[: ctx.count], gradients)
        if not internals.keeps_graph():
            ctx.repetition = None
        return None, *found

"""The loop of a scan on one worker. It runs the plans that the watched step has run, on pieces that have no handles.

The backward pass computes the steps again from checkpoints, a stretch at a time, last stretch first.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from onemesh.comm.communicator import Communicator
from onemesh.compiler.worker.blocks import with_numbers
from onemesh.runtime.protocol.commands import Failure, Scalar, Site
from onemesh.runtime.worker.loop import this_worker
from onemesh.runtime.worker.steps import Runner
from onemesh.runtime.worker.values import Poisoned

Pieces = dict[int, torch.Tensor]
Keys = Sequence[int]
_Compute = Callable[[Pieces, Sequence[int], Sequence[int], Sequence[object]], None]

# Moves need handles. Neither the controller nor a graph gives these out.
_LOWEST_HANDLE = -1 << 62
_GEOMETRIC = [f"aten.{name}" for name in ("slice.Tensor", "select.int", "squeeze.dims", "unsqueeze.default")]
_IN_PLACE = {
    f"aten.{name}.Tensor": getattr(torch.Tensor, f"{name}_") for name in ("add", "sub", "mul", "div")
}


class Statement(NamedTuple):
    """A `Run` or a `Move`, with the handles that it had in the watched step as the names of its pieces."""

    plans: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scalars: tuple[object, ...]  # a `Scalar` among them stands for one of the step's Philox keys
    writes: tuple[int, ...]
    share: bool
    site: Site
    spare: tuple[int, ...] = ()  # the places of the inputs whose memory nothing needs after it
    frees: tuple[int, ...] = ()


class Body(NamedTuple):
    statements: Sequence[Statement]
    given: Sequence[int]
    copied: Sequence[int]  # those of `given` that it writes to, but does not own
    results: Sequence[int]
    constants: Sequence[int]


class _Program:
    def __init__(self, body: Body, constants: Mapping[int, torch.Tensor]) -> None:
        self._worker, self._body, self.pieces = this_worker(), body, dict(constants)
        self.moves: list[tuple[Statement, list[Any]]] = []
        self.moves_begun = 0
        self._lines: list[tuple[Any, ...]] = []
        untouched: set[int] = set()
        for s in body.statements:
            plans = [self._worker.plans[plan] for plan in s.plans]
            step = plans[0].step if isinstance(plans[0], Runner) else None
            inputs, frees = s.inputs, s.frees
            compute: Any
            if step is None:
                compute = self._mover(s, plans)
                self.moves.append((s, plans))
            elif step.is_view and step.function in _GEOMETRIC:
                compute = _Views()
                last = self._lines[-1] if self._lines else [None] * 3
                if isinstance(last[0], _Views) and last[2] == inputs and inputs[0] in frees:
                    compute, inputs, *_, earlier, _ = self._lines.pop()
                    frees = (*earlier, *(name for name in frees if name != s.inputs[0]))
                compute.runners.append((plans[0], s.scalars))
            else:
                compute = _reusing(plans[0], s, untouched)
            untouched = untouched.difference(s.inputs).union(s.outputs if step and not step.is_view else ())
            where, is_random = (step.name if step else "a move", s.site), Scalar in map(type, s.scalars)
            self._lines.append((compute, inputs, s.outputs, s.scalars, is_random, frees, where))

    def __call__(self, given: Iterable[torch.Tensor], keys: Keys) -> list[torch.Tensor]:
        pieces, body = self.pieces, self._body
        pieces.update(zip(body.given, given))
        for name in body.copied:
            pieces[name] = pieces[name].clone()
        for compute, inputs, outputs, scalars, is_random, frees, where in self._lines:
            try:
                compute(pieces, inputs, outputs, with_numbers(scalars, keys) if is_random else scalars)
            except Exception as error:
                raise Poisoned(self._worker.values.failure(error, *where)) from None
            for name in frees:
                del pieces[name]
        return [pieces[name] for name in body.results]

    def forget(self) -> None:
        for name in {*self._body.given, *self._body.results}.difference(self._body.constants):
            self.pieces.pop(name, None)

    def _mover(self, statement: Statement, routes: list[Any]) -> _Compute:
        def compute(pieces: Pieces, inputs: Sequence[int], outputs: Sequence[int], _: object) -> None:
            self.moves_begun += 1
            pieces.update(zip(outputs, self.move(statement, routes, [pieces[name] for name in inputs])))

        return compute

    def move(
        self, statement: Statement, routes: list[Any], sources: Sequence[torch.Tensor] | Failure
    ) -> list[torch.Tensor]:
        values, count = self._worker.values, len(routes)
        handles = range(_LOWEST_HANDLE, _LOWEST_HANDLE + 2 * count)
        if isinstance(sources, Failure):
            values.fail(handles[:count], sources)
        else:
            values.update(zip(handles, sources))
        try:
            self._worker.mover.start(
                routes, handles[:count], handles[count:], statement.share, statement.site
            )
            return list(map(values.checked, handles[count:]))
        finally:
            for handle in handles:
                values.free(handle)


class _Views:
    """Views of one another. Their first run shows the one `as_strided` that gives the last."""

    def __init__(self) -> None:
        self.runners: list[tuple[Runner, Sequence[object]]] = []
        self._strides: tuple[int, ...] | None = None  # of the piece that it was shown
        self._shape, self._steps, self._offset = tuple[int, ...](), tuple[int, ...](), 0

    def __call__(self, pieces: Pieces, inputs: Sequence[int], outputs: Sequence[int], _: object) -> None:
        x = pieces[inputs[0]]
        if x.stride() == self._strides:
            pieces[outputs[0]] = x.as_strided(self._shape, self._steps, x.storage_offset() + self._offset)
            return
        own = {0: x}
        for runner, scalars in self.runners:
            runner.compute(own, (0,), (0,), scalars)
        view = pieces[outputs[0]] = own[0]
        self._shape, self._steps, self._strides = tuple(view.shape), view.stride(), x.stride()
        self._offset = int(view.storage_offset() - x.storage_offset()) if view.numel() else 0


def _reusing(runner: Runner, statement: Statement, untouched: set[int]) -> _Compute:
    """What runs a step, in the memory of a spare input where it can. `untouched` are results that nothing has used."""
    step, spare, usual = runner.step, statement.spare, runner.compute
    name = step.function if isinstance(step.function, str) else ""
    if spare and hasattr(step.function, "reusing"):
        return this_worker().prepared(replace(step, function=step.function.reusing(spare))).compute

    def fits(x: torch.Tensor) -> bool:
        return (x.shape, x.stride(), x.dtype) == step.outputs[0]

    def clone(
        pieces: Pieces, inputs: Sequence[int], outputs: Sequence[int], scalars: Sequence[object]
    ) -> None:
        if fits(x := pieces[inputs[0]]):
            pieces[outputs[0]] = x
        else:
            usual(pieces, inputs, outputs, scalars)

    def copy(
        pieces: Pieces, inputs: Sequence[int], outputs: Sequence[int], scalars: Sequence[object]
    ) -> None:
        target, x = pieces[inputs[0]], pieces[inputs[1]]
        if (x.shape, x.stride(), x.dtype) == (target.shape, target.stride(), target.dtype):
            pieces[inputs[0]] = x
        else:
            usual(pieces, inputs, outputs, scalars)

    def update(
        pieces: Pieces, inputs: Sequence[int], outputs: Sequence[int], scalars: Sequence[object]
    ) -> None:
        x, y = pieces[inputs[spare[0]]], pieces[inputs[1 - spare[0]]]
        if fits(x) and y.dtype is x.dtype:
            pieces[outputs[0]] = _IN_PLACE[name](x, y)
        else:
            usual(pieces, inputs, outputs, scalars)

    if name == "aten.clone.default" and spare:
        return clone
    if name == "aten.copy_.default" and 1 in spare and statement.inputs[0] in untouched:
        return copy
    commutes = name in ("aten.add.Tensor", "aten.mul.Tensor")
    binary = name in _IN_PLACE and len(statement.inputs) == len(step.args) == 2 and not step.kwargs
    return update if binary and spare and (commutes or spare[0] == 0) else usual


class _Loop:
    seconds_per_step = 0.0

    def schedule(self, start: int, stop: int) -> list[_Program]:
        """The programs that `run` calls, in order."""
        raise NotImplementedError

    def run(self, start: int, stop: int) -> None:
        raise NotImplementedError

    def results(self) -> list[torch.Tensor]:
        raise NotImplementedError


class Forward(_Loop):
    """With a `stride`, it keeps the carry of one step in so many. Without, it writes to the given carry."""

    def __init__(
        self,
        comm: Communicator,
        body: Body,
        constants: Pieces,
        carry: Sequence[torch.Tensor],
        xs: Sequence[torch.Tensor],
        length: int,
        stride: int,
    ) -> None:
        self.program, self.xs, self.length, self.stride = _Program(body, constants), xs, length, stride
        self.keys: dict[int, Keys] = {}
        self.checkpoints: dict[int, list[torch.Tensor]] = {}
        self._carry, self._ys = [x.clone() if stride else x for x in carry], list[torch.Tensor]()

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for carry in self.checkpoints.values() for piece in carry)

    def schedule(self, start: int, stop: int) -> list[_Program]:
        return [self.program] * (stop - start)

    def run(self, start: int, stop: int) -> None:
        program, stride, keys, count = self.program, self.stride, self.keys, len(self._carry)
        rows: list[Iterator[torch.Tensor]] = []
        for step, *xs in zip(range(start, stop), *(x[start:stop] for x in self.xs)):
            if stride and step % stride == 0:
                self.checkpoints[step] = [piece.clone() for piece in self._carry]
            results = program([*self._carry, *xs], keys.get(step, ()))
            self._carry = results[:count]
            if step == start:
                self._ys = self._ys or [y.new_empty((self.length, *y.shape)) for y in results[count:]]
                rows = [iter(ys[start:stop]) for ys in self._ys]
            for row, y in zip(rows, results[count:]):
                next(row).copy_(y)

    def results(self) -> list[torch.Tensor]:
        results, self._carry, self._ys = [*self._carry, *self._ys], [], []
        self.program.forget()
        return results


class Backward(_Loop):
    """Its steps are counted from the end, and a range of them is whole stretches. `of_xs` xs get a gradient."""

    def __init__(
        self,
        comm: Communicator,
        forward: Forward,
        saving: Body,
        body: Body,
        constants: Pieces,
        carry: Sequence[torch.Tensor],
        ys: Sequence[torch.Tensor],
        of_xs: int,
    ) -> None:
        self._forward, self._ys, self._of_xs = forward, ys, of_xs
        self._saving = _Program(saving, forward.program.pieces)
        self._program = _Program(body, constants)
        self._carry = [piece.clone() for piece in carry]
        self._xs: list[torch.Tensor] = []
        self._totals: list[torch.Tensor] = []

    def _stretches(self, start: int, stop: int) -> list[range]:
        stride, length = self._forward.stride, self._forward.length
        firsts = range(0, length, stride)[::-1][start // stride : -(-stop // stride)]
        return [range(first, min(first + stride, length)) for first in firsts]

    def schedule(self, start: int, stop: int) -> list[_Program]:
        stretches = self._stretches(start, stop)
        return [program for steps in stretches for program in (self._saving, self._program) for _ in steps]

    def run(self, start: int, stop: int) -> None:
        forward, count, last = self._forward, len(self._carry), len(self._carry) + self._of_xs
        for steps in self._stretches(start, stop):
            state, saved = forward.checkpoints[steps[0]], []
            for step in steps:
                results = self._saving([*state, *[x[step] for x in forward.xs]], forward.keys.get(step, ()))
                state, rest = results[: len(state)], results[len(state) :]
                saved.append(rest)
            for step in reversed(steps):
                results = self._program([*self._carry, *[y[step] for y in self._ys], *saved.pop()], ())
                self._carry = results[:count]
                self._xs = self._xs or [x.new_empty((forward.length, *x.shape)) for x in results[count:last]]
                for xs, x in zip(self._xs, results[count:last]):
                    xs[step] = x
                self._totals = self._totals or [x.new_zeros(x.shape) for x in results[last:]]
                for total, x in zip(self._totals, results[last:]):
                    total.add_(x)

    def results(self) -> list[torch.Tensor]:
        return [*self._carry, *self._xs, *self._totals]


def scan(comm: Communicator, loop: _Loop, start: int, stop: int, keys: Sequence[Keys] | None) -> _Loop:
    if keys and isinstance(loop, Forward):
        loop.keys.update(enumerate(keys, start))
    began, schedule = time.perf_counter(), loop.schedule(start, stop)
    for program in set(schedule):
        program.moves_begun = 0
    try:
        loop.run(start, stop)
    except Exception as error:
        failure = this_worker().values.failure(error, "a scan", ("<worker>", comm.rank))
        comm.abort()
        # The others may wait for this worker in a move, which has a communicator of its own.
        moves = ((program, move) for program in schedule for move in program.moves)
        for program, move in itertools.islice(moves, sum(p.moves_begun for p in set(schedule)), None):
            with contextlib.suppress(Poisoned):
                program.move(*move, failure)
        raise Poisoned(failure) from None
    loop.seconds_per_step = (time.perf_counter() - began) / (stop - start)
    return loop


def seconds_per_step(comm: Communicator, loop: _Loop) -> float:
    return loop.seconds_per_step


def results(comm: Communicator, loop: _Loop) -> list[torch.Tensor]:
    return loop.results()

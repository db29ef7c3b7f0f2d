"""Runs a recorded case: one command forward, and one backward."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from onemesh import torch_private
from onemesh.controller import profiling
from onemesh.controller.pool import Pool
from onemesh.controller.sites import user_site
from onemesh.protocol.commands import GRAPH
from onemesh.protocol.pieces import pack
from onemesh.tensors import fallback, writes
from onemesh.tensors.compile import schedule
from onemesh.tensors.compile.lines import Env, modes
from onemesh.tensors.compile.stand_ins import Source
from onemesh.tensors.compile.tape import Uncapturable, collectives_of
from onemesh.tensors.compile.trial import Backward, Case, Forward, Pass, record
from onemesh.tensors.dispatch import draw_key
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, uploaded, wrap
from onemesh.tensors.transfers import upload
from onemesh.tensors.values import Handle, Program, Spec, Value

P = TypeVar("P", bound=Pass)

# Recordings of one graph that are kept. Past this many, as when a number that plans depend on keeps changing,
# recording would cost more than it saves.
MOST_CASES = 32


def for_any_floats(recording: Callable[[Sequence[float]], P], floats: Sequence[float]) -> P | None:
    """A recording that holds whatever the floats are, if two with slightly different ones come out the same."""
    try:
        one, other = (
            recording([x * (1 + step * place) + step * place * 1e-3 for place, x in enumerate(floats, 1)])
            for step in (1.234567e-6, 7.654321e-6)
        )
    except Uncapturable:
        return None
    return one if one.entries == other.entries else None


class _Command:
    """One pass as workers have it."""

    def __init__(
        self,
        pool: Pool,
        kind: str,
        tape: Pass,
        outputs: Sequence[int],
        pinned: Collection[int],
        spent: Collection[int],
    ) -> None:
        entries = schedule.hoisted(
            schedule.merged(schedule.pruned(tape.entries, outputs), outputs, pinned), pinned
        )
        self.inputs = schedule.inputs_of(entries)
        self._outputs = [(slot, tape.specs.get(slot), tape.masks[slot]) for slot in outputs]
        self._program = Program(pool, schedule.graphs_of(entries, self.inputs, outputs, spent))
        self._pool, self._kind, self._collectives = pool, kind, collectives_of(entries)
        self._keys, self._fallbacks = tape.keys, tape.fallbacks

    def report(self) -> None:
        for name, gathered_bytes, site in self._fallbacks:
            fallback.report(name, gathered_bytes, site)

    def give(self, held: dict[int, Handle], numbers: list[Any], last: bool = False) -> list[Any]:
        """Adds the outputs to `held`. Returns the numbers, with the keys that it has drawn."""
        pool, program = self._pool, self._program
        numbers = numbers + [draw_key() for _ in range(self._keys)]
        inputs, outputs = [held[slot].handle for slot in self.inputs], []
        for slot, spec, mask in self._outputs:
            output = held[slot] = Value(spec) if spec else Handle(pool, mask)
            outputs.append(output.handle)
        if program.mask:
            pool.stream.emit(
                (program.mask, GRAPH, program.handle, inputs, outputs, numbers, last, user_site())
            )
            pool.stream.flush()
            for open_profile in profiling.active:
                open_profile.graphs[self._kind] += 1
                open_profile.collectives.update(self._collectives)
        return numbers


class Compiled:
    """`floats` are those that the recording holds for, or None if it holds for any."""

    def __init__(self, case: Case, forward: Forward, floats: Sequence[float] | None) -> None:
        self.case, self.forward, self._floats = case, forward, floats
        self.wholes = {slot: source for slot, source in forward.sources.items() if source.whole}
        outputs = sorted({*forward.specs, *forward.saved}.difference(forward.sources))
        self._command = _Command(case.pool, "forward", forward, outputs, forward.stored, ())
        self.saved = forward.saved.difference(self.wholes)
        self._sources = {
            slot: forward.sources[slot] for slot in {*self._command.inputs, *self.saved} - {*outputs}
        }
        self.tracked = [place for place, given in enumerate(case.givens) if getattr(given, "tracked", 0)]
        self._uploads: dict[Source, tuple[Any, Handle]] = {}
        self._backwards: dict[Any, tuple[Backward, _Command] | str] = {}

    def __call__(self, env: Env, args: Sequence[Any], floats: list[float]) -> None:
        forward = self.forward
        self._command.report()
        held = {slot: self.pieces(source, args[source.place]) for slot, source in self._sources.items()}
        tracked = any(forward.tracked)
        state = torch.get_rng_state() if tracked and forward.keys else None
        numbers = self._command.give(held, floats if self._floats is None else [])
        for place, slot in forward.settled.items():
            args[place]._node.drop_views()
            args[place]._node.value = held[slot]
        if forward.written:
            writes.finish([args[place]._node for place in forward.written])
            torch.autograd.graph.increment_version([args[place] for place in forward.bumped])
        made = [Storage(held[slot]) for slot in forward.made]  # type: ignore[arg-type]
        if tracked:
            run = _Run(self, args, {slot: held[slot] for slot in self.saved}, floats, numbers, state)
            with torch.enable_grad():
                tensors = _Function.apply(run, made, *[args[place] for place in self.tracked])
        else:
            tensors = [wrap(storage) for storage in made]
        forward.results.fill(env, tensors)

    def pieces(self, source: Source, tensor: Any) -> Handle:
        if source.upload:
            # Masks and positions are mostly as they were the last time. Only their bytes can tell.
            data = pack(tensor).data
            if source not in self._uploads or not np.array_equal(data, self._uploads[source][0]):
                self._uploads[source] = (
                    data.copy(),
                    upload(tensor.detach(), source.upload, source.upload.layout),
                )
            return self._uploads[source][1]
        node = tensor._node
        if not source.whole:
            return node.value or node.current()
        if node.whole is None:
            node.loan.unit.gather()
        return node.whole

    def backward(
        self, tangents: tuple[Spec | None, ...], floats: list[float]
    ) -> tuple[Backward, _Command] | str:
        """The pass for these gradients of the results, or why there is none."""
        found = self._backwards.get((tangents, None)) or self._backwards.get(key := (tangents, repr(floats)))
        if found:
            return found
        if len(self._backwards) >= MOST_CASES:
            return "its backward pass has changed too often"
        forward, general = self.forward, None
        if floats and self._floats is None:
            general = for_any_floats(lambda near: self._recorded(near, True, tangents), floats)
        try:
            tape = general or self._recorded(floats, False, tangents)
            command = _Command(
                self.case.pool, "backward", tape, list(tape.specs), forward.stored, self._spent(tape)
            )
            if not forward.saved.union(tape.tangents).issuperset(command.inputs):
                raise Uncapturable("its backward pass needs a value that was not saved")
            found = tape, command
        except Uncapturable as error:
            found = str(error)
        self._backwards[(tangents, None) if general else key] = found
        return found

    def _spent(self, tape: Backward) -> set[int]:
        """Saved slots that nothing else holds, so that workers may free each after its last use."""
        return tape.spent.difference(self.forward.sources, self.forward.specs)

    def _recorded(self, floats: Sequence[float], vary: bool, tangents: Sequence[Spec | None]) -> Backward:
        # Keys are numbered after the floats that the forward pass takes, whether or not this one takes them.
        unused = [float("nan") for _ in floats] if self._floats is None else []
        forward, backward = record(self.case, floats, floats if vary else unused, tangents)
        if _outline(forward) != _outline(self.forward):
            raise Uncapturable("its forward pass did not come out the same twice")
        return backward  # type: ignore[return-value]


def _outline(forward: Forward) -> list[Any]:
    return [(entry.step and entry.step.name, entry.inputs, entry.outputs) for entry in forward.entries]


def _version(tensor: Any) -> int:
    return (
        torch_private.version(tensor) if isinstance(tensor, torch.Tensor) and not tensor.is_inference() else 0
    )


class _Run:
    """What one forward run leaves for its backward pass."""

    def __init__(
        self,
        compiled: Compiled,
        args: Sequence[Any],
        held: Any,
        floats: list[float],
        numbers: list[Any],
        state: Any,
    ) -> None:
        self.compiled, self.held = compiled, held
        self._args, self._versions = list(args), [_version(arg) for arg in args]
        self._floats, self._numbers, self._random_state = floats, numbers, state

    def backward(self, gradients: Sequence[Any], saved: Callable[[], Any]) -> list[Any]:
        compiled, forward = self.compiled, self.compiled.forward
        slots = [slot for slot, tracked in zip(forward.made, forward.tracked) if tracked]
        gradients = [gradient for gradient, tracked in zip(gradients, forward.tracked) if tracked]
        if all(gradient is None for gradient in gradients):
            return [None] * len(compiled.tracked)
        if torch.is_grad_enabled():
            return self._again(gradients, "its backward pass is itself differentiated")
        values = [g if g is None else _value(g, forward.specs[slot]) for g, slot in zip(gradients, slots)]
        found = compiled.backward(tuple([value.spec if value else None for value in values]), self._floats)
        if isinstance(found, str):
            return self._again(gradients, found)
        tape, command = found
        # Autograd checks the versions of saved results, and hooks bring back what they have put away.
        token: Any = saved()[-1:] if tape.reads_results or self.held is None else ()
        kept = self.held if self.held is not None else getattr(token[0].untyped_storage(), "held", None)
        if kept is None:
            return self._again(gradients, "a hook has replaced what it saved")
        self._check(tape.read_inputs)
        held = {**kept, **dict(zip(tape.tangents, filter(None, values)))}
        for slot in command.inputs:
            if source := compiled.wholes.get(slot):
                held[slot] = compiled.pieces(source, self._args[source.place])
            elif slot not in held:
                raise RuntimeError(_SECOND_TIME)
        command.report()
        last = not torch_private.keeps_graph()
        command.give(held, self._numbers, last)
        if last:
            self._release(kept, tape)
        return self._gradients(tape, held)

    def _gradients(self, tape: Backward, held: dict[int, Any]) -> list[Any]:
        found: dict[int, torch.Tensor] = {}
        for place, slot in tape.gradients:
            gradient = wrap(Storage(held[slot]))
            if not hasattr(self.compiled.case.givens[place], "spec"):
                gradient = gradient.to_torch() + found.get(place, 0)  # type: ignore[assignment]
            found[place] = gradient
        return [found.get(place) for place in self.compiled.tracked]

    def _release(self, kept: dict[int, Handle], tape: Backward) -> None:
        for slot in tape.spent:
            kept.pop(slot, None)
        sources = self.compiled.forward.sources
        needed = {source.place for slot, source in sources.items() if slot in kept or source.whole}
        self._args = [arg if place in needed else _GONE for place, arg in enumerate(self._args)]

    def _check(self, places: Sequence[int]) -> None:
        for place in places:
            arg, given = self._args[place], self.compiled.case.givens[place]
            if arg is _GONE:
                raise RuntimeError(_SECOND_TIME)
            replaced = getattr(given, "loan", None) and arg._node.current().spec is not given.spec  # type: ignore[union-attr]
            if replaced or _version(arg) != self._versions[place]:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"an input of a compiled function, of shape {tuple(arg.shape)}."
                )

    def _again(self, gradients: Sequence[Any], reason: str) -> list[Any]:
        """Run the forward pass once more, op by op with the same keys, and differentiate that."""
        compiled, case, forward = self.compiled, self.compiled.case, self.compiled.forward
        if forward.written:
            raise RuntimeError(
                f"A compiled function must run again op by op, because {reason}, but it has written to its inputs "
                "(as batch normalisation does). Call it uncompiled."
            )
        self._check(range(len(self._args)))
        note(f"a backward pass: {reason}")
        args, create_graph = self._args[:], torch.is_grad_enabled()
        with torch.enable_grad():
            for place in compiled.tracked:
                args[place] = torch.ops.aten.alias(args[place])
        env = dict(zip(case.inputs, args))
        with torch.random.fork_rng(devices=[]), modes(case.ambient.grad, case.ambient.autocast):
            if self._random_state is not None:
                torch.set_rng_state(self._random_state)
            for line in case.lines:
                env[line.node] = line.run(env)
        ends = [env[node] for node, tracked in zip(forward.results.made, forward.tracked) if tracked]
        ends, gradients = zip(*((end, g) for end, g in zip(ends, gradients) if g is not None))  # type: ignore[assignment]
        starts = [args[place] for place in compiled.tracked]
        found = torch.autograd.grad(ends, starts, gradients, create_graph=create_graph, allow_unused=True)
        return [
            gradient.cpu() if isinstance(gradient, Tensor) and not isinstance(start, Tensor) else gradient
            for start, gradient in zip(starts, found)
        ]


_GONE = object()
_SECOND_TIME = (
    "Trying to backward through the graph a second time: the saved values of a compiled function have been freed. "
    "Give the first backward() retain_graph=True."
)


def _value(gradient: torch.Tensor, result: Spec) -> Value:
    if not isinstance(gradient, Tensor):
        gradient = uploaded(gradient, result.pool, result.layout.reduced())
    return gradient._node.current()


def note(reason: str) -> None:
    for open_profile in profiling.active:
        if reason not in open_profile.not_captured:
            open_profile.not_captured.append(reason)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, made: list[Storage], *inputs: torch.Tensor) -> tuple[Tensor, ...]:
        forward, results = run.compiled.forward, tuple([wrap(storage) for storage in made])
        saved: list[torch.Tensor] = [results[place] for place in forward.saved_results]
        if torch_private.saved_tensors_are_hooked():
            # Activation checkpointing drops what is saved, and saves it again later. So all goes with one tensor.
            saved.append(torch.empty(1, device="cpu"))
            saved[-1].untyped_storage().held, run.held = run.held, None  # type: ignore[attr-defined]
        ctx.run = run
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[result for result, tracked in zip(results, forward.tracked) if not tracked]
        )
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, None, *ctx.run.backward(gradients, lambda: ctx.saved_tensors)

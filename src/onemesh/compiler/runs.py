"""Runs a recorded case: one command forward, and one backward."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from onemesh.compiler import schedule
from onemesh.compiler.backward import Function, Run
from onemesh.compiler.lines import Env
from onemesh.compiler.recording import Backward, Case, Forward, Pass, record
from onemesh.compiler.stand_ins import Source
from onemesh.compiler.tape import Uncapturable, collectives_of
from onemesh.runtime.controller import profiling
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.commands import RunGraph
from onemesh.runtime.protocol.packing import pack
from onemesh.runtime.protocol.sites import user_site
from onemesh.tensors import fallback, writes
from onemesh.tensors.seeding import draw_key
from onemesh.tensors.settings import share_settings
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import wrap
from onemesh.tensors.transfers import upload
from onemesh.tensors.values import Handle, SentPlan, Spec, Value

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
        self._program = SentPlan(pool, schedule.graphs_of(entries, self.inputs, outputs, spent))
        self._pool, self._kind, self._collectives = pool, kind, collectives_of(entries)
        self._keys, self._fallbacks = tape.keys, tape.fallbacks

    def report(self) -> None:
        for report, site in self._fallbacks:
            fallback.report(report, site)

    def give(self, held: dict[int, Handle], numbers: list[Any], last: bool = False) -> list[Any]:
        """Adds the outputs to `held`. Returns the numbers, with the keys that it has drawn."""
        pool, sent = self._pool, self._program
        numbers = numbers + [draw_key() for _ in range(self._keys)]
        inputs, outputs = [held[slot].handle for slot in self.inputs], []
        for slot, spec, mask in self._outputs:
            output = held[slot] = Value(spec) if spec else Handle(pool, mask)
            outputs.append(output.handle)
        if sent.mask:
            share_settings(pool)
            pool.stream.emit(RunGraph(sent.mask, sent.handle, inputs, outputs, numbers, last, user_site()))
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
            run = Run(self, args, {slot: held[slot] for slot in self.saved}, floats, numbers, state)
            with torch.enable_grad():
                tensors = Function.apply(run, made, *[args[place] for place in self.tracked])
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
        if node.gathered is None:
            node.parameter.unit.gather()
        return node.gathered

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

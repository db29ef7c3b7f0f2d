"""Sends a recorded graph to the workers, and runs it: one command forward, and one backward."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from onemesh.compiler import schedule
from onemesh.compiler.recording import Backward, Case, Forward, Pass, record
from onemesh.compiler.sections import Sections
from onemesh.compiler.stand_ins import Source
from onemesh.compiler.tape import Uncapturable, collectives_of
from onemesh.runtime.controller import profiling
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.packing import pack
from onemesh.tensors import fallback, sharded_parameters, writes
from onemesh.tensors.seeding import draw_key
from onemesh.tensors.settings import share_settings
from onemesh.tensors.storage import Storage, lock
from onemesh.tensors.transfers import upload
from onemesh.tensors.values import Handle, Spec

P = TypeVar("P", bound=Pass)

# Backward passes of one case that are kept. Past this many, as when a number that plans depend on keeps changing,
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


class SentPass:
    """A recorded pass, whose graphs the workers have been sent."""

    def __init__(
        self,
        pool: Pool,
        kind: str,
        recorded: Pass,
        outputs: Sequence[int],
        pinned: Collection[int],
        spent: Collection[int],
        fusing: int,
    ) -> None:
        entries = schedule.pruned(schedule.shortened(recorded.entries, {*outputs}), outputs)
        entries = schedule.hoisted(schedule.merged(entries, outputs, pinned), pinned)
        self.inputs = schedule.inputs_of(entries)
        self._sections = Sections(pool, recorded, entries, outputs, spent, fusing)
        self._pool, self._kind, self._collectives = pool, kind, collectives_of(entries)
        self._keys, self._fallbacks = recorded.keys, recorded.fallbacks

    def report(self) -> None:
        for report, site in self._fallbacks:
            fallback.report(report, site)

    def run(self, held: dict[int, Handle], numbers: list[float], last: bool = False) -> list[float]:
        """Adds the outputs to `held`. Returns the numbers, with the keys that it has drawn."""
        pool = self._pool
        share_settings(pool)
        numbers = self.send(held, numbers, last)
        pool.stream.hurry()
        return numbers

    def send(self, held: dict[int, Handle], numbers: list[float], last: bool = False) -> list[float]:
        """`run`, for a caller that shares torch's settings first, and flushes the stream."""
        if self._keys:
            numbers = numbers + [draw_key() for _ in range(self._keys)]
        if self._sections:
            self._sections.run(held, numbers, last)
            for open_profile in profiling.active:
                open_profile.graphs[self._kind] += 1
                open_profile.collectives.update(self._collectives)
        return numbers


class ForwardRun(NamedTuple):
    made: list[Storage]  # for `Results.made`
    saved: dict[int, Handle]  # by slot
    numbers: list[float]  # its floats and Philox keys
    random_state: torch.Tensor | None  # from before it drew the keys


class Compiled:
    """The passes of one case. `floats` are those that they hold for, or None if they hold for any."""

    def __init__(self, case: Case, forward: Forward, floats: Sequence[float] | None) -> None:
        self.case, self.forward, self._floats = case, forward, floats
        self.gathered = {slot: source for slot, source in forward.sources.items() if source.gathered}
        outputs = sorted({*forward.specs, *forward.saved}.difference(forward.sources))
        self.sent = SentPass(case.pool, "forward", forward, outputs, forward.sharded, (), case.fusing)
        self.saved = forward.saved.difference(self.gathered)
        needed = {*self.sent.inputs, *self.saved}.difference(outputs)
        sources = [(slot, forward.sources[slot]) for slot in sorted(needed)]
        # The slots that take an input's pieces as they are, and those of gathered and uploaded inputs.
        self.own = [(slot, source.place) for slot, source in sources if source == Source(source.place)]
        self.others = [(slot, source) for slot, source in sources if source != Source(source.place)]
        self.tracked = [place for place, given in enumerate(case.signature) if getattr(given, "tracked", 0)]
        self._uploads: dict[Source, tuple[np.ndarray, Handle]] = {}
        self._backwards: dict[object, tuple[Backward, SentPass] | str] = {}

    def run_forward(self, args: Sequence[Any], floats: list[float]) -> ForwardRun:
        forward = self.forward
        self.sent.report()
        with lock:
            held = {slot: args[place]._node.value or args[place]._node.current() for slot, place in self.own}
        for slot, source in self.others:
            held[slot] = self.pieces(source, args[source.place])
        state = torch.get_rng_state() if forward.keys and any(forward.tracked) else None
        written = [args[place]._node for place in forward.written]
        with writes.writing(written) if written else contextlib.nullcontext():
            numbers = self.sent.run(held, floats if self._floats is None else [])
            for place, slot in forward.reduced.items():
                args[place]._node.drop_views()
                args[place]._node.value = held[slot]
            writes.finish(written)
        if written:
            torch.autograd.graph.increment_version([args[place] for place in forward.bumped])
        made = [Storage(held[slot]) for slot in forward.made]
        return ForwardRun(made, {slot: held[slot] for slot in self.saved}, numbers, state)

    def pieces(self, source: Source, tensor: Any) -> Handle:
        """Of an input that is uploaded or gathered."""
        if source.upload:
            # Masks and positions are mostly as they were the last time. Only their bytes can tell.
            data = pack(tensor).data
            if source not in self._uploads or not np.array_equal(data, self._uploads[source][0]):
                handle = upload(tensor.detach(), source.upload, source.upload.layout)
                self._uploads[source] = data.copy(), handle
            return self._uploads[source][1]
        with lock:
            return sharded_parameters.gathered_pieces(tensor._node)

    def backward(
        self, tangents: tuple[Spec | None, ...], floats: list[float], reducing: bool
    ) -> tuple[Backward, SentPass] | str:
        """The pass for these gradients of the results, or why there is none."""
        kind = (tangents, reducing)
        found = self._backwards.get((kind, None)) or self._backwards.get(key := (kind, repr(floats)))
        if found:
            return found
        if len(self._backwards) >= MOST_CASES:
            return "its backward pass has changed too often"
        forward, general = self.forward, None
        if floats and self._floats is None:
            general = for_any_floats(lambda near: self._record(near, True, *kind), floats)
        try:
            recorded = general or self._record(floats, False, *kind)
            # Workers may free a saved slot after its last use, if nothing else holds it.
            spent = recorded.spent.difference(forward.sources, forward.specs)
            outputs = list(recorded.specs)
            sent = SentPass(
                self.case.pool, "backward", recorded, outputs, forward.sharded, spent, self.case.fusing
            )
            if not forward.saved.union(recorded.tangents).issuperset(sent.inputs):
                raise Uncapturable("its backward pass needs a value that was not saved")
            found = recorded, sent
        except Uncapturable as error:
            found = str(error)
        self._backwards[(kind, None) if general else key] = found
        return found

    def _record(
        self, floats: Sequence[float], vary: bool, tangents: Sequence[Spec | None], reducing: bool
    ) -> Backward:
        # Keys are numbered after the floats that the forward pass takes, whether or not this one takes them.
        unused = [float("nan") for _ in floats] if self._floats is None else []
        forward, backward = record(self.case, floats, floats if vary else unused, tangents, reducing)
        if _outline(forward) != _outline(self.forward):
            raise Uncapturable("its forward pass did not come out the same twice")
        return backward  # type: ignore[return-value]


def _outline(forward: Forward) -> list[object]:
    return [(entry.step and entry.step.name, entry.inputs, entry.outputs) for entry in forward.entries]

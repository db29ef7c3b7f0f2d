"""Cuts a recorded pass where it goes from one mesh to another, and runs the sections, one command each.

A pass on one mesh is one section. Those of a pipeline's stages are apart so that micro-batches can take turns.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from onemesh.compiler import schedule
from onemesh.compiler.recording import Pass
from onemesh.compiler.tape import Entry
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.commands import RunGraph
from onemesh.runtime.protocol.sites import user_site
from onemesh.tensors.values import Handle, SentPlan, Value


class _Section(NamedTuple):
    plan: SentPlan
    inputs: list[int]
    outputs: list[int]
    done: set[int]  # the slots that earlier sections have made only for this one and those before it


def cut(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Runs of entries on the same workers, with each move between meshes by itself. No worker's order changes."""
    sections: list[list[Entry]] = []
    growing: dict[int, list[Entry]] = {}  # by mask
    for entry in entries:
        mask, alone = entry.parts[0].mask, len({*entry.parts[0].ends}) > 1
        if alone or mask not in growing:
            growing = {other: section for other, section in growing.items() if not other & mask}
            sections.append([entry])
            if not alone:
                growing[mask] = sections[-1]
        else:
            growing[mask].append(entry)
    return sections


class Sections:
    """`spent` are the inputs that a last run may free."""

    def __init__(
        self,
        pool: Pool,
        recorded: Pass,
        entries: Sequence[Entry],
        outputs: Collection[int],
        spent: Collection[int],
        fusing: int,
    ) -> None:
        self._pool, self._specs, self._masks = pool, recorded.specs, recorded.masks
        self._roots: Mapping[int, int] = schedule.roots_of(entries)
        self._sections: list[_Section] = []
        made = {slot for entry in entries for slot in entry.outputs}
        later = set(outputs)
        for own in reversed(cut(entries)):
            inputs = schedule.inputs_of(own)
            results = [slot for entry in own for slot in entry.outputs if slot in later]
            last_used = set(inputs) - later
            graphs = schedule.graphs_of(own, inputs, results, last_used.intersection(spent), fusing)
            self._sections.insert(0, _Section(SentPlan(pool, graphs), inputs, results, last_used & made))
            later.update(inputs)

    def __len__(self) -> int:
        return len(self._sections)

    def run(self, held: dict[int, Handle], numbers: Sequence[object], last: bool) -> None:
        """Adds the outputs to `held`."""
        pool, site = self._pool, user_site()
        memories = {slot: given.handle for slot, given in held.items()}
        for plan, inputs, outputs, done in self._sections:
            for slot in outputs:
                spec = self._specs.get(slot)
                result = held[slot] = Value(spec) if spec else Handle(pool, self._masks[slot])
                result.share_memory(memories.setdefault(self._roots.get(slot, slot), result.handle))
            given, made = [held[slot].handle for slot in inputs], [held[slot].handle for slot in outputs]
            pool.stream.emit(RunGraph(plan.mask, plan.handle, given, made, numbers, last, site))
            for slot in done:
                del held[slot]

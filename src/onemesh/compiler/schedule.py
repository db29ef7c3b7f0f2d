"""Turns recorded commands into a graph: moves start early and small ones travel together.

Every worker keeps the one order that is chosen here, which is what rules out deadlock.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from onemesh.compiler.tape import Entry
from onemesh.compiler.worker.running import Interpreter
from onemesh.runtime.protocol.commands import Graph, Instruction, Move
from onemesh.runtime.protocol.plans import Graphs

_BUNDLE_BYTES = 1 << 20
# A move whose result is large takes memory from its start, so it starts at most this many commands early.
_LARGE_BYTES, _LARGE_LEAD = 1 << 20, 64


def pruned(entries: Sequence[Entry], outputs: Collection[int]) -> list[Entry]:
    """Without the views and moves that nothing uses. Other steps stay, since they may fail."""
    needed, kept = set(outputs), []
    for entry in reversed(entries):
        if entry.kind is Move or entry.is_view:
            used = [place for place, slot in enumerate(entry.outputs) if slot in needed]
            if not used:
                continue
            if entry.kind is Move:
                inputs, results = ([slots[p] for p in used] for slots in (entry.inputs, entry.outputs))
                entry = replace(entry, parts=[entry.parts[p] for p in used], inputs=inputs, outputs=results)
        needed.update(entry.inputs)
        kept.append(entry)
    return kept[::-1]


def shortened(entries: Sequence[Entry], outputs: Collection[int]) -> list[Entry]:
    """Views that undo or repeat others are bypassed, and then `pruned`. Autograd makes many, round each product."""
    roots = roots_of(entries)
    changing = {roots.get(slot, slot) for entry in entries for slot in entry.writes}
    transposed: dict[int, int] = {}  # by a view's slot: its source
    reshaped: dict[int, int] = {}
    first: dict[tuple[int, int], int] = {}
    names: dict[int, int] = {}
    kept = []
    for entry in entries:
        entry = replace(entry, inputs=[names.get(slot, slot) for slot in entry.inputs])
        step = entry.step
        # A reshape may copy, so where its memory changes, it matters when and from what it is made.
        if step and step.is_view and roots[entry.outputs[0]] not in changing:
            (source,), (result,), same = entry.inputs, entry.outputs, None
            if step.function == "aten.t.default":
                same, transposed[result] = transposed.get(source), source
            elif step.function is torch.reshape:
                source = entry.inputs[0] = reshaped[result] = reshaped.get(source, source)
            same = first.setdefault((source, id(entry.parts[0])), result) if same is None else same
            if result not in outputs:
                names[result] = same
        kept.append(entry)
    return kept


def merged(entries: Sequence[Entry], outputs: Collection[int], pinned: Collection[int] = ()) -> list[Entry]:
    """A small move that is asked for again, as for a mask in every layer, is made once if neither side changes."""
    roots = roots_of(entries)
    changing = {roots.get(slot, slot) for entry in entries for slot in entry.writes}
    leaving = {roots.get(slot, slot) for slot in outputs}
    first: dict[tuple[int, int], int] = {}
    names: dict[int, int] = {}
    kept = []
    for entry in entries:
        entry = replace(entry, inputs=[names.get(slot, slot) for slot in entry.inputs])
        single = entry.kind is Move and len(entry.outputs) == 1 and not entry.share
        if single and _sizes(entry)[1] <= _LARGE_BYTES:
            (source,), (result,) = entry.inputs, entry.outputs
            steady = changing.isdisjoint((roots.get(source, source), result)) and result not in leaving
            if steady and source not in pinned:
                names[result] = first.setdefault((source, id(entry.parts[0])), result)
                if names[result] != result:
                    continue
        kept.append(entry)
    return kept


def roots_of(entries: Sequence[Entry]) -> dict[int, int]:
    """For each slot that may share an earlier one's memory, the earliest.

    Inputs may share memory too, but a graph that writes to one of those is never captured.
    """
    roots: dict[int, int] = {}
    for entry in entries:
        if entry.is_view or entry.share or (entry.step and entry.step.function == "aten.alias.default"):
            for slot, parent in zip(entry.outputs, entry.inputs):
                roots[slot] = roots.get(parent, parent)
    return roots


@dataclass
class _Window:
    """A move may start just before any entry from `first` to `last`."""

    move: Entry
    first: int
    last: int


def hoisted(entries: Sequence[Entry], pinned: Collection[int] = ()) -> list[Entry]:
    """Each move as early as its source exists. Moves of `pinned` slots are where they should be already."""
    starts: dict[int, list[Entry]] = defaultdict(list)
    bundles: dict[object, _Window] = {}
    done = []
    for window in sorted(_windows(entries, pinned), key=lambda window: window.first):
        move, key = window.move, (window.move.bundle, window.move.share)
        bundle = bundles.get(key) if move.bundle else None
        if bundle and window.first <= bundle.last and _sizes(bundle.move)[0] < _BUNDLE_BYTES:
            bundle.first, bundle.last, ahead = window.first, min(bundle.last, window.last), bundle.move
            bundle.move = replace(
                ahead,
                parts=ahead.parts + move.parts,
                inputs=ahead.inputs + move.inputs,
                outputs=ahead.outputs + move.outputs,
            )
        else:
            bundles[key] = window
            done.append(window)
    for window in done:
        starts[window.first].append(window.move)
    ordered = []
    for place, entry in enumerate(entries):
        ordered += starts[place]
        if not entry.kinds:
            ordered.append(entry)
    return ordered + starts[len(entries)]


def _windows(entries: Sequence[Entry], pinned: Collection[int]) -> list[_Window]:
    producers: dict[int, int] = {}
    users: dict[int, int] = {}  # by slot, the first
    roots = roots_of(entries)
    writes: dict[int, list[int]] = defaultdict(list)  # by root
    for place, entry in enumerate(entries):
        producers.update(dict.fromkeys(entry.outputs, place))
        for slot in entry.inputs:
            users.setdefault(slot, place)
        for slot in entry.writes:
            writes[roots.get(slot, slot)].append(place)
    windows = []
    for place, entry in enumerate(entries):
        if not entry.kinds:
            continue
        first, last = max(producers.get(slot, -1) for slot in entry.inputs) + 1, len(entries)
        for slot in entry.inputs:
            changes = writes[roots.get(slot, slot)]
            at = bisect.bisect(changes, place)
            first = max([first, *(change + 1 for change in changes[:at][-1:])])
            last = min([last, *changes[at : at + 1]])
        for user in (users[slot] for slot in entry.outputs if slot in users):
            # A move that another move waits for is never put off, so that the other may start right behind it.
            last = min(last, place if entries[user].kinds else user)
        sent, received = _sizes(entry)
        if received > max(sent, _LARGE_BYTES):
            first = max(first, place - _LARGE_LEAD)
        if any(slot in pinned for slot in entry.inputs):
            # It may still join the moves right behind it.
            end = next((p for p in range(place, len(entries)) if not entries[p].kinds), len(entries))
            first, last = place, max(place, min(last, end - 1))
        windows.append(_Window(entry, first, last))
    return windows


def _sizes(move: Entry) -> tuple[int, int]:
    """The bytes of the largest piece before a move and after it."""
    return sum(routes.sizes[0] for routes in move.parts), sum(routes.sizes[1] for routes in move.parts)


def inputs_of(entries: Sequence[Entry]) -> list[int]:
    own = {slot for entry in entries for slot in entry.outputs}
    return sorted({slot for entry in entries for slot in entry.inputs} - own)


def graphs_of(
    entries: Sequence[Entry],
    inputs: Sequence[int],
    outputs: Sequence[int],
    spent: Collection[int] = (),
    fusing: int = 1,
) -> Graphs:
    names = {slot: place for place, slot in enumerate([*inputs, *outputs])}
    instructions = []
    for entry in entries:
        sources = [names[slot] for slot in entry.inputs]
        results = [names.setdefault(slot, len(names)) for slot in entry.outputs]
        instructions.append(
            Instruction(entry.kind, entry.parts, sources, results, entry.scalars, entry.site, entry.share)
        )
    temporaries = len(names) - len(inputs) - len(outputs)
    freed = [names[slot] for slot in inputs if slot in spent]
    roots = roots_of(entries)
    changing = {roots.get(slot, slot) for entry in entries for slot in entry.writes}
    written = [names[slot] for slot in inputs if slot in changing]
    return Graphs(Graph(Interpreter, instructions, temporaries, freed, written, fusing))

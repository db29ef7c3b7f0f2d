"""A sequence of commands, parted into what repeats from step to step and what does not."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from onemesh.runtime.protocol.commands import Command, Free, Move, Replay, Run, RunGraph, Taint, Upload

REPLAYABLE = frozenset({Run, Move, RunGraph, Taint, Upload, Free})


class Pattern(NamedTuple):
    """A command without what changes. Its values are named by their places among a `Replay`'s handles."""

    kind: type[Command]
    mask: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...] = ()
    fixed: tuple[Any, ...] = ()


def parted(commands: Sequence[Any]) -> tuple[tuple[Pattern, ...], list[int], list[object]]:
    """The patterns, the handles that they name, and each pattern's scalars or data. Frees in a row are one pattern."""
    places: dict[int, int] = {}
    patterns: list[Pattern] = []
    arguments: list[object] = []
    freed: list[int] = []
    freed_mask = 0

    def add(
        kind: type[Command],
        mask: int,
        inputs: Sequence[int],
        outputs: Sequence[int] = (),
        fixed: tuple[object, ...] = (),
        argument: object = None,
    ) -> None:
        given = tuple([places.setdefault(handle, len(places)) for handle in inputs])
        made = tuple([places.setdefault(handle, len(places)) for handle in outputs])
        patterns.append(Pattern(kind, mask, given, made, fixed))
        arguments.append(argument)

    for c in commands:
        kind = type(c)
        if freed and (kind is not Free or c.mask != freed_mask):
            add(Free, freed_mask, freed)
            freed = []
        if kind is Free:
            freed.append(c.handle)
            freed_mask = c.mask
        elif kind is Run:
            add(kind, c.mask, c.inputs, c.outputs, (c.plan, c.site), c.scalars)
        elif kind is RunGraph:
            add(kind, c.mask, c.inputs, c.outputs, (c.plan, c.last, c.site), c.numbers)
        elif kind is Move:
            add(kind, c.mask, c.inputs, c.outputs, (tuple(c.plans), c.share, c.site))
        elif kind is Upload:
            add(kind, c.mask, (), (c.handle,), (c.piece, c.device_type), c.packed)
        else:
            add(Taint, c.mask, (c.handle, c.sharer))
    if freed:
        add(Free, freed_mask, freed)
    return tuple(patterns), list(places), arguments


def joined(patterns: Sequence[Pattern], replay: Replay, worker: int) -> Iterator[Command | list[int]]:
    """A worker's own commands. In the place of frees, it gives their handles."""
    handles = replay.handles
    for (kind, mask, given, made, fixed), argument in zip(patterns, replay.arguments):
        if not mask >> worker & 1:
            continue
        inputs, outputs = [handles[place] for place in given], [handles[place] for place in made]
        if kind is Free:
            yield inputs
        elif kind is Run or kind is RunGraph:
            yield kind(mask, fixed[0], inputs, outputs, argument, *fixed[1:])
        elif kind is Move:
            yield Move(mask, fixed[0], inputs, outputs, *fixed[1:])
        elif kind is Upload:
            yield Upload(mask, outputs[0], argument, *fixed)
        else:
            yield Taint(mask, *inputs)

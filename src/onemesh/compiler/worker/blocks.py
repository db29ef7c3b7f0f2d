"""Runs a graph's steps in a tight loop, for as long as nothing fails. Their results get no handles meanwhile."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from onemesh.runtime.protocol.commands import Instruction, Scalar
from onemesh.runtime.worker.steps import Runner
from onemesh.runtime.worker.values import Values


class Member(NamedTuple):
    """A step that writes to none of its inputs, so that it can run again if it has failed."""

    instruction: Instruction
    runner: Runner
    frees: Sequence[int]  # the slots that it is the last to use
    frees_if_last: Sequence[int]


class _NeedsCare(Exception):
    """Some value has failed or may yet, and the steps must pass that on."""


class _Pieces(dict[int, Any]):
    """By slot. One from outside the block is waited for at its first use."""

    held: Values
    handles: Sequence[int]

    def __missing__(self, slot: int) -> object:
        piece = self[slot] = self.held[self.handles[slot]]
        if self.held.failed or self.held.checks.masks:
            raise _NeedsCare
        return piece


class Block:
    def __init__(self, members: Sequence[Member], values: Values) -> None:
        self._members, self._values = members, values
        self._programs: dict[bool, list[tuple[Any, ...]]] = {}

    def run(self, handles: Sequence[int], numbers: Sequence[object], last: bool) -> int:
        """Returns how many steps have run. The others must run one by one, as all do the first time."""
        values = self._values
        program = self._programs.get(last) or self._program(last)
        if values.failed or values.checks.masks:
            return 0
        pieces, done = _Pieces(), 0
        pieces.held, pieces.handles = values, handles
        try:
            for compute, inputs, scalars, varies, outputs, own, others in program:
                if varies:
                    scalars = with_numbers(scalars, numbers)
                compute(pieces, inputs, outputs, scalars)
                for slot in own:
                    del pieces[slot]
                for slot in others:
                    pieces.pop(slot, None)
                    values.free(handles[slot])
                done += 1
        except Exception:
            pass  # The step runs again by itself, and its results then get its failure.
        for slot, piece in pieces.items():
            values[handles[slot]] = piece
        return done

    def _program(self, last: bool) -> list[tuple[Any, ...]]:
        if not all(member.runner.has_run for member in self._members):
            return []
        made = {slot for member in self._members for slot in member.instruction.outputs}
        program = self._programs[last] = []
        for instruction, runner, frees, frees_if_last in self._members:
            dead = [*frees, *frees_if_last] if last else frees
            own, others = [slot for slot in dead if slot in made], [slot for slot in dead if slot not in made]
            scalars, varies = instruction.scalars, has_numbers(instruction)
            program.append(
                (runner.compute, instruction.inputs, scalars, varies, instruction.outputs, own, others)
            )
        return program


def has_numbers(instruction: Instruction) -> bool:
    return any(isinstance(scalar, Scalar) for scalar in instruction.scalars)


def with_numbers(scalars: Sequence[object], numbers: Sequence[object]) -> list[object]:
    return [numbers[scalar.index] if isinstance(scalar, Scalar) else scalar for scalar in scalars]

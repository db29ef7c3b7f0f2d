"""Reorders the commands of consecutive micro-batches into 1F1B, and changes no result. It needs no process.

A stage is a set of workers that commands name. A command's *depth* is the number of moves from stage to stage that
lead up to it in its micro-batch: with three stages, the forward pass has depths 0, 1 and 2, and the backward pass
2, 3 and 4. Its *turn* is its depth plus the start of its micro-batch, and each starts two turns after the last.
Commands leave in the order of their turns, which on every stage is 1F1B.

A command that uses what an earlier one makes, changes or frees never gets an earlier turn than that one, and the
commands of a turn keep their order. All workers get their part of this one order, so moves cannot deadlock.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from onemesh.runtime.protocol.commands import (
    ApplySettings,
    Command,
    Define,
    Fetch,
    Forget,
    Free,
    Move,
    Run,
    RunGraph,
    Taint,
    Upload,
    memory_name,
)
from onemesh.runtime.protocol.plans import Graphs, Plan, Steps

# What may be held. More commands are sent in their order, and further uploads ahead of their turn.
_MOST_COMMANDS = 1 << 18
_MOST_BYTES = 32 << 20

# The time, and then the depth: at one time, a later micro-batch's forward pass comes before a backward pass.
_Turn = tuple[int, int]
_FIRST: _Turn = (0, 0)


class Parts(Protocol):
    """A plan that has been sent."""

    @property
    def parts(self) -> Plan[Any]: ...


class _Effects(NamedTuple):
    """What a plan does. It reads all its inputs."""

    stage: int  # a mask: for a move, of the workers that hold the source
    target: int  # a mask: the workers that hold the results
    writes: Sequence[int] = ()  # places among the inputs
    frees: Sequence[int] = ()


@dataclass(slots=True)
class _Commands:
    """Commands in their order. Each is preceded by the settings that it was given under."""

    commands: list[Command] = field(default_factory=list)
    settings: ApplySettings | None = None  # the last among them
    nbytes: int = 0


class Interleaver:
    def __init__(self, plans: Mapping[int, Parts]) -> None:
        self._plans = plans
        self._effects: dict[int, _Effects] = {}  # by plan
        self._ready = _Commands()
        self._held: dict[_Turn, _Commands] = {}
        self._held_commands = self._held_bytes = 0
        # Commands up to this turn are ready at once. The second micro-batch has none before it.
        self._due: _Turn = (1, 1)
        self._settings: ApplySettings | None = None
        self._start = 0
        self._ends: list[int] = []  # when each of the earlier micro-batches does
        self._stages: dict[
            int, tuple[int, _Turn]
        ] = {}  # by mask: the depth and turn reached in this micro-batch
        # The last turn in which each handle is made and used, and each memory is read and written.
        self._made: dict[int, _Turn] = {}
        self._used: dict[int, _Turn] = {}
        self._read: dict[int, _Turn] = {}
        self._written: dict[int, _Turn] = {}

    def add(self, command: Command) -> None:
        if type(command) is Free:
            self._made.pop(command.handle, None)
            self._place(command, self._used.pop(command.handle, _FIRST))
        elif type(command) is Run or type(command) is RunGraph:
            self._add_work(command, (command.plan,))
        elif isinstance(command, Move):
            self._add_work(command, command.plans)
        elif isinstance(command, Taint):
            effects = _Effects(command.mask, command.mask, writes=(1,))
            self._place(command, self._turn(effects, (command.handle, command.sharer), ()))
        elif isinstance(command, Upload):
            self._add_upload(command)
        elif isinstance(command, Define):
            self._place(command, _FIRST)
        elif isinstance(command, Forget):
            self._place(command, self._used.pop(command.plan, _FIRST))
        elif isinstance(command, Fetch):
            self._release(self._turn(_Effects(command.mask, command.mask), (command.handle,), ()))
            self._place(command, _FIRST)
        elif isinstance(command, ApplySettings):
            if self._settings is None:
                self._release_all()  # The settings of what is held are not known, and could not be put back.
            self._settings = command
        else:
            self._add_barrier(command)
        while self._held_commands > _MOST_COMMANDS:
            self._release(min(self._held))

    def next_micro_batch(self) -> None:
        """What follows belongs to another micro-batch."""
        self._ends.append(self._start + max((depth for depth, _ in self._stages.values()), default=0))
        # As many are under way as there are stages. A model that goes back, as to a tied output layer, gets one
        # more, without which the stages would idle for a third of the time.
        count = len(self._stages) + 1
        oldest_end = self._ends[-count] if count <= len(self._ends) else 0
        self._start = max(self._start + 2, oldest_end + 2, self._due[0] + 1)
        self._stages.clear()
        self._release((self._start, 0))
        self._made, self._used, self._read, self._written = (
            {name: turn for name, turn in turns.items() if turn > self._due}
            for turns in (self._made, self._used, self._read, self._written)
        )

    def finish(self) -> None:
        """Make everything ready, and leave the workers with the latest settings."""
        self._release_all()
        self._follow_settings(self._ready)

    def take(self) -> list[Command]:
        """The commands that have become ready since the last call."""
        commands, self._ready.commands = self._ready.commands, []
        return commands

    def _add_work(self, command: Run | RunGraph | Move, plans: Sequence[int]) -> None:
        effects = self._effects.get(plans[0])
        if effects is None:
            if (plan := self._plans.get(plans[0])) is None:  # It has been dropped since.
                return self._add_barrier(command)
            effects = self._effects[plans[0]] = _effects_of(plan.parts)
        turn = self._turn(effects, command.inputs, command.outputs)
        for handle in plans:
            self._used[handle] = max(turn, self._used.get(handle, turn))
        return self._place(command, turn)

    def _add_upload(self, upload: Upload) -> None:
        """It depends on nothing, and is held only to spare the workers' memory."""
        size = upload.packed.data.size
        turns = [turn for stage, (_, turn) in self._stages.items() if stage & upload.mask]
        turn = max(turns) if turns and self._held_bytes + size <= _MOST_BYTES else _FIRST
        # One handle has an upload for each box.
        self._made[upload.handle] = self._used[upload.handle] = max(turn, self._made.get(upload.handle, turn))
        self._place(upload, turn)
        if turn > self._due:
            self._held[turn].nbytes += size
            self._held_bytes += size

    def _add_barrier(self, command: Command) -> None:
        """For a command that may read or change anything, such as an SPMD call."""
        self._release_all()
        self._place(command, _FIRST)

    def _turn(self, effects: _Effects, inputs: Sequence[int], outputs: Sequence[int]) -> _Turn:
        """Give a command the first turn that its stage and its operands allow, and note what it does in it."""
        made, used, read, written = self._made, self._used, self._read, self._written
        depth, turn = self._stages.get(effects.stage) or (0, (self._start, 0))
        memories = [memory_name(handle) for handle in inputs]
        for handle, memory in zip(inputs, memories):
            if handle in made and made[handle] > turn:
                turn = made[handle]
            if memory in written and written[memory] > turn:
                turn = written[memory]
        for place in effects.writes:
            turn = max(turn, read.get(memories[place], turn))
        for place in effects.frees:
            turn = max(turn, used.get(inputs[place], turn))

        self._stages[effects.stage] = depth, turn
        if effects.target != effects.stage:
            depth_there, turn_there = self._stages.get(effects.target, (0, turn))
            depth = max(depth + 1, depth_there)
            self._stages[effects.target] = depth, max(turn, turn_there, (self._start + depth, depth))
        if turn > self._due:
            for handle, memory in zip(inputs, memories):
                if used.get(handle, _FIRST) < turn:
                    used[handle] = turn
                if read.get(memory, _FIRST) < turn:
                    read[memory] = turn
            for place in effects.writes:
                written[memories[place]] = turn
            for handle in outputs:
                made[handle] = used[handle] = turn
        return turn

    def _place(self, command: Command, turn: _Turn) -> None:
        own = self._ready if turn <= self._due else self._held.get(turn)
        if own is None:
            own = self._held[turn] = _Commands()
        if own.settings is not self._settings:
            self._follow_settings(own)
        own.commands.append(command)
        self._held_commands += own is not self._ready

    def _follow_settings(self, own: _Commands) -> None:
        if self._settings is not None and own.settings is not self._settings:
            own.commands.append(self._settings)
            own.settings = self._settings
            self._held_commands += own is not self._ready

    def _release(self, until: _Turn) -> None:
        self._due, ready = max(self._due, until), self._ready
        for turn in sorted(turn for turn in self._held if turn <= until):
            own = self._held.pop(turn)
            ready.commands += own.commands[own.commands[0] is ready.settings :]
            ready.settings = own.settings
            self._held_commands -= len(own.commands)
            self._held_bytes -= own.nbytes

    def _release_all(self) -> None:
        self._release(max(self._held, default=_FIRST))


def _effects_of(plan: Plan[Any]) -> _Effects:
    if isinstance(plan, Graphs):
        return _Effects(*plan.ends, plan.graph.writes, plan.graph.spent)
    return _Effects(*plan.ends, plan.writes if isinstance(plan, Steps) else ())


class ByDepth(Interleaver):
    """For the experts of a list. A command's turn is the number of moves between meshes that it has to follow.

    Commands for the same workers may change places too, where they share nothing.
    """

    def __init__(self, plans: Mapping[int, Parts]) -> None:
        super().__init__(plans)
        self._due = _FIRST

    def _turn(self, effects: _Effects, inputs: Sequence[int], outputs: Sequence[int]) -> _Turn:
        turn = super()._turn(effects, inputs, outputs)
        self._stages.clear()
        if effects.target != effects.stage:
            arrival = (max(turn, self._due)[0] + 1, 0)
            self._made.update(dict.fromkeys(outputs, arrival))
            self._used.update(dict.fromkeys(outputs, arrival))  # To free a value waits for it.
        return turn

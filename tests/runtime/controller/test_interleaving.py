import itertools
import pickle
import random
from types import SimpleNamespace

import pytest
import torch

from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.moves import plan_move
from onemesh.runtime.controller import interleaving
from onemesh.runtime.controller.interleaving import Interleaver
from onemesh.runtime.protocol.commands import (
    ApplySettings,
    Ask,
    Define,
    Fetch,
    Forget,
    Free,
    Move,
    Piece,
    Run,
    Upload,
    alias_handle,
)
from onemesh.runtime.protocol.packing import pack
from onemesh.runtime.protocol.plans import Routes, Steps

PIECE = Piece((1,), (1,), torch.float32)
NEXT = None  # between two micro-batches


class Program:
    """Commands for stages of one worker each."""

    def __init__(self):
        self.commands, self.plans, self.stages = [], {}, {}
        self._handles, self._known = itertools.count(), {}

    def _plan(self, key, parts):
        if key not in self._known:
            plan = self._known[key] = next(self._handles)
            self.plans[plan] = SimpleNamespace(parts=parts)
            self.commands.append(Define(parts.mask, plan, pickle.dumps(parts)))
        return self._known[key]

    def _new(self, stage, source=None):
        handle = next(self._handles) if source is None else alias_handle(next(self._handles), source)
        self.stages[handle] = stage
        return handle

    def run(self, name, *inputs):
        stage = self.stages[inputs[0]]
        plan = self._plan(
            (name, stage), Steps(name, DeviceMesh("cpu", [stage]), ("", (), {}), (), [0] * (name == "write"))
        )
        outputs = [] if name == "write" else [self._new(stage, inputs[0] if name == "view" else None)]
        self.commands.append(Run(1 << stage, plan, inputs, outputs, (), ("", 0)))
        return outputs[0] if outputs else None

    def move(self, handle, to):
        stage = self.stages[handle]
        ends = (Layout.replicated(DeviceMesh("cpu", [worker]), (1,)) for worker in (stage, to))
        plan = self._plan((stage, to), Routes(plan_move(*ends), (1,), torch.float32))
        result = self._new(to)
        self.commands.append(Move(1 << stage | 1 << to, [plan], [handle], [result], False, ("", 0)))
        return result

    def upload(self, stage):
        handle = self._new(stage)
        self.commands.append(Upload(1 << stage, handle, pack(torch.ones(1)), PIECE, "cpu"))
        return handle

    def free(self, handle):
        self.commands.append(Free(1 << self.stages.pop(handle), handle))

    def forget(self, key):
        self.commands.append(Forget(-1, self._known.pop(key)))

    def micro_batch(self, way):
        x = self.upload(way[0])
        for name, stages in (("F", way), ("B", way[::-1])):
            for stage in stages:
                x = x if self.stages[x] == stage else self.move(x, stage)
                x = self.run(name, x, self.upload(stage))
        self.commands.append(NEXT)

    def batches(self, start=0):
        """What is ready after each micro-batch, and at the end."""
        interleaver, batches = Interleaver(self.plans), []
        for command in self.commands[start:]:
            if command is NEXT:
                interleaver.next_micro_batch()
                batches.append(interleaver.take())
            else:
                interleaver.add(command)
        interleaver.finish()
        return [*batches, interleaver.take()]

    def passes(self, commands, stage):
        runs = [c for c in commands if isinstance(c, Run) and c.mask == 1 << stage]
        return "".join(self.plans[run.plan].parts[stage].name for run in runs)


def outcome(commands):
    """What each command sees, and the last settings. A use of something that is not there raises."""
    values, plans, seen, settings = {}, {}, {}, None
    for command in commands:
        if isinstance(command, ApplySettings):
            settings = command.settings
        elif isinstance(command, Define):
            plans[command.plan] = pickle.loads(command.pickled)
        elif isinstance(command, Forget):
            del plans[command.plan]
        elif isinstance(command, Free):
            del values[command.handle]
        elif isinstance(command, Upload):
            values[command.handle] = [command.handle]
        elif isinstance(command, Fetch):
            seen[id(command)] = values[command.handle][0]
        elif isinstance(command, Ask):
            seen[id(command)] = {handle: memory[0] for handle, memory in values.items()}
        elif command is not NEXT:
            part = plans[command.plan if isinstance(command, Run) else command.plans[0]]
            memories, name = [values[handle] for handle in command.inputs], getattr(part, "name", "")
            result = seen[id(command)] = hash((id(command), settings, *(memory[0] for memory in memories)))
            if name == "write":
                memories[0][0] = result
            else:
                values[command.outputs[0]] = memories[0] if name == "view" else [result]
    return seen, values, settings


@pytest.mark.parametrize("most", [12, 1 << 18])
def test_any_commands_see_what_they_would_in_their_own_order(most, monkeypatch):
    monkeypatch.setattr(interleaving, "_MOST_COMMANDS", most)
    reordered = 0
    for seed in range(60):
        rng, program = random.Random(seed), Program()
        for stage in range(3):
            program.run("view", program.upload(stage))
        start = len(program.commands)
        for number in range(150):
            x = rng.choice(list(program.stages)[-rng.choice([1, 4, 100]) :])
            stage = program.stages[x]
            others = [handle for handle, own in program.stages.items() if own == stage and handle != x]
            actions = [
                "op",
                "view",
                "write",
                "move",
                "upload",
                "free",
                "next",
                "fetch",
                "set",
                "forget",
                "ask",
            ]
            [action] = rng.choices(actions, [20, 10, 8, 25, 5, 15, 6, 1, 3, 2, 0.3])
            if action in ("op", "view", "write"):
                program.run(action, x, *rng.sample(others, min(len(others), action != "view")))
            elif action == "move":
                program.move(x, (stage + rng.choice([1, 2])) % 3)
            elif action == "upload":
                program.upload(stage)
            elif action == "free" and others:
                program.free(x)
            elif action == "forget" and program._known:
                program.forget(rng.choice(list(program._known)))
            elif action in ("next", "fetch", "set", "ask"):
                fetch, ask = Fetch(1 << stage, number, x, 0, False), Ask(7, number, "", ())
                choices = {"next": NEXT, "fetch": fetch, "set": ApplySettings(-1, number, ()), "ask": ask}
                program.commands.append(choices[action])
        sent = [*program.commands[:start], *itertools.chain(*program.batches(start))]
        assert outcome(sent) == outcome(program.commands), seed
        reordered += list(outcome(sent)[0]) != list(outcome(program.commands)[0])
    assert reordered > 40


def pipeline(way, count):
    program = Program()
    for _ in range(count):
        program.micro_batch(way)
    return program


@pytest.mark.parametrize("stages", [1, 2, 4, 7])
def test_the_order_is_1f1b_and_a_micro_batch_is_held_only_until_its_turn(stages):
    program = pipeline(range(stages), 9)
    batches = program.batches()
    for stage in range(stages):
        ahead = stages - 1 - stage
        assert (
            program.passes(itertools.chain(*batches), stage) == "F" * ahead + "FB" * (9 - ahead) + "B" * ahead
        )
    assert [program.passes(batch, 0).count("F") for batch in batches] == [1] * 9 + [0]
    assert program.passes(batches[-1], 0).count("B") <= stages - 1


def test_going_to_and_fro_puts_only_one_more_micro_batch_under_way():
    program = pipeline([0, 1] * 6, 9)
    passes = program.passes(itertools.chain(*program.batches()), 0)
    # Six visits make a pass through the first stage.
    assert max(itertools.accumulate(1 if letter == "F" else -1 for letter in passes)) <= 3 * 6


def test_uploads_are_held_within_a_bound(monkeypatch):
    def held():
        return sum(isinstance(command, Upload) for command in pipeline(range(4), 9).batches()[-1])

    assert held() > 2
    monkeypatch.setattr(interleaving, "_MOST_BYTES", 8)
    assert held() <= 2


def test_a_fetch_sends_no_more_than_it_needs():
    program = pipeline(range(3), 2)
    program.commands.append(Fetch(1, 0, program.upload(0), 1, False))
    interleaver = Interleaver(program.plans)
    for command in program.commands:
        interleaver.next_micro_batch() if command is NEXT else interleaver.add(command)
    sent = interleaver.take()
    assert sent[-1] is program.commands[-1]
    assert program.passes(sent, 0).count("B") <= 1


def test_a_plan_that_has_been_dropped_keeps_its_place():
    program = pipeline(range(3), 3)
    program.plans.clear()
    given = [command for command in program.commands if command is not NEXT]
    assert list(itertools.chain(*program.batches())) == given

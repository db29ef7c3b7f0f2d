import itertools
import random

from onemesh.runtime.controller.replaying import Replayer
from onemesh.runtime.protocol.commands import Define, Fetch, Forget, Free, Move, Replay, Run, RunGraph, Taint
from onemesh.runtime.protocol.replays import joined

SITE = ("script.py", 1)


def call(seed, handles):
    """The same commands for the same seed, on new handles and with new scalars."""
    rng, alive, commands = random.Random(seed), [next(handles)], []
    for _ in range(rng.randrange(12)):
        mask, given, made, plan = (
            rng.choice([1, 2, 3]),
            [rng.choice(alive)],
            [next(handles)],
            rng.randrange(3),
        )
        options = [
            Run(mask, plan, given, made, [made[0] / 2], SITE),
            RunGraph(mask, plan, given, made, [made[0]], rng.random() < 0.5, SITE),
            Move(mask, (plan,), given, made, False, SITE),
            Taint(mask, given[0], alive[0]),
            Free(mask, given[0]),
        ]
        rare = [Fetch(mask, 0, given[0], 1, False), Define(mask, plan, b"")]
        commands.append(rng.choice(options * 4 + rare))
        alive += made
    return commands


def received(commands, worker, kept):
    for command in (command for command in commands if command.mask >> worker & 1):
        if not isinstance(command, Replay):
            yield command.handle if isinstance(command, Free) else command
            continue
        kept[command.number] = command.patterns or kept[command.number]
        for own in joined(kept[command.number], command, worker):
            yield from own if isinstance(own, list) else [own]


def test_each_worker_gets_the_commands_that_were_given():
    replayer, handles, kept, rng = Replayer(), itertools.count(), [{}, {}], random.Random(0)
    repeats = 0
    for _ in range(600):  # of more kinds than workers keep
        commands = call(rng.randrange(100), handles)
        replayer.mark(True)
        replayer.extend(commands)
        replayer.mark(False)
        sent = replayer.take()
        repeats += sum(isinstance(command, Replay) and command.patterns is None for command in sent)
        for worker in (0, 1):
            assert list(received(sent, worker, kept[worker])) == list(received(commands, worker, {}))
    assert repeats > 100


def test_a_plan_is_forgotten_only_after_its_last_run():
    replayer = Replayer()
    replayer.mark(True)
    replayer.extend([Run(1, 7, [0], [1], [], SITE), Run(1, 7, [1], [2], [], SITE), Forget(1, 7)])
    assert replayer.take() == []
    replayer.mark(False)
    assert [type(command) for command in replayer.take()] == [Replay, Forget]

"""Where moves start. Commands are written as "name: inputs > outputs"; slots are letters."""

from types import SimpleNamespace

import torch

from onemesh.compiler import schedule
from onemesh.compiler.tape import Entry
from onemesh.runtime.protocol.commands import Move, Piece, Run, Step
from onemesh.runtime.protocol.plans import Listed

SMALL = Piece((4,), (1,), torch.float32)
VIEWS = {"view": "view", "t": "aten.t.default", "reshape": torch.reshape}
ROUTES = {
    "sum": SimpleNamespace(sizes=(16, 16)),
    "send": SimpleNamespace(sizes=(16, 16)),
    "gather": SimpleNamespace(sizes=(16, 4 << 20)),
}


def entry(text):
    name, _, slots = text.partition(": ")
    inputs, outputs = (list(side.strip()) for side in slots.split(">"))
    if name in ROUTES:
        return Entry(Move, [ROUTES[name]], inputs, outputs, bundle=name == "sum" or None, kinds=(name,))
    pieces = [SMALL._replace(strides=None)] if name in VIEWS else [None] if name == "write" else [SMALL]
    step = Step(name, VIEWS.get(name, name), (), {}, pieces, [0] * (name == "write"), "cpu")
    return Entry(Run, [Listed({0: step})], inputs, outputs)


def after(change, *texts, **options):
    entries = change([entry(text) for text in texts], **options)
    names = [e.kinds[0] if e.kinds else e.step.name for e in entries]
    return [f"{name}: {''.join(e.inputs)} > {''.join(e.outputs)}".strip() for name, e in zip(names, entries)]


def test_a_move_starts_as_soon_as_its_source_exists():
    found = after(schedule.hoisted, "op: x > a", "op: x > b", "send: a > c", "send: c > d", "op: bd > e")
    assert found == ["op: x > a", "send: a > c", "op: x > b", "send: c > d", "op: bd > e"]


def test_a_move_passes_no_write_to_its_source():
    found = after(schedule.hoisted, "view: x > v", "write: v >", "op: y > a", "send: x > b")
    assert found == ["view: x > v", "write: v >", "send: x > b", "op: y > a"]


def test_small_reductions_travel_together_if_none_is_needed_sooner():
    commands = ["op: x > a", "op: x > b", "op: x > c", "sum: a > d", "op: d > e", "sum: b > f", "sum: e > g"]
    assert after(schedule.hoisted, *commands) == [
        *("op: x > a", "op: x > b", "sum: ab > df", "op: x > c", "op: d > e", "sum: e > g")
    ]
    commands = ["sum: x > a", "write: x >", "op: y > b", "sum: b > c"]
    assert after(schedule.hoisted, *commands) == commands


def test_parameters_are_not_all_gathered_at_the_start():
    commands = ["op: x > a", "send: w > b"]
    assert after(schedule.hoisted, *commands, pinned="w") == commands
    assert 0 < after(schedule.hoisted, *["op: x > a"] * 100, "gather: w > b").index("gather: w > b") < 100


def test_a_repeated_move_is_made_once_unless_a_side_changes():
    commands = ["send: x > a", "op: a > b", "send: x > c", "op: c > d"]
    assert after(schedule.merged, *commands, outputs="d") == ["send: x > a", "op: a > b", "op: a > d"]
    for write in ("write: x >", "write: a >"):
        changed = [*commands[:2], write, *commands[2:]]
        assert after(schedule.merged, *changed, outputs="d") == changed


def test_unused_views_and_moves_are_dropped():
    commands = ["view: x > a", "send: a > b", "op: x > c", "view: x > d"]
    assert after(schedule.pruned, *commands, outputs="d") == commands[2:]


def test_views_that_undo_or_repeat_others_are_bypassed_unless_their_memory_changes():
    def change(entries, outputs):
        return schedule.pruned(schedule.shortened(entries, outputs), outputs)

    commands = ["t: x > a", "t: a > b", "reshape: b > c", "reshape: c > d", "op: d > e"]
    assert after(change, *commands, outputs="e") == ["reshape: x > d", "op: d > e"]
    assert after(change, *commands, outputs="be") == [*commands[:2], "reshape: b > d", "op: d > e"]
    assert after(change, *commands, "write: x >", outputs="e") == [*commands, "write: x >"]

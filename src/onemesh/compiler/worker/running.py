"""Runs a compiled graph on a worker's own values, so failures and moves behave as they do op by op."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

import torch

from onemesh import devices
from onemesh.compiler.worker.blocks import Block, Member, has_numbers, with_numbers
from onemesh.compiler.worker.embeddings import added_in_place
from onemesh.compiler.worker.fusion import Compiler, Fused
from onemesh.compiler.worker.stretches import Stretch, fused, is_bound_by_calls
from onemesh.runtime.protocol.commands import Graph, Instruction, Move, Run, Site
from onemesh.runtime.worker.loop import Worker
from onemesh.runtime.worker.steps import Runner
from onemesh.runtime.worker.values import Poisoned

# A reduction holds on to its whole source until it has ended, so only a few large ones may be under way.
_LARGE_BYTES, _MOST_REDUCTIONS = 1 << 20, 4
# To compile a graph with its products takes about ten seconds, which a few runs would not win back.
_RUNS_BEFORE_WIDENING = 32


@dataclass
class _Run:
    handles: list[int]  # by slot
    numbers: Sequence[object]
    site: Site
    reductions: deque[int] = field(default_factory=deque)


@dataclass
class _Action:
    name: str
    kind: str
    act: Callable[[_Run], str | None]  # it may return what it did, if that is not what `name` says
    site: Site | None
    frees: list[int] = field(default_factory=list)  # the slots that it is the last to use
    frees_if_last: list[int] = field(default_factory=list)  # those that stay if the graph is retained


class _Part(NamedTuple):
    """Actions in a row. If they are a block, it runs as many of them as it can."""

    actions: list[_Action]
    block: Block | None


class Interpreter:
    def __init__(self, worker: Worker) -> None:
        self._values, self._peers = worker.values, worker.peers
        self._mover, self._recorder = worker.mover, worker.recorder
        self._runner = worker.runner
        self._compiler = Compiler(worker.channel.send)
        self._lowest = 0  # temporaries get negative handles, which the controller never gives out

    def prepared(self, graph: Graph, given: int) -> Callable[..., None]:
        """What runs a graph that has `given` inputs and outputs."""
        instructions = added_in_place(graph.instructions, range(given))
        kinds = {instruction.parts[0].device_type for instruction in instructions if instruction.kind is Run}
        fusing = graph.fusing if len(kinds) == 1 else 0
        wide = bool(fusing) and devices.get(kinds.pop()).fuses_products
        graph = replace(graph, instructions=instructions, fusing=fusing)
        parts = self._planned(graph, given, wide)
        runs_left = _RUNS_BEFORE_WIDENING * fusing if not wide and is_bound_by_calls(instructions) else 0

        def run(
            inputs: Sequence[int], outputs: Sequence[int], numbers: Sequence[object], last: bool, site: Site
        ) -> None:
            nonlocal parts, runs_left
            self._lowest -= graph.temporaries
            temporaries = range(self._lowest, self._lowest + graph.temporaries)
            self._run(parts, _Run([*inputs, *outputs, *temporaries], numbers, site), last)
            if (runs_left := runs_left - 1) == 0:
                parts = self._planned(graph, given, wide=True)

        return run

    def _planned(self, graph: Graph, given: int, wide: bool) -> list[_Part]:
        items: Sequence[Instruction | Stretch] = graph.instructions
        if graph.fusing:
            items = fused(graph.instructions, set(range(given)), wide, graph.fusing)
        runners: dict[int, Runner] = {}
        actions = [self._action(item, runners) for item in items]
        self._plan_frees(actions, items, range(given, given + graph.temporaries), set(graph.spent))
        for before, item, after, action in zip(items, items[1:], items[2:], actions[1:]):
            if isinstance(item, Instruction) and item.kind is Move and item.outputs[0] in after.inputs:
                self._wait_at_once(action, item, before)
        return self._parts(actions, items, runners)

    def _parts(
        self, actions: list[_Action], items: Sequence[Instruction | Stretch], runners: dict[int, Runner]
    ) -> list[_Part]:
        def member(action: _Action, item: Instruction | Stretch) -> Member | None:
            if isinstance(item, Stretch) or item.kind is not Run:
                return None
            step = item.parts[0]
            # On other devices a step may begin a check, which its results must inherit.
            plain = not (step.writes or step.group) and devices.get(step.device_type).is_host
            return Member(item, runners[id(step)], action.frees, action.frees_if_last) if plain else None

        parts = []
        for _, group in groupby(zip(actions, map(member, actions, items)), key=lambda pair: pair[1] is None):
            own, members = zip(*group)
            parts.append(_Part(list(own), members[0] and Block(members, self._values)))
        return parts

    def _run(self, parts: list[_Part], run: _Run, last: bool) -> None:
        for actions, block in parts:
            done = block.run(run.handles, run.numbers, last) if block and not self._recorder.active else 0
            if done < len(actions):
                self._run_actions(actions[done:], run, last)

    def _run_actions(self, actions: list[_Action], run: _Run, last: bool) -> None:
        free, handles, recorder = self._values.free, run.handles, self._recorder
        for action in actions:
            if recorder.active:
                start = time.time()
                name = action.act(run) or action.name
                if action.kind == "compute":
                    self._peers.wait_for_device()
                recorder.ran(name, action.kind, start, action.site or run.site)
            else:
                action.act(run)
            for slot in action.frees:
                free(handles[slot])
            if last:
                for slot in action.frees_if_last:
                    free(handles[slot])

    @staticmethod
    def _plan_frees(
        actions: list[_Action], items: Sequence[Instruction | Stretch], temporaries: range, spent: set[int]
    ) -> None:
        last_use: dict[int, _Action] = {}
        for action, item in zip(actions, items):
            last_use.update(dict.fromkeys(item.inputs, action))
            if isinstance(item, Stretch) or item.kind is not Move:
                last_use.update(dict.fromkeys(item.outputs, action))
            elif item.parts[0].target is not None:
                # Freeing waits for a move. One that only sends leaves nothing to free.
                last_use.update(dict.fromkeys(item.outputs, actions[-1]))
        for slot, action in last_use.items():
            if slot in temporaries:
                action.frees.append(slot)
            elif slot in spent:
                action.frees_if_last.append(slot)

    def _action(self, item: Instruction | Stretch, runners: dict[int, Runner]) -> _Action:
        if isinstance(item, Stretch):
            return _Action(
                f"{len(item.instructions)} fused ops",
                "compute",
                self._stretch(item, runners),
                item.instructions[0].site,
            )
        if item.kind is Run:
            return _Action(item.parts[0].name, "compute", self._step(item, runners), item.site)
        if item.kind is Move:
            return _Action(item.parts[0].name, "communication", self._move(item), item.site)
        view, base = item.inputs
        return _Action(
            "a write through a view",
            "compute",
            lambda run: self._values.taint(run.handles[view], run.handles[base]),
            item.site,
        )

    def _step(self, instruction: Instruction, runners: dict[int, Runner]) -> Callable[[_Run], None]:
        step, values, scalars = instruction.parts[0], self._values, instruction.scalars
        runner = runners.get(id(step)) or runners.setdefault(id(step), self._runner(step))
        varies = has_numbers(instruction)

        def act(run: _Run) -> None:
            handles = run.handles
            inputs = [handles[slot] for slot in instruction.inputs]
            outputs = [handles[slot] for slot in instruction.outputs]
            now = with_numbers(scalars, run.numbers) if varies else scalars
            runner(values, inputs, outputs, now, instruction.site or run.site)

        return act

    def _move(self, instruction: Instruction) -> Callable[[_Run], None]:
        values, route = self._values, instruction.parts[0]
        sent, received = (piece.nbytes if piece else 0 for piece in (route.source, route.target))
        reduces = route.target is not None and sent >= max(_LARGE_BYTES, received)

        def act(run: _Run) -> None:
            inputs = [run.handles[slot] for slot in instruction.inputs]
            outputs = [run.handles[slot] for slot in instruction.outputs]
            site = instruction.site or run.site
            self._mover.start(instruction.parts, inputs, outputs, instruction.share, site)
            if reduces:
                run.reductions.append(outputs[0])
                if len(run.reductions) > _MOST_REDUCTIONS and (
                    flight := values.arriving.get(run.reductions.popleft())
                ):
                    values.finish_move(flight)

        return act

    def _wait_at_once(self, action: _Action, move: Instruction, before: Instruction | Stretch) -> None:
        """Nothing can run while this move is under way. It may use up a source that has only just been made."""
        source, result, start = move.inputs[0], move.outputs[0], action.act
        fresh = isinstance(before, Stretch) or (before.kind is Run and not before.is_view)
        in_place = fresh and source in before.outputs and source in action.frees
        if len(move.parts) == 1 and (reduce := self._mover.reducer(move.parts[0], in_place)):

            def act(run: _Run) -> None:
                if not reduce(run.handles[source], run.handles[result], move.site or run.site):
                    start(run)

            action.act = act

    def _stretch(self, stretch: Stretch, runners: dict[int, Runner]) -> Callable[[_Run], str | None]:
        values, first = self._values, stretch.instructions[0]
        kernels = Fused(stretch, self._compiler, self._peers.device(first.parts[0].device_type))
        checks, dependants = values.checks, stretch.dependants()
        steps = [self._action(instruction, runners) for instruction in stretch.instructions]
        inner = {slot for instruction in stretch.instructions for slot in instruction.outputs}
        pairs = zip(steps, stretch.instructions)
        last_use = {slot: step for step, done in pairs for slot in (*done.inputs, *done.outputs)}
        for slot in inner.difference(stretch.outputs):
            last_use[slot].frees.append(slot)

        def one_by_one(run: _Run) -> str:
            for step in steps:
                step.act(run)
                for slot in step.frees:
                    values.free(run.handles[slot])
            return f"{len(steps)} ops, one by one"

        def act(run: _Run) -> str | None:
            handles = run.handles
            try:
                tensors: list[torch.Tensor] = [values[handles[slot]] for slot in stretch.inputs]
            except Poisoned:
                return one_by_one(run)  # Only what depends on the failure fails.
            if (kernel := kernels.kernel(tensors)) is None:
                return one_by_one(run)
            written = [handles[slot] for slot in stretch.written]
            if written and values.arriving:
                values.before_write(written)
            try:
                results = kernel(*tensors)
            except Exception as error:
                kernels.abandon(error)
                if not written:
                    return one_by_one(run)
                # Some of the writes may have been made, so the steps cannot be run again.
                failure = values.failure(error, "a fused kernel", first.site or run.site)
                values.fail([*written, *(handles[slot] for slot in stretch.outputs)], failure)
                return None
            for slot, result in zip(stretch.outputs, results):
                values[handles[slot]] = result
            if checks.masks:
                reached: dict[int, set[int]] = {}
                for slot in stretch.inputs:
                    if mask := checks.masks.get(handles[slot]):
                        reached.setdefault(mask, set()).update(dependants[slot])
                for mask, slots in reached.items():
                    checks.mark([handles[slot] for slot in slots], mask)
            return None

        return act

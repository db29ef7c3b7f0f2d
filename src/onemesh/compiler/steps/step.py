"""Runs a graph that holds markers: from one recording where it can, and else cut at the markers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress, groupby, takewhile
from typing import Any, NamedTuple, NoReturn

import torch
from torch.fx import Graph, Node

from onemesh.compiler import sizes
from onemesh.compiler.cases import Cases
from onemesh.compiler.constants import OnController
from onemesh.compiler.lines import Env, Line, OneByOne, inputs_of, outputs_of
from onemesh.compiler.recording import Case, record
from onemesh.compiler.runs import Compiled, for_any_floats
from onemesh.compiler.segments import Part, Segment, lines_on_mesh
from onemesh.compiler.stand_ins import global_state, signature_of
from onemesh.compiler.steps import markers, stand_ins
from onemesh.compiler.steps.arguments import Arguments, Structure
from onemesh.compiler.tape import Uncapturable
from onemesh.runtime.controller import profiling
from onemesh.runtime.controller.api import current_pool
from onemesh.tensors import writes
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, wrap
from onemesh.torch_compat import internals

_CLEARING = (markers.zero_grad, markers.clear)


def part_for(lines: Sequence[Line]) -> Part:
    return _Step(lines) if _markers(lines) else Segment(lines)


def _markers(lines: Sequence[Line], *kinds: object) -> list[Line]:
    return [line for line in lines if line.node.target in (kinds or markers.ALL)]


def _owners(lines: Sequence[Line], *kinds: object) -> list[Any]:
    return [line.node.args[0] for line in _markers(lines, *kinds)]


def _cut_at(lines: Sequence[Line], *kinds: object) -> list[Part]:
    cuts = set(_markers(lines, *kinds))
    return [
        OneByOne(list(run)) if cut else part_for(list(run)) for cut, run in groupby(lines, cuts.__contains__)
    ]


def _note_cut(lines: Sequence[Line], reason: object) -> None:
    site = _markers(lines)[0].site
    profiling.note_uncaptured(f"the step{' at {}:{}'.format(*site) if site else ''} runs in parts: {reason}")


class _Step:
    """Does on the controller what comes before a step's work on the mesh, and what comes after it."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self._lines, self._inputs = lines, inputs_of(lines)
        self._updated, self._cleared = _owners(lines, markers.update), _owners(lines, markers.zero_grad)
        self._parts: dict[tuple[bool, ...], list[Part] | str] = {}

    def __call__(self, env: Env) -> None:
        args = [env[node] for node in self._inputs]
        ours = tuple([isinstance(arg, Tensor) for arg in args])
        parts = self._obstacle([arg for arg, own in zip(args, ours) if not own]) or self._parts.get(ours)
        if parts is None:
            parts = self._parts[ours] = self._plan(args)
        if isinstance(parts, str):
            if any(ours):
                _note_cut(self._lines, parts)
            parts = self._in_order
        for part in parts:
            part(env)

    @functools.cached_property
    def _in_order(self) -> list[Part]:
        return _cut_at(self._lines)

    def _obstacle(self, others: Sequence[object]) -> str | None:
        """Why the markers may bear on plain tensors, whose lines then cannot all come first."""
        if any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in others):
            return "a plain tensor needs a gradient"
        for optimizer in map(markers.owners.__getitem__, self._updated):
            if markers.marker_of(optimizer, "step") is None:
                return "its optimizer has changed"
        if not all(markers.has_plain_zero_grad(markers.owners[number]) for number in self._cleared):
            return "its optimizer has changed"
        return None

    def _plan(self, args: list[object]) -> list[Part] | str:
        lines, marked = self._lines, _markers(self._lines)
        first = list(takewhile(lambda line: line.node.target in _CLEARING, marked))
        last = _markers(lines, markers.schedule)
        if last and _markers(lines[lines.index(last[0]) :], markers.update):
            return "a schedule comes before an optimizer's step"
        if len(set(self._updated)) < len(self._updated):
            return "an optimizer takes several steps"
        others = [line for line in lines if line not in marked or line.node.target is markers.clip]
        if any(line.opaque for line in others):
            return "it changes torch's own state"
        try:
            plain = set(others) - lines_on_mesh(others, dict(zip(self._inputs, args)))
        except Uncapturable as error:
            return str(error)
        if not plain.isdisjoint(marked) or (
            self._inputs and not any(isinstance(arg, Tensor) for arg in args)
        ):
            return "its tensors are plain"
        here = {*plain, *first}
        there = [line for line in lines if line not in here and line not in last]
        work = [_Whole(there) if _markers(there) else Segment(there)] if there else []
        return [OnController([line for line in lines if line in here], there), *work, OneByOne(last)]


class _Recording(NamedTuple):
    compiled: Compiled
    gradients: list[Node]  # of each of the leaves, at the end
    stepped: list[tuple[bool, ...]]  # by batch: which of its parameters the optimizer changes


class _Whole:
    """Lines that all use our tensors, markers among them, with their recordings."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self._lines, self._inputs, self._outputs = lines, inputs_of(lines), outputs_of(lines)
        self._updated = _owners(lines, markers.update)
        self._optimizers = list(dict.fromkeys(_owners(lines, markers.update, markers.zero_grad)))
        self._passes, self._symbolic = len(_markers(lines, markers.backward)), sizes.is_symbolic(lines)

    def __call__(self, env: Env) -> None:
        try:
            arguments, recording = self._find([env[node] for node in self._inputs])
        except Uncapturable as error:
            _note_cut(self._lines, error)
        else:
            self._run(recording, arguments, env)
            return
        for part in self._parts:
            part(env)

    @functools.cached_property
    def _parts(self) -> list[Part]:
        """What follows a backward pass does not depend on the batch, and may still be one graph."""
        return _cut_at(self._lines, markers.backward) if self._passes else _cut_at(self._lines)

    def _find(self, inputs: list[Any]) -> tuple[Arguments, _Recording]:
        if (
            internals.transforms_active()
            or internals.saved_tensors_are_hooked()
            or torch.is_anomaly_enabled()
        ):
            raise Uncapturable("autograd is being watched")
        tracked = (
            [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad] if self._passes else []
        )
        if not internals.are_unhooked_leaves(tracked):
            raise Uncapturable(
                "its backward pass reaches a hook, or a tensor that was computed before the graph"
            )
        arguments, pool = Arguments(inputs, self._optimizers, self._updated), current_pool()
        key = (arguments.signature(), global_state(), arguments.structure)
        cases: Cases[_Recording | str] = pool.plans.find(self) or pool.plans.add(
            self, Cases(len(self._lines), self._symbolic)
        )
        kept = cases.find(key)
        found = kept.recording if kept else None
        if not (kept and kept.fused):
            seen = cases.count(key)
            fused = not self._symbolic or cases.deserves_fusing(seen)
            if not (kept or cases.deserves_recording(seen)):
                raise Uncapturable("its sizes or layouts are new")
            if fused or not kept:
                try:
                    if any(map(internals.has_accumulator_hooks, tracked)):
                        raise Uncapturable("its backward pass reaches a hook")
                    while (found := self._record(arguments, fused)) is None:
                        arguments = Arguments(inputs, self._optimizers, self._updated)
                        key = (arguments.signature(), global_state(), arguments.structure)
                except Uncapturable as error:
                    found, fused = str(error), True
                cases.add(key, found, fused)
        if not isinstance(found, _Recording):
            raise Uncapturable(str(found))
        if writes.prepare([arguments.values[place]._node for place in found.compiled.forward.written]):
            # A view has got another layout, so that a write can go back through it.
            return self._find(inputs)
        return arguments, found

    def _record(self, arguments: Arguments, fused: bool) -> _Recording | None:
        """None if an optimizer lacked some state, which it has now."""
        signature, now, structure = signature_of(arguments.values), global_state(), arguments.structure
        rewritten = _Rewritten(self._lines, self._inputs, self._outputs, len(signature), structure)
        outputs = [*self._outputs, *rewritten.gradients, *rewritten.batches]
        case = Case(rewritten.lines, rewritten.inputs, outputs, signature, now, current_pool(), fused)
        floats = arguments.floats
        forward = record(case, floats, ())[0]
        stepped = [forward.results.constants[node] for node in rewritten.batches]
        if arguments.add_missing_state(stepped):
            return None
        general = for_any_floats(lambda near: record(case, near, near)[0], floats) if floats else forward
        if general is None:
            raise Uncapturable("a float that changes is part of a plan")
        general.saved = set()
        return _Recording(Compiled(case, general, None), rewritten.gradients, stepped)

    def _run(self, recording: _Recording, arguments: Arguments, env: Env) -> None:
        compiled, values, structure = recording.compiled, arguments.values, arguments.structure
        forward = compiled.forward
        made = compiled.run_forward(values, arguments.floats).made
        arguments.count_step(recording.stepped)
        for optimizer in self._updated:
            internals.note_step(markers.owners[optimizer])
        own = dict(zip(compiled.case.inputs, values))
        forward.results.fill(own, _results(made, forward.tracked))
        env.update({node: own[node] for node in self._outputs})
        for leaf, given, node in zip(structure.leaves, structure.gradients, recording.gradients):
            if (gradient := own[node]) is not (None if given is None else values[given]):
                values[leaf].grad = gradient
        for open_profile in profiling.active if self._passes else ():
            open_profile.graphs["backward"] += self._passes


class _Rewritten:
    """A step's lines for recording: all that they use is an input, and all that they leave behind a result."""

    def __init__(
        self, lines: Sequence[Line], inputs: list[Node], outputs: list[Node], count: int, structure: Structure
    ) -> None:
        self._graph, self.lines, self.batches = Graph(), list[Line](), list[Node]()
        self.inputs = nodes = inputs + [
            self._graph.placeholder(f"extra{i}") for i in range(count - len(inputs))
        ]
        members = {number: [nodes[place] for place in places] for number, places in structure.members}
        leaves = [nodes[place] for place in structure.leaves]
        given = [None if place is None else nodes[place] for place in structure.gradients]
        updated = [nodes[place] for batch in structure.batches for place in batch.parameters]
        blank = Line(lines[0].node, None)
        self._add(blank, stand_ins.prepare, leaves, given, updated)
        for line in lines:
            target, args = line.node.target, line.node.args
            if target is markers.backward:
                self._add(line, stand_ins.backward, *args)
            elif target is markers.zero_grad:
                self._add(line, markers.clear, members[args[0]])  # type: ignore[index]
            elif target is markers.update:
                self._update(line, structure)
            else:
                self.lines.append(line)
        self._add(blank, stand_ins.require_spent, outputs)
        self.gradients = [
            self._add(blank, stand_ins.gradient, leaf, [] if old is None else [old])
            for leaf, old in zip(leaves, given)
        ]

    def _add(self, like: Line, function: Callable[..., object], *args: Any) -> Node:
        node = self._graph.call_function(function, args)
        self.lines.append(replace(like, node=node))
        return node

    def _update(self, line: Line, structure: Structure) -> None:
        for batch in structure.batches:
            if batch.optimizer == line.node.args[0]:
                first, each = batch.numbers + 6, batch.averages
                parameters = [self.inputs[place] for place in batch.parameters]
                states = [
                    self.inputs[first + i * each : first + (i + 1) * each] for i in range(len(parameters))
                ]
                numbers = self.inputs[batch.numbers : first]
                self.batches.append(
                    self._add(line, stand_ins.adam, parameters, states, numbers, list(batch.kind))
                )


def _results(made: Sequence[Storage], tracked: Sequence[bool]) -> list[Tensor]:
    if not any(tracked):
        return [wrap(storage) for storage in made]
    with torch.enable_grad():
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        spent = iter(_Spent.apply(anchor, list(compress(made, tracked))))
    return [next(spent) if flag else wrap(storage) for storage, flag in zip(made, tracked)]


class _Spent(torch.autograd.Function):
    """Results whose backward pass has been run."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, made: list[Storage]) -> tuple[Tensor, ...]:
        return tuple([wrap(storage) for storage in made])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            "Trying to backward through the graph a second time: a compiled step has run its backward pass already. "
            "Give that backward() retain_graph=True."
        )

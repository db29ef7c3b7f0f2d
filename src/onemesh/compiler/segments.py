"""Cuts a graph into what the controller computes, what workers run as a whole, and what runs op by op."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Node

from onemesh.compiler import sizes
from onemesh.compiler.backward import with_autograd
from onemesh.compiler.cases import Cases
from onemesh.compiler.lines import Env, Line, OneByOne, inputs_of, outputs_of
from onemesh.compiler.recording import Case, record
from onemesh.compiler.results import tensors_in
from onemesh.compiler.runs import Compiled, for_any_floats
from onemesh.compiler.stand_ins import GlobalState, InputSpec, MeshInput, Source, StandIns, global_state, signature_of
from onemesh.compiler.tape import Tape, Uncapturable, isolated
from onemesh.nested import leaves
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.controller.profiling import note_uncaptured
from onemesh.tensors import sharded_parameters, writes
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat import internals

Part = Callable[[Env], None]
Recording = Compiled | list[Part]  # or what runs in its place

# Each cut records what comes before it again. Past this many in one graph, the rest runs op by op.
_MOST_CUTS = 24


class Segment:
    """Runs lines, which read their inputs from `env` and leave their results there."""

    def __init__(self, lines: Sequence[Line], cuts: int = 0) -> None:
        self._lines, self._cuts, self._inputs = lines, cuts, inputs_of(lines)
        self._parts: dict[tuple[bool, ...], list[Part]] = {}

    def __call__(self, env: Env) -> None:
        ours = tuple([isinstance(env[node], Tensor) for node in self._inputs])
        if ours not in self._parts:
            self._parts[ours] = self._plan([env[node] for node in self._inputs])
        for part in self._parts[ours]:
            part(env)

    def _plan(self, args: list[object]) -> list[Part]:
        lines = self._lines
        if opaque := [place for place, line in enumerate(lines) if line.opaque]:
            return _around(lines, opaque[0], opaque[-1], "it changes torch's own state", self._cuts)
        try:
            on_mesh = _lines_on_mesh(lines, dict(zip(self._inputs, args)))
        except Uncapturable as error:
            return _cut(lines, error, self._cuts)
        # Plain tensors come first: they may have changed, and the workers need them.
        here = [line for line in lines if line not in on_mesh]
        there = [line for line in lines if line in on_mesh]
        return [*[OneByOne(here)] * bool(here), *(_captures(there, self._cuts) if there else ())]


def _cut(lines: Sequence[Line], error: Uncapturable, cuts: int) -> list[Part]:
    if error.line is None:
        return [_Uncaptured(lines, str(error), whole=True)]
    first = last = lines.index(error.line)
    while first and lines[first].is_getitem:
        first -= 1
    return _around(lines, first, last, str(error), cuts)


def _around(lines: Sequence[Line], first: int, last: int, reason: str, cuts: int) -> list[Part]:
    last = len(lines) - 1 if cuts >= _MOST_CUTS else last
    while last + 1 < len(lines) and lines[last + 1].is_getitem:
        last += 1
    before, after = ([Segment(part, cuts + 1)] if part else [] for part in (lines[:first], lines[last + 1 :]))
    return [*before, _Uncaptured(lines[first : last + 1], reason), *after]


class _Uncaptured:
    def __init__(self, lines: Sequence[Line], reason: str, whole: bool = False) -> None:
        self._run, self._inputs = OneByOne(lines), inputs_of(lines)
        where = "{}:{}".format(*lines[0].site) if lines[0].site else "a library's line"
        self._reason = f"{'a graph' if whole else lines[0].name} at {where}: {reason}"

    def __call__(self, env: Env) -> None:
        if tensors_in([env[node] for node in self._inputs]):
            note_uncaptured(self._reason)
        self._run(env)


def _lines_on_mesh(lines: Sequence[Line], inputs: Env) -> set[Line]:
    """The lines that use our tensors, from a dry run. It also shows whether the others can all come first."""
    plain = [node for node, arg in inputs.items() if _is_plain(arg)]
    reached = {node for node, arg in inputs.items() if isinstance(arg, Tensor)}
    for line in lines:
        if not reached.isdisjoint(line.node.all_input_nodes):
            reached.add(line.node)
    if not plain and all(line.node in reached for line in lines):
        return set(lines)
    signature, now = signature_of(list(inputs.values())), global_state()
    if (pool := _pool_of(signature)) is None:
        return set()

    def job() -> set[Line]:
        with Tape(pool) as tape, now.modes():
            tensors = StandIns(tape, signature).tensors
            env: Env = {node: tensors.get(Source(i), arg) for i, (node, arg) in enumerate(inputs.items())}
            env.update({node: env[node].detach().clone() for node in plain})
            return _dry_run(lines, env, [env[node] for node in plain], tape)

    return isolated(job)


def _dry_run(lines: Sequence[Line], env: Env, given: list[torch.Tensor], tape: Tape) -> set[Line]:
    on_mesh: set[Line] = set()
    nodes: set[Node] = set()
    # Plain tensors whose values workers get, and any that may share their memory.
    watched: list[torch.Tensor] = []
    drawn = False
    for line in lines:
        arguments = [env[node] for node in line.node.all_input_nodes]
        with tape.line(line, bind=False):
            state, versions = torch.get_rng_state(), list(map(internals.version, watched))
            result = env[line.node] = line.run(env)
            draws = not torch.equal(state, torch.get_rng_state())
            if tensors_in(arguments) or not nodes.isdisjoint(line.node.all_input_nodes):
                if _plain_in(result):
                    raise Uncapturable("it gives a plain tensor")
                on_mesh.add(line)
                nodes.add(line.node)
                drawn |= draws
                if used := _plain_in(arguments):
                    watched, given = watched + used + given, []
            elif (draws and drawn) or versions != list(map(internals.version, watched)):
                raise Uncapturable("it must come after what the workers do before it")
    return on_mesh


def _pool_of(signature: Sequence[InputSpec]) -> Pool | None:
    return next((given.spec.pool for given in signature if isinstance(given, MeshInput)), None)


def _plain_in(thing: object) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(thing) if _is_plain(leaf)]


def _is_plain(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, Tensor)


def _captures(lines: Sequence[Line], cuts: int) -> list[Part]:
    runs = sizes.runs_of(lines)
    if len(runs) == 1:
        return [_Capture(lines, cuts, 1)]
    outlines = list(map(sizes.outline, runs))
    copies, shared, calls = Counter(outlines), dict[Hashable, _Capture](), []
    for run, outline in zip(runs, outlines):
        shared[outline] = shared.get(outline) or _Capture(run, cuts, copies[outline])
        calls.append((shared[outline], inputs_of(run), outputs_of(run)))
    return [_Runs(calls, set(outputs_of(lines)))]


class _Runs:
    """Each call is a capture, which may be that of an earlier run of like lines, with its inputs and outputs."""

    def __init__(self, calls: Sequence[tuple["_Capture", list[Node], list[Node]]], wanted: set[Node]) -> None:
        inner = {node for _, _, outputs in calls for node in outputs} - wanted
        last = {node: place for place, (_, inputs, _) in enumerate(calls) for node in inputs if node in inner}
        self._calls = [
            (capture, inputs, outputs, [node for node in inputs if last.get(node) == place])
            for place, (capture, inputs, outputs) in enumerate(calls)
        ]

    def __call__(self, env: Env) -> None:
        now = global_state()
        for capture, inputs, outputs, dead in self._calls:
            env.update(zip(outputs, capture.run([env[node] for node in inputs], now)))
            for node in dead:
                del env[node]


class _Capture:
    """Lines that all use our tensors, with their recordings. They run `copies` times in a call."""

    def __init__(self, lines: Sequence[Line], cuts: int, copies: int) -> None:
        self._lines, self._cuts, self._copies = lines, cuts, copies
        self._inputs, self._outputs = inputs_of(lines), outputs_of(lines)
        self._symbolic = sizes.is_symbolic(lines)

    def __call__(self, env: Env) -> None:
        env.update(zip(self._outputs, self.run([env[node] for node in self._inputs], global_state())))

    def run(self, args: list[Any], now: GlobalState) -> Sequence[object]:
        found = self._find(args, floats := [arg for arg in args if type(arg) is float], now)
        if not isinstance(found, Compiled):
            env = dict(zip(self._inputs, args))
            for part in found:
                part(env)
            return [env[node] for node in self._outputs]
        forward = found.forward
        if forward.written and writes.prepare([args[place]._node for place in forward.written]):
            return self.run(args, now)  # A view has got another layout, so that a write can go back through it.
        made = with_autograd(found, found.run_forward(args, floats), args, floats)
        if forward.results.made == self._outputs:
            return made
        env = dict(zip(self._inputs, args))
        forward.results.fill(env, made)
        return [env[node] for node in self._outputs]

    def _find(self, args: list[object], floats: list[float], now: GlobalState) -> Recording:
        try:
            if internals.transforms_active():
                raise Uncapturable("it is inside a torch.func transform")
            signature = signature_of(args)
        except Uncapturable as error:
            return _cut(self._lines, error, self._cuts)
        pool = _pool_of(signature) or current_pool()
        # Among the pool's plans, so that they are dropped with those when a worker is lost.
        cases: Cases[Recording] | None = pool.plans.find(self)
        if cases is None:
            pool.require_open()
            cases = pool.plans.add(self, Cases(len(self._lines), self._copies, self._symbolic))
        key = (signature, now, None)
        kept = cases.find(key) or cases.find(key := (signature, now, repr(floats)))  # type: ignore[assignment]
        # A checkpoint runs its function twice, and both runs must save the same tensors.
        checkpointed = not kept and internals.saved_tensors_are_hooked()
        if kept and (kept.fused or not cases.deserves_fusing(kept) or internals.saved_tensors_are_hooked()):
            return kept.recording
        if not (kept or checkpointed or cases.deserves_recording(key)):
            return self._unrecorded
        fused = bool(kept) or not self._symbolic
        case = Case(self._lines, self._inputs, self._outputs, signature, now, pool, int(fused))
        recording, general = self._record(case, floats)
        return cases.add((signature, now, None) if general else key, recording, fused).recording

    def _record(self, case: Case, floats: list[float]) -> tuple[Recording, bool]:
        """Also says whether the recording holds for any floats."""
        general = for_any_floats(lambda near: record(case, near, near)[0], floats) if floats else None
        try:
            compiled = Compiled(case, general or record(case, floats, ())[0], None if general else floats)
            _require_backward(compiled, floats)
        except Uncapturable as error:
            return _cut(self._lines, error, self._cuts), not floats
        return compiled, bool(general) or not floats

    @functools.cached_property
    def _unrecorded(self) -> list[Part]:
        run = _Uncaptured(self._lines, "its sizes, layouts or numbers are new", whole=True)

        def part(env: Env) -> None:
            # A graph has none of the hooks that tell a model's sharded parameters of its call.
            with sharded_parameters.passing([x._node.storage for x in env.values() if isinstance(x, Tensor)]):
                run(env)

        return [part]


def _require_backward(compiled: Compiled, floats: list[float]) -> None:
    """A graph that writes to its inputs cannot be run again op by op, should its backward pass need that."""
    forward = compiled.forward
    if forward.written and any(forward.tracked):
        tangents = [forward.specs[slot] for slot, tracked in zip(forward.made, forward.tracked) if tracked]
        record(compiled.case, floats, (), tangents)

"""Cuts a graph into what the controller computes, what workers run as a whole, and what runs op by op."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from onemesh.compiler import sizes
from onemesh.compiler.backward import with_autograd
from onemesh.compiler.cases import Cases
from onemesh.compiler.chains import Chain
from onemesh.compiler.constants import OnController
from onemesh.compiler.lines import Env, Line, OneByOne, inputs_of, outputs_of
from onemesh.compiler.recording import Case, record
from onemesh.compiler.results import tensors_in
from onemesh.compiler.runs import Compiled, for_any_floats
from onemesh.compiler.stand_ins import InputSpec, MeshInput, Source, StandIns, global_state, signature_of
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
            on_mesh = lines_on_mesh(lines, dict(zip(self._inputs, args)))
        except Uncapturable as error:
            return _cut(lines, error, self._cuts)
        # Plain tensors come first: they may have changed, and the workers need them.
        here = [line for line in lines if line not in on_mesh]
        there = [line for line in lines if line in on_mesh]
        return [*[OnController(here, there)] * bool(here), *[_Capture(there, self._cuts)] * bool(there)]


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


def _where(lines: Sequence[Line]) -> str:
    return next(("{}:{}".format(*line.site) for line in lines if line.site), "a library's line")


class _Uncaptured:
    def __init__(self, lines: Sequence[Line], reason: str, whole: bool = False) -> None:
        self._run, self._inputs = OneByOne(lines), inputs_of(lines)
        self._reason = f"{'a graph' if whole else lines[0].name} at {_where(lines)}: {reason}"

    def __call__(self, env: Env) -> None:
        if tensors_in([env[node] for node in self._inputs]):
            note_uncaptured(self._reason)
        self._run(env)


def lines_on_mesh(lines: Sequence[Line], inputs: Env) -> set[Line]:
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


class _Capture:
    """Lines that all use our tensors, with the recordings of the cases that they meet."""

    def __init__(self, lines: Sequence[Line], cuts: int) -> None:
        self._lines, self._cuts = lines, cuts
        self._inputs, self._outputs = inputs_of(lines), outputs_of(lines)
        self._symbolic = sizes.is_symbolic(lines)
        self._runs = sizes.runs_of(lines) if self._symbolic else [lines]
        self._needs_floats = (
            False  # whether its last recording held only for the floats that it was made with
        )

    def __call__(self, env: Env) -> None:
        args = [env[node] for node in self._inputs]
        found = self._find(args, floats := [arg for arg in args if type(arg) is float])
        if not isinstance(found, Compiled):
            for part in found:
                part(env)
        elif found.forward.written and writes.prepare([args[place]._node for place in found.forward.written]):
            self(env)  # A view has got another layout, so that a write can go back through it.
        else:
            run = found.run_forward(args, floats)
            found.forward.results.fill(env, with_autograd(found, run, args, floats))

    def _find(self, args: list[object], floats: list[float]) -> Recording:
        try:
            if internals.transforms_active():
                raise Uncapturable("it is inside a torch.func transform")
            signature, now = signature_of(args), global_state()
        except Uncapturable as error:
            return _cut(self._lines, error, self._cuts)
        pool = _pool_of(signature) or current_pool()
        # Among the pool's plans, so that they are dropped with those when a worker is lost.
        known: tuple[Cases[Recording], Chain | None] | None = pool.plans.find(self)
        if known is None:
            pool.require_open()
            chain = Chain(self._runs, self._inputs, self._outputs) if len(self._runs) > 1 else None
            chain = chain if chain and chain.repeats else None
            known = pool.plans.add(self, (Cases(len(self._lines), self._symbolic), chain))
        cases, chain = known
        key = general_key = (signature, now, "")
        kept = cases.find(key)
        if floats and not kept:
            kept = cases.find(key := (signature, now, repr(floats)))
        if kept and kept.fused:
            return kept.recording
        seen = cases.count(key if self._needs_floats else general_key)
        # A checkpoint runs its function twice, and both runs must save the same tensors.
        checkpointed = internals.saved_tensors_are_hooked()
        fused = not self._symbolic or (cases.deserves_fusing(seen) and not checkpointed)
        if kept and not fused:
            return kept.recording
        reason = "its sizes, layouts or numbers are new"
        if chain and not fused:
            try:
                return [functools.partial(chain.run, chain.find(signature, now, pool), pool)]
            except Uncapturable as error:
                reason += f", and a part of it cannot be recorded alone ({error})"
        if not (checkpointed or cases.deserves_recording(seen)):
            return [functools.partial(self._run_unrecorded, reason)]
        case = Case(self._lines, self._inputs, self._outputs, signature, now, pool, int(fused))
        recording, general = self._record(case, floats)
        self._needs_floats = not general
        return cases.add(general_key if general else key, recording, fused)

    def _record(self, case: Case, floats: list[float]) -> tuple[Recording, bool]:
        """Also says whether the recording holds for any floats."""
        general = for_any_floats(lambda near: record(case, near, near)[0], floats) if floats else None
        try:
            compiled = Compiled(case, general or record(case, floats, ())[0], None if general else floats)
            _require_backward(compiled, floats)
        except Uncapturable as error:
            return _cut(self._lines, error, self._cuts), not floats
        return compiled, bool(general) or not floats

    def _run_unrecorded(self, reason: str, env: Env) -> None:
        note_uncaptured(f"a graph at {_where(self._lines)}: {reason}")
        # A graph has none of the hooks that tell a model's sharded parameters of its call.
        with sharded_parameters.passing([x._node.storage for x in env.values() if isinstance(x, Tensor)]):
            self._one_by_one(env)

    @functools.cached_property
    def _one_by_one(self) -> OneByOne:
        return OneByOne(self._lines)


def _require_backward(compiled: Compiled, floats: list[float]) -> None:
    """A graph that writes to its inputs cannot be run again op by op, should its backward pass need that."""
    forward = compiled.forward
    if forward.written and any(forward.tracked):
        tangents = [forward.specs[slot] for slot, tracked in zip(forward.made, forward.tracked) if tracked]
        record(compiled.case, floats, (), tangents)

"""Records a graph's forward and backward passes, by running its lines on stand-ins and keeping the commands."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.fx import Node

from onemesh.compiler.lines import Env, Line
from onemesh.compiler.results import Results, fills_storage, results_of, tensors_in
from onemesh.compiler.stand_ins import (
    GlobalState,
    InputSpec,
    MeshInput,
    OtherInput,
    PlainInput,
    Source,
    StandIns,
)
from onemesh.compiler.tape import Entry, Tape, Uncapturable, isolated
from onemesh.nested import leaves
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.commands import Run, Site
from onemesh.tensors.fallback import Fallback
from onemesh.tensors.storage import Excerpt, Storage
from onemesh.tensors.tensor import Tensor, layout_of, redistributed, wrap
from onemesh.tensors.values import Spec, Value
from onemesh.torch_compat import internals

_VIEWS = ("T", "mT", "H", "mH", "real", "imag", "data")


@dataclass
class Case:
    """Lines, and all that their recording depends on but for the values of floats."""

    lines: Sequence[Line]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    signature: Sequence[InputSpec]
    global_state: GlobalState
    pool: Pool
    fusing: int  # see `Graph.fusing`
    passed: Sequence[Node] = ()  # results that are wanted as pieces alone, for the next link of a chain


@dataclass
class Pass:
    """The commands of a forward or backward pass. They name values by slot: see `Tape`."""

    entries: list[Entry]
    masks: list[int]  # by slot
    keys: int  # how many Philox keys it draws
    fallbacks: list[tuple[Fallback, Site | None]]
    specs: dict[int, Spec]  # of the slots that become tensors


@dataclass
class Forward(Pass):
    sources: dict[int, Source]
    results: Results
    made: list[int]  # the slot of each of `results.made`
    tracked: list[bool]  # whether each of those has a gradient
    reduced: dict[int, int]  # by input: the slot that holds it reduced
    written: list[int]  # inputs
    bumped: list[int]  # those of them whose version goes up
    sharded: set[int]  # the slots of sharded parameters' stored pieces
    passed: list[tuple[int, bool]]  # for each of `Case.passed`: its slot, and whether it is a view
    saved: set[int] = field(default_factory=set)
    saved_results: list[int] = field(default_factory=list)  # places in `made` whose memory is saved


@dataclass
class Backward(Pass):
    tangents: list[int]  # slots
    gradients: list[tuple[int, int]]  # an input, and the slot of a gradient for it
    spent: set[int]  # saved slots that autograd let go of
    read_inputs: list[int]
    reads_results: bool


def record(
    case: Case,
    floats: Sequence[float],
    varying: Sequence[float],
    tangents: Sequence[Spec | None] | None = None,
    reducing: bool = True,
) -> tuple[Forward, Backward | None]:
    """Commands get placeholders for `varying` floats. `tangents` has one entry for each tracked result.

    Without `reducing`, the gradients of parameters that stay gathered are left as pending sums.
    """

    def job() -> tuple[Forward, Backward | None]:
        with Tape(case.pool, varying) as tape:
            recorder = _Recorder(case, tape)
            with _collected(), case.global_state.modes():
                forward = recorder.forward(floats)
            # Only now has all that autograd does not hold been let go of.
            if any(forward.tracked):
                forward.saved = tape.alive()
            roots = {tape.roots[slot] for slot in forward.saved}
            forward.saved_results = [i for i, slot in enumerate(forward.made) if tape.roots[slot] in roots]
            return forward, None if tangents is None else recorder.backward(forward, tangents, reducing)

    return isolated(job)


@contextlib.contextmanager
def _collected() -> Iterator[None]:
    """Free the block's reference cycles at its end. They all stay young meanwhile, so that is quick."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.collect(0)
    finally:
        if enabled:
            gc.enable()


class _Recorder:
    def __init__(self, case: Case, tape: Tape) -> None:
        self._case, self._tape = case, tape
        self._places = {node: place for place, node in enumerate(case.inputs)}
        self._stand_ins = StandIns(tape, case.signature)
        self._written: set[int] = set()
        self._computing: set[Line] = set()
        self._reshaped: dict[Storage, Line] = {}
        self._ends: list[GradientEdge] = []
        self._starts: dict[Source, GradientEdge] = {}

    def forward(self, floats: Sequence[float]) -> Forward:
        case, tape, stand_ins, numbers = self._case, self._tape, self._stand_ins, iter(floats)
        env: Env = {}
        for place, (node, given) in enumerate(zip(case.inputs, case.signature)):
            if isinstance(given, OtherInput):
                env[node] = given.value
            else:
                env[node] = next(numbers) if given is float else stand_ins.tensors.get(Source(place))
        ours = {source.place: tensor for source, tensor in stand_ins.tensors.items()}
        versions = {place: internals.version(tensor) for place, tensor in ours.items()}
        for line in case.lines:
            with tape.line(line):
                self._run(line, env, ours)
        with tape.line(None):
            results = results_of(case.lines, env, case.outputs, self._computing, self._reshaped)
            specs: dict[int, Spec] = {}
            made = [self._output(env[node], specs) for node in results.made]
            passed = [self._passed(env[node], specs) for node in case.passed]
            reduced = {
                place: self._output(tensor, specs)
                for place, tensor in ours.items()
                if tape.slot(tensor._node.current()) not in stand_ins.sources
            }
            tracked = [env[node].grad_fn is not None for node in results.made]
            self._ends = [get_gradient_edge(env[node]) for node in compress(results.made, tracked)]
            self._starts = {
                source: stand_ins.edges.get(source) or get_gradient_edge(tensor)
                for source, tensor in stand_ins.tensors.items()
                if tensor.requires_grad
            }
            for order in stand_ins.orders.values():
                order.end_pass()
        stand_ins.tensors.clear()
        env.clear()
        self._reshaped.clear()
        return Forward(
            *(tape.entries[:], tape.masks[:], len(tape.keys), tape.fallbacks[:], specs),
            sources=stand_ins.sources,
            results=results,
            made=made,
            tracked=tracked,
            reduced=reduced,
            written=sorted(self._written),
            bumped=[place for place, tensor in ours.items() if internals.version(tensor) != versions[place]],
            sharded=stand_ins.sharded,
            passed=passed,
        )

    def _run(self, line: Line, env: Env, ours: dict[int, Tensor]) -> None:
        case, tape, nodes = self._case, self._tape, line.node.all_input_nodes
        operands = tensors_in([env[node] for node in nodes])
        local = {node: env[node] for node in nodes}
        for node in nodes:
            if node in self._places and isinstance(plain := case.signature[self._places[node]], PlainInput):
                mesh = layout_of((operands or list(ours.values()))[0]).mesh
                local[node] = self._stand_ins.uploaded(self._places[node], plain, mesh, case.pool)
        if any(isinstance(leaf, torch.Generator) for leaf in leaves(line.node.args, dict(line.node.kwargs))):
            raise Uncapturable("it has a generator of its own")
        reads_attribute = line.node.target is getattr and line.node.args[1] not in _VIEWS
        if reads_attribute and isinstance(local[nodes[0]], Tensor):
            raise Uncapturable(f"it reads .{line.node.args[1]}, which only the real tensor has")
        reads_storage = "as_strided" in line.name or line.name == "storage_offset"
        if reads_storage and any(type(tensor._node.storage) is Excerpt for tensor in operands):
            raise Uncapturable("it reaches into the storage of a view")
        start = len(tape.entries)
        before = [(tensor, tensor._node, tensor.requires_grad) for tensor in operands]
        result = env[line.node] = line.run(local)
        for tensor, held, tracked in before:
            if tensor._node is not held or tensor.requires_grad != tracked:
                if any(tensor is given for given in ours.values()):
                    raise Uncapturable("it changes the shape of an argument, or makes it need a gradient")
                if tensor._node is not held:
                    self._reshaped[held.storage] = self._reshaped[tensor._node.storage] = line
        for leaf in leaves(result):
            if isinstance(leaf, torch.Tensor) and not isinstance(leaf, Tensor):
                raise Uncapturable("it gives a plain tensor")
            fresh = isinstance(leaf, Tensor) and leaf.requires_grad and leaf.is_leaf
            if fresh and not internals.is_view(leaf) and not any(leaf is given for given in ours.values()):
                raise Uncapturable("it makes a new leaf of autograd")
        for entry in tape.entries[start:]:
            if entry.kind is Run and not entry.is_view:
                self._computing.add(line)
            for slot in entry.writes:
                if source := self._stand_ins.sources.get(tape.roots[slot]):
                    self._wrote(source, ours)

    def _wrote(self, source: Source, ours: dict[int, Tensor]) -> None:
        if source.upload:
            raise Uncapturable("it writes to a plain tensor")
        tensor = ours[source.place]
        firsts = [given.first if isinstance(given, MeshInput) else None for given in self._case.signature]
        if firsts.count(firsts[source.place]) > 1:
            raise Uncapturable("it writes to an argument that shares memory with another")
        untouched = tensor.grad_fn is None or tensor.grad_fn.name() == "_InnerBackward"
        if not untouched:
            raise Uncapturable("it writes to an argument, and the write has a gradient")
        self._written.add(source.place)

    def _output(self, tensor: Tensor, specs: dict[int, Spec]) -> int:
        value = tensor._node.current()
        slot = self._tape.slot(value) if isinstance(tensor._node, Storage) else self._tape.densified(value)
        specs[slot] = value.spec.unmarked()  # Autocast's copy of a parameter leaves as an ordinary tensor.
        return slot

    def _passed(self, tensor: object, specs: dict[int, Spec]) -> tuple[int, bool]:
        if not isinstance(tensor, Tensor):
            raise Uncapturable(f"it hands on a {type(tensor).__name__}")
        value = tensor._node.current()
        specs[slot := self._tape.slot(value)] = value.spec.unmarked()
        return slot, not isinstance(tensor._node, Storage)

    def backward(self, forward: Forward, tangents: Sequence[Spec | None], reducing: bool) -> Backward:
        tape, specs, first_new = self._tape, dict[int, Spec](), len(self._tape.masks)
        values = [Value(spec) for spec in tangents if spec is not None]
        slots = [tape.add_input(value) for value in values]
        ends = [end for end, spec in zip(self._ends, tangents) if spec is not None]
        gradients, taken = [], set(slots)
        with tape.line(None), torch.no_grad():
            given = [wrap(Excerpt(value)) for value in values]
            found: Any = torch.autograd.grad(ends, list(self._starts.values()), given, allow_unused=True)
            for source, gradient in zip(self._starts, found):
                if gradient is not None:
                    gradient = self._placed(gradient, source, reducing)
                    root = tape.roots[tape.slot(gradient._node.current())]
                    if root < first_new or root in taken or not fills_storage(gradient):
                        gradient = gradient.clone()
                    gradients.append((source.place, self._output(gradient, specs)))
                    taken.add(tape.roots[gradients[-1][1]])
        entries = tape.entries[len(forward.entries) :]
        if any(tape.roots[slot] < first_new + len(slots) for entry in entries for slot in entry.writes):
            raise Uncapturable("its backward pass writes to a tensor that it is given")
        read = {tape.roots[slot] for entry in entries for slot in entry.inputs}
        keys, fallbacks = len(tape.keys) - forward.keys, tape.fallbacks[len(forward.fallbacks) :]
        return Backward(
            *(entries, tape.masks[:], keys, fallbacks, specs),
            tangents=slots,
            gradients=gradients,
            spent=forward.saved - tape.alive(),
            read_inputs=sorted({source.place for slot, source in forward.sources.items() if slot in read}),
            reads_results=any(tape.roots[forward.made[place]] in read for place in forward.saved_results),
        )

    def _placed(self, gradient: torch.Tensor, source: Source, reducing: bool) -> Tensor:
        """A sharded parameter's gradient is reduced in the graph, to overlap with the rest of backward."""
        if not isinstance(gradient, Tensor):
            raise Uncapturable("its backward pass gives a plain tensor")
        given = self._case.signature[source.place]
        if not isinstance(given, MeshInput) or not given.sharded or (given.sharded[1] and not reducing):
            return gradient
        layout = given.spec.layout
        return gradient if layout_of(gradient).holds(layout) else redistributed(gradient, layout)

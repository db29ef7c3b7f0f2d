"""Runs a graph without gradients at sizes that it has not met, as a chain of short recordings.

Like runs of lines share their recordings, and only those whose own inputs have new shapes need a new one. So a new
length costs one layer's attention in decoding, and one layer for a prompt. What one link hands to the next is never a
tensor on the controller.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from onemesh.compiler import sizes
from onemesh.compiler.cases import room_for
from onemesh.compiler.lines import Env, Line, inputs_of, outputs_of
from onemesh.compiler.recording import Case, record
from onemesh.compiler.runs import Compiled
from onemesh.compiler.stand_ins import UNTRACKED, GlobalState, InputSpec, MeshInput, Source
from onemesh.compiler.tape import Uncapturable
from onemesh.nested import leaves
from onemesh.runtime.controller.pool import Pool
from onemesh.tensors.settings import share_settings
from onemesh.tensors.storage import Storage, lock
from onemesh.tensors.tensor import wrap
from onemesh.tensors.transfers import upload
from onemesh.tensors.values import Handle, Value


class _Recording(NamedTuple):
    compiled: Compiled
    # What it gives later links, by place among its inputs and then its passed nodes: a slot, and its description.
    gives: list[tuple[int, int, MeshInput]]
    same: list[tuple[int, int]]  # passed nodes that are inputs, by those places
    rereads: list[int]  # the inputs from which results are made again as views


class _Run:
    """Lines that stand for all that are like them. Their `outputs` leave the graph, and `passed` go to later links."""

    def __init__(self, lines: Sequence[Line], outputs: list[Node], passed: list[Node]) -> None:
        self.inputs, self.outputs, self._passed, self._lines = inputs_of(lines), outputs, passed, lines
        self.copies, self._symbolic = 0, sizes.is_symbolic(lines)
        self._kept: OrderedDict[object, _Recording | str] = OrderedDict()

    def find(self, given: Sequence[InputSpec], now: GlobalState, pool: Pool) -> _Recording:
        key = _alone(given), now
        found = self._kept.pop(key, None)
        if found is None:
            fusing = 0 if self._symbolic else self.copies
            try:
                found = self._record(
                    Case(self._lines, self.inputs, self.outputs, *key, pool, fusing, self._passed)
                )
            except Uncapturable as error:
                found = str(error)
        self._kept[key] = found
        if len(self._kept) > room_for(len(self._lines)):
            self._kept.popitem(last=False)
        if isinstance(found, str):
            raise Uncapturable(found)
        return found

    def _record(self, case: Case) -> _Recording:
        if float in case.signature:
            raise Uncapturable("it takes a float that changes")
        forward = record(case, (), ())[0]
        if forward.written or any(forward.tracked):
            raise Uncapturable("it writes to its inputs, or has a gradient")
        compiled, same = Compiled(case, forward, None), []
        gives = [(place, slot, False) for place, slot in forward.reduced.items()]
        for place, (slot, is_view) in enumerate(forward.passed, len(self.inputs)):
            if (source := forward.sources.get(slot)) is None:
                gives.append((place, slot, is_view))
            elif source == Source(source.place):
                same.append((place, source.place))
            else:
                raise Uncapturable("it hands on a gathered parameter")
        derived = forward.results.derived.values()
        read = {node for x in derived for node in (x.node.all_input_nodes if isinstance(x, Line) else [x])}
        return _Recording(
            compiled,
            gives=[
                (place, slot, MeshInput(forward.specs[slot], UNTRACKED, view, 0, None))
                for place, slot, view in gives
            ],
            same=same,
            rereads=[place for place, node in enumerate(self.inputs) if node in read],
        )


def _alone(given: Sequence[InputSpec]) -> tuple[InputSpec, ...]:
    """The signature of some of a graph's inputs. Which of them share memory matters only to a write."""
    signature, units, orders = list(given), dict[int, int](), dict[int, int]()
    for place, item in enumerate(given):
        if type(item) is MeshInput:
            spec, tracked, is_view, _, sharded = item
            if sharded:
                sharded = (
                    *sharded[:2],
                    units.setdefault(sharded[2], place),
                    orders.setdefault(sharded[3], place),
                )
            signature[place] = tuple.__new__(MeshInput, (spec, tracked, is_view, place, sharded))
    return tuple(signature)


def _with_bases(results: Sequence[Node]) -> set[Node]:
    """With the nodes that they are views of, as far as Dynamo's examples tell."""

    def memory(node: Node) -> list[torch.UntypedStorage]:
        examples = leaves(node.meta.get("example_value"))
        return [x.untyped_storage() for x in examples if torch.is_tensor(x) and x.layout == torch.strided]

    found, pending = set(results), list(results)
    while pending:
        node = pending.pop()
        for other in node.all_input_nodes:
            if other not in found and any(a is b for a in memory(node) for b in memory(other)):
                found.add(other)
                pending.append(other)
    return found


def _pieces(compiled: Compiled, source: Source, tensor: torch.Tensor) -> Handle:
    """A recording would keep an upload for its next run, and there are too many of them for that."""
    spec = source.upload
    return upload(tensor.detach(), spec, spec.layout) if spec else compiled.pieces(source, tensor)


class _Link:
    """One place in the chain. `registers` are the numbers of its inputs, and then of its passed nodes."""

    def __init__(self, run: _Run, inputs: list[Node], outputs: list[Node], registers: list[int]) -> None:
        self.run, self.inputs, self.outputs, self.registers = run, inputs, outputs, registers
        read = registers[: len(inputs)]
        self.read: Callable[[list[Any]], Any] = operator.itemgetter(*read, -1)  # The last has the modes.
        self.dead: list[int] = []  # the registers that it is the last to use
        self.last: tuple[object, _Recording] | None = None  # what it read the last time, and found for that


class Chain:
    def __init__(
        self, runs: Sequence[Sequence[Line]], inputs: Sequence[Node], outputs: Sequence[Node]
    ) -> None:
        wanted, used = _with_bases(outputs), {node for run in runs for node in inputs_of(run)}
        numbers = {node: number for number, node in enumerate(inputs)}
        self._inputs, self._links = inputs, list[_Link]()
        self._tensors = wanted.union(inputs)  # the nodes that the controller has
        shared: dict[Hashable, _Run] = {}
        for lines in runs:
            own, results = inputs_of(lines), outputs_of(lines)
            leaving, passed = [x for x in results if x in wanted], [x for x in results if x in used]
            key = sizes.outline(lines, leaving, passed)
            shared[key] = shared.get(key) or _Run(lines, leaving, passed)
            shared[key].copies += 1
            registers = [numbers.setdefault(node, len(numbers)) for node in (*own, *passed)]
            self._links.append(_Link(shared[key], own, leaving, registers))
        self.repeats = len(shared) < len(runs)  # If not, to record it costs more than to run it op by op.
        self._spare = [None] * (len(numbers) - len(inputs))
        last = {register: link for link in self._links for register in link.registers}
        for register, link in last.items():
            if register >= len(inputs):
                link.dead.append(register)

    def find(self, signature: Sequence[InputSpec], now: GlobalState, pool: Pool) -> list[_Recording]:
        """A recording for each link. Nothing has run when it raises `Uncapturable`."""
        given: list[Any] = [*signature, *self._spare, now]
        found, arguments = [], len(signature)
        for link in self._links:
            key, last, registers = link.read(given), link.last, link.registers
            if last is None or last[0] != key:
                last = link.last = key, self._checked(link, link.run.find(key[:-1], now, pool), arguments)
            found.append(recording := last[1])
            for place, _, description in recording.gives:
                given[registers[place]] = description
            for place, source in recording.same:
                given[registers[place]] = given[registers[source]]
        return found

    def _checked(self, link: _Link, recording: _Recording, arguments: int) -> _Recording:
        if any(link.registers[place] < arguments for place in recording.compiled.forward.reduced):
            raise Uncapturable("an argument has a pending reduction")
        if not self._tensors.issuperset([link.inputs[place] for place in recording.rereads]):
            raise Uncapturable("a result is a view of what an earlier part hands on")
        return recording

    def run(self, recordings: Sequence[_Recording], pool: Pool, env: Env) -> None:
        for recording in recordings:
            recording.compiled.sent.report()
        share_settings(pool)
        # An argument stays as it is until a link needs its pieces.
        values: list[Any] = [*map(env.__getitem__, self._inputs), *self._spare]
        fetched: dict[object, Handle] = {}
        for link, (compiled, gives, same, _) in zip(self._links, recordings):
            registers, held = link.registers, {}
            with lock:
                for slot, place in compiled.own:
                    value = values[registers[place]]
                    held[slot] = value if type(value) is Value else value._node.value or value._node.current()
            for slot, source in compiled.others:
                key = registers[source.place], source.upload
                held[slot] = fetched[key] = fetched.get(key) or _pieces(compiled, source, values[key[0]])
            compiled.sent.send(held, [])
            for place, slot, _ in gives:
                values[registers[place]] = held[slot]
            for place, origin in same:
                values[registers[place]] = values[registers[origin]]
            for register in link.dead:
                values[register] = None
            if link.outputs:
                self._fill(env, link, compiled, [wrap(Storage(held[slot])) for slot in compiled.forward.made])
        pool.stream.hurry()

    @staticmethod
    def _fill(env: Env, link: _Link, compiled: Compiled, made: list[Any]) -> None:
        run, results = link.run, compiled.forward.results
        if results.made != run.outputs:
            local = {name: env[node] for name, node in zip(run.inputs, link.inputs) if node in env}
            results.fill(local, made)
            made = [local[node] for node in run.outputs]
        env.update(zip(link.outputs, made))

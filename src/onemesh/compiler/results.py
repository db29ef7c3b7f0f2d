"""Decides which of a graph's results the workers make, and which are views, made again after each run.

So a result that shares memory with an input or another result does so for autograd and for later writes too.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import Node

from onemesh.compiler.lines import Env, Line
from onemesh.compiler.tape import Uncapturable
from onemesh.layout.strides import fresh_strides
from onemesh.nested import leaves
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor


@dataclass
class Results:
    made: list[Node] = field(default_factory=list)
    constants: Env = field(default_factory=dict)
    # In order: a line to run again, or another node whose very tensor this one's is.
    derived: dict[Node, Line | Node] = field(default_factory=dict)

    def fill(self, env: Env, tensors: Sequence[Tensor]) -> None:
        env.update(zip(self.made, tensors))
        env.update(self.constants)
        for node, source in self.derived.items():
            env[node] = source.run(env) if isinstance(source, Line) else env[source]


def tensors_in(*things: object) -> list[Tensor]:
    return [leaf for leaf in leaves(*things) if isinstance(leaf, Tensor)]


def fills_storage(tensor: Tensor) -> bool:
    """Whether a tensor could own its memory: it is its storage, reshaped or permuted at most."""
    node = tensor._node
    spec, whole = node.current().spec, node.storage.value.spec
    dense = fresh_strides(spec.shape, spec.strides) == spec.strides
    return dense and spec.nbytes == whole.nbytes and not node.offset and not spec.bits


def results_of(
    lines: Sequence[Line],
    env: Env,
    wanted: Sequence[Node],
    computing: Collection[Line],
    reshaped: Mapping[Storage, Line],
) -> Results:
    """`env` has the inputs and every line's result. `reshaped` has the lines that changed a shape in place."""
    by_node, results = {line.node: line for line in lines}, Results()
    first: dict[int, Node] = {}
    for node, value in env.items():
        first.setdefault(id(value), node)
    given = {t._node.storage for node, value in env.items() if node not in by_node for t in tensors_in(value)}
    sharers: dict[Storage, set[int]] = defaultdict(set)
    for tensor in tensors_in([env[node] for node in wanted]):
        sharers[tensor._node.storage].add(id(tensor))
    owners: dict[Storage, Node] = {}

    def arguments(line: Line) -> set[Storage]:
        line = by_node.get(line.node.args[0], line) if line.is_getitem else line  # type: ignore[arg-type]
        return {t._node.storage for t in tensors_in([env[node] for node in line.node.all_input_nodes])}

    def need(node: Node) -> None:
        line, value = by_node.get(node), env[node]
        if line is None or node in results.derived or node in results.made:
            return
        if not (tensors := tensors_in(value)):
            results.constants[node] = value
            return
        if first[id(value)] is not node:
            need(first[id(value)])
            results.derived[node] = first[id(value)]
            return
        storage = tensors[0]._node.storage
        own = isinstance(value, Tensor) and storage not in given and fills_storage(value)
        if own and sharers[storage] == {id(value)} and owners.setdefault(storage, node) is node:
            results.made.append(node)
        elif storage in reshaped:
            raise Uncapturable("it changes the shape of a tensor that has views", reshaped[storage])
        elif arguments(line) == {storage} and line not in computing:
            for argument in line.node.all_input_nodes:
                need(argument)
            results.derived[node] = line
        elif own and storage not in arguments(line) and owners.setdefault(storage, node) is node:
            results.made.append(node)
        else:
            raise Uncapturable("its result shares memory with another tensor", line)

    for node in wanted:
        need(node)
    return results

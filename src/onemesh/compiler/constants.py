"""Runs the controller's lines of a graph. Those that give the same at every call, as masks do, run only once."""

import operator
from collections.abc import Collection, Sequence

import torch
from torch.fx import Node

from onemesh.compiler.lines import Env, Line, OneByOne, outputs_of
from onemesh.nested import leaves
from onemesh.torch_compat import internals


class OnController:
    """The lines `here` use plain tensors, and come before the lines `there`, which workers run."""

    def __init__(self, here: Sequence[Line], there: Sequence[Line]) -> None:
        constant = _constant(here, {line.node for line in there})
        self._all, self._varying = (
            OneByOne(here),
            OneByOne([line for line in here if line.node not in constant]),
        )
        self._lines = [line for line in here if line.node in constant]
        self._values: Env | None = None
        self._versions: list[tuple[torch.Tensor, int]] = []

    def __call__(self, env: Env) -> None:
        if self._lines and (
            self._values is None or any(internals.version(x) != v for x, v in self._versions)
        ):
            self._compute()
        if self._values is None:
            self._all(env)
        else:
            env.update(self._values)
            self._varying(env)

    def _compute(self) -> None:
        """An op that runs by itself may write to one of the results, so their versions are kept."""
        state, env = torch.get_rng_state(), dict[Node, object]()
        with torch.inference_mode(False), torch.no_grad():
            OneByOne(self._lines)(env)
        values = {node: env[node] for node in outputs_of(self._lines)}
        tensors = [x for x in leaves(list(values.values())) if isinstance(x, torch.Tensor)]
        plain = all(type(x) is torch.Tensor and x.is_cpu and not x.requires_grad for x in tensors)
        if plain and torch.equal(state, torch.get_rng_state()):
            self._values, self._versions = values, [(x, internals.version(x)) for x in tensors]
        else:
            torch.set_rng_state(state)
            self._lines, self._values = [], None


def _constant(lines: Sequence[Line], readers: Collection[Node]) -> set[Node]:
    """Those that depend on no input, and share nothing with a tensor that any but `readers` get."""
    found: set[Node] = set()
    for line in lines:
        if found.issuperset(line.node.all_input_nodes) and _is_torchs(line.node):
            found.add(line.node)
    exposed = [
        node for node in found if any(user not in found and user not in readers for user in node.users)
    ]
    while exposed:
        if (node := exposed.pop()) in found:
            found.remove(node)
            exposed += [*node.users, *node.all_input_nodes]
    return found


def _is_torchs(node: Node) -> bool:
    """Whether it is torch's or Python's own function, and keeps off the GPUs, whose generators are not watched."""
    value = node.meta.get("example_value")
    if any(isinstance(x, torch.Tensor) and (not x.is_cpu or x.requires_grad) for x in leaves(value)):
        return False
    name = getattr(node.target, "__name__", "")
    return node.op == "call_method" or any(
        getattr(home, name, None) is node.target for home in (torch, operator)
    )

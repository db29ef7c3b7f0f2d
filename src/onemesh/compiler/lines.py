"""Dynamo's graph as a list of lines: calls that each carry their own grad, autocast and attention modes."""

import contextlib
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.nn.attention import SDPBackend, sdpa_kernel

from onemesh.runtime.protocol.commands import Site
from onemesh.runtime.protocol.sites import LIBRARIES
from onemesh.torch_compat import capture
from onemesh.torch_compat.settings import attention_backends

Env = dict[Node, Any]
Autocast = tuple[str, torch.dtype | None, bool]  # the arguments of `torch.autocast`

_FRAME = re.compile(r'File "(.+)", line (\d+)')


@dataclass(eq=False)
class Line:
    node: Node
    site: Site | None
    grad: bool | None = None  # None for the caller's mode
    autocasts: tuple[Autocast, ...] = ()  # those that the graph has entered, outermost first
    attention: tuple[int, ...] | None = None  # the kernels that the graph has allowed
    opaque: bool = False  # it changes the thread's state in a way that we do not follow

    @property
    def name(self) -> str:
        return str(getattr(self.node.target, "__name__", self.node.target))

    @property
    def is_getitem(self) -> bool:
        """Whether it takes one result out of an op's several."""
        return self.node.target is operator.getitem and isinstance(
            self.node.args[0].meta.get("example_value"),  # type: ignore[union-attr]
            list | tuple,
        )

    def run(self, env: Env) -> object:
        args, kwargs = map_arg((self.node.args, self.node.kwargs), env.__getitem__)
        if not self.autocasts and self.attention is None and self.grad in (None, torch.is_grad_enabled()):
            return self._call(args, kwargs)
        with modes(self.grad, self.autocasts, self.attention):
            return self._call(args, kwargs)

    def _call(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        node: Any = self.node
        if node.op == "call_method":
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        if node.op == "call_module":
            return node.graph.owning_module.get_submodule(node.target)(*args, **kwargs)
        return node.target(*args, **kwargs)


@contextlib.contextmanager
def modes(
    grad: bool | None, autocasts: Sequence[Autocast], attention: tuple[int, ...] | None
) -> Iterator[None]:
    with contextlib.ExitStack() as entered:
        if grad is not None:
            entered.enter_context(torch.set_grad_enabled(grad))
        for arguments in autocasts:
            entered.enter_context(torch.autocast(*arguments))
        if attention is not None and attention != attention_backends():
            backends = [SDPBackend(backend) for backend in attention]
            entered.enter_context(sdpa_kernel(backends, set_priority=True))
        yield


def lines_of(graph: GraphModule) -> tuple[list[Line], bool | None]:
    """The lines, and the grad mode that the graph leaves behind, if it sets one."""
    lines, now, outer = [], dict[str, Any](), []
    before = set(attention_backends())
    for node in graph.graph.nodes:
        if not node.op.startswith("call_"):
            continue
        kind, change = capture.mode_change(node) or ("", {})
        if kind == "grad":
            now["grad"] = change
        elif kind == "attention":
            # Dynamo writes the end of a block as a change back to what was allowed when it traced.
            now["attention"] = None if set(change) == before and now.get("attention") else change
        elif kind == "inference":
            outer.append({"grad": now.get("grad")})
            now["grad"] = not change
        elif kind == "autocast":
            outer.append({"autocasts": now.get("autocasts", ())})
            now["autocasts"] = (*now.get("autocasts", ()), change)
        elif kind == "exit":
            now.update(outer.pop())
        elif kind != "none":
            lines.append(Line(node, _site(node), **now, opaque=kind == "other" or node.op == "call_module"))
    return lines, now.get("grad")


def _site(node: Node) -> Site | None:
    """The innermost line outside installed libraries."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    sites = ((file, int(line)) for file, line in reversed(frames) if not file.startswith(LIBRARIES))
    return next(sites, None)


def inputs_of(lines: Sequence[Line]) -> list[Node]:
    """In the order of their first use."""
    own = {line.node for line in lines}
    used = (node for line in lines for node in line.node.all_input_nodes)
    return list(dict.fromkeys(node for node in used if node not in own))


def outputs_of(lines: Sequence[Line]) -> list[Node]:
    own = {line.node for line in lines}
    return [line.node for line in lines if not own.issuperset(line.node.users)]


class OneByOne:
    """Runs lines as they are, and lets go of what only they use."""

    def __init__(self, lines: Sequence[Line]) -> None:
        inner = {line.node for line in lines}.difference(outputs_of(lines))
        last = {
            node: line for line in lines for node in (*line.node.all_input_nodes, line.node) if node in inner
        }
        self._lines: dict[Line, list[Node]] = {line: [] for line in lines}
        for node, line in last.items():
            self._lines[line].append(node)

    def __call__(self, env: Env) -> None:
        for line, dead in self._lines.items():
            env[line.node] = line.run(env)
            for node in dead:
                del env[node]

"""One watched step of a scan: its commands, which handles its tensors have, and how its gradients are computed."""

import contextlib
import sys
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from onemesh.compiler.scan import bodies
from onemesh.compiler.scan.watching import Watcher
from onemesh.compiler.surroundings import Surroundings
from onemesh.compiler.tape import Uncapturable
from onemesh.compiler.worker.loops import Body
from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh
from onemesh.nested import mapped
from onemesh.ops.shape.points import zeros_in
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.protocol.commands import memory_name
from onemesh.tensors.spmd import in_layout
from onemesh.tensors.storage import Storage, fully_reduced
from onemesh.tensors.tensor import Tensor, layout_of
from onemesh.tensors.values import Spec
from onemesh.torch_compat import internals

StepFunction = Callable[[Any, Any], tuple[Any, Any]]
_VIEWS = ("T", "mT", "H", "mH", "real", "imag")


def taken(step: StepFunction, carry: object, x: object) -> tuple[Any, Any]:
    result = step(carry, x)
    if not isinstance(result, tuple | list) or len(result) != 2:
        found = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
        raise TypeError(f"The step of a scan must return a pair, (carry, y), not {found}. y may be None.")
    return result[0], result[1]


def tensors_of(tree: object) -> list[Any]:
    return [leaf for leaf in internals.flattened(tree)[0] if isinstance(leaf, torch.Tensor)]


def with_tensors(tree: object, tensors: Sequence[object]) -> Any:
    remaining = iter(tensors)
    return internals.tree_mapped(
        lambda leaf: next(remaining) if isinstance(leaf, torch.Tensor) else leaf, tree
    )


def on_mesh(x: torch.Tensor, mesh: DeviceMesh) -> Tensor:
    return x if isinstance(x, Tensor) else in_layout(x, Layout.replicated(mesh, x.shape))


def _spec(x: Tensor) -> Spec:
    return x._node.current().spec


def _handles(tensors: Sequence[Tensor]) -> list[int]:
    return [x._node.current().handle for x in tensors]


def _skeleton(tree: object) -> str:
    return repr(internals.tree_mapped(lambda leaf: ... if isinstance(leaf, torch.Tensor) else leaf, tree))


class Captures(TorchFunctionMode):
    """Notes the tensors that a step takes from its surroundings. Ops get a view of one that needs a gradient.

    So the step's own autograd graph ends at those views, even where one such tensor was computed from another.
    """

    def __init__(self, mesh: DeviceMesh, watcher: Watcher | None, own: Sequence[object] = ()) -> None:
        super().__init__()
        self.read: dict[int, torch.Tensor] = {}
        self.views: dict[int, tuple[Tensor, Tensor]] = {}  # each with the tensor on the mesh that it is of
        self._mesh, self._first_node = mesh, internals.next_node_number()
        self._own = set(map(id, own))
        self._varying: Container[object] = watcher.varying if watcher else ()
        self._made: Container[object] = watcher.roots if watcher else ()

    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if getattr(func, "__name__", "") not in ("__get__", "__set__") or func.__self__.__name__ in _VIEWS:
            args, kwargs = mapped((tuple(args), dict(kwargs or {})), self.swapped)
        return func(*args, **(kwargs or {}))

    def swapped(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        stored = x._node.storage.value.handle if isinstance(x, Tensor) else None
        is_new = x.grad_fn is not None and internals.node_number(x.grad_fn) >= self._first_node
        if (
            is_new
            or id(x) in self._own
            or stored in self._varying
            or (stored in self._made and not x.requires_grad)
        ):
            return x
        self.read[id(x)] = x
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        if id(x) not in self.views:
            whole = on_mesh(x, self._mesh)
            self.views[id(x)] = whole.view_as(whole), whole  # type: ignore[assignment]
        return self.views[id(x)][0]


@contextlib.contextmanager
def _op_by_op() -> Iterator[None]:
    """A compiled function's own graph could not be repeated."""
    loaded = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if loaded else contextlib.nullcontext():
        yield


def _exclusive(tensors: Sequence[Tensor], watcher: Watcher, owned: Collection[int]) -> list[Tensor]:
    """Each with a buffer that the step has made or `owned`, and that none of the others shares."""
    results, used = [], set[int]()
    for x in tensors:
        root = watcher.root(fully_reduced(x._node).handle)
        if type(x._node) is not Storage or root in used or not (root in watcher.roots or root in owned):
            x = x.clone()  # type: ignore[assignment]
        used.add(root)
        results.append(x)
    return results


def _watcher(mesh: DeviceMesh, given: Sequence[int], stack: contextlib.ExitStack) -> Watcher:
    return stack.enter_context(contextlib.closing(Watcher(current_pool(), mesh, given)))


class Backward(NamedTuple):
    saving: Body  # the step again, whose results are the carry and then what the backward pass reads
    body: Body  # from the gradients of the carry and of the ys, and what was saved
    carried: list[int]  # the places in the carry that have gradients
    of_ys: list[int]
    of_xs: list[int]
    of_captured: list[int]
    totals: list[Spec]  # of the captured tensors' gradients


class WatchedStep:
    """Takes one step. It `follows` another if its carry is that one's. With `pinned`, the carry keeps its layouts."""

    def __init__(
        self,
        step: StepFunction,
        carry: object,
        x: object,
        mesh: DeviceMesh,
        follows: bool,
        pinned: bool,
        stack: contextlib.ExitStack,
    ) -> None:
        # Copies share neither memory nor autograd nodes.
        is_own = follows and not any(t.requires_grad for t in tensors_of(carry))
        before: list[Any] = [
            on_mesh(t, mesh) if is_own else on_mesh(t, mesh).clone() for t in tensors_of(carry)
        ]
        xs: list[Any] = [on_mesh(t, mesh).clone() for t in tensors_of(x)]
        if pinned:
            before = [t.contiguous() for t in before]
        self.mesh, self._count = mesh, len(before)
        given = [fully_reduced(t._node) for t in (*before, *xs)]
        self.specs = [value.spec for value in given]
        self._starts = [get_gradient_edge(t) if t.requires_grad else None for t in (*before, *xs)]
        tracked = [t.requires_grad for t in before]
        self.surroundings, self.watcher = (
            Surroundings(step),
            _watcher(mesh, [value.handle for value in given], stack),
        )
        watcher, captures = self.watcher, Captures(mesh, self.watcher)
        with _op_by_op(), captures if torch.is_grad_enabled() else contextlib.nullcontext():
            after, y = taken(step, with_tensors(carry, before), with_tensors(x, xs))
        # A captured tensor may be a result, without being in any op.
        tensors: list[Any] = [on_mesh(captures.swapped(t), mesh) for t in tensors_of((after, y))]
        carried, ys = tensors[: len(tensors_of(after))], tensors[len(tensors_of(after)) :]
        if pinned and [t.shape for t in carried] == [t.shape for t in before]:
            carried = [in_layout(t, s.layout).contiguous() for t, s in zip(carried, self.specs)]
        carried = _exclusive(carried, watcher, watcher.given[: self._count])
        ys = [t.clone() if internals.lazy_bits(t) else t for t in ys]
        self._results = _handles([*carried, *ys])
        watcher.stop()
        self.y_specs = list(map(_spec, ys))
        self.carry, self.y = with_tensors(after, carried), with_tensors(y, [t.clone() for t in ys])
        self.read = list(captures.read.values())
        self.captured = {key: whole for key, (_, whole) in captures.views.items()}
        self._starts += [get_gradient_edge(view) for view, _ in captures.views.values()]
        self._ends = [get_gradient_edge(t) if t.requires_grad else None for t in (*carried, *ys)]
        self.outline = [*watcher.outline(self._results), _skeleton(y)]

        if watcher.refusal:
            self.refusal: str | None = watcher.refusal
        elif _skeleton(carry) != _skeleton(after):
            self.refusal = "its carry has a Python value that changes, where a tensor would do"
        elif not all(map(_alike, self.specs, map(_spec, carried))):
            self.refusal = "its carry changes in shape or dtype"
        elif not self.surroundings.are_as(Surroundings(step)):
            self.refusal = "it changes a Python variable outside itself, or may do so"
        elif tracked != [t.requires_grad for t in carried]:
            self.refusal = "it changes which tensors of the carry need a gradient"
        else:
            self.refusal = None

    @property
    def tracked(self) -> list[bool]:
        """For the carry and the ys."""
        return [end is not None for end in self._ends]

    def forward(self) -> Body:
        watcher, carried = self.watcher, self._results[: self._count]
        self._statements = bodies.varying(watcher.statements, watcher.root, watcher.given, carried)
        self._reaches = [self._reached(end) for end in self._ends]
        body = bodies.body_of(self._statements, watcher.root, watcher.given, self._count, self._results)
        # What only the backward pass needs may have constants too.
        self._changing = {*watcher.given, *(handle for s in self._statements for handle in s.outputs)}
        read = {*body.constants, *(handle for s in self._statements for handle in s.inputs)}
        return body._replace(constants=sorted(read - self._changing))

    def _reached(self, end: GradientEdge | None) -> set[int]:
        """The places of the step's inputs to which a result's gradient goes."""
        places = {start.node: place for place, start in enumerate(self._starts) if start}
        waiting, seen = [end.node] if end else [], set()
        while waiting:
            if (node := waiting.pop()) not in seen and not seen.add(node) and node not in places:  # type: ignore[func-returns-value]
                if not node.next_functions:
                    raise Uncapturable("a gradient leaves it by a way that onemesh cannot follow")
                waiting += [other for other, _ in node.next_functions if other is not None]
        return {places[node] for node in seen if node in places}

    def backward(self, used: Sequence[bool], stack: contextlib.ExitStack) -> Backward:
        """Runs the step's backward pass once, on zeros, for the results that are `used` and those that feed them."""
        count, inputs = self._count, len(self.specs)
        ends = {place for place, end in enumerate(self._ends) if end and used[place]}
        reached: set[int] = set()
        for _ in range(count + 1):
            reached = reached.union(*(self._reaches[place] for place in ends))
            ends.update(place for place in reached if place < count)
        order, starts = sorted(ends), sorted(reached)
        specs = [*self.specs[:count], *self.y_specs]
        tangents = [zeros_in(specs[place].layout.reduced(), specs[place].dtype) for place in order]
        carried, of_xs = [p for p in order if p < count], [p for p in starts if count <= p < inputs]
        of_captured = [place for place in starts if place >= inputs]
        watcher = _watcher(self.mesh, _handles(tangents), stack)
        watcher.varying |= self.watcher.varying
        with torch.no_grad():
            edges: Any = ([self._ends[p] for p in order], [self._starts[p] for p in starts])
            computed = (
                torch.autograd.grad(edges[0], edges[1], tangents, retain_graph=True, allow_unused=True)
                if starts
                else ()
            )
            found = dict(zip(starts, computed))

            def placed(place: int) -> Any:
                layout, dtype = self.specs[place].layout, self.specs[place].dtype
                gradient = found.get(place)
                return (
                    zeros_in(layout, dtype) if gradient is None else in_layout(gradient, layout).contiguous()
                )

            results = _exclusive(list(map(placed, carried)), watcher, watcher.given[: len(carried)])
            results += map(placed, of_xs)
            of_captured = [place for place in of_captured if found[place] is not None]
            totals = [on_mesh(found[place], self.mesh) for place in of_captured]
            for total in totals:
                if layout_of(total).op != "sum":
                    fully_reduced(total._node)
            handles = _handles([*results, *totals])
        watcher.stop()
        if watcher.refusal or watcher.keys:
            raise Uncapturable(f"in its backward pass, {watcher.refusal or 'it draws random numbers'}")

        read = {*handles, *(handle for statement in watcher.statements for handle in statement.inputs)}
        saved = sorted(read & self._changing)
        known = {*watcher.roots, *watcher.given, *watcher.uploads, *self.watcher.roots, *self.watcher.uploads}
        if any(memory_name(x) > self.watcher.first_handle for x in read - known - self._changing):
            raise Uncapturable("its backward pass reads a value that its forward pass has not made")
        given = [*watcher.given, *saved]
        statements = bodies.varying(watcher.statements, watcher.root, given, handles[: len(carried)])
        kept = [*self._results[:count], *saved]
        return Backward(
            bodies.body_of(self._statements, self.watcher.root, self.watcher.given, 0, kept),
            bodies.body_of(statements, watcher.root, given, len(carried), handles),
            carried,
            [place - count for place in order if place >= count],
            [place - count for place in of_xs],
            [place - inputs for place in of_captured],
            list(map(_spec, totals)),
        )


def _alike(before: Spec, after: Spec) -> bool:
    return after.layout.holds(before.layout) and (before.dtype, before.strides) == (
        after.dtype,
        after.strides,
    )

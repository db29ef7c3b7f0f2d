"""Has Dynamo put `backward()`, clipping, and the steps of optimizers and schedulers into its graph, as markers.

Dynamo does not know what a marker does, so what it believes of gradients and optimizers may be out of date after
one. A trace in which Python could tell is therefore thrown away, and made again without markers.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler

from onemesh.torch_compat import internals

T = TypeVar("T")

_GRADIENTS = frozenset({"grad", "_grad"})
_SCHEDULES = frozenset({"last_epoch", "_last_lr", "_step_count", "T_cur", "T_i"})


@dataclass
class _Trace:
    may_mark: bool
    marked: bool = False
    owners: list[object] = field(default_factory=list)  # of the methods that have become markers
    leaves: list[weakref.ref[torch.Tensor]] = field(default_factory=list)  # that a backward marker may reach
    has_backward: bool = False
    stale: bool = False


class _Current(threading.local):
    trace = _Trace(may_mark=False)


class StepTracer:
    """`backward(loss)` is a marker. `marker_of(owner, method)` gives one that takes the owner's `id`, or None.

    `containers_of(owner)` are the objects that its markers use. `stand_ins` are traced in place of their keys.
    """

    def __init__(
        self,
        ours: type[torch.Tensor],
        backward: Callable[[torch.Tensor], None],
        marker_of: Callable[[object, str], Callable[[int], None] | None],
        containers_of: Callable[[object], Iterable[object]],
        stand_ins: Mapping[Any, Any],
    ) -> None:
        self._ours, self._backward, self._marker_of = ours, backward, marker_of
        self._containers_of, self._stand_ins = containers_of, {id(key): f for key, f in stand_ins.items()}
        self._current = _Current()

    def traced(self, convert: Callable[[], T]) -> tuple[T, Callable[[], bool] | None]:
        """Also gives a guard that the trace needs, if any."""
        for may_mark in (True, False):
            trace = self._current.trace = _Trace(may_mark)
            try:
                result = convert()
            finally:
                self._current.trace = _Current.trace
            if not trace.stale:
                break
        leaves, owners = trace.leaves, [weakref.ref(owner) for owner in trace.owners]

        def has_no_hooks() -> bool:
            """A hook would run inside the graph, ahead of what the traced code has done to Python's objects."""
            optimizers = (owner() for owner in owners)
            return internals.are_unhooked_leaves(
                [x for ref in leaves if (x := ref()) is not None]
            ) and not any(
                internals.has_foreign_step_hooks(owner) for owner in optimizers if type(owner) in stepping
            )

        stepping = {
            type(o)
            for o in trace.owners
            if isinstance(o, torch.optim.Optimizer) and self._marker_of(o, "step")
        }
        return result, has_no_hooks if trace.marked else None

    def check(self) -> None:
        """For the backend, which Dynamo calls when it has traced all of a graph."""
        from torch._dynamo.symbolic_convert import InstructionTranslator

        if (trace := self._current.trace).marked:
            output = InstructionTranslator.current_tx().output
            trace.stale = self._could_tell(output, trace.owners)
            if trace.has_backward:
                trace.leaves = list(map(weakref.ref, _tracked_inputs(output)))
                trace.stale |= not internals.are_unhooked_leaves(_tracked_inputs(output))

    def patch(self) -> tuple[object, str, object]:
        """An attribute of Dynamo's, and what replaces it while it traces."""
        from torch._dynamo.symbolic_convert import InstructionTranslatorBase

        usual = InstructionTranslatorBase.call_function

        def call_function(tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
            result = self._marked(tx, function, args, kwargs) if self._current.trace.may_mark else None
            if result is None:
                usual(tx, function, args, kwargs)
            else:
                self._current.trace.marked = True
                tx.push(result)

        return InstructionTranslatorBase, "call_function", call_function

    def _marked(self, tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> object:
        """The result of a call that has become a marker, or None."""
        from torch._dynamo import variables

        function = function.realize()
        own = vars(function)
        if stand_in := self._stand_ins.get(id(own.get("fn"))):
            if not self._may_mark(tx, []):
                return None
            bound = [own["obj"]] if "obj" in own else []
            return variables.UserFunctionVariable(stand_in).call_function(tx, [*bound, *args], kwargs)
        if isinstance(function, variables.GetAttrVariable) and function.name == "backward":
            is_plain = isinstance(function.obj, variables.TensorVariable) and not args and not kwargs
            return self._mark_backward(tx, function.obj) if is_plain else None
        if found := _method(function.source):
            source, name = found
            options = [*args, *kwargs.values()]
            if not options or (name == "zero_grad" and all(_is_true(option) for option in options)):
                return self._mark_method(tx, source, name)
        return None

    def _mark_backward(self, tx: Any, loss: Any) -> object:
        inputs = _tracked_inputs(tx.output)
        is_ours = inputs and all(isinstance(x, self._ours) for x in inputs)
        if not (is_ours and internals.are_unhooked_leaves(inputs) and self._may_mark(tx, [])):
            return None
        self._current.trace.has_backward = True
        return _call(tx, self._backward, loss.as_proxy())

    def _mark_method(self, tx: Any, source: Any, name: str) -> object:
        from torch._dynamo.guards import GuardBuilder, install_guard

        owner = source.get_value({"G": tx.output.root_tx.f_globals, "L": tx.output.root_tx.f_locals}, {}, {})
        marker = self._marker_of(owner, name)
        if marker is None or not self._may_mark(tx, [owner]):
            return None
        # A schedule may be any function of the user's, which must see what the traced code has changed so far.
        if isinstance(owner, LRScheduler) and _has_changed_python(tx.output):
            return None
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))
        self._current.trace.owners.append(owner)
        return _call(tx, marker, id(owner))

    def _may_mark(self, tx: Any, owners: list[object]) -> bool:
        """Dynamo would unroll a loop, and trace the model once for each of its passes."""
        return not tx.maybe_has_backedge() and not self._could_tell(tx.output, owners)

    def _could_tell(self, output: Any, owners: list[object]) -> bool:
        """Whether the traced code may use something that a marker reads or changes."""
        names = _GRADIENTS | _SCHEDULES if any(isinstance(o, LRScheduler) for o in owners) else _GRADIENTS
        for code in set(output.tracing_context.traced_code):
            is_stand_in = any(code is function.__code__ for function in self._stand_ins.values())
            words = (*code.co_names, *(constant for constant in code.co_consts if type(constant) is str))
            if not is_stand_in and not names.isdisjoint(words):
                return True
        effects = output.side_effects
        return bool(
            effects.tensor_hooks
            or any(not names.isdisjoint(stored) for stored in effects.store_attr_mutations.values())
            or any(
                getattr(v, "value", None) is owner for v in effects.store_attr_mutations for owner in owners
            )
            or any(guard.name.rpartition(".")[2] in names for guard in output.guards if guard.name)
            or any(
                id(thing) in effects.id_to_variable
                for owner in owners
                for thing in self._containers_of(owner)
            )
        )


def _method(source: Any) -> tuple[Any, str] | None:
    """For the source of `owner.step` or `owner.zero_grad`: the owner's, and the method's name."""
    name = getattr(source, "member", None) or getattr(source, "index", None)
    if name not in ("step", "zero_grad"):
        return None
    if hasattr(source, "member"):
        return source.base, name
    return (source.base.base, name) if getattr(source.base, "member", None) == "__dict__" else None


def _is_true(variable: Any) -> bool:
    return variable.is_python_constant() and variable.as_python_constant() is True


def _call(tx: Any, marker: Callable[..., None], argument: object) -> object:
    from torch._dynamo.variables import ConstantVariable

    tx.output.create_proxy("call_function", marker, (argument,), {})
    return ConstantVariable.create(None)


def _tracked_inputs(output: Any) -> list[torch.Tensor]:
    examples = (argument.example for argument in output.graphargs)
    return [x for x in examples if isinstance(x, torch.Tensor) and x.requires_grad]


def _has_changed_python(output: Any) -> bool:
    """Whether an object from outside the frame has a change that Dynamo will make only after the graph."""
    effects = output.side_effects

    def is_restored(variable: Any) -> bool:
        stored = effects.store_attr_mutations.get(variable, {})
        return bool(stored) and all(
            _holds(getattr(variable, "value", None), *entry) for entry in stored.items()
        )

    return any(
        v.source and effects.is_modified(v) and not is_restored(v) for v in effects.id_to_variable.values()
    )


def _holds(owner: object, name: str, variable: Any) -> bool:
    """Whether an attribute has this value already."""
    return variable.is_python_constant() and getattr(owner, name, variable) is variable.as_python_constant()

"""Collects what a step works on beyond its graph's inputs: gradients, and the optimizers' parameters and state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from onemesh.compiler.stand_ins import signature_of
from onemesh.compiler.steps import markers
from onemesh.compiler.steps.stand_ins import AdamKind
from onemesh.compiler.tape import Uncapturable
from onemesh.runtime.controller.profiling import unlisted
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor

_AVERAGES = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class Batch(NamedTuple):
    """Parameters of a group that have taken equally many steps. All is named by its place among the arguments."""

    optimizer: int
    kind: AdamKind
    parameters: tuple[int, ...]
    numbers: int  # the first of six. The parameters' averages follow them, if they have taken a step.
    averages: int  # how many each has


class Structure(NamedTuple):
    """Which argument is what."""

    leaves: tuple[int, ...]  # the tensors that may have a gradient
    gradients: tuple[int | None, ...]  # of each of those
    members: tuple[tuple[int, tuple[int, ...]], ...]  # each optimizer, and its parameters
    batches: tuple[Batch, ...]


class Arguments:
    """`values` begins with the graph's inputs. Of the `optimizers`, those that are `updated` take a step."""

    def __init__(self, inputs: list[Any], optimizers: Sequence[int], updated: Sequence[int]) -> None:
        self.values = values = inputs[:]
        self._places = {id(x): place for place, x in enumerate(inputs) if isinstance(x, Tensor) and x.is_leaf}
        self._counts: list[list[torch.Tensor]] = []  # by batch
        members = tuple(
            [(number, self._place(markers.parameters_of(markers.owners[number]))) for number in optimizers]
        )
        leaves = tuple(self._places.values())
        gradients: list[int | None] = [None] * len(leaves)
        for index, gradient in enumerate([values[place].grad for place in leaves]):
            if gradient is not None:
                gradients[index] = len(values)
                values.append(gradient)
        self._first_state = len(values)
        self.floats = [value for value in inputs if type(value) is float]
        self._averages: list[Any] = []
        batches = [batch for number in updated for batch in self._batches(number)]
        if not all(
            isinstance(x, Tensor) for x in (*values[len(inputs) : self._first_state], *self._averages)
        ):
            raise Uncapturable("a parameter, a gradient or an optimizer's state is a plain tensor")
        self.structure = Structure(leaves, tuple(gradients), members, tuple(batches))

    def signature(self) -> tuple[object, ...]:
        """As `signature_of` for all the values, but quicker for the averages, which are most of them."""
        others = self.values[: self._first_state]
        nodes = [average._node for average in self._averages]
        apart = {node for node in nodes if type(node) is Storage}
        if len(apart) < len(nodes) or not apart.isdisjoint(
            [x._node.storage for x in others if isinstance(x, Tensor)]
        ):
            return signature_of(self.values)
        return signature_of(others), tuple([node.value.spec for node in nodes])

    def _place(self, parameters: Sequence[torch.Tensor]) -> tuple[int, ...]:
        places = self._places
        for parameter in parameters:
            if id(parameter) not in places:
                places[id(parameter)] = len(self.values)
                self.values.append(parameter)
        return tuple([places[id(parameter)] for parameter in parameters])

    def _batches(self, number: int) -> list[Batch]:
        optimizer, batches = markers.owners[number], []
        # By `id`, since a tensor's hash is written in Python.
        states = {id(parameter): state for parameter, state in optimizer.state.items()}
        for group in optimizer.param_groups:
            kind = AdamKind(
                *(bool(group[name]) for name in ("amsgrad", "maximize", "decoupled_weight_decay", "fused"))
            )
            by_count: dict[float | None, list[tuple[int, Any]]] = {}
            for parameter in group["params"]:
                state = states.get(id(parameter))
                count = state["step"].item() if state else None
                by_count.setdefault(count, []).append((self._places[id(parameter)], state))
            for count, pairs in by_count.items():
                places, own = zip(*pairs)
                names = () if count is None else _AVERAGES[: 2 + kind.amsgrad]
                if len(set(places)) < len(places):
                    raise Uncapturable("an optimizer has a parameter twice")
                batches.append(Batch(number, kind, places, len(self.values), len(names)))
                numbers = list(map(float, (*markers.numbers_of(group), (count or 0) + 1)))
                averages = [state.get(name) for state in own for name in names]
                self.values += numbers + averages
                self.floats += numbers
                self._averages += averages
                self._counts.append([state and state["step"] for state in own])
        return batches

    def add_missing_state(self, stepped: Sequence[Sequence[bool]]) -> bool:
        """As Adam does for a parameter's first gradient. `stepped` says which of each batch's get one."""
        added = False
        for batch, flags in zip(self.structure.batches, stepped):
            optimizer: Optimizer = markers.owners[batch.optimizer]
            for place in (
                place for place, flag in zip(batch.parameters, flags) if flag and not batch.averages
            ):
                parameter, added = self.values[place], True
                state = optimizer.state[parameter]
                state["step"] = torch.tensor(0.0, dtype=_count_dtype(batch.kind), device="cpu")
                with torch.no_grad(), unlisted():
                    state.update(
                        {name: torch.zeros_like(parameter) for name in _AVERAGES[: 2 + batch.kind.amsgrad]}
                    )
        return added

    def count_step(self, stepped: Sequence[Sequence[bool]]) -> None:
        if counts := [c for own, flags in zip(self._counts, stepped) for c, flag in zip(own, flags) if flag]:
            torch.ops.aten._foreach_add_.Tensor(counts, torch.ones((), device="cpu"))


def _count_dtype(kind: AdamKind) -> torch.dtype:
    return torch.float64 if torch.get_default_dtype() is torch.float64 and not kind.fused else torch.float32

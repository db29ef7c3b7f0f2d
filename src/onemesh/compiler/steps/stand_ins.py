"""The lines that take the place of markers while a step is recorded. Their tensors are stand-ins."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from onemesh.compiler.results import fills_storage, tensors_in
from onemesh.compiler.tape import Uncapturable
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, layout_of
from onemesh.torch_compat import internals

# In lower precisions, the fused kernel rounds visibly less than the loop that it stands for.
FUSED_DTYPES = (torch.float32, torch.float64)


class AdamKind(NamedTuple):
    amsgrad: bool
    maximize: bool
    decoupled: bool
    fused: bool  # whether the user has asked for the fused kernel


def prepare(
    parameters: Sequence[Tensor], gradients: Sequence[Tensor | None], updated: Sequence[Tensor]
) -> None:
    """Parameters that every step changes are gathered in the graph, and their copies need no handles."""
    for parameter, gradient in zip(parameters, gradients):
        parameter.requires_grad_(parameter.requires_grad)  # which has its gradient reduced into its layout
        parameter.grad = gradient
    sharded = [p._node.storage for p in updated if p.requires_grad and p._node.current().spec.gathered_on_use]
    for storage in sharded:
        storage.gathered = None
    for order in dict.fromkeys(storage.parameter.unit.order for storage in sharded):
        order.begin_pass()


def backward(loss: torch.Tensor) -> None:
    for node in _history(loss):
        node.metadata["spent"] = internals.saves_tensors(node)
    loss.backward()


def require_spent(results: Sequence[object]) -> None:
    """The step keeps nothing for another backward pass, so torch must refuse one from these results too."""
    for result in tensors_in(results):
        if result.grad_fn is not None and not any(node.metadata.get("spent") for node in _history(result)):
            raise Uncapturable("a result may be differentiated later")


def _history(tensor: torch.Tensor) -> Iterator[Any]:
    """The nodes of autograd that lead up to a tensor."""
    stack = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(stack)
    while stack:
        yield (node := stack.pop())
        fresh = {other for other, _ in node.next_functions if other is not None} - seen
        seen |= fresh
        stack += fresh


@torch.no_grad()
def adam(
    parameters: Sequence[Tensor],
    states: Sequence[Sequence[Tensor]],
    numbers: Sequence[float],
    kind: Sequence[bool],
) -> tuple[bool, ...]:
    """One step of parameters that share their options and their count. Says which of them have a gradient."""
    kind, (lr, beta1, beta2, weight_decay, eps, count) = AdamKind(*kind), numbers
    rows: dict[object, list[tuple[Any, ...]]] = defaultdict(list)
    for parameter, state in zip(parameters, states):
        if parameter.grad is not None and state:
            rows[layout_of(parameter).mesh, parameter.dtype].append(
                row := (parameter, parameter.grad, *state)
            )
            _require_fusable(row, kind.fused)
    for own in rows.values():
        columns = [list(column) for column in zip(*own)] + [[]] * (not kind.amsgrad)
        counts = [columns[2][0].new_zeros((), dtype=torch.float32).add_(count)] * len(own)
        kernel = torch.ops.aten._fused_adamw_ if kind.decoupled else torch.ops.aten._fused_adam_
        options = {
            "amsgrad": kind.amsgrad,
            "maximize": kind.maximize,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        kernel.default(*columns, counts, lr=lr, beta1=beta1, beta2=beta2, **options)
        torch.autograd.graph.increment_version(columns[0])
    return tuple(parameter.grad is not None for parameter in parameters)


def _require_fusable(row: Sequence[Any], asked_for: bool) -> None:
    """The fused kernel reads memory in its order, and checks nothing."""
    first = row[0]
    if not (first.dtype in FUSED_DTYPES or (asked_for and first.is_floating_point())):
        raise Uncapturable(f"Adam is captured for {first.dtype} only with fused=True")
    if type(first._node) is not Storage or not all(
        (x.dtype, x.shape, x.stride()) == (first.dtype, first.shape, first.stride()) and fills_storage(x)
        for x in row
    ):
        raise Uncapturable(
            "a parameter is a view, or lies in memory otherwise than its gradient or its state"
        )


def gradient(parameter: Tensor, given: Sequence[Tensor]) -> torch.Tensor | None:
    """What the step leaves in `parameter.grad`. A new one has memory of its own."""
    found: Any = parameter.grad
    if found is None or any(found is tensor for tensor in given):
        return found
    return found if fills_storage(found) else found.clone()

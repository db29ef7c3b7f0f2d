"""`om.scan`."""

import contextlib
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from onemesh.compiler.scan.repeating import Repetition
from onemesh.compiler.scan.steps import StepFunction, WatchedStep, taken, tensors_of, with_tensors
from onemesh.compiler.scan.watching import Watcher
from onemesh.compiler.surroundings import Surroundings
from onemesh.compiler.tape import Tape, Uncapturable
from onemesh.layout.mesh import DeviceMesh
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.controller.profiling import note_uncaptured
from onemesh.runtime.protocol.sites import user_site
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat import internals

_PIN_FROM = 3  # watched steps, after which the carry's layouts are kept as they are
_WARN_FROM = 100  # steps that run op by op


def scan(step: StepFunction, carry: Any, xs: Any = None, *, length: int | None = None) -> tuple[Any, Any]:
    """`carry, y = step(carry, x)` for each `x` along the first dimension of `xs`. Gives the carry, and the ys stacked.

    All three may be nested in tuples, lists and dicts, and `y` may be None. Workers run the loop by themselves.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(scan)(step, carry, xs, length=length)
    if not callable(step):
        raise TypeError(f"scan takes a function step(carry, x) first, not {type(step).__name__}.")
    xs = internals.tree_mapped(_as_tensor, xs)
    length = _length(tensors_of(xs), length)
    if not length:
        return _copied(carry), _no_ys(step, _copied(carry), xs)
    ys: list[Any] = []
    last: WatchedStep | None = None
    # Needing a gradient may take a step to pass from each tensor of the carry to the next.
    tries, most_tries, refusal = 0, _PIN_FROM + 3 + len(tensors_of(carry)), None
    while len(ys) < length and tries < most_tries:
        x, mesh = _at(xs, len(ys)), _mesh_to_repeat_on(carry, xs, ys[-1:])
        if mesh is None or length - len(ys) < 3 - bool(last):
            carry, y = _step(step, carry if ys else _copied(carry), x)  # A step may write to its carry.
            ys.append(y)
            continue
        follows, tries = last is not None and last.carry is carry, tries + 1
        with contextlib.ExitStack() as stack:
            watched = WatchedStep(step, carry, x, mesh, follows, tries > _PIN_FROM, stack)
            carry, refusal = watched.carry, watched.refusal
            ys.append(watched.y)
            if not refusal and (last is None or last.outline != watched.outline):
                refusal = "it does not do the same each time"
            if not refusal:
                try:
                    return _repeated(step, watched, _at(xs, slice(len(ys), None)), length, ys)
                except Uncapturable as error:
                    refusal = str(error)
                    break
        last = watched
    if len(ys) < length:
        _report(str(refusal), length - len(ys))
    for place in range(len(ys), length):
        carry, y = _step(step, carry, _at(xs, place))
        ys.append(y)
    return carry, _stacked(ys)


def _repeated(
    step: StepFunction, watched: WatchedStep, xs: Any, length: int, ys: list[Any]
) -> tuple[Any, Any]:
    carry, y, rest = watched.carry, watched.y, length - len(ys)
    count, surroundings = len(tensors_of(carry)), watched.surroundings
    # These hold no tensor, so that the backward pass keeps none alive through them.
    carries, of_xs = (with_tensors(tree, [torch.empty(0)] * len(tensors_of(tree))) for tree in (carry, xs))

    def op_by_op(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if not surroundings.have_values_of(Surroundings(step)):
            raise RuntimeError(
                "This backward pass must call its scan's step again, but a variable that it reads has changed."
            )
        state, given, made = with_tensors(carries, inputs[:count]), with_tensors(of_xs, inputs[count:]), []
        for place in range(rest):
            state, y = _step(step, state, _at(given, place))
            made.append(tensors_of(y))
        return [*tensors_of(state), *map(torch.stack, zip(*made))]

    results = Repetition(watched, rest, op_by_op)(tensors_of(carry), tensors_of(xs))
    watched.carry = watched.y = None
    repeated = iter(results[count:])

    def joined(first: torch.Tensor | None, last: object) -> torch.Tensor | None:
        if first is None:
            return None
        more = next(repeated) if isinstance(last, torch.Tensor) else first[-1:].expand(rest)
        return torch.cat([first, more])

    return with_tensors(carry, results[:count]), internals.tree_mapped(joined, _stacked(ys), y)


def _step(step: StepFunction, carry: object, x: object) -> tuple[Any, Any]:
    """Results are values: a later write to one of them changes no other."""
    carry, y = taken(step, carry, _copied(x))
    seen: set[int] = set()

    def own(x: torch.Tensor) -> torch.Tensor:
        shared = internals.is_view(x) or id(x) in seen
        seen.add(id(x))
        return x.clone() if shared else x

    return with_tensors(carry, list(map(own, tensors_of(carry)))), _copied(y)


def _copied(tree: object) -> Any:
    return with_tensors(tree, [x.clone() for x in tensors_of(tree)])


def _mesh_to_repeat_on(*trees: object) -> DeviceMesh | None:
    meshes = {x.device_mesh for x in tensors_of(trees) if isinstance(x, Tensor)}
    if len(meshes) != 1 or internals.transforms_active() or isinstance(current_pool().stream, Watcher | Tape):
        return None
    return meshes.pop()


def _as_tensor(x: object) -> torch.Tensor | None:
    if isinstance(x, np.ndarray):
        return torch.tensor(np.ascontiguousarray(x))
    if x is None or isinstance(x, torch.Tensor):
        return x
    raise TypeError(f"xs must be a tensor, or tensors in tuples, lists and dicts, but it holds {x!r}.")


def _length(xs: Sequence[torch.Tensor], given: int | None) -> int:
    if not all(x.ndim for x in xs):
        raise ValueError("Each tensor of xs needs a first dimension, with an entry for each step.")
    try:
        lengths = {len(x) for x in xs} | ({operator.index(given)} if given is not None else set())
    except TypeError:
        raise TypeError(f"length must be an integer, not {given!r}.") from None
    if not lengths:
        raise ValueError("scan needs xs, or else a length.")
    if len(lengths) > 1:
        raise ValueError(f"xs and length must agree on the number of steps, but have {sorted(lengths)}.")
    if min(lengths) < 0:
        raise ValueError(f"length must be at least 0, not {given}.")
    return lengths.pop()


def _at(xs: object, index: int | slice) -> Any:
    return with_tensors(xs, [x[index] for x in tensors_of(xs)])


def _stacked(ys: Sequence[object]) -> Any:
    def stack(*items: Any) -> torch.Tensor | None:
        if items[0] is None:
            return None
        return torch.stack(items) if isinstance(items[0], torch.Tensor) else torch.tensor(items)

    if len({repr(internals.flattened(y)[1]) for y in ys}) > 1:
        raise ValueError("The step of a scan must return a y of the same structure each time.")
    return internals.tree_mapped(stack, *ys)


def _no_ys(step: StepFunction, carry: object, xs: object) -> Any:
    """Only a step can show their shapes."""
    zeros = [x.new_zeros(x.shape[1:]) for x in tensors_of(xs)]
    with torch.no_grad(), torch.random.fork_rng([]):
        _, y = _step(step, carry, with_tensors(xs, zeros))
    return _at(_stacked([y]), slice(0))


def _report(refusal: str, steps: int) -> None:
    note_uncaptured(f"the step of a scan: {refusal}")
    if steps >= _WARN_FROM:
        message = (
            f"This scan runs op by op, which is right but slow, since the step cannot be repeated: {refusal}."
        )
        warnings.warn_explicit(message, RuntimeWarning, *user_site())

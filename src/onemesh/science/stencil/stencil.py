"""`om.stencil`: a function of one cell and its neighbours, applied to a grid once, many times or to a tolerance."""

import functools
import inspect
import math
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import torch

from onemesh.nested import leaves, mapped
from onemesh.progress import progress_bar
from onemesh.science.stencil.boundaries import GivenSide, check_boundary
from onemesh.science.stencil.calls import Calls
from onemesh.science.stencil.monitor import Reading, sample
from onemesh.science.stencil.stepping import Fields, Stepper
from onemesh.science.stencil.trace import Traced, trace
from onemesh.tensors import fallback

CellFunction = Callable[..., object]
FieldBoundary = GivenSide | Sequence[GivenSide | Sequence[GivenSide]]
BoundaryLike = FieldBoundary | Mapping[str, FieldBoundary]
# `halo_depth` and `steps_per_pass`, as the user gave them.
_Depths = tuple[int | None, int | None]


@dataclass(frozen=True)
class Solution:
    """`residual` is the most that the last step changed a cell. It is not finite if the fields blew up."""

    fields: Fields
    steps: int
    residual: float
    converged: bool


class Stencil(Calls):
    """Call it for one step. Tensors with dimensions are fields, and other arguments are scalars."""

    def __init__(self, function: CellFunction, boundary: BoundaryLike) -> None:
        super().__init__()
        self._function, self._signature, self._reading = (
            function,
            inspect.signature(function),
            [function, boundary],
        )
        self._home: tuple[dict[str, object], str] | None = None
        self.__name__ = getattr(function, "__name__", "stencil")
        functools.update_wrapper(self, function, updated=())

    @property
    def boundary(self) -> Any:
        return self._reading[1]

    @boundary.setter
    def boundary(self, boundary: BoundaryLike) -> None:
        check_boundary(boundary)
        self._reading[1] = boundary
        if self._home is not None:
            self._home[0][self._home[1]] = self

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and name != "boundary":
            raise AttributeError(f"A stencil has no setting {name!r}: only its boundary can be assigned.")
        super().__setattr__(name, value)

    def __get__(self, instance: object, owner: type | None = None) -> "Stencil":
        if instance is None:
            return self
        bound = Stencil(types.MethodType(self._function, instance), self.boundary)
        if hasattr(instance, "__dict__"):  # so that a boundary that is assigned to it holds
            names = (name for kind in type(instance).__mro__ for name, x in vars(kind).items() if x is self)
            bound._home = vars(instance), next(names, self.__name__)
        return bound

    def solve(
        self,
        /,
        *args: object,
        tolerance: float,
        every: int = 100,
        max_steps: int = 1_000_000,
        progress: bool | None = None,
        halo_depth: int | None = None,
        steps_per_pass: int | None = None,
        **kwargs: object,
    ) -> Solution:
        """Iterate until a step changes no cell by more than `tolerance`, checked once in `every` steps.

        `progress` shows a bar: by default, in a terminal or a notebook.
        """
        if not tolerance >= 0:
            raise ValueError(f"tolerance must be a number from 0 up, not {tolerance!r}.")
        every, max_steps = _count("every", every, 1), _count("max_steps", max_steps, 1)
        stepper, call = self._stepper(args, kwargs, True, (halo_depth, steps_per_pass))
        return _converge(stepper, call, float(tolerance), every, max_steps, progress)

    def _reads(self) -> object:
        return self._reading

    def _run(self, args: Sequence[object], kwargs: Mapping[str, object], options: Any, fake: bool) -> Any:
        if torch.compiler.is_dynamo_compiling():  # by torch's own `compile`, which must not follow our tracer
            return torch.compiler.disable(self._run)(args, kwargs, options, fake)
        if fake:  # Dynamo's symbols become numbers, which it then guards.
            args, kwargs, options = mapped((args, kwargs, options), _concrete)
        steps = _count("steps", options[0], 0)
        stepper, call = self._stepper(args, kwargs, steps != 1, options[1:])
        if fake:
            scalars = (x.sum() for x in call.scalars if isinstance(x, torch.Tensor) and x.requires_grad)
            total = sum(scalars, sum(call.fields[1:], call.fields[0])).to(call.scheme.dtype).contiguous()
            outputs: Sequence[torch.Tensor] = [total.clone() for _ in call.scheme.program.outputs]
        else:
            outputs = stepper.advance(steps, *call.fields, *call.scalars)
        results = call.results(outputs)
        return results if call.returns_tuple else results[0]

    def _stepper(
        self, args: Sequence[object], kwargs: Mapping[str, object], feeds_back: bool, depths: _Depths
    ) -> tuple[Stepper, Traced]:
        halo_depth = None if depths[0] is None else _count("halo_depth", depths[0], 1)
        steps_per_pass = None if depths[1] is None else _count("steps_per_pass", depths[1], 1)
        try:
            arguments = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}{self._signature}: {error}") from None
        arguments.apply_defaults()
        call = trace(self._function, arguments, self.boundary, feeds_back)
        name = self.__name__
        if fallback.recorded.reports is not None:
            # A graph must not be taken to hold for other floats, since the function may branch on them.
            name += "".join(f" {x!r}" for x in leaves(args, kwargs) if type(x) is float)
        return Stepper(name, call.scheme, halo_depth, steps_per_pass), call


@overload
def stencil(function: CellFunction, *, boundary: BoundaryLike = 0) -> Stencil: ...


@overload
def stencil(*, boundary: BoundaryLike = 0) -> Callable[[CellFunction], Stencil]: ...


def stencil(
    function: CellFunction | None = None, *, boundary: BoundaryLike = 0
) -> Stencil | Callable[[CellFunction], Stencil]:
    """Decorates a function that indexes its fields by offset, and returns a cell's new value or values.

    `boundary` is the number or the tensor outside the grid, "periodic", "replicate" or "reflect". A list has
    an entry for each axis, an entry may be a (low, high) pair, and a dict by argument name gives each field its own.
    """
    check_boundary(boundary)
    if function is None:
        return functools.partial(stencil, boundary=boundary)
    if not callable(function):
        raise TypeError(f"om.stencil decorates a function, not {function!r}: give a boundary as boundary=.")
    return Stencil(function, boundary)


def _concrete(x: object) -> object:
    return float(x) if isinstance(x, torch.SymFloat) else int(x) if isinstance(x, torch.SymInt) else x


def _count(name: str, value: int, least: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}.")
    return count


def _converge(
    stepper: Stepper, call: Traced, tolerance: float, every: int, max_steps: int, progress: bool | None
) -> Solution:
    def residual(reading: Reading) -> float:
        changes = reading().values()
        return math.nan if any(map(math.isnan, changes)) else max(changes)

    def is_over(residual: float) -> bool:
        return not tolerance < residual < math.inf

    highest = 0.0

    def show(steps: int, residual: float) -> None:
        """The bar fills as the residual falls from its highest to the tolerance, on a log scale."""
        nonlocal highest
        done = float(residual <= tolerance)
        if 0 < tolerance < residual < math.inf:
            highest = max(highest, residual)
            done = math.log(highest / residual) / math.log(highest / tolerance)
        draw(done, f"{stepper.name}: {steps:,} steps, residual {residual:.2e}")

    _, inputs = stepper.placed([*call.fields, *call.scalars])
    state, others = tuple(inputs[: call.scheme.num_outputs]), inputs[call.scheme.num_outputs :]
    steps, earlier = 0, None
    with progress_bar(progress) as draw:
        while True:
            batch = min(every, max_steps - steps)
            if batch > 1:
                state = stepper.advance(batch - 1, *state, *others)
            before, state = state, stepper.advance(1, *state, *others)
            reading = sample(
                {f"field {at}": (*pair, "max_abs") for at, pair in enumerate(zip(state, before))}
            )
            steps += batch
            # The batch before is read while this one runs. Only if it looks finished is this one waited for.
            late = None if earlier is None else residual(earlier)
            if late is not None:
                show(steps - batch, late)
            if steps == max_steps or (late is not None and is_over(late) and is_over(residual(reading))):
                show(steps, last := residual(reading))
                return Solution(call.results(state), steps, last, last <= tolerance)
            earlier = reading

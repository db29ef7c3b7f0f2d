"""`om.stencil`: a function of one cell and its neighbours, applied to a whole grid."""

import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any, overload

import torch

from onemesh.science.stencil.boundaries import check_boundary
from onemesh.science.stencil.steady import Solution, converge
from onemesh.science.stencil.stepping import Stepper
from onemesh.science.stencil.trace import Traced, trace


class Stencil:
    """Call it for one step. Tensors of 1 to 3 dimensions are fields, and other arguments are scalars."""

    def __init__(self, function: Callable[..., Any], boundary: Any) -> None:
        self._function, self._boundary, self._signature = function, boundary, inspect.signature(function)
        self.__name__ = getattr(function, "__name__", "stencil")
        functools.update_wrapper(self, function, updated=())

    def __get__(self, instance: Any, owner: type | None = None) -> "Stencil":
        if instance is None:
            return self
        return Stencil(types.MethodType(self._function, instance), self._boundary)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._steps(args, kwargs, 1, None, None)

    def iterate(
        self,
        /,
        *args: Any,
        steps: int,
        halo_depth: int | None = None,
        steps_per_pass: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """Take `steps` steps, in which the results feed the first fields.

        `halo_depth` is the steps between two exchanges, and `steps_per_pass` those in one pass over memory.
        They are chosen if None, and never change a value.
        """
        return self._steps(args, kwargs, _count("steps", steps, 0), halo_depth, steps_per_pass)

    def solve(
        self,
        /,
        *args: Any,
        tolerance: float,
        every: int = 100,
        max_steps: int = 1_000_000,
        progress: bool | None = None,
        halo_depth: int | None = None,
        steps_per_pass: int | None = None,
        **kwargs: Any,
    ) -> Solution:
        """Iterate until a step changes no cell by more than `tolerance`, checked once in `every` steps.

        `progress` shows a bar: by default, in a terminal or a notebook.
        """
        if not tolerance >= 0:
            raise ValueError(f"tolerance must be a number from 0 up, not {tolerance!r}.")
        every, max_steps = _count("every", every, 1), _count("max_steps", max_steps, 1)
        stepper, _ = self._stepper(args, kwargs, True, halo_depth, steps_per_pass)
        return converge(stepper, float(tolerance), every, max_steps, progress)

    def _steps(
        self, args: Any, kwargs: Any, steps: int, halo_depth: int | None, steps_per_pass: int | None
    ) -> Any:
        if torch.compiler.is_compiling():
            # A stencil has its own tracer, which Dynamo must not follow.
            return torch.compiler.disable(self._steps)(args, kwargs, steps, halo_depth, steps_per_pass)
        stepper, call = self._stepper(args, kwargs, steps != 1, halo_depth, steps_per_pass)
        results = stepper.advance(stepper.start, steps)
        return results if call.returns_tuple else results[0]

    def _stepper(
        self, args: Any, kwargs: Any, feeds_back: bool, halo_depth: int | None, steps_per_pass: int | None
    ) -> tuple[Stepper, Traced]:
        if halo_depth is not None:
            halo_depth = _count("halo_depth", halo_depth, 1)
        if steps_per_pass is not None:
            steps_per_pass = _count("steps_per_pass", steps_per_pass, 1)
        try:
            arguments = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}{self._signature}: {error}") from None
        arguments.apply_defaults()
        call = trace(self._function, arguments, self._boundary)
        if feeds_back and call.scheme.num_outputs > call.num_given:
            raise ValueError(
                f"{self.__name__} returns {call.scheme.num_outputs} values but takes {call.num_given} "
                "field(s), so its results cannot feed its next step."
            )
        return Stepper(self.__name__, call, halo_depth, steps_per_pass), call


@overload
def stencil(function: Callable[..., Any], *, boundary: Any = 0) -> Stencil: ...


@overload
def stencil(*, boundary: Any = 0) -> Callable[[Callable[..., Any]], Stencil]: ...


def stencil(function: Callable[..., Any] | None = None, *, boundary: Any = 0) -> Any:
    """Decorates a function that indexes its fields by offset, and returns a cell's new value or values.

    `boundary` is the number outside the grid, "periodic", "replicate" or "reflect". A list has an entry for
    each axis, an entry may be a (low, high) pair, and a dict by argument name gives each field its own.
    """
    check_boundary(boundary)
    if function is None:
        return functools.partial(stencil, boundary=boundary)
    if not callable(function):
        raise TypeError(f"om.stencil decorates a function, not {function!r}: give a boundary as boundary=.")
    return Stencil(function, boundary)


def _count(name: str, value: Any, least: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}.")
    return count

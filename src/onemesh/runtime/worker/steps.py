"""Turns a step, a worker's part of a plan, into a function that runs it with little overhead."""

import contextlib
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from onemesh.devices import cpu_linear
from onemesh.devices.device import begun_checks
from onemesh.layout.strides import dense_strides
from onemesh.nested import leaves
from onemesh.runtime.protocol.commands import Failure, Input, LocalDevice, Piece, Scalar, Site, Step
from onemesh.runtime.protocol.functions import resolve
from onemesh.runtime.worker.values import Handles, Values, allocate, conformed
from onemesh.torch_compat.internals import unwrapped

# Common ops whose Python bindings take the schema's arguments. On small tensors they save a third of a call.
_BINDINGS = {
    **{f"aten.{name}.Tensor": getattr(torch, name) for name in ("add", "sub", "mul", "div")},
    **{f"aten.{name}.default": getattr(torch, name) for name in ("neg", "rsqrt", "t", "addmm", "cat")},
    "aten.unsqueeze.default": torch.unsqueeze,
    "aten.linear.default": cpu_linear.linear,
    "aten.mm.default": cpu_linear.mm,
    **{f"aten.{name}.default": getattr(torch, name) for name in ("sqrt", "tanh", "bmm", "permute")},
    **{f"aten.{name}.Tensor": getattr(torch.Tensor, name) for name in ("add_", "sub_", "mul_", "div_")},
    **{f"aten.{name}.default": getattr(torch.Tensor, name) for name in ("addcmul_", "addcdiv_", "expand")},
    "aten.lerp_.Scalar": torch.Tensor.lerp_,
    "aten.pow.Tensor_Scalar": torch.pow,
    "aten.transpose.int": torch.transpose,
}


def _quickest(step: Step) -> Callable[..., object]:
    name = step.function if isinstance(step.function, str) else ""
    regular = name in _BINDINGS and step.args and not isinstance(step.args[0], Scalar)
    return _BINDINGS[name] if regular else unwrapped(resolve(step.function))


_PLACEHOLDERS = frozenset((Input, Scalar, LocalDevice))
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _may_be_ambiguous(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim in _CHANNELS_LAST and 1 in value.shape


def _unambiguous(x: torch.Tensor) -> torch.Tensor:
    """A piece whose channels are last in memory, with the strides by which torch's kernels recognise that.

    A dimension of size 1 may have any stride. Kernels ask both `is_contiguous`, which ignores that stride, and
    `suggest_memory_format`, which does not. Where the two disagree, some fail and some read the wrong elements.
    """
    order = _CHANNELS_LAST.get(x.ndim)  # Some plans, such as a write through a view, serve all shapes.
    if order is None or x.is_contiguous() or not x.is_contiguous(memory_format=order):
        return x
    batch, *image, channels = dense_strides((len(x), *x.shape[2:], x.shape[1]))
    return x.as_strided(x.shape, (batch, channels, *image))


def caller(step: Step, device: torch.device, ambiguous: Container[int] = ()) -> Callable[..., Any]:
    """`lambda values, handles, scalars: function(...)`, generated, so that no run walks the arguments."""
    constants: list[object] = [_quickest(step)]

    def source(argument: Any) -> str:
        kind = type(argument)
        if kind is Input:
            piece = f"values[handles[{argument.index}]]"
            return f"unambiguous({piece})" if argument.index in ambiguous else piece
        if kind is Scalar:
            return f"scalars[{argument.index}]"
        if (kind is list or kind is tuple) and not _PLACEHOLDERS.isdisjoint(map(type, leaves(argument))):
            return f"[{', '.join(map(source, argument))}]"
        constants.append(device if kind is LocalDevice else argument)
        return f"constant{len(constants) - 1}"

    arguments = [*map(source, step.args)]
    for name, argument in step.kwargs.items():
        arguments.append(f"**{{{name!r}: {source(argument)}}}")
    return _compiled(", ".join(arguments), len(constants))(*constants)


@functools.lru_cache(maxsize=1024)
def _compiled(arguments: str, constants: int) -> Callable[..., Callable[..., Any]]:
    names = ", ".join(f"constant{place}" for place in range(constants))
    text = f"lambda {names}: lambda values, handles, scalars: constant0({arguments})"
    return eval(text, {"unambiguous": _unambiguous})


class Runner:
    """Runs one step, and stores its results or its failure."""

    __slots__ = ("_call", "_device", "_fits", "_shared", "step")

    def __init__(
        self, step: Step, device: Callable[[str], torch.device], shared: dict[Any, Any] | None = None
    ) -> None:
        """The runners of steps that differ only in their sizes keep their functions in one `shared` table."""
        self.step, self._device, self._shared = step, device, shared
        self._call: Callable[..., Any] | None = None
        # Once a run has given one result of the planned shape and dtype: whether another has the planned strides.
        self._fits: Callable[[torch.Tensor], object] | None = None

    def run(
        self, values: Values, inputs: Handles, outputs: Handles, scalars: Sequence[object], site: Site
    ) -> None:
        step = self.step
        try:
            # Built here, so that a function that cannot be loaded fails like any op.
            if self._call is None:
                self.prepare(values, inputs)
            if values.failed:
                for handle in inputs:
                    values[handle]  # A step may ignore an input, but must not hide its failure.
            if values.arriving and step.writes:
                values.before_write(inputs[index] for index in step.writes)
            self.compute(values, inputs, outputs, scalars)
        except Exception as error:
            begun_checks.clear()
            values.fail(self._results(inputs, outputs), values.failure(error, step.name, site))
        else:
            if values.checks.masks or begun_checks:
                values.inherit(inputs, self._results(inputs, outputs), step.name, site)

    __call__ = run

    @property
    def has_run(self) -> bool:
        return self._call is not None

    def compute(
        self, pieces: dict[int, Any], inputs: Handles, outputs: Handles, scalars: Sequence[object]
    ) -> None:
        """The step alone, once it has run. It raises where it fails."""
        result = self._call(pieces, inputs, scalars)  # type: ignore[misc]
        if (fits := self._fits) is not None and fits(result):
            pieces[outputs[0]] = result
        elif outputs:
            self._store(pieces, outputs, result)

    def prepare(self, values: Values, inputs: Handles) -> None:
        read = () if self.step.is_view else inputs
        ambiguous = tuple([place for place, handle in enumerate(read) if _may_be_ambiguous(values[handle])])
        shared = {} if self._shared is None else self._shared
        if ambiguous not in shared:
            shared[ambiguous] = caller(self.step, self._device(self.step.device_type), ambiguous)
        self._call = shared[ambiguous]

    def _store(self, values: dict[int, Any], outputs: Handles, result: Any) -> None:
        pieces = self.step.outputs
        if type(result) is torch.Tensor and len(pieces) == 1 and (piece := pieces[0]):
            stored = values[outputs[0]] = conformed(result, piece)
            if stored is result:
                self._fits = _check_of(piece, result)
        else:
            pairs = [(x, piece) for x, piece in zip(leaves(result), pieces) if piece is not None]
            for handle, (tensor, piece) in zip(outputs, pairs, strict=True):
                values[handle] = conformed(tensor, piece)

    def _results(self, inputs: Handles, outputs: Handles) -> Handles:
        return [*outputs, *(inputs[index] for index in self.step.writes)] if self.step.writes else outputs


def _check_of(piece: Piece, good: torch.Tensor) -> Callable[[torch.Tensor], object]:
    if piece.strides is None:
        return type  # A view may have any.
    return torch.Tensor.is_contiguous if good.is_contiguous() else lambda x: x.stride() == piece.strides


class HealingRunner(Runner):
    """Gives a failed value fresh memory, which the next op overwrites. With a false scalar it takes that back."""

    __slots__ = ("_healed",)

    def __init__(self, step: Step, device: Callable[[str], torch.device]) -> None:
        super().__init__(step, device)
        self._healed: dict[int, Failure] = {}

    def run(
        self, values: Values, inputs: Handles, outputs: Handles, scalars: Sequence[object], site: Site
    ) -> None:
        (handle,), (piece,) = inputs, self.step.outputs
        failure = self._healed.pop(handle, None)
        if not scalars[0]:
            if failure:
                values.fail(inputs, failure)
            return
        if handle in values.arriving:
            values.finish_move(values.arriving[handle])
        if handle in values.checks.masks:
            values.resolve(wait=False)
        if piece is not None and handle in values.failed:
            with contextlib.suppress(RuntimeError):  # With no memory for it, it stays as it is.
                values[handle] = allocate(piece, self._device(self.step.device_type))
                self._healed[handle] = values.failed.pop(handle)

    __call__ = run

"""Turns a step, a worker's part of a plan, into a function that runs it with little overhead."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from onemesh.devices import cpu_linear
from onemesh.devices.device import begun_checks
from onemesh.layout.strides import dense_strides
from onemesh.nested import leaves
from onemesh.runtime.protocol.commands import Input, LocalDevice, Scalar, Site, Step
from onemesh.runtime.protocol.functions import resolve
from onemesh.runtime.worker.values import Handles, Values, conformed
from onemesh.torch_compat.internals import unwrapped

# Common ops whose Python bindings take the schema's arguments. On small tensors they save a third of a call.
_BINDINGS = {
    **{f"aten.{name}.Tensor": getattr(torch, name) for name in ("add", "sub", "mul", "div")},
    **{f"aten.{name}.default": getattr(torch, name) for name in ("neg", "rsqrt", "t", "mm", "addmm", "cat")},
    "aten.unsqueeze.default": torch.unsqueeze,
    "aten.add_.Tensor": torch.Tensor.add_,
    "aten.mul_.Tensor": torch.Tensor.mul_,
    "aten.linear.default": cpu_linear.linear,
    "aten.transpose.int": torch.transpose,
}


def _quickest(step: Step) -> Callable[..., object]:
    name = step.function if isinstance(step.function, str) else ""
    regular = name in _BINDINGS and step.args and not isinstance(step.args[0], Scalar)
    return _BINDINGS[name] if regular else unwrapped(resolve(step.function))


_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _may_be_ambiguous(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim in _CHANNELS_LAST and 1 in value.shape


def _unambiguous(x: torch.Tensor) -> torch.Tensor:
    """A piece whose channels are last in memory, with the strides by which torch's kernels recognise that.

    A dimension of size 1 may have any stride. Kernels ask both `is_contiguous`, which ignores that stride, and
    `suggest_memory_format`, which does not. Where the two disagree, some fail and some read the wrong elements.
    """
    if x.is_contiguous() or not x.is_contiguous(memory_format=_CHANNELS_LAST[x.ndim]):
        return x
    batch, *image, channels = dense_strides((len(x), *x.shape[2:], x.shape[1]))
    return x.as_strided(x.shape, (batch, channels, *image))


def caller(step: Step, device: torch.device, ambiguous: Container[int] = ()) -> Callable[..., Any]:
    """`lambda values, handles, scalars: function(...)`, generated, so that no run walks the arguments."""
    names: dict[str, object] = {"function": _quickest(step), "unambiguous": _unambiguous}

    def source(argument: object) -> str:
        if isinstance(argument, Input):
            piece = f"values[handles[{argument.index}]]"
            return f"unambiguous({piece})" if argument.index in ambiguous else piece
        if isinstance(argument, Scalar):
            return f"scalars[{argument.index}]"
        varies = any(isinstance(item, Input | Scalar | LocalDevice) for item in leaves(argument))
        if varies and (type(argument) is list or type(argument) is tuple):
            return f"[{', '.join(map(source, argument))}]"
        name = f"constant{len(names)}"
        names[name] = device if isinstance(argument, LocalDevice) else argument
        return name

    arguments = [*map(source, step.args), *(f"**{{{k!r}: {source(v)}}}" for k, v in step.kwargs.items())]
    return eval(f"lambda values, handles, scalars: function({', '.join(arguments)})", names)


class Runner:
    """Runs one step, and stores its results or its failure."""

    def __init__(self, step: Step, device: Callable[[str], torch.device]) -> None:
        self.step = step
        self._device = device
        self._call: Callable[..., Any] | None = None
        self._proven = False
        only = step.outputs[0] if len(step.outputs) == 1 else None
        self._view = step.is_view
        self._contiguous = only is not None and only.strides == dense_strides(only.shape)

    def __call__(
        self, values: Values, inputs: Handles, outputs: Handles, scalars: Sequence[object], site: Site
    ) -> None:
        step = self.step
        try:
            if self._call is None:
                # Built here, so that a function that cannot be loaded fails like any op.
                read = () if self._view else inputs
                ambiguous = {i for i, handle in enumerate(read) if _may_be_ambiguous(values[handle])}
                self._call = caller(step, self._device(step.device_type), ambiguous)
            if values.failed:
                for handle in inputs:
                    values[handle]  # A step may ignore an input, but must not hide its failure.
            if values.arriving and step.writes:
                values.before_write(inputs[index] for index in step.writes)
            result = self._call(values, inputs, scalars)
            if self._proven and (self._view or (self._contiguous and result.is_contiguous())):
                values[outputs[0]] = result
            elif outputs:
                pairs = [(x, piece) for x, piece in zip(leaves(result), step.outputs) if piece is not None]
                for handle, (tensor, piece) in zip(outputs, pairs, strict=True):
                    values[handle] = conformed(tensor, piece)
                self._proven = values[outputs[0]] is result
        except Exception as error:
            begun_checks.clear()
            values.fail(self._results(inputs, outputs), values.failure(error, step.name, site))
        else:
            if values.checks.masks or begun_checks:
                values.inherit(inputs, self._results(inputs, outputs), step.name, site)

    def _results(self, inputs: Handles, outputs: Handles) -> Handles:
        return [*outputs, *(inputs[index] for index in self.step.writes)] if self.step.writes else outputs

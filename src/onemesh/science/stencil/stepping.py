"""The controller's side of a stencil's steps, forward and backward: one layout for all fields, one SPMD call."""

import functools
import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch

from onemesh.layout.halos import Tiling
from onemesh.layout.layout import Layout
from onemesh.runtime.controller.answers import Future
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.protocol.commands import Site
from onemesh.runtime.protocol.sites import user_site
from onemesh.science.expressions.tracing import Scalar
from onemesh.science.stencil.scheme import StencilCall
from onemesh.science.stencil.trace import Traced
from onemesh.science.stencil.worker import adjoint, loop
from onemesh.tensors import spmd
from onemesh.tensors.storage import fully_reduced
from onemesh.tensors.tensor import Tensor, layout_of

Fields = tuple[torch.Tensor, ...]
Gradients = Sequence[torch.Tensor | None]
_Kernel = Callable[..., Sequence[torch.Tensor]]
_Outputs = Sequence[tuple[Layout, torch.dtype]]

# The device types for which the user has been warned that there is no compiler.
_warned: set[str] = set()


class Stepper:
    """One call of a stencil, in the layout of its first distributed field, or else in this process."""

    def __init__(self, name: str, call: Traced, halo_depth: int | None, steps_per_pass: int | None) -> None:
        self.name, self.scheme, self._depths = name, call.scheme, (halo_depth, steps_per_pass)
        first = next((field for field in call.fields if isinstance(field, Tensor)), None)
        self.layout = None if first is None else _in_blocks(fully_reduced(first._node).spec.layout)
        fields = tuple(_laid_out(field, self.layout) for field in call.fields)
        self.start, self._coefficients = fields[: self.scheme.num_outputs], fields[self.scheme.num_outputs :]
        self._scalars = [self._scalar(value) for value in call.scalars]

    def advance(self, state: Fields, steps: int) -> Fields:
        inputs = (*state, *self._coefficients, *self._scalars)
        if torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs):
            return _Steps.apply(self, steps, *inputs)
        return self.forward(steps, inputs)

    def forward(self, steps: int, inputs: Sequence[Scalar]) -> Fields:
        outputs = [(self.layout, self.scheme.dtype)] * self.scheme.num_outputs if self.layout else []
        return tuple(self._run(loop.advance, steps, inputs, outputs))

    def backward(
        self, steps: int, inputs: Sequence[Scalar], gradients: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        gradients = [None if each is None else _laid_out(each, self.layout) for each in gradients]
        outputs = [(layout_of(x), x.dtype) for x in compress(inputs, wanted) if isinstance(x, Tensor)]
        results = iter(self._run(adjoint.differentiate, steps, inputs, outputs, gradients, wanted))
        return [next(results) if is_wanted else None for is_wanted in wanted]

    def _run(
        self, function: _Kernel, steps: int, inputs: Sequence[Scalar], outputs: _Outputs, *more: object
    ) -> Sequence[torch.Tensor]:
        count, layout = len(self.scheme.boundaries), self.layout
        arguments = (steps, inputs[:count], inputs[count:], *more)
        if layout is None:
            tiling = Tiling.even(self.scheme.shape, [1] * self.scheme.ndim)
            with torch.no_grad():
                results = function(None, StencilCall(self.scheme, tiling, *self._depths), *arguments)
            device_type = self.start[0].device.type
            _warn_once(device_type, loop.compiler_failure(None, device_type), user_site())
            return results

        # Workers keep the run, so that a call sends only its steps, handles and scalars.
        pool, mesh, key = current_pool(), layout.mesh, (self.scheme, layout, self._depths)
        known = pool.plans.find(key)
        kept = known or spmd.keep(loop.hold, mesh, StencilCall(self.scheme, Tiling.of(layout), *self._depths))
        results = spmd.launch(function, mesh, kept, *arguments, outputs=outputs)
        if known is None and steps:
            pool.plans.add(key, kept)
            reasons = spmd.collect(loop.compiler_failure, mesh, mesh.device_type)
            reasons.add_done_callback(functools.partial(_warn_on_reply, mesh.device_type, user_site()))
        return results

    def _scalar(self, value: Scalar) -> Scalar:
        if not isinstance(value, torch.Tensor):
            return value
        if isinstance(value, Tensor) or value.requires_grad or not value.is_cpu:
            return _laid_out(value, self.layout and Layout.replicated(self.layout.mesh, value.shape))
        return float(value)


def _laid_out(tensor: torch.Tensor, layout: Layout | None) -> torch.Tensor:
    """None stands for this process."""
    if layout is None:
        return tensor.cpu() if isinstance(tensor, Tensor) else tensor
    return spmd.in_layout(tensor, layout)


@functools.lru_cache(maxsize=256)
def _in_blocks(layout: Layout) -> Layout:
    """The nearest layout in which each piece is one block."""
    return layout if all(len(span) < 2 for box in layout.boxes for span in box) else layout.ordered()


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stepper: Stepper, steps: int, *inputs: Scalar) -> Fields:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in inputs))
        ctx.numbers = [None if isinstance(x, torch.Tensor) else x for x in inputs]
        ctx.stepper, ctx.steps = stepper, steps
        return stepper.forward(steps, inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(f"The stencil {ctx.stepper.name} has no second derivative: drop create_graph.")
        inputs = [number if x is None else x for x, number in zip(ctx.saved_tensors, ctx.numbers)]
        return None, None, *ctx.stepper.backward(ctx.steps, inputs, gradients, ctx.needs_input_grad[2:])


def _warn_on_reply(device_type: str, site: Site, reasons: Future[list[str | None]]) -> None:
    if reasons.exception() is None:
        _warn_once(device_type, next(filter(None, reasons.result()), None), site)


def _warn_once(device_type: str, reason: str | None, site: Site) -> None:
    if reason and device_type not in _warned:
        _warned.add(device_type)
        message = f"Stencils run as plain torch ops, which is slower, for want of a compiler: {reason}."
        warnings.warn_explicit(message, RuntimeWarning, *site)

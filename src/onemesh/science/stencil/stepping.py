"""The controller's side of a stencil's steps and of their derivatives: one layout for all fields, and one command."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import handle_torch_function, has_torch_function

from onemesh.compiler.scan.api import scan
from onemesh.layout.halos import Tiling
from onemesh.layout.layout import Layout
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.protocol import commands
from onemesh.runtime.protocol.plans import Steps
from onemesh.runtime.protocol.sites import user_site
from onemesh.science.expressions.tracing import Given, Scalar
from onemesh.science.stencil import derivatives
from onemesh.science.stencil.scheme import Scheme, StencilCall
from onemesh.science.stencil.worker import kernel, loop
from onemesh.tensors import spmd
from onemesh.tensors.storage import fully_reduced
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.values import spec_of
from onemesh.torch_compat import internals

Fields = tuple[torch.Tensor, ...]
Derivatives = Sequence[torch.Tensor | None]

# The device types for which the user has been warned that this process has no compiler.
_warned: set[str] = set()


class Stepper(NamedTuple):
    """Its inputs are the scheme's fields, all of one shape, and then its scalars.

    It runs in the layout of the first distributed field, or else in this process.
    """

    name: str
    scheme: Scheme
    halo_depth: int | None = None
    steps_per_pass: int | None = None

    def advance(self, steps: int, *inputs: Scalar) -> Fields:
        if has_torch_function(inputs):  # So a scan learns which tensors its step has captured.
            return handle_torch_function(self.advance, inputs, steps, *inputs)
        if internals.transforms_active():
            return self._transformed(steps, inputs)
        layout, placed = self.placed(inputs)
        if torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in placed):
            return _Steps.apply(self, steps, *placed)
        return self.run(steps, layout, placed)

    def _transformed(self, steps: int, inputs: Sequence[Scalar]) -> Fields:
        count = self.scheme.num_outputs
        state = tuple(torch.as_tensor(x).clone() for x in inputs[:count]) if not steps else inputs[:count]
        for _ in range(steps):
            state = _TransformedStep.apply(self, 1, *state, *inputs[count:])
        return state  # type: ignore[return-value]

    def placed(self, inputs: Sequence[Any]) -> tuple[Layout | None, list[Any]]:
        count = len(self.scheme.boundaries)
        layouts = [fully_reduced(x._node).spec.layout for x in inputs[:count] if isinstance(x, Tensor)]
        # One that is broadcast says nothing of how the grid should be split.
        own = (x for x in inputs[:count] if isinstance(x, Tensor))
        layouts = [layout for layout, x in zip(layouts, own) if 0 not in x.stride()] or layouts
        layout = _in_blocks(layouts[0]) if layouts else None
        fields = [_laid_out(x, layout) for x in inputs[:count]]
        return layout, [*fields, *(_scalar(x, layout) for x in inputs[count:])]

    def run(self, steps: int, layout: Layout | None, inputs: Sequence[Any]) -> Fields:
        scheme, depths = self.scheme, (self.halo_depth, self.steps_per_pass)
        if layout is None:
            with torch.no_grad():
                results = _alone(scheme, *depths)(steps, *inputs)
            device_type = inputs[0].device.type
            if device_type in loop.compiler_failures and device_type not in _warned:
                _warned.add(device_type)
                warnings.warn_explicit(kernel.without_compiler(device_type), RuntimeWarning, *user_site())
            return tuple(results)

        held = tuple(isinstance(x, Tensor) for x in inputs)
        outputs = [spec_of(current_pool(), layout, scheme.dtype)] * scheme.num_outputs

        def plan() -> Steps:
            grid = Layout(layout.mesh, layout.splits[-scheme.ndim :])
            function = kernel.Kernel(StencilCall(scheme, Tiling.of(grid), *depths), together=True)
            tensors, numbers = (
                map(commands.Input, range(len(held))),
                map(commands.Scalar, range(len(held) + 1)),
            )
            args = (next(numbers), *(next(tensors if is_tensor else numbers) for is_tensor in held))
            results, axes = [spec.output() for spec in outputs], tuple(range(layout.mesh.ndim))
            return Steps(f"the stencil {self.name}", layout.mesh, (function, args, {}), results, (), axes)

        numbers = (steps, *(x for x in inputs if not isinstance(x, Tensor)))
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        return tuple(spmd.run_steps((self, layout, held), plan, tensors, outputs, numbers))

    def derived(self, derivative: derivatives.Derivative, given: Sequence[Any]) -> list[Any]:
        values = list(given)
        for scheme, sources, scalars in derivative.stages:
            fields = [torch.zeros_like(given[0]) if at == derivatives.ZEROS else values[at] for at in sources]
            numbers = [values[x.index] if isinstance(x, Given) else x for x in scalars]
            values += Stepper(f"{self.name}'s derivative", scheme).advance(1, *fields, *numbers)
        return [None if at is None else values[at] for at in derivative.results]


@functools.lru_cache(maxsize=256)
def _alone(scheme: Scheme, halo_depth: int | None, steps_per_pass: int | None) -> kernel.Kernel:
    tiling = Tiling.even(scheme.shape, [1] * scheme.ndim)
    return kernel.Kernel(StencilCall(scheme, tiling, halo_depth, steps_per_pass), together=False)


def _scalar(value: Scalar, layout: Layout | None) -> Scalar:
    if not isinstance(value, torch.Tensor):
        return value
    if isinstance(value, Tensor) or value.requires_grad or not value.is_cpu:
        return _laid_out(value, layout and Layout.replicated(layout.mesh, value.shape))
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


def _save(ctx: Any, stepper: Stepper, steps: int, *inputs: Scalar) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in inputs))
    ctx.numbers = [None if isinstance(x, torch.Tensor) else x for x in inputs]
    ctx.stepper, ctx.steps = stepper, steps


def _saved(ctx: Any) -> list[Any]:
    return [number if x is None else x for x, number in zip(ctx.saved_tensors, ctx.numbers)]


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stepper: Stepper, steps: int, *inputs: Scalar) -> Fields:
        _save(ctx, stepper, steps, *inputs)
        return stepper.run(steps, *stepper.placed(inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        back = _one_step_back if ctx.steps == 1 else functools.partial(_steps_back, ctx.steps)
        return None, None, *back(ctx.stepper, _saved(ctx), gradients, ctx.needs_input_grad[2:])


class _TransformedStep(_Steps):
    """For `torch.func` and forward-mode derivatives. Its way of being called takes longer."""

    @staticmethod
    def forward(stepper: Stepper, steps: int, *inputs: Scalar) -> Fields:  # type: ignore[override]
        return stepper.run(steps, *stepper.placed(inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: object) -> None:
        _save(ctx, *inputs)
        ctx.save_for_forward(*(x if isinstance(x, torch.Tensor) else None for x in inputs[2:]))

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: torch.Tensor | None) -> Fields:
        stepper, inputs = ctx.stepper, _saved(ctx)
        derivative = derivatives.tangent(stepper.scheme, tuple(x is not None for x in tangents))
        zeros = functools.partial(torch.zeros_like, inputs[0], dtype=stepper.scheme.dtype)
        return tuple(
            zeros() if x is None else x.clone() for x in stepper.derived(derivative, [*inputs, *tangents])
        )

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], stepper: Stepper, steps: int, *inputs: Any) -> object:
        def row(index: int) -> list[Scalar]:
            return [x if dim is None else x.select(dim, index) for x, dim in zip(inputs, dims[2:])]

        rows = [stepper.advance(steps, *row(index)) for index in range(info.batch_size)]
        return tuple(map(torch.stack, zip(*rows))), 0


def _one_step_back(
    stepper: Stepper, inputs: Sequence[Any], gradients: Derivatives, wanted: Sequence[bool]
) -> Derivatives:
    derivative = derivatives.adjoint(stepper.scheme, tuple(x is not None for x in gradients), tuple(wanted))
    found = stepper.derived(derivative, [*inputs, *gradients])
    for place, x in enumerate(inputs):
        if found[place] is not None and place >= len(stepper.scheme.boundaries):
            found[place] = found[place].sum(dtype=torch.float64).reshape(x.shape)
        elif wanted[place] and found[place] is None and stepper.scheme.program.offsets(place):
            found[place] = torch.zeros_like(x)  # as through `floor`
    return found


def _steps_back(
    steps: int, stepper: Stepper, inputs: Sequence[Any], gradients: Derivatives, wanted: Sequence[bool]
) -> Derivatives:
    """Takes the steps again, one by one. On workers, a scan keeps few states; in this process, checkpoints do."""
    count, twice = stepper.scheme.num_outputs, torch.is_grad_enabled()
    stride = max(steps if twice or isinstance(inputs[0], Tensor) else math.isqrt(steps), 1)
    starts, states = range(0, max(steps, 1), stride), [inputs[:count]]
    for _ in starts[1:]:
        states.append(stepper.advance(stride, *states[-1], *inputs[count:]))
    totals: list[Any] = [*gradients, *[None] * (len(inputs) - count)]
    for start in reversed(starts):
        with torch.enable_grad():
            own = [x.clone() if twice else x.detach() for x in states.pop()]
            own = [x.to(stepper.scheme.dtype).requires_grad_() for x in own]
            others = [
                x.view_as(x) if is_wanted else x for x, is_wanted in zip(inputs[count:], wanted[count:])
            ]
            step = functools.partial(_step, stepper, others)
            results, _ = scan(step, tuple(own), length=min(stride, steps - start))
        places = [*range(count), *(place for place in range(count, len(inputs)) if wanted[place])]
        ends = [(x, total) for x, total in zip(results, totals) if total is not None and x.requires_grad]
        found = torch.autograd.grad(
            [x for x, _ in ends],
            [[*own, *others][place] for place in places],
            [total for _, total in ends],
            create_graph=twice,
            materialize_grads=True,
        )
        for place, x in zip(places, found):
            totals[place] = x if place < count or totals[place] is None else totals[place] + x
    return [total if is_wanted else None for total, is_wanted in zip(totals, wanted)]


def _step(stepper: Stepper, others: Sequence[Scalar], state: Fields, _: None) -> tuple[Fields, None]:
    return stepper.advance(1, *state, *others), None

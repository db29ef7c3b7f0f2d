"""Joins a compiled graph to autograd: what a forward run saves, and how its backward pass uses that."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from onemesh.compiler.recording import Backward
from onemesh.compiler.stand_ins import Plain
from onemesh.runtime.controller.profiling import note_uncaptured
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, as_plain, uploaded, wrap
from onemesh.tensors.values import Handle, Spec, Value
from onemesh.torch_compat import internals

if TYPE_CHECKING:
    from onemesh.compiler.runs import Compiled

_GONE = object()


_SECOND_TIME = (
    "Trying to backward through the graph a second time: the saved values of a compiled function have been freed. "
    "Give the first backward() retain_graph=True."
)


class Run:
    """What one forward run leaves for its backward pass."""

    def __init__(
        self,
        compiled: "Compiled",
        args: Sequence[Any],
        held: Any,
        floats: list[float],
        numbers: list[Any],
        state: Any,
    ) -> None:
        self.compiled, self.held = compiled, held
        self._args, self._versions = list(args), [_version(arg) for arg in args]
        self._floats, self._numbers, self._random_state = floats, numbers, state

    def backward(self, gradients: Sequence[Any], saved: Callable[[], Any]) -> list[Any]:
        compiled, forward = self.compiled, self.compiled.forward
        slots = [slot for slot, tracked in zip(forward.made, forward.tracked) if tracked]
        gradients = [gradient for gradient, tracked in zip(gradients, forward.tracked) if tracked]
        if all(gradient is None for gradient in gradients):
            return [None] * len(compiled.tracked)
        if torch.is_grad_enabled():
            return self._again(gradients, "its backward pass is itself differentiated")
        values = [g if g is None else _value(g, forward.specs[slot]) for g, slot in zip(gradients, slots)]
        found = compiled.backward(tuple([value.spec if value else None for value in values]), self._floats)
        if isinstance(found, str):
            return self._again(gradients, found)
        tape, command = found
        # Autograd checks the versions of saved results, and hooks bring back what they have put away.
        token: Any = saved()[-1:] if tape.reads_results or self.held is None else ()
        kept = self.held if self.held is not None else getattr(token[0].untyped_storage(), "held", None)
        if kept is None:
            return self._again(gradients, "a hook has replaced what it saved")
        self._check(tape.read_inputs)
        held = {**kept, **dict(zip(tape.tangents, filter(None, values)))}
        for slot in command.inputs:
            if source := compiled.wholes.get(slot):
                held[slot] = compiled.pieces(source, self._args[source.place])
            elif slot not in held:
                raise RuntimeError(_SECOND_TIME)
        command.report()
        last = not internals.keeps_graph()
        command.give(held, self._numbers, last)
        if last:
            self._release(kept, tape)
        return self._gradients(tape, held)

    def _gradients(self, tape: Backward, held: dict[int, Any]) -> list[Any]:
        found: dict[int, torch.Tensor] = {}
        for place, slot in tape.gradients:
            gradient = wrap(Storage(held[slot]))
            if isinstance(given := self.compiled.case.givens[place], Plain):
                gradient = gradient.to_torch().to(given.device) + found.get(place, 0)  # type: ignore[assignment]
            found[place] = gradient
        return [found.get(place) for place in self.compiled.tracked]

    def _release(self, kept: dict[int, Handle], tape: Backward) -> None:
        for slot in tape.spent:
            kept.pop(slot, None)
        sources = self.compiled.forward.sources
        needed = {source.place for slot, source in sources.items() if slot in kept or source.whole}
        self._args = [arg if place in needed else _GONE for place, arg in enumerate(self._args)]

    def _check(self, places: Sequence[int]) -> None:
        for place in places:
            arg, given = self._args[place], self.compiled.case.givens[place]
            if arg is _GONE:
                raise RuntimeError(_SECOND_TIME)
            replaced = getattr(given, "loan", None) and arg._node.current().spec is not given.spec  # type: ignore[union-attr]
            if replaced or _version(arg) != self._versions[place]:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"an input of a compiled function, of shape {tuple(arg.shape)}."
                )

    def _again(self, gradients: Sequence[Any], reason: str) -> list[Any]:
        """Run the forward pass once more, op by op with the same keys, and differentiate that."""
        compiled, case, forward = self.compiled, self.compiled.case, self.compiled.forward
        if forward.written:
            raise RuntimeError(
                f"A compiled function must run again op by op, because {reason}, but it has written to its inputs "
                "(as batch normalisation does). Call it uncompiled."
            )
        self._check(range(len(self._args)))
        note_uncaptured(f"a backward pass: {reason}")
        args, create_graph = self._args[:], torch.is_grad_enabled()
        with torch.enable_grad():
            for place in compiled.tracked:
                args[place] = torch.ops.aten.alias(args[place])
        env = dict(zip(case.inputs, args))
        with torch.random.fork_rng(devices=[]), case.ambient.modes():
            if self._random_state is not None:
                torch.set_rng_state(self._random_state)
            for line in case.lines:
                env[line.node] = line.run(env)
        ends = [env[node] for node, tracked in zip(forward.results.made, forward.tracked) if tracked]
        ends, gradients = zip(*((end, g) for end, g in zip(ends, gradients) if g is not None))  # type: ignore[assignment]
        starts = [args[place] for place in compiled.tracked]
        found = torch.autograd.grad(ends, starts, gradients, create_graph=create_graph, allow_unused=True)
        return [
            gradient if isinstance(start, Tensor) else as_plain(gradient, start.device)
            for start, gradient in zip(starts, found)
        ]


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, made: list[Storage], *inputs: torch.Tensor) -> tuple[Tensor, ...]:
        forward, results = run.compiled.forward, tuple([wrap(storage) for storage in made])
        saved: list[torch.Tensor] = [results[place] for place in forward.saved_results]
        if internals.saved_tensors_are_hooked():
            # Activation checkpointing drops what is saved, and saves it again later. So all goes with one tensor.
            saved.append(torch.empty(1, device="cpu"))
            saved[-1].untyped_storage().held, run.held = run.held, None  # type: ignore[attr-defined]
        ctx.run = run
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[result for result, tracked in zip(results, forward.tracked) if not tracked]
        )
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, None, *ctx.run.backward(gradients, lambda: ctx.saved_tensors)


def _value(gradient: torch.Tensor, result: Spec) -> Value:
    if not isinstance(gradient, Tensor):
        gradient = uploaded(gradient, result.pool, result.layout.reduced())
    return gradient._node.current()


def _version(tensor: Any) -> int:
    return internals.version(tensor) if isinstance(tensor, torch.Tensor) and not tensor.is_inference() else 0

"""Ties the results of a compiled graph's forward run to autograd, and runs its backward pass when that asks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh.compiler.recording import Backward
from onemesh.compiler.runs import Compiled, ForwardRun
from onemesh.compiler.stand_ins import MeshInput, PlainInput
from onemesh.runtime.controller.profiling import note_uncaptured
from onemesh.tensors.sharded_parameters import passes_of
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, as_plain, uploaded, wrap
from onemesh.tensors.values import Handle, Spec, Value
from onemesh.torch_compat import internals

Gradients = Sequence[torch.Tensor | None]

_RELEASED = object()
_SECOND_TIME = (
    "Trying to backward through the graph a second time: the saved values of a compiled function have been freed. "
    "Give the first backward() retain_graph=True."
)


def with_autograd(
    compiled: Compiled, run: ForwardRun, args: Sequence[object], floats: list[float]
) -> Sequence[Tensor]:
    """The tensors that a run on these arguments has made."""
    if not any(compiled.forward.tracked):
        return [wrap(storage) for storage in run.made]
    saved = _Saved(compiled, run, args, floats)
    with torch.enable_grad():
        return _CompiledFunction.apply(saved, run.made, *[args[place] for place in compiled.tracked])


class _Saved:
    """What one forward run leaves for its backward pass."""

    def __init__(self, compiled: Compiled, run: ForwardRun, args: Sequence[Any], floats: list[float]) -> None:
        self.compiled = compiled
        self.held: dict[int, Handle] | None = run.saved
        self._args, self._versions = list(args), [internals.write_count(arg) for arg in args]
        self._floats, self._numbers, self._random_state = floats, run.numbers, run.random_state

    def backward(self, gradients: Gradients, saved: Callable[[], Sequence[torch.Tensor]]) -> Gradients:
        compiled, forward = self.compiled, self.compiled.forward
        slots = [slot for slot, tracked in zip(forward.made, forward.tracked) if tracked]
        gradients = [gradient for gradient, tracked in zip(gradients, forward.tracked) if tracked]
        if all(gradient is None for gradient in gradients):
            return [None] * len(compiled.tracked)
        if torch.is_grad_enabled():
            return self._recompute(gradients, "its backward pass is itself differentiated")
        values = [g if g is None else _value(g, forward.specs[slot]) for g, slot in zip(gradients, slots)]
        # Gradients that are added up over several passes are reduced once, after the last.
        passes = (passes_of(self._args[place]) for place in compiled.tracked)
        reducing = not any(own and own.are_several for own in passes)
        tangents = tuple([value.spec if value else None for value in values])
        found = compiled.backward(tangents, self._floats, reducing)
        if isinstance(found, str):
            return self._recompute(gradients, found)
        recorded, sent = found
        # Autograd checks the versions of saved results, and hooks bring back what they have put away.
        token = saved()[-1:] if recorded.reads_results or self.held is None else ()
        maker, kept = compiled, self.held
        if kept is None:
            maker, kept = getattr(token[0].untyped_storage(), "held", (compiled, None))
        if kept is None or maker is not compiled:  # Another recording numbers its slots in another way.
            return self._recompute(gradients, "a hook has replaced what it saved")
        self._check_unchanged(recorded.read_inputs)
        held = {**kept, **dict(zip(recorded.tangents, filter(None, values)))}
        for slot in sent.inputs:
            if source := compiled.gathered.get(slot):
                held[slot] = compiled.pieces(source, self._args[source.place])
            elif slot not in held:
                raise RuntimeError(_SECOND_TIME)
        sent.report()
        last = not internals.keeps_graph()
        sent.run(held, self._numbers, last)
        if last:
            self._release(kept, recorded)
        return self._gradients(recorded, held)

    def _gradients(self, recorded: Backward, held: dict[int, Any]) -> Gradients:
        found: dict[int, torch.Tensor] = {}
        for place, slot in recorded.gradients:
            gradient = wrap(Storage(held[slot]))
            if isinstance(given := self.compiled.case.signature[place], PlainInput):
                gradient = gradient.to_torch().to(given.device) + found.get(place, 0)  # type: ignore[assignment]
            found[place] = gradient
        return [found.get(place) for place in self.compiled.tracked]

    def _release(self, kept: dict[int, Handle], recorded: Backward) -> None:
        for slot in recorded.spent:
            kept.pop(slot, None)
        sources = self.compiled.forward.sources
        needed = {source.place for slot, source in sources.items() if slot in kept or source.gathered}
        self._args = [arg if place in needed else _RELEASED for place, arg in enumerate(self._args)]

    def _check_unchanged(self, places: Sequence[int]) -> None:
        for place in places:
            arg, given = self._args[place], self.compiled.case.signature[place]
            if arg is _RELEASED:
                raise RuntimeError(_SECOND_TIME)
            replaced = False  # as by `model.to(dtype)`, which leaves the version as it is
            if isinstance(given, MeshInput) and given.sharded:
                replaced = arg._node.current().spec is not given.spec
            if replaced or internals.write_count(arg) != self._versions[place]:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"an input of a compiled function, of shape {tuple(arg.shape)}."
                )

    def _recompute(self, gradients: Gradients, reason: str) -> Gradients:
        """Run the forward pass once more, op by op with the same keys, and differentiate that."""
        compiled, case, forward = self.compiled, self.compiled.case, self.compiled.forward
        if forward.written:
            raise RuntimeError(
                f"A compiled function must run again op by op, because {reason}, but it has written to its inputs "
                "(as batch normalisation does). Call it uncompiled."
            )
        self._check_unchanged(range(len(self._args)))
        note_uncaptured(f"a backward pass: {reason}")
        args, create_graph = self._args[:], torch.is_grad_enabled()
        with torch.enable_grad():
            for place in compiled.tracked:
                args[place] = torch.ops.aten.alias(args[place])
        env = dict(zip(case.inputs, args))
        with torch.random.fork_rng(devices=[]), case.global_state.modes():
            if self._random_state is not None:
                torch.set_rng_state(self._random_state)
            for line in case.lines:
                env[line.node] = line.run(env)
        ends = [env[node] for node, tracked in zip(forward.results.made, forward.tracked) if tracked]
        ends = [end for end, gradient in zip(ends, gradients) if gradient is not None]
        given = [gradient for gradient in gradients if gradient is not None]
        starts = [args[place] for place in compiled.tracked]
        found = torch.autograd.grad(ends, starts, given, create_graph=create_graph, allow_unused=True)
        return [
            gradient if isinstance(start, Tensor) else as_plain(gradient, start.device)
            for start, gradient in zip(starts, found)
        ]


class _CompiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Saved, made: list[Storage], *inputs: torch.Tensor) -> tuple[Tensor, ...]:
        forward, results = run.compiled.forward, tuple([wrap(storage) for storage in made])
        saved: list[torch.Tensor] = [results[place] for place in forward.saved_results]
        if internals.saved_tensors_are_hooked():
            # Activation checkpointing drops what is saved, and saves it again later. So all goes with one tensor.
            saved.append(torch.empty(1, device="cpu"))
            saved[-1].untyped_storage().held, run.held = (run.compiled, run.held), None  # type: ignore[attr-defined]
        ctx.run = run
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        untracked = [result for result, tracked in zip(results, forward.tracked) if not tracked]
        ctx.mark_non_differentiable(*untracked)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Gradients:
        return None, None, *ctx.run.backward(gradients, lambda: ctx.saved_tensors)


def _value(gradient: torch.Tensor, result: Spec) -> Value:
    if not isinstance(gradient, Tensor):
        gradient = uploaded(gradient, result.pool, result.layout.reduced())
    return gradient._node.current()

"""The function that a stencil's command calls on each worker."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from onemesh.comm.communicator import Communicator
from onemesh.devices.kernel_cache import NoCompiler
from onemesh.layout.blocks import volume
from onemesh.runtime.protocol.commands import Notice
from onemesh.runtime.worker.loop import this_worker
from onemesh.runtime.worker.spmd import communicator
from onemesh.science.stencil.scheme import StencilCall
from onemesh.science.stencil.worker import loop
from onemesh.science.stencil.worker.single_step import OVERLAP_FROM, SingleStep

_MOST_IDLE = 64
_MANY_NODES = 44
# A step that is running is out of the table: no other thread shares it, and one that fails is not used again.
idle_steps: dict[tuple["Kernel", int], SingleStep] = {}


@dataclass(eq=False)
class Kernel:
    """Its results may take the memory of the `spare` fields."""

    call: StencilCall
    together: bool  # whether it runs on workers
    spare: Sequence[int] = ()

    def reusing(self, spare: Sequence[int]) -> "Kernel":
        return vars(self).setdefault("_reusing", {}).setdefault(spare, replace(self, spare=spare))

    def __call__(self, steps: int, *inputs: Any) -> list[torch.Tensor] | torch.Tensor:
        """A worker stores a lone result more quickly than a list."""
        scheme, comm = self.call.scheme, communicator() if self.together else None
        count = len(scheme.boundaries)
        fields, scalars = inputs[:count], inputs[count:]
        if fields[0].ndim == len(scheme.shape):
            results = self._advance(comm, steps, fields, scalars, self.spare)
            return results[0] if self.together and len(results) == 1 else results
        if comm is not None:
            comm.connect()
        results = [fields[0].new_empty(fields[0].shape, dtype=scheme.dtype) for _ in scheme.program.outputs]
        for index in itertools.product(*map(range, fields[0].shape[: -scheme.ndim])):
            for result, grid in zip(
                results, self._advance(comm, steps, [x[index] for x in fields], scalars, ())
            ):
                result[index] = grid
        return results

    @property
    def _state(self) -> tuple[int, ...]:
        return tuple(range(self.call.scheme.num_outputs))

    def _is_bound_by_arithmetic(self, comm: Communicator | None) -> bool:
        """Then several steps in a pass save nothing. Between hosts, they still save messages. Alike on all workers."""
        scheme, tiling, *depths = self.call
        is_near = comm is None or comm.is_on_one_host or max(map(volume, tiling.pieces)) >= OVERLAP_FROM
        return len(scheme.program.nodes) >= _MANY_NODES and is_near and not any(depths)

    def _advance(
        self,
        comm: Communicator | None,
        steps: int,
        fields: Sequence[torch.Tensor],
        scalars: Sequence[Any],
        spare: Sequence[int],
    ) -> list[torch.Tensor]:
        first = fields[0]
        if first.is_cpu and steps > 1 and self._is_bound_by_arithmetic(comm):
            state, later = self._advance(comm, 1, fields, scalars, spare), self.reusing(self._state)
            others = [x.to(self.call.scheme.dtype).contiguous() for x in fields[len(state) :]]
            for _ in range(steps - 1):
                state = later._advance(comm, 1, [*state, *others], scalars, later.spare)
            return state
        if first.is_cpu and steps == 1 and first.numel() and "cpu" not in loop.compiler_failures:
            key = self, torch.get_num_threads()
            try:
                step = idle_steps.pop(key, None) or SingleStep(self.call, comm, spare)
            except NoCompiler as error:
                loop.compiler_failures["cpu"] = str(error)
            else:
                results = step(comm, fields, scalars)
                idle_steps[key] = step
                if len(idle_steps) > _MOST_IDLE:
                    idle_steps.pop(next(iter(idle_steps)), None)
                return results
        results = loop.advance(comm, self.call, steps, fields, scalars)
        if self.together and first.device.type in loop.compiler_failures and not vars(self).get("_told"):
            vars(self)["_told"] = True
            this_worker().channel.send(Notice("stencils", without_compiler(first.device.type)))
        return results


def without_compiler(device_type: str) -> str:
    reason = loop.compiler_failures[device_type]
    return f"Stencils run as plain torch ops, which is slower, for want of a compiler: {reason}."

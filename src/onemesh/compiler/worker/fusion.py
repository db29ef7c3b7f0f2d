"""Compiles a stretch of a graph's steps with Inductor. Stretches that do the same work share one kernel."""

import os
import shutil
from collections.abc import Callable, Sequence

import torch

from onemesh import devices
from onemesh.compiler.worker.stretches import Stretch, pieces_of
from onemesh.devices.device import Kernel
from onemesh.errors import first_line
from onemesh.nested import leaves
from onemesh.runtime.protocol.commands import Notice
from onemesh.runtime.worker.settings import settings
from onemesh.runtime.worker.steps import caller
from onemesh.runtime.worker.values import allocate, conformed, memory_of
from onemesh.torch_compat import capture

Tensors = Sequence[torch.Tensor]

_MOST_KERNELS = 512
# Views of other tensors come with whatever strides their owners gave them.
_MOST_VARIANTS = 4


class Compiler:
    """`notify` gets a notice where a stretch has to run op by op."""

    def __init__(self, notify: Callable[[Notice], None]) -> None:
        self._notify = notify
        self._kernels: dict[object, Kernel | None] = {}

    def kernel(self, stretch: Stretch, tensors: Tensors, device: torch.device) -> Kernel | None:
        key = (_outline(stretch), device, settings.key, *((t.shape, t.stride(), t.dtype) for t in tensors))
        if key not in self._kernels:
            if len(self._kernels) >= _MOST_KERNELS:
                del self._kernels[next(iter(self._kernels))]
            try:
                self._kernels[key] = _compiled(stretch, tensors, device)
            except Exception as error:
                self._kernels[key] = None
                self.gave_up(error)
        return self._kernels[key]

    def gave_up(self, error: Exception) -> None:
        cause = first_line(error)[:300]
        text = f"Workers cannot fuse some ops of a compiled graph ({cause}). They run them one by one"
        self._notify(Notice("fusion", f"{text}: the result is right, but slower."))


class Fused:
    """A stretch's kernels, one for each order in memory of its inputs, and for each state of torch's settings."""

    def __init__(self, stretch: Stretch, compiler: Compiler, device: torch.device) -> None:
        self.stretch, self._compiler, self._device = stretch, compiler, device
        self._written = [stretch.inputs.index(slot) for slot in stretch.written]
        made = {
            slot: piece for step in stretch.instructions for slot, piece in zip(step.outputs, pieces_of(step))
        }
        self._pieces = [made[slot] for slot in stretch.outputs]
        self._variants: dict[object, Kernel | None] = {}

    def kernel(self, tensors: Tensors) -> Kernel | None:
        """None if the steps must run one by one on these inputs."""
        if self._written:
            memory = [memory_of(tensor) for tensor in tensors]
            if any(memory.count(memory[place]) > 1 for place in self._written):
                return None
        key = (settings.key, *[None if tensor.is_neg() else tensor.stride() for tensor in tensors])
        if key not in self._variants:
            if len(self._variants) >= _MOST_VARIANTS:
                return None
            self._variants[key] = None if None in key else self._variant(tensors)
        return self._variants[key]

    def abandon(self, error: Exception) -> None:
        self._variants = dict.fromkeys(self._variants)
        self._compiler.gave_up(error)

    def _variant(self, tensors: Tensors) -> Kernel | None:
        integers = any(not tensors[place].is_floating_point() for place in self._written)
        if integers or any(tensor.is_complex() for tensor in tensors):
            return None
        kernel = self._compiler.kernel(self.stretch, tensors, self._device)
        if kernel is None:
            return None
        launches = len(self.stretch.instructions)
        return self._checked(devices.get(self._device).replayed(kernel, self._written, launches))

    def _checked(self, kernel: Kernel) -> Kernel:
        """Inductor may give equal results one buffer, or another order in memory. One run shows if it does."""
        trusted = False

        def run(*tensors: torch.Tensor) -> Tensors:
            nonlocal trusted
            results = kernel(*tensors)
            if trusted:
                return results
            taken, own = set(map(memory_of, tensors)), []
            for result, piece in zip(results, self._pieces, strict=True):
                shared = result.numel() and memory_of(result) in taken
                own.append(
                    allocate(piece, result.device).copy_(result) if shared else conformed(result, piece)
                )
                taken.add(memory_of(result))
            trusted = all(a is b for a, b in zip(own, results))
            return own

        return run


def _outline(stretch: Stretch) -> str:
    """What a stretch computes, whatever its slots."""
    names = {slot: place for place, slot in enumerate(stretch.inputs)}
    lines = []
    for instruction in stretch.instructions:
        lines.append((instruction.parts, instruction.scalars, [names[slot] for slot in instruction.inputs]))
        for slot in instruction.outputs:
            names[slot] = len(names)
    return repr((lines, [names[slot] for slot in stretch.outputs]))


def require_compiler(device: torch.device) -> None:
    """Inductor would say so too, but only after seconds of imports."""
    compiler = os.environ.get("CXX", "g++")
    if devices.get(device).is_host and not shutil.which(compiler):
        raise RuntimeError(f"the C++ compiler {compiler!r} was not found; install g++, or name one in CXX")


def _compiled(stretch: Stretch, tensors: Tensors, device: torch.device) -> Kernel:
    require_compiler(device)

    def compute(*inputs: torch.Tensor) -> list[torch.Tensor]:
        values = dict(zip(stretch.inputs, inputs))
        for instruction in stretch.instructions:
            step = instruction.parts[0]
            result = caller(step, device)(values, instruction.inputs, instruction.scalars)
            pairs = [pair for pair in zip(leaves(result), step.outputs) if pair[1] is not None]
            for slot, (tensor, piece) in zip(instruction.outputs, pairs, strict=True):
                values[slot] = conformed(tensor, piece)
        return [values[slot] for slot in stretch.outputs]

    return capture.inductor(compute, tensors)

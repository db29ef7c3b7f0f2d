"""A model with few of the layers that repeat, and the real layers that each of those stands for."""

import copy
import functools
import itertools
import math
from collections import OrderedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from onemesh.layout.mesh import DeviceMesh
from onemesh.ops.creation.factories import empty
from onemesh.parallel.data.gradients import BUCKET_BYTES
from onemesh.parallel.expert.mixtures import stacked_experts
from onemesh.parallel.hooks import remove_hooks
from onemesh.parallel.pipeline.stages import staged
from onemesh.parallel.structure import Part, parts_of
from onemesh.runtime.worker.routes import MOST_SCATTERS
from onemesh.torch_compat import internals

NO_STACK = -1
_MOST_LAST = 12


class Shortened:
    """Of a stack it keeps the first layer, the last, and one of each kind between them."""

    def __init__(self, model: nn.Module, shorten: bool = True) -> None:
        self._model, self._real = model, list(parts_of(model))
        stacks: dict[str, list[Part]] = {}
        for part in self._real:
            parent = part.name.rpartition(".")[0]
            listed = isinstance(model.get_submodule(parent), nn.ModuleList | nn.Sequential)
            if part.name and part.whole and listed:
                stacks.setdefault(parent, []).append(part)
        self._stands_for = {part: part for part in self._real}
        for layers in stacks.values() if shorten else ():
            self._stands_for |= _representatives(layers)
        self.parts = [part for part in self._real if self._stands_for[part] is part]
        numbers = {part: number for number, layers in enumerate(stacks.values()) for part in layers}
        self.stacks = [numbers.get(part, NO_STACK) for part in self.parts]  # of each part
        with_parameters = (part for part in self._real if any(True for _ in part.parameters()))
        self.most_stages = sum(1 for _ in with_parameters)
        # Of stacked ones. The cost of a list of experts depends on the router's values.
        self.experts = math.gcd(*(len(found.matrices[0]) for found in stacked_experts(model))) or 1
        self.counts = functools.cache(self._counts)

    def _counts(self, stages: int) -> NDArray[np.int64]:
        """By stage and part: how many of the stage's real parts that one stands for."""
        counts, stage_of = np.zeros((stages, len(self.parts)), np.int64), staged(self._real, stages)
        places = {part: place for place, part in enumerate(self.parts)}
        for part in self._real:
            counts[stage_of[part.name], places[self._stands_for[part]]] += 1
        return counts

    def copy(self, mesh: DeviceMesh) -> tuple[nn.Module, list[Part]]:
        """A model of the kept parts, with empty tensors on the mesh, and its counterparts of `parts`."""
        dropped = {id(part.module) for part in self._real} - {id(part.module) for part in self.parts}
        memo: dict[int, object] = dict.fromkeys(dropped)
        kept = [m for part in self.parts for m in (part.module.modules() if part.whole else [part.module])]
        for module in kept:
            own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            for tensor in own:
                memo[id(tensor)] = memo[id(tensor)] if id(tensor) in memo else _empty_like(tensor, mesh)
            for name, value in vars(module).items():
                if name == "_onemesh":
                    memo[id(value)] = None
                elif isinstance(value, torch.Tensor) and id(value) not in memo:
                    plain = type(value) is torch.Tensor and not value.is_meta
                    memo[id(value)] = value.detach().clone() if plain else _empty_like(value, mesh)
        model = copy.deepcopy(self._model, memo)
        for module in kept:
            twin: nn.Module = memo[id(module)]  # type: ignore[assignment]
            remove_hooks(twin)
            if dropped & {id(child) for child in module.children()}:
                children = (child for child in internals.submodules(twin).values() if child is not None)
                renumbered = OrderedDict((str(place), child) for place, child in enumerate(children))
                internals.submodules(twin).clear()
                internals.submodules(twin).update(renumbered)
        return model, [Part(part.name, memo[id(part.module)], part.whole) for part in self.parts]  # type: ignore[arg-type]


def _empty_like(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        raise ValueError("A lazy module has no shapes yet: run the model once before it is planned.")
    made = empty(tensor.shape, dtype=tensor.dtype, device_mesh=mesh)
    return nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made


def _representatives(layers: list[Part]) -> dict[Part, Part]:
    """Layers are alike if their classes, shapes and settings are. They must keep shapes, as runs of them do."""
    kinds = [_kind(layer.module) for layer in layers]
    shapes = [kind[0] for kind in kinds]
    first: dict[object, Part] = {}
    found = {}
    # Gradients wait in buckets. With small layers, several pass backward before that has become steady.
    waiting = itertools.accumulate(sum(p.nbytes for _, p in layer.parameters()) for layer in layers[::-1])
    last = min(1 + sum(nbytes < MOST_SCATTERS * BUCKET_BYTES for nbytes in waiting), _MOST_LAST)
    for place in range(1, len(layers) - last):
        repeats = shapes[place] and shapes[place] in (shapes[place - 1], shapes[place + 1])
        if repeats:
            found[layers[place]] = first.setdefault(kinds[place], layers[place])
    return found


def _kind(layer: nn.Module) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """Numbers that are no shapes do not count, since a layer often knows its index."""
    shapes = tuple((name, p.shape, p.dtype, p.requires_grad) for name, p in layer.named_parameters())
    settings = tuple(
        (type(module), *(value for value in vars(module).values() if isinstance(value, str | bool | tuple)))
        for module in layer.modules()
    )
    return shapes, (repr(settings),)

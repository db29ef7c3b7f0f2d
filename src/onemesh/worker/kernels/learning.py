"""Tasks whose results' shapes the controller learns from the workers: some ops, and `local_map`."""

from collections.abc import Sequence
from typing import Any

import torch

from onemesh import devices
from onemesh.protocol.commands import Step
from onemesh.protocol.nested import leaves
from onemesh.torch_private import version
from onemesh.worker.steps import caller, resolve
from onemesh.worker.values import unshared


def described(results: Sequence[Any], inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Results to keep, and for the controller each one's (shape, strides, dtype), or else (value,)."""
    dense = [
        isinstance(r, torch.Tensor) and r.layout == torch.strided and not r.is_quantized for r in results
    ]
    kept = unshared([result if keep else None for result, keep in zip(results, dense)], list(inputs))
    return kept, [
        (tuple(tensor.shape), tensor.stride(), tensor.dtype)
        if tensor is not None
        else (result.cpu() if isinstance(result, torch.Tensor) else result,)
        for tensor, result in zip(kept, results)
    ]


def learn(comm: Any, step: Step, scalars: Sequence[Any], *inputs: torch.Tensor) -> tuple[Any, Any]:
    """Run an op whose results' shapes only the data can tell."""
    result = caller(step, comm.device)(inputs, range(len(inputs)), scalars)
    kept, descriptions = described(list(leaves(result)), inputs)
    return kept, (_outline(result), descriptions)


def _outline(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(_outline, result))
    return None


def pick(comm: Any, kept: list[Any]) -> list[torch.Tensor]:
    return [tensor for tensor in kept if tensor is not None]


def mapped(comm: Any, function: bytes, key: int, args: Sequence[Any], kwargs: Any) -> tuple[Any, Any]:
    """A user's function. The reply has its results' descriptions, the inputs it wrote to, and whether it drew."""
    inputs = [leaf for leaf in leaves(args, kwargs) if isinstance(leaf, torch.Tensor)]
    generators = [device.generator() for device in devices.in_use()]
    states = [generator.manual_seed(key + comm.rank).get_state() for generator in generators]
    before = list(map(version, inputs))
    result = resolve(function)(*args, **kwargs)
    devices.get(comm.device).synchronize()  # so that a kernel's fault is put down to this function
    kept, descriptions = described(result if isinstance(result, list | tuple) else [result], inputs)
    written = [place for place, tensor in enumerate(inputs) if version(tensor) != before[place]]
    drew = not all(generator.get_state().equal(state) for generator, state in zip(generators, states))
    return kept, (descriptions, written, drew)

"""Kernels that the planner itself needs."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from onemesh.protocol.commands import Step
from onemesh.protocol.nested import leaves
from onemesh.torch_private import lazy_bits, version
from onemesh.worker.steps import caller, resolve
from onemesh.worker.values import memory_of, unshared


def neutral_value(op: str, dtype: torch.dtype) -> Any:
    if op == "sum" and dtype.is_floating_point:
        return -0.0  # adding 0.0 would turn a -0.0 into 0.0
    if op not in ("min", "max"):
        return int(op == "product")
    if dtype == torch.bool:
        return op == "min"
    if dtype.is_floating_point:
        return math.inf if op == "min" else -math.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


def neutral(shapes: Sequence[Any], dtypes: Sequence[Any], op: str, device: torch.device) -> Any:
    """The results of a worker with an empty share."""
    results = [
        None if shape is None else torch.full(shape, neutral_value(op, dtype), dtype=dtype, device=device)
        for shape, dtype in zip(shapes, dtypes)
    ]
    return results[0] if len(results) == 1 else results


def with_zeros(function: Any, places: Sequence[int], /, *args: Any, **kwargs: Any) -> Any:
    return resolve(function)(
        *(torch.zeros_like(a) if i in places else a for i, a in enumerate(args)), **kwargs
    )


def seeded(function: Any, key: int, /, *args: Any, **kwargs: Any) -> Any:
    """A random op on whole inputs: with one seed, every worker draws the same."""
    torch.manual_seed(key)
    return resolve(function)(*args, **kwargs)


def with_default_dtype(function: Any, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    torch.set_default_dtype(dtype)
    try:
        return resolve(function)(*args, **kwargs)
    finally:
        torch.set_default_dtype(torch.float32)


def restore(base: torch.Tensor, reshaped: torch.Tensor) -> None:
    """Carry a write to a reshaped piece over to its base, if the reshape had to copy."""
    if memory_of(base) != memory_of(reshaped):
        base.copy_(reshaped.reshape(base.shape))


def view_with_bits(function: Any, bits: int, tensor: torch.Tensor, /, *args: Any) -> Any:
    """A view that depends on memory. Moves and copies resolve the lazy bits that the user's tensor still has."""
    if lazy_bits(tensor) != bits:
        tensor = tensor.resolve_conj().resolve_neg()
        tensor = tensor.conj_physical().conj() if bits & 1 else tensor
        tensor = torch.ops.aten._neg_view(-tensor) if bits & 2 else tensor
    if not tensor.numel():
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return resolve(function)(tensor, *args)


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
    generators = [torch.default_generator]
    if comm.device.type == "cuda":
        generators.append(torch.cuda.default_generators[comm.device.index])
    states = [generator.manual_seed(key + comm.rank).get_state() for generator in generators]
    before = list(map(version, inputs))
    result = resolve(function)(*args, **kwargs)
    kept, descriptions = described(result if isinstance(result, list | tuple) else [result], inputs)
    written = [place for place, tensor in enumerate(inputs) if version(tensor) != before[place]]
    drew = not all(generator.get_state().equal(state) for generator, state in zip(generators, states))
    return kept, (descriptions, written, drew)

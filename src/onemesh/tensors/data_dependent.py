"""The workers' side of an op whose results' shapes depend on the data: they run it, and describe what came out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from onemesh.comm.communicator import Communicator
from onemesh.nested import leaves
from onemesh.runtime.protocol.commands import Step
from onemesh.runtime.worker.steps import caller
from onemesh.runtime.worker.values import unshared


class Dense(NamedTuple):
    """Describes a result that stays on the worker."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def described(results: Sequence[object], inputs: Sequence[torch.Tensor]) -> tuple[list[Any], list[Any]]:
    """Results to keep, and for the controller each one's `Dense`, or else its value."""
    dense = [
        isinstance(r, torch.Tensor) and r.layout == torch.strided and not r.is_quantized for r in results
    ]
    kept = unshared([result if keep else None for result, keep in zip(results, dense)], list(inputs))
    return kept, [
        Dense(tuple(tensor.shape), tensor.stride(), tensor.dtype)
        if tensor is not None
        else (result.cpu() if isinstance(result, torch.Tensor) else result)
        for tensor, result in zip(kept, results)
    ]


def run_and_describe(
    comm: Communicator, step: Step, scalars: Sequence[object], *inputs: torch.Tensor
) -> tuple[object, object]:
    """Run an op whose results' shapes only the data can tell."""
    result = caller(step, comm.device)(inputs, range(len(inputs)), scalars)
    kept, descriptions = described(list(leaves(result)), inputs)
    return kept, (_outline(result), descriptions)


def _outline(result: object) -> object:
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(_outline, result))
    return None

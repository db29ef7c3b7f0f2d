"""Patches that tell of events for which torch has no hook."""

import functools
import threading
from collections.abc import Callable

import torch
from torch import nn


class _Generator(threading.local):
    saves = 0  # of its state, which every kind of activation checkpointing makes in order to draw again


generator = _Generator()


def count_generator_saves() -> None:
    usual = torch.get_rng_state

    @functools.wraps(usual)
    def get_rng_state() -> torch.Tensor:
        if not torch.compiler.is_dynamo_compiling():
            generator.saves += 1
        return usual()

    torch.get_rng_state = get_rng_state


def on_insert(hook: Callable[[nn.Module, str, nn.Module], None]) -> None:
    """`insert` passes by the hooks for the registration of modules."""

    def patch(kind: type[nn.ModuleList | nn.Sequential]) -> None:
        usual: Callable[..., object] = kind.insert

        @functools.wraps(usual)
        def insert(self: nn.Module, index: int, module: nn.Module) -> object:
            result = usual(self, index, module)
            hook(self, str(index), module)
            return result

        kind.insert = insert  # type: ignore[method-assign, assignment]

    patch(nn.ModuleList)
    patch(nn.Sequential)

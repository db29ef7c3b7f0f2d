"""Runs an op of the user's: its kernel for the mesh's device, as that and its surroundings are at each call."""

import contextlib
import functools
import inspect
import pickle
import random
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from onemesh import devices
from onemesh.nested import leaves, mapped
from onemesh.runtime.controller.api import stand_in
from onemesh.runtime.protocol.functions import shipped
from onemesh.runtime.protocol.sites import LIBRARIES
from onemesh.sharding.custom_ops import function_of
from onemesh.sharding.op_table import Args, Kwargs, Op
from onemesh.tensors import fallback
from onemesh.tensors.dispatch import run
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat import internals

_MOST_VERSIONS = 16


def _generators() -> tuple[object, ...]:
    states = [
        devices.get(device.where).generator().get_state().numpy().tobytes() for device in devices.in_use()
    ]
    return *states, random.getstate(), pickle.dumps(np.random.get_state())


def drawing_nothing(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """On a worker, whose own generators would give each replica other numbers."""
    before, result = _generators(), function(*args, **kwargs)
    if _generators() != before:
        raise RuntimeError(
            "it has drawn random numbers, which onemesh did not foresee: define it with "
            "tags=[torch.Tag.nondeterministic_seeded]"
        )
    return result


def treatment_of(op: Op) -> Callable[[Args, Kwargs], object]:
    @functools.lru_cache(_MOST_VERSIONS)
    def version(pickled: bytes, is_random: bool) -> Op:
        """Split by a rule, a random op would draw the same numbers for every piece."""
        return replace(op, function=pickled, is_random=is_random, rule=None if is_random else op.rule)

    probed: dict[object, bool] = {}

    def treatment(args: Args, kwargs: Kwargs) -> object:
        given = list(leaves(args, kwargs))
        mesh = next(x.device_mesh for x in given if isinstance(x, Tensor))
        function = function_of(op.func, mesh.device_type)
        assert function is not None
        if fallback.recorded.reports is not None and stand_in.get() is None and _reads_data(function, set()):
            raise RuntimeError(f"{op.name} reads variables of its surroundings, which may change")
        pickled = shipped(functools.partial(drawing_nothing, function), function)
        key = hash(pickled), *(bool(x) if isinstance(x, int | float) else x is None for x in given)
        if not op.is_random and key not in probed:
            if len(probed) > _MOST_VERSIONS:
                probed.clear()
            probed[key] = _draws(function, args, kwargs)
        is_random = op.is_random or probed[key]
        return run(version(shipped(function) if is_random else pickled, is_random), args, kwargs)

    return treatment


def _reads_data(function: FunctionType | Any, seen: set[object]) -> bool:
    """Whether the user's function, or one that it calls, names anything outside itself but code."""
    if function in seen or function.__code__.co_filename.startswith(LIBRARIES):
        return False
    seen.add(function)
    outside = inspect.getclosurevars(function)
    return any(
        _reads_data(thing, seen) if isinstance(thing, FunctionType) else not isinstance(thing, _CODE)
        for thing in (*outside.nonlocals.values(), *outside.globals.values())
    )


_CODE = (ModuleType, type, type(len))


class _Draws(BaseException):
    pass


def _draws(function: Callable[..., object], args: Args, kwargs: Kwargs) -> bool:
    """Runs it on meta tensors, as far as it gets."""

    def watch(func: internals.OpOverload, *_: object) -> None:
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name():
            raise _Draws

    def on_meta(x: object) -> object:
        return torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, torch.Tensor) else x

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        before = _generators()
        try:
            with (
                contextlib.suppress(Exception),
                internals.usual_dispatch(),
                internals.watching(watch),
                torch.device("meta"),
            ):
                function(*mapped(args, on_meta), **mapped(kwargs, on_meta))
        except _Draws:
            return True
        return _generators() != before

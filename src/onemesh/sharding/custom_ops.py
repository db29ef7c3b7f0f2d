"""Finds the Python function behind an op of the user's, so that workers can run it."""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType, FunctionType

import torch

from onemesh.nested import leaves
from onemesh.torch_compat import internals

_SAMPLES = {"int": 0, "float": 0.0, "number": 0, "bool": False, "str": "", "Device": torch.device("cpu")}


class _Reached(Exception):
    pass


def function_of(op: internals.OpOverload, device_type: str = "cpu") -> Callable[..., object] | None:
    """None if the kernel is not a Python function, as that of a C++ extension is not."""
    return internals.custom_op_function(op, device_type) or _registered(
        op, device_type, internals.kernel_table(op)
    )


@functools.lru_cache(maxsize=256)
def _registered(op: internals.OpOverload, device_type: str, table: str) -> Callable[..., object] | None:
    kernel = internals.python_kernel(op, device_type, table)
    return _called_by(kernel, internals.schema(op).arguments) if kernel else None


def _called_by(
    kernel: Callable[..., object], arguments: Sequence[torch.Argument]
) -> Callable[..., object] | None:
    """`torch.library.impl` keeps its function where Python cannot read it. So start a call, and stop it at once."""
    samples = {argument.name: _sample(str(argument.type)) for argument in arguments}
    tensor = next((value for value in samples.values() if isinstance(value, torch.Tensor)), None)
    entered: list[tuple[CodeType, dict[str, object]]] = []

    def stop(frame: FrameType, event: str, _: object) -> None:
        # Finalizers may run at any time.
        if event == "call" and (tensor is None or any(x is tensor for x in leaves(dict(frame.f_locals)))):
            entered.append((frame.f_code, dict(frame.f_locals)))
            raise _Reached

    profiler = sys.getprofile()
    with contextlib.suppress(_Reached, RuntimeError, TypeError):
        sys.setprofile(stop)
        try:
            kernel(**samples)
        finally:
            sys.setprofile(profiler)
    if not entered:
        return None
    code, names = entered[0]
    given = [names[name] for name in code.co_varnames[: code.co_argcount]]
    # A method or a partial has arguments in front that the function alone would lack.
    if (
        tensor is not None
        and given
        and not any(a is b for a, b in zip(given, samples.values()) if b is tensor)
    ):
        return None
    found = [
        function
        for function in gc.get_referrers(code)
        if isinstance(function, FunctionType)
        and all(
            cell.cell_contents is names[n] for n, cell in zip(code.co_freevars, function.__closure__ or ())
        )
        and all(a is b for a, b in zip(given[len(samples) :][::-1], (function.__defaults__ or ())[::-1]))
    ]
    return found[0] if len(found) == 1 else None


def _sample(kind: str) -> object:
    if kind == "Tensor":
        return torch.empty(0, device="cpu")
    return [] if kind.startswith("List[") else _SAMPLES.get(kind)

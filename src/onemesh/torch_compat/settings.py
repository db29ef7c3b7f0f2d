"""Reads and sets torch's process-wide settings that change results. The public getters take five times as long."""

import contextlib
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend

_C: Any = torch._C


class _Setting(NamedTuple):
    get: Callable[[], object]
    set: Callable[..., None]


def _named(name: str) -> _Setting:
    return _Setting(getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}"))


def _paired(name: str) -> _Setting:
    return _Setting(getattr(_C, f"_get_{name}"), lambda pair: getattr(_C, f"_set_{name}")(*pair))


def _precision(*where: str) -> _Setting:
    getter, setter = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    return _Setting(partial(getter, *where), partial(setter, *where))


def _determinism() -> tuple[bool, bool]:
    return _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()


ATTENTION = {
    backend.value: _Setting(getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}"))
    for name, backend in (
        ("math", SDPBackend.MATH),
        ("flash", SDPBackend.FLASH_ATTENTION),
        ("mem_efficient", SDPBackend.EFFICIENT_ATTENTION),
        ("cudnn", SDPBackend.CUDNN_ATTENTION),
    )
}
_PRECISIONS = [
    _precision("generic", "all"),
    *(_precision(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")),
]
_SETTINGS = [
    _Setting(torch.get_default_dtype, torch.set_default_dtype),
    _Setting(_determinism, lambda pair: _C._set_deterministic_algorithms(pair[0], warn_only=pair[1])),
    *map(_named, ("deterministic_fill_uninitialized_memory", "cudnn_deterministic", "mkldnn_deterministic")),
    *map(_named, ("cudnn_enabled", "cudnn_benchmark", "mkldnn_enabled", "cublas_allow_fp16_accumulation")),
    *(_paired(f"cublas_allow_{half}_reduced_precision_reduction") for half in ("fp16", "bf16")),
    *map(_named, ("sdp_priority_order", "math_sdp_allow_fp16_bf16_reduction")),
    *ATTENTION.values(),
    *_PRECISIONS,
]
_GETTERS = [setting.get for setting in _SETTINGS]
# The older names of the precisions. To read one raises once the newer ones have been set otherwise.
_OLDER = [_named("float32_matmul_precision"), _named("cudnn_allow_tf32")]


class Settings(NamedTuple):
    values: list[object]
    older: list[object]


def values() -> list[object]:
    """Quick, and equal for as long as no setting changes. The first is the default dtype."""
    return list(map(operator.call, _GETTERS))


def read() -> Settings:
    older: list[object] = [None] * len(_OLDER)
    for place, setting in enumerate(_OLDER):
        with contextlib.suppress(RuntimeError):
            older[place] = setting.get()
    return Settings(values(), older)


def change(before: Settings, after: Settings) -> None:
    """Set what differs. The rest is left alone, since torch itself reorders attention's kernels to suit a card."""
    for setting, old, new in zip(_OLDER, before.older, after.older):
        if new is not None and new != old:
            setting.set(new)
    for setting, old, new in zip(_SETTINGS, before.values, after.values):
        if new != (setting.get() if setting in _PRECISIONS else old):
            setting.set(new)


def attention_backends() -> tuple[int, ...]:
    """The kernels that attention may use, in the order of preference."""
    return tuple([b for b in _C._get_sdp_priority_order() if b in ATTENTION and ATTENTION[b].get()])

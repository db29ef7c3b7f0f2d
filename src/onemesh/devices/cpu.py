"""The CPU as a device. Work is done when its call returns, so streams and events have nothing to do."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onemesh.devices.device import Device, Event, Kernel, Stream
from onemesh.topology.detect import memory_bytes
from onemesh.torch_compat import allocations, attention


class _Finished:
    """Stands for every stream and event."""

    def query(self) -> bool:
        return True

    def record_event(self) -> Event:
        return self

    def synchronize(self) -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, other: Stream) -> None:
        pass


_FINISHED = _Finished()


class Cpu(Device):
    is_host = flexible_norms = True
    # Inductor would only call the products, and short kernels repeat from layer to layer, so each is compiled once.
    fuses_products = False
    float_only_ops = frozenset()
    fused_attention = attention.ON_CPU

    def statistics_dtype(self, x: torch.dtype, weights: torch.dtype) -> torch.dtype:
        return weights

    def count(self) -> int:
        return len(os.sched_getaffinity(0))

    def memory_bytes(self) -> int:
        return memory_bytes()

    def card(self) -> None:
        return None

    def missing_kernels(self) -> frozenset[str]:
        return frozenset()

    def is_started(self) -> bool:
        return True

    def current(self) -> torch.device:
        return torch.device("cpu")

    def select(self) -> torch.device:
        return self.current()

    def is_lost(self) -> bool:
        return False

    def generator(self) -> torch.Generator:
        return torch.default_generator

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor

    def download(self, tensor: Tensor) -> tuple[Tensor, Event]:
        return tensor.clone(), _FINISHED

    def check(self, values: Tensor, validate: Callable[[Any], None]) -> None:
        validate(values.tolist())

    def watching_memory(self, report: Callable[[int], None]) -> contextlib.AbstractContextManager[None]:
        return allocations.watched(report)

    def keep_for_current_stream(self, tensor: Tensor) -> None:
        pass

    def current_stream(self) -> Stream:
        return _FINISHED

    def new_stream(self) -> Stream:
        return _FINISHED

    def using(self, stream: Stream) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        pass

    def replayed(self, kernel: Kernel, written: Sequence[int], launches: int) -> Kernel:
        return kernel

    def has_grouped_mm(self, a: Tensor, b: Tensor) -> bool:
        return False

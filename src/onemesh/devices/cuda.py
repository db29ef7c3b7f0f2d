"""A GPU as a device: NVIDIA's through CUDA, or AMD's through the same calls."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from onemesh.devices.cuda_graphs import Replayed
from onemesh.devices.device import Card, Check, Device, Event, Kernel, Stream, begun_checks
from onemesh.torch_compat import attention, internals

# torch keeps pinned memory for reuse and never gives it back, so a large tensor goes through it in parts.
_MOST_PINNED_BYTES = 16 << 20
_FLOAT_ONLY = """
    mm bmm addmm addbmm baddbmm mv addmv dot vdot linear _trilinear convolution avg_pool2d avg_pool3d
    max_pool2d_with_indices max_pool3d_with_indices
"""


class Cuda(Device):
    is_host = flexible_norms = False
    fuses_products = True
    float_only_ops = frozenset(f"aten.{name}.default" for name in _FLOAT_ONLY.split())
    fused_attention = attention.ON_CUDA

    def statistics_dtype(self, x: torch.dtype, weights: torch.dtype) -> torch.dtype:
        return torch.promote_types(x, torch.float32)

    def count(self) -> int:
        return torch.cuda.device_count()

    def memory_bytes(self) -> int:
        return torch.cuda.get_device_properties(self.where).total_memory

    def card(self) -> Card:
        card: Any = torch.cuda.get_device_properties(self.where)
        bus = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
        return Card(str(card.uuid), bus)

    def missing_kernels(self) -> frozenset[str]:
        return internals.only_on_cpu("CUDA")

    def is_started(self) -> bool:
        return torch.cuda.is_initialized()

    def current(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    def select(self) -> torch.device:
        torch.cuda.set_device(self.where)
        return self.current()

    def is_lost(self) -> bool:
        """An assert or an illegal address in a kernel ends the context, and every call then gives its error."""
        try:
            torch.cuda.current_stream(self.where).query()
        except RuntimeError:
            return True
        return False

    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.where.index]

    def upload(self, tensor: Tensor) -> Tensor:
        """From pageable memory, a copy would first wait for the stream to drain."""
        if tensor.nbytes <= _MOST_PINNED_BYTES:
            return tensor.contiguous().pin_memory().to(self.where, non_blocking=True)
        result, step = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.where), _MOST_PINNED_BYTES
        for room, part in zip(*(x.reshape(-1).split(step // tensor.itemsize) for x in (result, tensor))):
            room.copy_(part.pin_memory(), non_blocking=True)
        return result

    def download(self, tensor: Tensor) -> tuple[Tensor, Event]:
        return tensor.to("cpu", non_blocking=True), self.current_stream().record_event()

    def check(self, values: Tensor, validate: Callable[[Any], None]) -> None:
        copy, arrival = self.download(values)

        def verify() -> None:
            arrival.synchronize()
            validate(copy.tolist())

        begun_checks.append(Check(arrival.query, verify))

    @contextlib.contextmanager
    def watching_memory(self, report: Callable[[int], None]) -> Iterator[None]:
        torch.cuda.reset_peak_memory_stats(self.where)
        before = torch.cuda.memory_allocated(self.where)
        yield
        report(torch.cuda.max_memory_allocated(self.where) - before)

    def keep_for_current_stream(self, tensor: Tensor) -> None:
        tensor.record_stream(torch.cuda.current_stream(self.where))

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self.where)

    def new_stream(self) -> Stream:
        return torch.cuda.Stream(self.where, priority=-1)

    def using(self, stream: Any) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(stream)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.where)

    def replayed(self, kernel: Kernel, written: Sequence[int], launches: int) -> Kernel:
        return Replayed(kernel, written, launches)

    def has_grouped_mm(self, a: Tensor, b: Tensor) -> bool:
        """On other cards, and for other dtypes, torch loops over groups that it has read on the host."""
        recent = not torch.version.hip and torch.cuda.get_device_capability(self.where)[0] in (9, 10)
        return recent and all(x.dtype == torch.bfloat16 and _is_aligned(x) for x in (a, b))


def _is_aligned(x: Tensor) -> bool:
    """Whether each row of the matrices, or else each column, is dense and starts on a multiple of 16 bytes."""
    (height, width), (down, across) = x.shape[-2:], x.stride()[-2:]
    dense = (across == 1 and down >= width) or (down == 1 and across >= height)
    steps = (*x.stride()[:-2], max(down, across))
    return dense and not any(step * x.itemsize % 16 for step in steps) and not x.data_ptr() % 16

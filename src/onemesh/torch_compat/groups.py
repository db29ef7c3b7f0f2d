"""The private side of torch.distributed: NCCL groups outside its registry, and groups written in Python."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import Backend
from torch.distributed import ProcessGroup, Store, Work


def nccl_group(store: Store, rank: int, size: int, device: torch.device, timeout: timedelta) -> ProcessGroup:
    """A connected NCCL (or RCCL) group, outside torch.distributed's registry."""
    options = torch.distributed.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout
    backend = torch.distributed.ProcessGroupNCCL(store, rank, size, options)
    backend.eager_connect_single_device(device)
    return wrap_backend(backend, store, device, ProcessGroup.BackendType.NCCL)


def wrap_backend(
    backend: Backend, store: Store, device: torch.device, kind: ProcessGroup.BackendType
) -> ProcessGroup:
    group = ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    return group


def grouped_transfers(
    group: ProcessGroup, device: torch.device, transfers: Iterable[tuple[bool, Any, torch.Tensor]]
) -> list[Work]:
    """Start `(sending, peer, tensor)` transfers together, as NCCL needs if they are not to deadlock."""
    coalesce = group._get_backend(device).supports_coalescing
    if coalesce:
        group._start_coalescing(device)
    works = [(group.send if sending else group.recv)([x], peer, 0) for sending, peer, x in transfers]
    return [group._end_coalescing(device)] if coalesce else works


def abort_together(groups: Sequence[ProcessGroup], device: torch.device) -> None:
    """One NCCL communicator's abort waits for the kernels of others, which may be stuck too."""
    backend = groups[0]._get_backend(device)
    getattr(backend, "_group_start", lambda: None)()
    for group in groups:
        group.abort()
    getattr(backend, "_group_end", lambda: None)()


def flat_collective(group: ProcessGroup, name: str) -> Callable[..., Work]:
    """A group's all_gather or reduce_scatter on single tensors. They have public names from torch 2.13."""
    older = {"all_gather": "_allgather_base", "reduce_scatter": "_reduce_scatter_base"}[name]
    return getattr(group, f"{name}_single", None) or getattr(group, older)


class PythonWork:
    """The private name by which torch.distributed asks a `Work` for its sender."""

    def _source_rank(self: Any) -> int:
        return self.source_rank()


class PythonGroup:
    """The private names by which torch calls a process group, for one with no C++ backend inside."""

    supports_splitting = supports_coalescing = False

    @property
    def _device_types(self) -> list[torch.device]:
        """Empty while torch sets the group up, or 2.16 attaches a flight recorder, which needs a C++ backend."""
        known = self in torch.distributed.distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("cuda")] if known else []

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _allgather_base(self: Any, *arguments: object) -> Work:
        return self.all_gather_single(*arguments)

    def _reduce_scatter_base(self: Any, *arguments: object) -> Work:
        return self.reduce_scatter_single(*arguments)

    def _start_coalescing(self, device: torch.device) -> None:
        """Calls start one by one, as ever."""

    def _end_coalescing(self: Any, device: torch.device) -> Work:
        return self.calls_in_flight()

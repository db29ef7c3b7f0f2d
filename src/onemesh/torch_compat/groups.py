"""The private side of torch.distributed: NCCL groups outside its registry, and groups written in Python."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d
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


is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def other_backends(
    store: Store, rank: int, size: int, timeout: timedelta
) -> tuple[list[str], dict[str, ProcessGroup]]:
    """While torch makes a group: the devices that are ours, and a group for each that has another backend.

    torch tells a backend nothing of the others, so they are read from its frame.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    config = frame and frame.f_locals.get("backend_config")
    chosen = config.get_device_backend_map() if config else {"cpu": "onemesh", "cuda": "onemesh"}
    others = {}
    for kind, name in chosen.items():
        own = torch.distributed.PrefixStore(f"{kind} beside onemesh/", store)
        if name == "gloo":
            backend: Backend = torch.distributed.ProcessGroupGloo(own, rank, size, timeout)
            others[kind] = wrap_backend(backend, own, torch.device(kind), ProcessGroup.BackendType.GLOO)
        elif name == "nccl" and torch.distributed.is_nccl_available():
            options = torch.distributed.ProcessGroupNCCL.Options()
            options._timeout = timeout
            backend = torch.distributed.ProcessGroupNCCL(own, rank, size, options)
            others[kind] = wrap_backend(backend, own, torch.device(kind), ProcessGroup.BackendType.NCCL)
        elif name != "onemesh":
            raise ValueError(
                f"Beside onemesh, a backend string may name gloo, or nccl where torch has it, not {name}."
            )
    return [kind for kind in chosen if kind not in others], others


@functools.cache
def serve_gathers_into(kind: type[ProcessGroup]) -> torch.library.Library:
    """The functional `all_gather_into_tensor_out` calls a method that torch lets no Python class override."""
    op, library = (
        torch.ops._c10d_functional.all_gather_into_tensor_out.default,
        torch.library.Library("_c10d_functional", "IMPL"),
    )

    def gather(input: torch.Tensor, size: int, name: Any, *, out: torch.Tensor) -> torch.Tensor:
        group: Any = name
        if isinstance(name, str):
            group = c10d._resolve_process_group(group)
        if not isinstance(group, kind):
            return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, input, size, name, out=out)
        c10d._register_work(out, group.all_gather_single(out, input.contiguous()))
        return out

    for key in ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", gather, key)
    return library


class PythonWork:
    """The private name by which torch.distributed asks a `Work` for its sender."""

    def _source_rank(self: Any) -> int:
        return self.source_rank()


class PythonGroup:
    """The private names by which torch calls a process group, for one with no C++ backend inside."""

    supports_splitting = supports_coalescing = False
    own_devices: list[str]
    others: dict[str, ProcessGroup]  # by the type of device that each serves

    @property
    def _device_types(self) -> list[torch.device]:
        """Empty while torch sets the group up, or 2.16 attaches a flight recorder, which needs a C++ backend."""
        known = self in torch.distributed.distributed_c10d._world.pg_map
        return [torch.device(kind) for kind in (*self.own_devices, *self.others)] if known else []

    def _get_backend(self, device: torch.device) -> Any:
        return self.others[device.type]._get_backend(device) if device.type in self.others else self

    def _allgather_base(self: Any, *arguments: object) -> Work:
        return self.all_gather_single(*arguments)

    def _reduce_scatter_base(self: Any, *arguments: object) -> Work:
        return self.reduce_scatter_single(*arguments)

    def _start_coalescing(self, device: torch.device) -> None:
        """Our own calls start one by one, as ever."""
        if device.type in self.others:
            self.others[device.type]._start_coalescing(device)

    def _end_coalescing(self: Any, device: torch.device) -> Work:
        other = self.others.get(device.type)
        return other._end_coalescing(device) if other else self.calls_in_flight()

"""Every use of torch's private API, so that a new torch is checked in one place."""

from typing import Any

import torch


def gloo_group(store: Any, rank: int, size: int, device: Any, timeout: Any) -> Any:
    """A Gloo group on a given device, outside torch.distributed's registry."""
    options = torch.distributed.ProcessGroupGloo._Options()
    options._devices, options._timeout, options._threads = [device], timeout, 1
    return torch.distributed.ProcessGroupGloo(store, rank, size, options)


def nccl_group(store: Any, rank: int, size: int, device: torch.device, timeout: Any) -> Any:
    """A connected NCCL (or RCCL) group, outside torch.distributed's registry."""
    options = torch.distributed.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout
    backend = torch.distributed.ProcessGroupNCCL(store, rank, size, options)
    backend.eager_connect_single_device(device)
    return wrap_backend(backend, store, device, torch.distributed.ProcessGroup.BackendType.NCCL)


def wrap_backend(backend: Any, store: Any, device: torch.device, kind: Any) -> Any:
    group = torch.distributed.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    return group


def grouped_transfers(group: Any, device: torch.device, transfers: Any) -> list[Any]:
    """Start `(sending, peer, tensor)` transfers together, as NCCL needs if they are not to deadlock."""
    coalesce = group._get_backend(device).supports_coalescing
    if coalesce:
        group._start_coalescing(device)
    works = [
        (group.send if sending else group.recv)([tensor], peer, 0) for sending, peer, tensor in transfers
    ]
    return [group._end_coalescing(device)] if coalesce else works


def flat_collective(group: Any, name: str) -> Any:
    """A group's all_gather or reduce_scatter on single tensors. They have public names from torch 2.13."""
    older = {"all_gather": "_allgather_base", "reduce_scatter": "_reduce_scatter_base"}[name]
    return getattr(group, f"{name}_single", None) or getattr(group, older)

"""Registers the "onemesh" backend when torch is imported, through the `torch.backends` entry point."""

from contextlib import suppress
from typing import Any


def _create(options: Any, _: Any) -> Any:
    from onemesh.comm.backend import ProcessGroup

    ranks = tuple(options.global_ranks_in_group or range(options.group_size))
    return ProcessGroup(options.store, options.group_rank, ranks, options.timeout, options.group_id)


def register() -> None:
    """An error here would break `import torch` for programs that have no use for onemesh."""
    with suppress(Exception):
        import torch.distributed as dist

        dist.Backend.register_backend("onemesh", _create, extended_api=True, devices=["cpu", "cuda"])

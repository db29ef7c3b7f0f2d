"""Every use of torch's private API, so that a new torch is checked in one place."""

from typing import Any

import torch


def gloo_group(store: Any, rank: int, size: int, device: Any, timeout: Any) -> Any:
    """A Gloo group on a given device, outside torch.distributed's registry."""
    options = torch.distributed.ProcessGroupGloo._Options()
    options._devices, options._timeout, options._threads = [device], timeout, 1
    return torch.distributed.ProcessGroupGloo(store, rank, size, options)

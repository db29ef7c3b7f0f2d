"""One interface to CPUs and GPUs: memory, streams, kernels, and the facts that plans depend on.

Start with `device.py`. Other packages ask a `Device` for what they need, and never which kind it is.
"""

import functools

import torch

from onemesh.devices.cpu import Cpu
from onemesh.devices.cuda import Cuda
from onemesh.devices.device import Device

_KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda}


@functools.cache
def get(where: torch.device | str) -> Device:
    """A device, such as a tensor's or a mesh's. Making one touches no hardware, so a controller may ask any."""
    where = torch.device(where)
    if where.type not in _KINDS:
        raise ValueError(f"onemesh runs on 'cpu' and 'cuda', not on {where.type!r}.")
    return _KINDS[where.type](where)


def in_use() -> list[Device]:
    """The CPU, and this thread's GPU if the process has begun to use one."""
    return [get(get(kind).current()) for kind in _KINDS if get(kind).is_started()]

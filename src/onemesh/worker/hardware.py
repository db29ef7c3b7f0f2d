"""What a worker finds on its own host, and its pinning to part of it."""

import contextlib
import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from onemesh.comm.address import machine_id
from onemesh.protocol.commands import Card, Cores
from onemesh.topology.detect import detect_machine
from onemesh.topology.machine import Machine


def cores() -> Cores:
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    most = int(threads) if threads.isdecimal() and int(threads) else math.inf
    return Cores(machine_id().partition("/")[0], frozenset(os.sched_getaffinity(0)), _quota(), most)


def _quota() -> float:
    """The cores' worth of time that a container may use."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (
                int(word) for name in files for word in Path("/sys/fs/cgroup", name).read_text().split()
            )
            if quota > 0:
                return quota / period
    return math.inf


def gpus() -> tuple[list[Card], Machine]:
    """The cards that this process may use, by torch's index, and the host that they are in."""
    import torch

    cards = []
    for index in range(torch.cuda.device_count()):
        card: Any = torch.cuda.get_device_properties(index)
        bus = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
        cards.append(Card(str(card.uuid), bus))
    return cards, detect_machine() if cards else Machine()


def pin(cpus: Collection[int]) -> None:
    """Every thread, since each has an affinity of its own. New ones inherit it."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(int(thread), cpus)

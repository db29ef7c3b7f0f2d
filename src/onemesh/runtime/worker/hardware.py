"""Finds the cores that a worker may use, and pins it to some of them."""

import contextlib
import math
import os
from collections.abc import Collection
from pathlib import Path

from onemesh.comm.address import machine_id
from onemesh.runtime.protocol.commands import Cores


def cores() -> Cores:
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    most = int(threads) if threads.isdecimal() and int(threads) else math.inf
    return Cores(machine_id().partition("/")[0], frozenset(os.sched_getaffinity(0)), _quota(), most)


def _quota() -> float:
    """The cores' worth of time that a container may use."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                return quota / period
    return math.inf


def pin(cpus: Collection[int]) -> None:
    """Every thread, since each has an affinity of its own. New ones inherit it."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(int(thread), cpus)

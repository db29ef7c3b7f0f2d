"""Finds the cores that a worker may use, and pins it to some of them."""

import contextlib
import math
import os
from collections.abc import Collection

from onemesh.comm.address import machine_id
from onemesh.runtime.protocol.commands import Cores
from onemesh.topology.cgroups import cpu_quota


def cores() -> Cores:
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    most = int(threads) if threads.isdecimal() and int(threads) else math.inf
    return Cores(machine_id().partition("/")[0], frozenset(os.sched_getaffinity(0)), cpu_quota(), most)


def pin(cpus: Collection[int]) -> None:
    """Every thread, since each has an affinity of its own. New ones inherit it."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(int(thread), cpus)

"""The limits that a container, systemd or Slurm puts on this process: the least of its cgroup's and those above."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path


def cpu_quota(root: Path = Path("/")) -> float:
    """In cores' worth of time."""
    found = [math.inf]
    for folder in _folders(root, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                found += [quota / period] * (quota > 0)
    return min(found)


def memory_limit(root: Path = Path("/")) -> float:
    found = [math.inf]
    for folder in _folders(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                found.append(int((folder / name).read_text()))
    return min(found)


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """Version 2 has one tree, and version 1 a tree for each controller. A container may see only the top of its own."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, own = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
                yield from (top / part for part in (own, *own.parents))

"""Tells the user when an op runs on gathered inputs."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

from onemesh.controller import profiling
from onemesh.controller.sites import user_site
from onemesh.errors import FallbackError, FallbackWarning
from onemesh.protocol.commands import Site

_strict = False
_warned: set[str] = set()


class _Recorded(threading.local):
    reports: list[tuple[str, int]] | None = None  # while `compile` records: it makes them at each run instead


recorded = _Recorded()


@contextlib.contextmanager
def strict(enabled: bool = True) -> Iterator[None]:
    """Inside this block, an op that would run on gathered inputs raises `FallbackError` instead."""
    global _strict
    before, _strict = _strict, enabled
    try:
        yield
    finally:
        _strict = before


def report(name: str, gathered_bytes: int, site: Site | None = None) -> None:
    if recorded.reports is not None:
        recorded.reports.append((name, gathered_bytes))
        return
    if _strict or name not in _warned:
        file, line = site or user_site()
        message = (
            f"{name} at {file}:{line} has no rule for this layout, so it gathers {gathered_bytes:,} bytes"
        )
        if _strict:
            raise FallbackError(f"{message}, which strict mode forbids.")
        warnings.warn_explicit(f"{message}. The result is right, but slow.", FallbackWarning, file, line)
        _warned.add(name)
    for open_profile in profiling.active:
        if name not in open_profile.fallbacks:
            open_profile.fallbacks.append(name)

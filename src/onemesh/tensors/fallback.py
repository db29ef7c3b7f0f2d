"""Ops that run on gathered inputs or on the host, and what the user is told of them."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from onemesh.errors import FallbackError, FallbackWarning
from onemesh.nested import leaves, mapped
from onemesh.runtime.controller import profiling
from onemesh.runtime.protocol.commands import Site
from onemesh.runtime.protocol.sites import user_site
from onemesh.sharding.op_table import Args, Kwargs, Op
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat import internals

_strict = False
_warned: set[tuple[str, str]] = set()


class Fallback(NamedTuple):
    op: str
    reason: str  # follows the op's name and line in a sentence
    cure: str = ""


class _Recorded(threading.local):
    reports: list[Fallback] | None = None  # while `compile` records: it makes them at each run instead


recorded = _Recorded()


@contextlib.contextmanager
def strict(enabled: bool = True) -> Iterator[None]:
    """Inside this block, an op that would fall back raises `FallbackError` instead."""
    global _strict
    before, _strict = _strict, enabled
    try:
        yield
    finally:
        _strict = before


def gathering(name: str, gathered_bytes: int) -> Fallback:
    return Fallback(name, f"has no rule for this layout, so it gathers {gathered_bytes:,} bytes")


def report(fallback: Fallback, site: Site | None = None) -> None:
    if recorded.reports is not None:
        recorded.reports.append(fallback)
        return
    name, reason, cure = fallback
    if _strict or (name, cure) not in _warned:
        file, line = site or user_site()
        message, advice = f"{name} at {file}:{line} {reason}", cure and f" {cure}."
        if _strict:
            raise FallbackError(f"{message}, which strict mode forbids.{advice}")
        warnings.warn_explicit(
            f"{message}. The result is right, but slow.{advice}", FallbackWarning, file, line
        )
        _warned.add((name, cure))
    for open_profile in profiling.active:
        if name not in open_profile.fallbacks:
            open_profile.fallbacks.append(name)


def run_on_controller(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Fetch our tensors and run the op in this process: to write into a plain tensor, or as a last resort."""
    ours = [leaf for leaf in leaves(args, kwargs) if isinstance(leaf, Tensor)]
    named = {**dict(zip(op.names, args)), **kwargs}
    written = [
        leaf for leaf in leaves(*(named.get(name) for name in op.writes)) if isinstance(leaf, torch.Tensor)
    ]
    leaving = any(isinstance(leaf, torch.device) and leaf.type != "cpu" for leaf in leaves(args, kwargs))
    if not leaving and all(isinstance(tensor, Tensor) for tensor in written):
        report(gathering(op.name, sum(tensor.numel() * tensor.element_size() for tensor in ours)))
    futures = {id(tensor): tensor.to_torch_async() for tensor in ours}
    # Beside a plain tensor on a GPU, as in `total += loss`, ours must be there too.
    device = next((x.device for x in leaves(args, kwargs) if getattr(x, "is_cuda", False)), "cpu")
    fetched = {key: future.result().to(device) for key, future in futures.items()}
    plain_args, plain_kwargs = mapped((args, kwargs), lambda leaf: fetched.get(id(leaf), leaf))
    with internals.usual_dispatch():
        result = op.func(*plain_args, **plain_kwargs)
    originals = {id(fetched[id(tensor)]): tensor for tensor in written if isinstance(tensor, Tensor)}
    for tensor in originals.values():
        tensor.resize_(fetched[id(tensor)].shape).copy_(fetched[id(tensor)])
    return mapped(result, lambda leaf: originals.get(id(leaf), leaf))

"""The values that a worker holds, by handle: ready, still arriving, or failed."""

import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onemesh.comm.failure import CommError
from onemesh.layout.strides import dense_strides, same_strides
from onemesh.protocol.commands import Failure, Piece, Site


class Poisoned(Exception):
    """A command's input has failed, so its outputs fail in the same way."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(eq=False)
class Flight:
    """Moves that have started. `finish` waits for them, and gives each handle its piece or failure."""

    handles: Sequence[int]
    finish: Callable[[], Sequence[torch.Tensor | Failure | None]]
    reads: set[int]
    site: Site


class Values(dict[int, Any]):
    """Ready values are the dictionary's own, so that the common case is one look-up."""

    def __init__(self, worker_id: int) -> None:
        self.worker_id = worker_id
        self.arriving: dict[int, Flight] = {}
        self.failed: dict[int, Failure] = {}
        self.news: dict[str, Failure] = {}  # since the controller last asked, by headline

    def __missing__(self, handle: int) -> Any:
        if handle in self.arriving:
            self.land(self.arriving[handle])
            return self[handle]
        raise Poisoned(self.failed[handle])

    def free(self, handle: int) -> None:
        if handle in self.arriving:
            self.land(self.arriving[handle])
        self.pop(handle, None)
        self.failed.pop(handle, None)

    def expect(self, flight: Flight) -> None:
        self.arriving.update(dict.fromkeys(flight.handles, flight))

    def land(self, flight: Flight) -> None:
        for handle in flight.handles:
            del self.arriving[handle]
        try:
            results = flight.finish()
        except CommError as error:
            results = [self.failure(error, "a move", flight.site)] * len(flight.handles)
        for handle, result in zip(flight.handles, results):
            if isinstance(result, Failure):
                self.failed[handle] = result
            elif result is not None:
                self[handle] = result

    def land_all(self) -> None:
        while self.arriving:
            self.land(next(iter(self.arriving.values())))

    def before_write(self, handles: Iterable[int]) -> None:
        """Finish the moves that still read memory which is about to change."""
        memory = {memory_of(self[handle]) for handle in handles if torch.is_tensor(self.get(handle))}
        for flight in dict.fromkeys(self.arriving.values()):
            if flight.reads & memory:
                self.land(flight)

    def fail(self, handles: Iterable[int], failure: Failure) -> None:
        for handle in handles:
            self.free(handle)
            self.failed[handle] = failure

    def taint(self, source: int, target: int) -> None:
        """`target` shares memory with `source`, so it fails if that has."""
        try:
            self[source]
        except Poisoned as poisoned:
            self.fail([target], poisoned.failure)

    def failure(self, error: BaseException, name: str, site: Site) -> Failure:
        if isinstance(error, Poisoned):
            return error.failure
        cause = "".join(traceback.format_exception_only(error)).strip()
        details = f"on worker {self.worker_id}: {cause}\n\n{''.join(traceback.format_exception(error))}"
        follows, lost = (True, error.lost) if isinstance(error, CommError) else (False, -1)
        failure = Failure(follows, time.time(), f"{name} at {site[0]}:{site[1]}", details, lost)
        self.news.setdefault(failure.headline, failure)
        return failure

    def memory_bytes(self) -> int:
        self.land_all()
        return self.ready_bytes()

    def ready_bytes(self) -> int:
        tensors = [value for value in self.values() if isinstance(value, torch.Tensor)]
        held = sum({memory_of(t): t.untyped_storage().nbytes() for t in tensors}.values())
        return held + sum(getattr(v, "nbytes", 0) for v in self.values() if not isinstance(v, torch.Tensor))


def memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def allocate(piece: Piece, device: torch.device) -> torch.Tensor:
    strides = piece.strides if piece.strides is not None else dense_strides(piece.shape)
    return torch.empty_strided(piece.shape, strides, dtype=piece.dtype, device=device)


def _laid_out(tensor: torch.Tensor, piece: Piece) -> bool:
    if piece.strides is None or tensor.stride() == piece.strides or 0 in piece.shape:
        return True
    return same_strides(piece.shape, tensor.stride(), piece.strides)


def conformed(tensor: torch.Tensor, piece: Piece) -> torch.Tensor:
    """`tensor` with the dtype and the order in memory that the controller has promised the user."""
    if not isinstance(tensor, torch.Tensor) or tensor.shape != piece.shape:
        found = tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else tensor
        raise RuntimeError(f"the local result is {found}, where a tensor of shape {piece.shape} was planned")
    if tensor.dtype == piece.dtype and _laid_out(tensor, piece):
        return tensor
    return allocate(piece, tensor.device).copy_(tensor)


def unshared(tensors: list[Any], inputs: list[Any]) -> list[Any]:
    """Each result with memory of its own, since the controller knows of no aliases between them."""
    seen = {memory_of(tensor) for tensor in inputs if isinstance(tensor, torch.Tensor)}
    results = []
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor):
            tensor = tensor.detach().resolve_conj().resolve_neg()
            tensor = tensor.clone() if memory_of(tensor) in seen else tensor
            seen.add(memory_of(tensor))
        results.append(tensor)
    return results

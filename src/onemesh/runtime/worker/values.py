"""The values that a worker holds, by handle: ready, still arriving, or failed."""

import functools
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onemesh import devices
from onemesh.comm.failure import CommError
from onemesh.devices.device import Check, begun_checks
from onemesh.errors import DeviceLost, first_line
from onemesh.layout.strides import dense_strides, same_strides
from onemesh.runtime.protocol.commands import Failed, Failure, Piece, Site
from onemesh.runtime.worker.checks import PendingChecks

Handles = Sequence[int]

_MOST_ALIKE = 16  # Of one line's failures, the first so many are kept, and the last.


class Poisoned(Exception):
    """A command's input has failed, so its outputs fail in the same way."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(eq=False)
class PendingMove:
    """Moves that have started. `finish` waits for them, and gives each handle its piece or failure."""

    handles: Handles
    finish: Callable[[], Sequence[torch.Tensor | Failure | None]]
    reads: set[int]
    site: Site


class Values(dict[int, Any]):
    """Ready values are the dictionary's own, so that the common case is one look-up."""

    __slots__ = ("arriving", "checks", "failed", "tell", "unreported", "worker_id")

    def __init__(self, worker_id: int, tell: Callable[[object], None] = lambda message: None) -> None:
        """`tell` sends a message to the controller."""
        self.worker_id, self.tell = worker_id, tell
        self.arriving: dict[int, PendingMove] = {}
        self.failed: dict[int, Failure] = {}
        self.unreported: dict[str, list[Failure]] = {}  # since the controller last asked, by headline
        self.checks = PendingChecks()

    def __missing__(self, handle: int) -> object:
        if handle in self.arriving:
            self.finish_move(self.arriving[handle])
            return self[handle]
        raise Poisoned(self.failed[handle])

    def free(self, handle: int) -> None:
        if handle in self.arriving:
            self.finish_move(self.arriving[handle])
        self.pop(handle, None)
        self.failed.pop(handle, None)
        self.checks.masks.pop(handle, None)

    def expect(self, move: PendingMove) -> None:
        self.arriving.update(dict.fromkeys(move.handles, move))

    def finish_move(self, move: PendingMove) -> None:
        """Wait for a move, and store its results."""
        for handle in move.handles:
            del self.arriving[handle]
        try:
            results = move.finish()
        except Exception as error:  # such as too little memory to unpack it
            results = [self.failure(error, "a move", move.site)] * len(move.handles)
        for handle, result in zip(move.handles, results):
            if isinstance(result, Failure):
                self.failed[handle] = result
            elif result is not None:
                self[handle] = result

    def finish_moves(self) -> None:
        while self.arriving:
            self.finish_move(next(iter(self.arriving.values())))

    def before_write(self, handles: Iterable[int]) -> None:
        """Finish the moves that still read memory which is about to change."""
        memory = {memory_of(self[handle]) for handle in handles if torch.is_tensor(self.get(handle))}
        for move in dict.fromkeys(self.arriving.values()):
            if move.reads & memory:
                self.finish_move(move)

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
        self.checks.mark([target], self.checks.mask_of([source]))

    def inherit(self, inputs: Iterable[int], results: Handles, name: str, site: Site) -> None:
        """After an op: its results depend on its inputs' checks, and on those that it has begun."""
        self.checks.mark(results, self.checks.mask_of(inputs))
        if begun_checks:
            self.depend(results, begun_checks, name, site)
            begun_checks.clear()

    def depend(self, handles: Handles, checks: Iterable[Check], name: str, site: Site) -> None:
        explain = functools.partial(self.failure, name=name, site=site)
        for check in checks:
            self.checks.mark(handles, self.checks.add(check, explain, self.checks.mask_of(handles)))

    def resolve(self, wait: bool) -> None:
        """Fail what depends on a check that has failed. Without `wait`, as far as checks are done."""
        for handle, failure in self.checks.resolve(wait).items():
            self.fail([handle], failure)

    def checked(self, handle: int) -> Any:
        """A value that is known to be sound."""
        self[handle]  # A move has its checks once it has finished.
        if handle in self.checks.masks:
            self.resolve(wait=True)
        return self[handle]

    def failure(self, error: BaseException, name: str, site: Site) -> Failure:
        if isinstance(error, Poisoned):
            return error.failure
        headline = f"{name} at {site[0]}:{site[1]}"
        cause = "".join(traceback.format_exception_only(error)).strip()
        if any(device.is_lost() for device in devices.in_use()):
            raise DeviceLost(
                f"{headline}, or a kernel queued before it, has left its GPU unusable ({first_line(error)}). "
                "A new mesh gets a new worker in its place."
            ) from error
        details = f"on worker {self.worker_id}: {cause}\n\n{''.join(traceback.format_exception(error))}"
        follows, lost = (True, error.lost) if isinstance(error, CommError) else (False, -1)
        failure = Failure(follows, time.time(), headline, details, lost)
        alike = self.unreported.setdefault(headline, [])
        if not (alike or follows):
            self.tell(Failed(self.worker_id, failure))
        alike[_MOST_ALIKE:] = [failure]
        return failure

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


def conformed(tensor: object, piece: Piece) -> torch.Tensor:
    """`tensor` with the dtype and the order in memory that the controller has promised the user."""
    if not isinstance(tensor, torch.Tensor) or tensor.shape != piece.shape:
        found = tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else tensor
        raise RuntimeError(f"the local result is {found}, where a tensor of shape {piece.shape} was planned")
    if tensor.dtype == piece.dtype and _laid_out(tensor, piece):
        return tensor
    return allocate(piece, tensor.device).copy_(tensor)


def unshared(tensors: Iterable[object], inputs: Iterable[object]) -> list[Any]:
    """Each result with memory of its own, since the controller knows of no aliases between them."""
    seen = {memory_of(tensor) for tensor in inputs if isinstance(tensor, torch.Tensor)}
    results = list(tensors)
    for place, tensor in enumerate(results):
        if isinstance(tensor, torch.Tensor):
            tensor = tensor.detach().resolve_conj().resolve_neg()
            results[place] = tensor = tensor.clone() if memory_of(tensor) in seen else tensor
            seen.add(memory_of(tensor))
    return results

"""Collects the workers' answers to one request, and completes the future that the user waits on."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from onemesh.runtime.protocol.commands import Failure, mask_of

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """A future that can also be awaited, and whose waiter may be interrupted.

    Ctrl-C can leave a `Condition` locked, which would stop the thread that brings the answer for good. So
    `result` and `done` keep away from the base class's.
    """

    def __init__(self) -> None:
        super().__init__()
        self._outcome: tuple[T] | BaseException | None = None
        self._gate = threading.Lock()
        self._gate.acquire()
        super().add_done_callback(Future._set_outcome)  # type: ignore[arg-type]

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[T]], object]) -> None:
        """It gets a thread of its own: if it waited for the workers, the one that brings answers would stop."""
        if self.done():
            super().add_done_callback(fn)
        else:
            super().add_done_callback(lambda future: threading.Thread(target=fn, args=(future,)).start())

    def _set_outcome(self) -> None:
        error = concurrent.futures.CancelledError() if self.cancelled() else self.exception()
        self._outcome = (super().result(),) if error is None else error
        self._gate.release()

    def done(self) -> bool:
        return self._outcome is not None

    def result(self, timeout: float | None = None) -> T:
        if self._outcome is None and self._gate.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            self._gate.release()
        if self._outcome is None:
            raise TimeoutError
        if isinstance(self._outcome, tuple):
            return self._outcome[0]
        try:
            raise self._outcome
        finally:
            del self  # The traceback holds this frame, and with it a cycle would keep the caller's tensors.

    def __await__(self) -> Generator[object, None, T]:
        return asyncio.wrap_future(self).__await__()


class Answers(Generic[T]):
    """Completes once every worker has answered: a healthy one may hold garbage that a failed one sent."""

    def __init__(
        self,
        workers: Sequence[int],
        combine: Callable[[list[Any]], T],
        explain: Callable[[list[Failure]], Exception],
    ) -> None:
        self.workers = workers
        self.mask = self._waiting = mask_of(workers)
        self.future: Future[T] = Future()
        self._combine, self._explain = combine, explain
        self._values: dict[int, object] = {}

    def add(self, mask: int, values: Mapping[int, object]) -> bool:
        """Note some workers' answers, and say whether they were the last. Those that are None may be left out."""
        self._values |= values
        self._waiting &= ~mask
        return not self._waiting

    def complete(self) -> None:
        values, self._values = list(map(self._values.get, self.workers)), {}
        try:
            if failures := [value for value in values if type(value) is Failure]:
                raise self._explain(failures)
            result = self._combine(values)
        except Exception as error:
            self.fail(error)
        else:
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                self.future.set_result(result)

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.future.set_exception(error)

"""The answers that workers owe for one request."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, TypeVar

from onemesh.errors import WorkerError
from onemesh.protocol.commands import Failure

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """A future that can also be awaited."""

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.wrap_future(self).__await__()


class Answers(Generic[T]):
    """Completes once every worker has answered: a healthy one may hold garbage that a failed one sent."""

    def __init__(
        self,
        workers: Sequence[int],
        combine: Callable[[list[Any]], T],
        explain: Callable[[Failure], Exception],
    ) -> None:
        self.workers = workers
        self.future: Future[T] = Future()
        self._combine, self._explain = combine, explain
        self._values: dict[int, Any] = {}

    def add(self, worker: int, value: Any) -> bool:
        """Note an answer, and say whether it was the last."""
        self._values[worker] = value
        return len(self._values) == len(self.workers)

    def complete(self) -> None:
        values = [self._values.pop(worker) for worker in self.workers]
        try:
            if failures := [value for value in values if isinstance(value, Failure)]:
                raise self._explain(min(failures))
            result = self._combine(values)
        except Exception as error:
            self.fail(error)
        else:
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                self.future.set_result(result)

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.future.set_exception(error)


def worker_error(failure: Failure) -> WorkerError:
    return WorkerError(f"{failure.headline} failed {failure.details}")

"""Wraps our asynchronous calls as torch.distributed's Work objects and futures."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from queue import SimpleQueue
from time import monotonic, sleep

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from onemesh.comm.work import Work
from onemesh.torch_compat.groups import PythonWork


class Completer:
    """Completes futures in the order that they were asked for, from a thread made on first use."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def add(self, job: Callable[[], None]) -> None:
        if threading.current_thread() is self._thread:
            return job()  # a callback, such as PowerSGD's, may go on to wait for this future
        self._queue.put(job)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="onemesh-futures", daemon=True)
            self._thread.start()

    def close(self, grace: float) -> None:
        self._queue.put(None)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(grace)

    def _run(self) -> None:
        while (job := self._queue.get()) is not None:
            job()
            del job  # it holds tensors


class TorchWork(PythonWork, dist.Work):
    def __init__(
        self,
        work: Work | None,
        result: Sequence[Tensor],
        completer: Completer,
        source: Callable[[], int] = lambda: -1,
    ) -> None:
        super().__init__()
        self._work, self._result, self._completer, self._source = work, list(result), completer, source
        self._future: Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._work is not None:
            deadline = monotonic() + timeout.total_seconds() if timeout else None
            while deadline is not None and not self._work.done():
                if monotonic() > deadline:
                    message = f"The call did not finish within {timeout}; it is still in flight."
                    raise dist.DistBackendError(message)
                sleep(0.0005)
            self._work.wait()
        return True

    def is_completed(self) -> bool:
        return self._work is None or self._work.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._result

    def source_rank(self) -> int:
        return self._source()

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is not None:
            return self._future
        gpus = {tensor.device for tensor in self._result if not tensor.is_cpu}
        started: Future[object] = Future(devices=list(gpus))
        work, result = self._work, self._result

        def outcome(_: object) -> list[Tensor]:
            if work is not None:
                work.wait()
            return result

        # An error raised in a callback reaches C++ callers such as DDP as an error; set_exception's does not.
        self._future = started.then(outcome)
        if work is None or gpus:
            # On GPUs the callback runs on a stream of its own, and only that waits.
            started.set_result(result)
        else:
            self._completer.add(lambda: started.set_result(None))
        return self._future


def joined(works: Sequence[Work | None], finish: Callable[[], None] | None = None) -> Work | None:
    """One call that ends when all of `works` have, and then runs `finish`. None stands for a finished one."""
    pending = [work for work in works if work is not None]
    if len(pending) == 1 and finish is None:
        return pending[0]

    def wait() -> None:
        for work in pending:
            work.wait()
        if finish is not None:
            finish()

    if pending:
        gpu = next((work.gpu for work in pending if work.gpu is not None), None)
        return Work(lambda: all(work.done() for work in pending), wait, gpu=gpu)
    wait()
    return None

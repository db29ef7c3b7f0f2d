"""Keeps the failures that workers have reported until the user has been told of each. It needs no process."""

import threading
from collections.abc import Iterable

from onemesh.errors import WorkerError
from onemesh.runtime.protocol.commands import Failure

_MOST_KEPT, _MOST_NAMED = 4096, 8


class Failures:
    """A failure is known by its time. One that is read with a result may be reported again afterwards."""

    ever_read = False  # by this process, whichever its pool

    def __init__(self) -> None:
        self._unread: dict[float, Failure] = {}
        self._read: dict[float, None] = {}
        self._explained = False  # whether the user has had an error since the last `take`
        self._lock = threading.Lock()

    def add(self, failures: Iterable[Failure]) -> None:
        with self._lock:
            for failure in failures:
                if failure.time not in self._read and len(self._unread) < _MOST_KEPT:
                    self._unread[failure.time] = failure

    def note_read(self, failures: Iterable[Failure]) -> None:
        with self._lock:
            for time in (time for failure in failures for time in (failure.time, *failure.others)):
                self._unread.pop(time, None)
                self._read[time] = None
            while len(self._read) > _MOST_KEPT:
                del self._read[next(iter(self._read))]
            self._explained = Failures.ever_read = True

    def take(self, after_loss: bool) -> WorkerError | None:
        """One error for all that nobody has read. A failed wait for another worker is no news beside its cause."""
        with self._lock:
            unread, explained = sorted(self._unread.values()), self._explained or after_loss
            self._read |= dict.fromkeys(self._unread)
            self._unread, self._explained = {}, False
        if not (
            fresh := [failure for failure in unread if not failure.follows] or ([] if explained else unread)
        ):
            return None
        others = {failure.headline: failure for failure in fresh[::-1]}
        del others[fresh[0].headline]
        lines = [f"{f.headline} failed {f.details.splitlines()[0]}" for f in sorted(others.values())]
        lines[_MOST_NAMED:] = [f"... and {len(lines) - _MOST_NAMED} more"] * (len(lines) > _MOST_NAMED)
        text = str(worker_error(fresh[0]))
        return WorkerError(
            "\n".join([text.rstrip(), "", "Other ops have failed too:", *lines]) if lines else text
        )


def worker_error(failure: Failure) -> WorkerError:
    return WorkerError(f"{failure.headline} failed {failure.details}")

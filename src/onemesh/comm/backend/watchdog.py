"""Under torch.distributed, where there is no controller, notices lost and stalled ranks."""

import os
import threading
import time
from typing import NoReturn

from onemesh.comm.endpoint import Endpoint
from onemesh.comm.failure import TIMED_OUT, CommError, Failure
from onemesh.comm.transport import Transport

_TICK_SECONDS = 0.25


def _end_process(error: CommError) -> NoReturn:
    """The program has gone on as if the call had run, and could read its garbage. torch's own backend ends too."""
    os.write(2, f"onemesh: {error} A call on the GPU cannot finish, so this process ends.\n".encode())
    os._exit(1)


class Watchdog:
    """Looks only at groups whose oldest call has stood still."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, endpoint.on_bad_result = endpoint, _end_process
        self._stalled: dict[Transport, tuple[int, float]] = {}
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="onemesh-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            for transport in self._endpoint.transports():
                self._inspect(transport)

    def _inspect(self, transport: Transport) -> None:
        state, before = transport.waiting(), self._stalled.pop(transport, None)
        if state is None:
            return
        calls_ended, awaited = state
        if before is None or before[0] != calls_ended:
            self._stalled[transport] = (calls_ended, time.monotonic())
            return
        self._stalled[transport] = before
        for rank in transport.suspects():
            if not self._endpoint.is_alive(transport.members.workers[rank]):
                transport.depart(rank)
        if time.monotonic() - before[1] > self._endpoint.timeout:
            culprit = transport.rank if awaited is None else transport.blamed(awaited)
            transport.fail(Failure(TIMED_OUT, culprit, transport.rank))

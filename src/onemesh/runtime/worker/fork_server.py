"""Forks local workers from one process that has imported torch, so that each starts in milliseconds.

It stays on as their supervisor.
"""

import contextlib
import gc
import os
import signal
import socket
from typing import NoReturn

from onemesh.runtime.protocol.channel import Channel
from onemesh.runtime.protocol.commands import Exit
from onemesh.runtime.worker.process import run_worker
from onemesh.runtime.worker.supervisor import Supervised, channel_pair, fork_tied, wait_for_events


def serve(descriptor: int) -> NoReturn:
    """Start a worker for each request, and end them all when the controller's end of the socket closes."""
    requests = socket.socket(fileno=descriptor)
    workers: list[Supervised] = []
    gc.freeze()  # Collections would touch, and so copy, every inherited page.
    # The controller's SIGTERM is to cut the imports short. From here on there are workers to wait for.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        while True:
            if wait_for_events(workers, requests):
                if not (descriptors := socket.recv_fds(requests, 1, 2)[1]):
                    break
                workers.append(_start(descriptors, requests, workers))
            for worker in [worker for worker in workers if not worker.poll()]:
                workers.remove(worker)
                _reap(worker)
    # A child is reaped only when it leaves `workers`, so none of these ids can have gone to another process.
    for worker in workers:
        os.kill(worker.pid, signal.SIGKILL)
    for worker in workers:
        os.waitpid(worker.pid, 0)
    os._exit(0)


def _start(descriptors: list[int], requests: socket.socket, siblings: list[Supervised]) -> Supervised:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    channel, health = (Channel(socket.socket(fileno=descriptor)) for descriptor in descriptors)
    ours, theirs = channel_pair()
    if pid := fork_tied():
        return Supervised(pid, health, ours)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    requests.close()
    for inherited in (health, ours, *(end for worker in siblings for end in (worker.health, worker.notices))):
        inherited.disown()
    run_worker(channel, theirs, os._exit)


def _reap(worker: Supervised) -> None:
    status = os.waitstatus_to_exitcode(os.waitpid(worker.pid, 0)[1])
    cause = f"its process has ended with status {status}"
    if status == -signal.SIGKILL:
        cause = "its process was killed (SIGKILL), by someone or for lack of memory"
    elif status < 0:
        cause = f"its process has ended on signal {-status} ({signal.strsignal(-status)})"
    with contextlib.suppress(ConnectionError):
        worker.health.send(Exit(cause))
    worker.health.close()

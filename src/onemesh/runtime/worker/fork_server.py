"""Forks local workers from one process that has imported torch, so that each starts in milliseconds.

It stays on as their guard.
"""

import contextlib
import gc
import os
import signal
import socket
from typing import NoReturn

from onemesh.runtime.protocol.channel import Channel
from onemesh.runtime.protocol.commands import LastWords
from onemesh.runtime.worker.process import live
from onemesh.runtime.worker.supervisor import Ward, channel_pair, fork_dependant, rest


def serve(descriptor: int) -> NoReturn:
    """Start a worker for each request, and end them all when the controller's end of the socket closes."""
    requests = socket.socket(fileno=descriptor)
    wards: list[Ward] = []
    gc.freeze()  # Collections would touch, and so copy, every inherited page.
    # The controller's SIGTERM is to cut the imports short. From here on there are workers to wait for.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        while True:
            if rest(wards, requests):
                if not (descriptors := socket.recv_fds(requests, 1, 2)[1]):
                    break
                wards.append(_start(descriptors, requests, wards))
            for ward in [ward for ward in wards if not ward.tend()]:
                wards.remove(ward)
                _bury(ward)
    # A child is reaped only when it leaves `wards`, so none of these ids can have gone to another process.
    for ward in wards:
        os.kill(ward.pid, signal.SIGKILL)
    for ward in wards:
        os.waitpid(ward.pid, 0)
    os._exit(0)


def _start(descriptors: list[int], requests: socket.socket, siblings: list[Ward]) -> Ward:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    channel, health = (Channel(socket.socket(fileno=descriptor)) for descriptor in descriptors)
    ours, theirs = channel_pair()
    if pid := fork_dependant():
        return Ward(pid, health, ours)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    requests.close()
    for inherited in (health, ours, *(end for ward in siblings for end in (ward.health, ward.notices))):
        inherited.disown()
    live(channel, theirs, os._exit)


def _bury(ward: Ward) -> None:
    status = os.waitstatus_to_exitcode(os.waitpid(ward.pid, 0)[1])
    cause = f"its process has ended with status {status}"
    if status == -signal.SIGKILL:
        cause = "its process was killed (SIGKILL), by someone or for lack of memory"
    elif status < 0:
        cause = f"its process has ended on signal {-status} ({signal.strsignal(-status)})"
    with contextlib.suppress(ConnectionError):
        ward.health.send(LastWords(cause))
    ward.health.close()

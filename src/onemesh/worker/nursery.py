"""Forks local workers from one process that has imported torch, so that each starts in milliseconds."""

import contextlib
import ctypes
import gc
import json
import os
import signal
import socket

from onemesh.protocol.channel import Channel
from onemesh.worker.process import live

_PR_SET_PDEATHSIG = 1


def serve(descriptor: int) -> None:
    """Start a worker for each request, and end them all when the controller's end of the socket closes."""
    requests = socket.socket(fileno=descriptor)
    children = []
    gc.freeze()  # Collections would touch, and so copy, every inherited page.
    while True:
        try:
            message, descriptors, _, _ = socket.recv_fds(requests, 1024, 2)
        except ConnectionError:
            break
        if not message:
            break
        if not (pid := os.fork()):
            requests.close()
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            worker_id, beat_interval = json.loads(message)
            channel, health = (Channel(socket.socket(fileno=fd)) for fd in descriptors)
            live(worker_id, channel, health, beat_interval)
        children.append(pid)
        for fd in descriptors:
            os.close(fd)
    # Children are reaped only here, so none of these ids can have gone to another process.
    for pid in children:
        os.kill(pid, signal.SIGKILL)
    for pid in children:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
    os._exit(0)

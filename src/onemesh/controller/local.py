"""The launcher for workers on this host."""

import json
import os
import socket
import subprocess
import sys
from importlib import import_module
from typing import Protocol

from onemesh.protocol.channel import Channel

_START = "import sys; sys.path[:] = sys.argv[2:]; from onemesh.worker import nursery; nursery.serve(int(sys.argv[1]))"
_LEAST_LIMIT = 64


class Launcher(Protocol):
    def start(self, ids: range, beat_interval: float) -> list[tuple[Channel, Channel]]:
        """Start workers, and give each one's command channel and health channel."""

    def stop(self) -> None:
        """End every worker that was started."""

    def disown(self) -> None:
        """In a forked copy of the controller: let go of the workers without ending them."""


class LocalLauncher:
    def __init__(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # A session of its own keeps Ctrl-C, which the terminal sends to a whole group, from the workers.
            self._nursery = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(os.path.abspath, sys.path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    def start(self, ids: range, beat_interval: float) -> list[tuple[Channel, Channel]]:
        limit = max(_LEAST_LIMIT, 2 * len(os.sched_getaffinity(0)))
        if ids.stop > limit:
            raise ValueError(f"The mesh needs {ids.stop} workers, but this host runs at most {limit}.")
        channels = []
        for worker_id in ids:
            (commands, their_commands), (health, their_health) = socket.socketpair(), socket.socketpair()
            with their_commands, their_health:
                request = json.dumps([worker_id, beat_interval]).encode()
                socket.send_fds(self._requests, [request], [their_commands.fileno(), their_health.fileno()])
            channels.append((Channel(commands), Channel(health)))
        import_module("torch")  # It takes seconds, which the workers are spending on the same.
        return channels

    def stop(self) -> None:
        self._requests.close()
        try:
            self._nursery.wait(2)
        except subprocess.TimeoutExpired:
            self._nursery.kill()
            self._nursery.wait()

    def disown(self) -> None:
        self._requests.close()

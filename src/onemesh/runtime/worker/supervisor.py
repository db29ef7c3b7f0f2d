"""Sends workers' heartbeats from outside their processes, and ends workers that have lost the controller.

A thread of the worker's own could do neither while an op holds the GIL, nor end a worker that is frozen.
"""

import contextlib
import ctypes
import math
import os
import select
import signal
import socket
import time

from onemesh.runtime.protocol.channel import Channel
from onemesh.runtime.protocol.commands import Goodbye, Pace

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 3.0  # for a worker to end by itself


def channel_pair() -> tuple[Channel, Channel]:
    one, other = socket.socketpair()
    return Channel(one), Channel(other)


def fork_tied() -> int:
    """`os.fork`, for a child that the kernel kills when this thread ends."""
    parent = os.getpid()
    if not (pid := os.fork()):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    return pid


class Supervised:
    """One worker, as its supervisor sees it. What the controller says on `health` is passed on to `notices`."""

    def __init__(self, pid: int, health: Channel, notices: Channel) -> None:
        self.pid, self.health, self.notices = pid, health, notices
        self.exiting = False
        self.due = math.inf  # the next heartbeat or, once it is exiting, the time to kill it
        self.unheard = 0.0  # the seconds, counted in heartbeats, since anything came on `health`
        self._interval = math.inf

    def poll(self) -> bool:
        """Do what is due, and say whether the worker still lives."""
        state = _state(self.pid)
        if state in "ZX":
            return False
        if not self.exiting and self.notices.ready(0):  # Its end has closed, so it is on its way out.
            self._expect_exit()
        if not self.exiting:
            try:
                self._listen()
                if not self.exiting and time.monotonic() >= self.due:
                    # On the clock's own grid, so that a supervisor wakes once for all of its workers.
                    self.due = (time.monotonic() // self._interval + 1) * self._interval
                    self.unheard += self._interval
                    if state not in "Tt":
                        self.health.send(None)
            except ConnectionError:
                self._expect_exit()
        if self.exiting and (state in "Tt" or time.monotonic() >= self.due):
            os.kill(self.pid, signal.SIGKILL)  # No waiting for it: one that is stuck in a driver never goes.
        return True

    def _listen(self) -> None:
        while not self.exiting and self.health.ready(0):
            message, self.unheard = self.health.receive(), 0.0
            if isinstance(message, Pace):
                self._interval, self.due = message.seconds, 0.0
            elif message is not None:
                with contextlib.suppress(ConnectionError):
                    self.notices.send(message)
            if isinstance(message, Goodbye):
                self._expect_exit()

    def _expect_exit(self) -> None:
        self.notices.close()
        self.exiting, self.due = True, time.monotonic() + _GRACE_SECONDS


def wait_for_events(workers: list[Supervised], *others: socket.socket) -> bool:
    """Sleep until a worker is due for `poll`. Says whether one of the sockets `others` can be read."""
    poller = select.poll()
    for worker in workers:
        for channel in () if worker.exiting else (worker.health, worker.notices):
            poller.register(channel, select.POLLIN)
    for other in others:
        poller.register(other, select.POLLIN)
    seconds = min((0.02 if w.exiting else w.due - time.monotonic() for w in workers), default=60)
    ready = dict(poller.poll(1000 * min(max(seconds, 0), 60)))
    return any(other.fileno() in ready for other in others)


def _state(pid: int) -> str:
    """The kernel's letter: T or t if stopped, Z or X if dead."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0].decode()
    except (FileNotFoundError, ProcessLookupError):
        return "X"

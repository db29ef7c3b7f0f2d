"""The launcher for workers on this host, which asks a fork server for each."""

import os
import socket
import subprocess
import sys
from importlib import import_module

from onemesh.runtime.launchers.launcher import NewWorker, Sockets
from onemesh.runtime.protocol.channel import Channel
from onemesh.topology.detect import host_name, rack_id

_START = """
import sys
sys.path[:] = sys.argv[2:]
import onemesh.ops, onemesh.compiler.worker.running  # for the workers to inherit
from onemesh.runtime.worker import fork_server
fork_server.serve(int(sys.argv[1]))
"""
_LEAST_LIMIT = 64
# glibc cannot reuse a freed tensor's hole for another of its size until the hole merges with the scraps beside it,
# which its cache of small blocks prevents. Huge pages make fresh memory cheap. Both can be set only at the start.
_TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.hugetlb=1"


class LocalLauncher:
    def __init__(self) -> None:
        self._open()

    def _open(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # A session of its own keeps Ctrl-C, which the terminal sends to a whole group, from the workers.
            self._fork_server = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(os.path.abspath, sys.path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={"GLIBC_TUNABLES": _TUNABLES, **os.environ},
                start_new_session=True,
            )

    def start(self, count: int, running: int, for_gpus: bool) -> list[NewWorker]:
        limit = max(_LEAST_LIMIT, 2 * len(os.sched_getaffinity(0)))
        if running + count > limit:
            raise ValueError(f"The mesh needs {running + count} workers, but this host runs at most {limit}.")
        if self._fork_server.poll() is not None:
            self._requests.close()
            self._open()
        new_workers = []
        for _ in range(count):
            (commands, their_commands), (health, their_health) = socket.socketpair(), socket.socketpair()
            with their_commands, their_health:
                socket.send_fds(self._requests, [b"."], [their_commands.fileno(), their_health.fileno()])
            new_workers.append(NewWorker(Sockets(Channel(commands), Channel(health)), host_name(), rack_id()))
        import_module("torch")  # It takes seconds, which the workers are spending on the same.
        return new_workers

    def stop(self) -> None:
        self._requests.close()
        self._fork_server.terminate()
        try:
            self._fork_server.wait(2)
        except subprocess.TimeoutExpired:
            self._fork_server.kill()
            self._fork_server.wait()

    def disown(self) -> None:
        self._requests.close()

"""`onemesh worker`: joins a controller through its host's relay, and forks a supervisor for itself."""

import contextlib
import os
import signal
import threading
from typing import NoReturn

from onemesh.errors import InputError
from onemesh.runtime.protocol import joining
from onemesh.runtime.protocol.secure import context_for
from onemesh.runtime.relay.starting import Entry, enter
from onemesh.runtime.worker import process
from onemesh.runtime.worker.supervisor import Supervised, channel_pair, fork_tied, wait_for_events
from onemesh.topology.detect import host_name, rack_id
from onemesh.topology.model import LEVELS
from onemesh.topology.readers import read_topology, topology_files

_RELAY_TIMEOUTS = 1.5  # that a relay may be silent for: by then the controller has given it up
_ENDINGS = {
    process.DISCONNECTED: "the controller at {} has gone, cannot be reached, or has given this worker up, "
    "or this host's relay has ended",
    process.FAILED: "ended on an error, which the controller at {} was told",
}


def join(address: str, wait: float) -> NoReturn:
    """Become a worker of the controller at `address`, which may take `wait` seconds to start listening."""
    joining.parse_address(address)  # A bad address is reported before a missing token.
    context = context_for("worker", joining.token())
    if rack := _rack():
        os.environ["RACK_ID"] = rack
    entry = enter(address, context, host_name(), rack, wait)
    channel, health = entry.channel, entry.health

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # As an exception it would only fail the running op.
    worker, (notices, supervisors_end) = os.getpid(), channel_pair()
    if not (supervisor := fork_tied()):
        channel.disown()
        notices.disown()
        _supervise(Supervised(worker, health, supervisors_end), entry)
    health.disown()
    supervisors_end.disown()
    leaving = threading.Lock()

    def leave(status: int) -> NoReturn:
        leaving.acquire()
        with contextlib.suppress(OSError):
            os.kill(supervisor, signal.SIGKILL)
            os.waitpid(supervisor, 0)
            if status in _ENDINGS:
                os.write(2, f"onemesh worker: {_ENDINGS[status].format(address)}\n".encode())
        os._exit(status)

    process.run_worker(channel, notices, leave)


def _supervise(worker: Supervised, entry: Entry) -> NoReturn:
    try:
        while worker.poll():
            if not worker.exiting and worker.unheard > _RELAY_TIMEOUTS * entry.timeout:
                # Nothing else would end a frozen relay. Its channel is open, so the pid is still its own.
                worker.unheard = 0.0
                with contextlib.suppress(OSError):
                    os.kill(entry.relay, signal.SIGKILL)
            wait_for_events([worker])
    finally:
        os._exit(0)


def _rack() -> str | None:
    switches: tuple[str, ...] = ()
    with contextlib.suppress(InputError, OSError):  # The variable may name a file on the controller's host.
        switches = read_topology(topology_files()).path(host_name())
    return os.environ.get("RACK_ID") or LEVELS.join(switches) or rack_id()

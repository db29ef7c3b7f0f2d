"""`onemesh worker`: joins a controller over the network, and forks a supervisor for itself."""

import contextlib
import os
import secrets
import signal
import socket
import ssl
import threading
import time
from collections.abc import Mapping
from typing import NoReturn

from onemesh.errors import InputError
from onemesh.runtime.protocol import joining
from onemesh.runtime.protocol.channel import Channel
from onemesh.runtime.protocol.secure import SecureSocket, context_for
from onemesh.runtime.worker import process
from onemesh.runtime.worker.supervisor import Supervised, channel_pair, fork_tied, wait_for_events
from onemesh.topology.detect import host_name, rack_id
from onemesh.topology.readers import read_topology, topology_files

_RETRY_SECONDS = 0.25
_ENDINGS = {
    process.DISCONNECTED: "the controller at {} has gone, cannot be reached, or has given this worker up",
    process.FAILED: "ended on an error, which the controller at {} was told",
}


def join(address: str, wait: float) -> NoReturn:
    """Become a worker of the controller at `address`, which may take `wait` seconds to start listening."""
    joining.parse_address(address)  # A bad address is reported before a missing token.
    context = context_for("worker", joining.token())
    if rack := _rack():
        os.environ["RACK_ID"] = rack
    greeting = {"versions": joining.versions(), "host": host_name(), "rack": rack, "pid": os.getpid()}
    channel, health = _connect(address, context, greeting, time.monotonic() + wait)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # As an exception it would only fail the running op.
    worker, (notices, supervisors_end) = os.getpid(), channel_pair()
    if not (supervisor := fork_tied()):
        channel.disown()
        notices.disown()
        _supervise(Supervised(worker, health, supervisors_end))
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


def _supervise(worker: Supervised) -> NoReturn:
    try:
        while worker.poll():
            wait_for_events([worker])
    finally:
        os._exit(0)


def _rack() -> str | None:
    if rack := rack_id():
        return rack
    switches: tuple[str, ...] = ()
    with contextlib.suppress(InputError, OSError):  # The variable may name a file on the controller's host.
        switches = read_topology(topology_files()).path(host_name())
    # Slurm's tree plugin gives each task "top.rack.node", with the pattern "switch.switch.node".
    if not switches and os.environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", "").endswith(".node"):
        depth = os.environ["SLURM_TOPOLOGY_ADDR_PATTERN"].count(".")
        switches = tuple(os.environ.get("SLURM_TOPOLOGY_ADDR", "").split(".")[:depth])
    return (switches[-1] or None) if switches else None


def _connect(
    address: str, context: ssl.SSLContext, greeting: Mapping[str, object], deadline: float
) -> tuple[Channel, Channel]:
    place = joining.parse_address(address)
    while True:
        try:
            with contextlib.ExitStack() as opened:
                key, ends = secrets.token_hex(16), []
                for role in ("commands", "health"):
                    raw = opened.enter_context(socket.create_connection(place, _time_to_connect(deadline)))
                    if raw.getsockname() == raw.getpeername():  # TCP can connect a socket to itself.
                        raise ConnectionRefusedError("Connection refused")
                    ends.append(SecureSocket(raw, context, joining.HANDSHAKE_SECONDS))
                    joining.send_note(ends[-1], **greeting, key=key, role=role)
                    verdict = joining.receive_note(ends[-1])
                    if reason := verdict.get("refused"):
                        raise InputError(f"the controller at {address} refused this worker: {reason}")
                    raw.settimeout(None)
                _give_up_after(raw, verdict["timeout"])
                opened.pop_all()
                return Channel(ends[0]), Channel(ends[1])
        except ssl.SSLCertVerificationError:
            message = f"refused: ONEMESH_TOKEN is not the token of the controller at {address}"
            raise InputError(message) from None
        except ssl.SSLError as error:
            message = f"what answers at {address} is not a onemesh controller ({error.reason})"
            raise InputError(message) from None
        except (OSError, UnicodeError) as error:
            unknown = isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME
            if unknown or isinstance(error, UnicodeError) or time.monotonic() + _RETRY_SECONDS > deadline:
                cause = getattr(error, "strerror", None) or error
                raise InputError(f"no controller answers at {address}: {cause}") from None
            time.sleep(_RETRY_SECONDS)


def _time_to_connect(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 1.0), joining.HANDSHAKE_SECONDS)


def _give_up_after(connection: socket.socket, seconds: float) -> None:
    """Fail once the controller's host is silent. Its kernel answers for a controller that is only paused."""
    seconds = min(seconds, 86400.0)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, max(1, int(seconds / 4)))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, max(1000, int(1000 * seconds)))

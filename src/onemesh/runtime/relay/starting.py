"""How a worker reaches its controller: it shows its token there, and then finds its host's relay or starts it.

Workers of one host need no common parent. The first to bind the relay's name forks the relay, which then belongs
to none of them: it ends with the last of its workers, or with the controller.
"""

import contextlib
import errno
import gc
import hashlib
import json
import os
import secrets
import socket
import ssl
import time
from typing import Any, NamedTuple, NoReturn

from onemesh.comm.address import is_own_user
from onemesh.errors import InputError
from onemesh.runtime.protocol import joining
from onemesh.runtime.protocol.channel import Channel
from onemesh.runtime.protocol.relaying import RelayedChannel
from onemesh.runtime.protocol.secure import SecureSocket, context_for
from onemesh.runtime.relay.relay import Relay

_RETRY_SECONDS = 0.25
_TRIES = 8  # A relay that is found may be just starting, or just ending.


class Entry(NamedTuple):
    channel: Channel
    health: Channel
    relay: int  # its pid
    timeout: float


def enter(address: str, context: ssl.SSLContext, host: str, rack: str | None, wait: float) -> Entry:
    """Join the controller at `address`, which may take `wait` seconds to start listening."""
    deadline = time.monotonic() + wait
    for attempt in range(_TRIES):
        secure, verdict = _connect(address, context, deadline, host=host, role="worker")
        secure.close()
        try:
            with _find_relay(_relay_name(verdict["job"], host), address, host) as door:
                (commands, their_commands), (health, their_health) = socket.socketpair(), socket.socketpair()
                ours = RelayedChannel(commands), Channel(health)
                with their_commands, their_health:
                    theirs = [their_commands.fileno(), their_health.fileno()]
                    socket.send_fds(door, [json.dumps(rack).encode()], theirs)
                if pid := door.recv(32):
                    return Entry(*ours, int(pid), verdict["timeout"])
                cause = "it ended at once"
        except OSError as error:
            cause = error.strerror or str(error)
        time.sleep(0.01 * 2**attempt)
    raise InputError(f"the relay on {host} could not be started or reached: {cause}")


def _relay_name(job: str, host: str) -> str:
    """Workers share a relay only if it can outlive each: not across containers, nor across Slurm's job steps."""
    step = [os.environ.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")]
    scope = (job, host, os.geteuid(), os.stat("/proc/self/ns/pid").st_ino, step)
    return f"\0onemesh-relay-{hashlib.sha256(repr(scope).encode()).hexdigest()[:32]}"


def _find_relay(name: str, address: str, host: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, contextlib.ExitStack() as opened:
        door = opened.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        door.settimeout(3 * joining.HANDSHAKE_SECONDS)
        try:
            listener.bind(name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            door.connect(name)
        else:
            listener.listen(socket.SOMAXCONN)
            door.connect(name)
            if not (child := os.fork()):
                _become_relay(listener, address, host)
            with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored.
                os.waitpid(child, 0)
        _require_own_user(door)
        opened.pop_all()
        return door


def _require_own_user(door: socket.socket) -> None:
    """Any user can reach an abstract socket, and this one's other end is trusted with pickles."""
    if not is_own_user(door):
        raise PermissionError(errno.EPERM, "another user holds its socket")


def _become_relay(listener: socket.socket, address: str, host: str) -> NoReturn:
    try:
        os.setsid()
        if not os.fork():
            # Whoever started the worker may wait for its pipes to close.
            gc.freeze()
            nothing = os.open(os.devnull, os.O_RDWR)
            for descriptor in range(3):
                if descriptor != listener.fileno():
                    os.dup2(nothing, descriptor)
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                if descriptor > 2 and descriptor != listener.fileno():
                    with contextlib.suppress(OSError):
                        os.close(descriptor)
            _run_relay(listener, address, host)
    finally:
        os._exit(0)


def _run_relay(listener: socket.socket, address: str, host: str) -> NoReturn:
    key, deadline = secrets.token_hex(16), time.monotonic() + joining.HANDSHAKE_SECONDS
    context = context_for("worker", joining.token())
    commands, _ = _connect(address, context, deadline, host=host, role="commands", key=key)
    health, verdict = _connect(address, context, deadline, host=host, role="health", key=key, pid=os.getpid())
    joining.give_up_after(health.raw, verdict["timeout"])
    relay = Relay(Channel(commands), Channel(health), key, verdict["timeout"])
    relay.spawn(_accept_workers, listener, relay)
    relay.serve()


def _accept_workers(listener: socket.socket, relay: Relay) -> None:
    while True:
        with listener.accept()[0] as door, contextlib.suppress(OSError):
            _require_own_user(door)
            door.settimeout(joining.HANDSHAKE_SECONDS)
            rack, descriptors, *_ = socket.recv_fds(door, 4096, 2)
            if descriptors:
                channel, health = (Channel(socket.socket(fileno=descriptor)) for descriptor in descriptors)
                relay.add_worker(channel, health, json.loads(rack))
                door.send(str(os.getpid()).encode())
        relay.end_if_unused()


def _connect(
    address: str, context: ssl.SSLContext, deadline: float, **greeting: object
) -> tuple[SecureSocket, dict[str, Any]]:
    """A connection that the controller has accepted, and its verdict."""
    place = joining.parse_address(address)
    while True:
        try:
            with contextlib.ExitStack() as opened:
                raw = opened.enter_context(socket.create_connection(place, _time_to_connect(deadline)))
                if raw.getsockname() == raw.getpeername():  # TCP can connect a socket to itself.
                    raise ConnectionRefusedError("Connection refused")
                secure = SecureSocket(raw, context, joining.HANDSHAKE_SECONDS)
                joining.send_note(secure, versions=joining.versions(), **greeting)
                verdict = joining.receive_note(secure)
                if reason := verdict.get("refused"):
                    raise InputError(f"the controller at {address} refused this worker: {reason}")
                raw.settimeout(None)
                opened.pop_all()
                return secure, verdict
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

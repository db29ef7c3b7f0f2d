"""The port at which workers and their relays join the controller. Workers wait here until the pool needs them."""

import contextlib
import functools
import ipaddress
import secrets
import socket
import ssl
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from typing import Any

from onemesh.comm.address import listening
from onemesh.runtime.launchers.launcher import NewWorker, Seat
from onemesh.runtime.launchers.relay_link import RelayLink
from onemesh.runtime.protocol import joining
from onemesh.runtime.protocol.channel import Channel
from onemesh.runtime.protocol.commands import Goodbye
from onemesh.runtime.protocol.connection import Connection
from onemesh.runtime.protocol.relaying import Dismiss, Joined
from onemesh.runtime.protocol.secure import SecureSocket, context_for
from onemesh.topology.model import natural_key

_EXIT_SECONDS = 2.0
_MOST_HANDSHAKES = 256
_MOST_REFUSALS = 8  # that are remembered for a message


class ControlPort:
    def __init__(self, host: str, port: int, token: str, timeout: float) -> None:
        self._context = context_for("controller", token)
        self._timeout, self._versions = timeout, joining.versions()
        try:
            self._listener = listening(host, port)
        except OSError as error:
            address = joining.format_address(host, port)
            raise OSError(error.errno, f"Cannot listen on {address}: {error.strerror}") from None
        self.address = joining.format_address(*self._listener.getsockname()[:2])
        self._private = _is_loopback(self._listener.getsockname()[0])
        self._unpaired: dict[str, SecureSocket] = {}  # command sockets that await their health socket, by key
        self._job = secrets.token_hex(16)  # by which the workers of a host find their relay
        self._relays: list[RelayLink] = []
        self._waiting: dict[Seat, NewWorker] = {}
        self._refusals: dict[str, None] = {}
        self._changed = threading.Condition()
        self._handshakes = threading.Semaphore(_MOST_HANDSHAKES)
        self._closed = False
        threading.Thread(target=self._accept, name="onemesh-control-port", daemon=True).start()

    def admit(self, count: int, timeout: float, check: Callable[[], None] = lambda: None) -> list[NewWorker]:
        """Wait for `count` workers, but for no more than `timeout` seconds after the latest one."""
        import_module("torch")  # It takes seconds, which the workers are spending on the same.
        most, deadline = -1, 0.0
        with self._changed:
            while (present := self.present()) < count:
                if present > most:
                    most, deadline = present, time.monotonic() + timeout
                if time.monotonic() > deadline:
                    raise TimeoutError(self._timeout_message(count, timeout))
                check()
                self._changed.wait(0.2)
            new_workers = [self._waiting.pop(seat) for seat in list(self._waiting)[:count]]
        # A worker on this host may have joined through loopback, where the others could not reach it.
        outer = next((one.ip for one in new_workers if one.ip and not _is_loopback(one.ip)), None)
        for new in new_workers:
            if outer and _is_loopback(new.towards):
                new.towards = outer
        return new_workers

    def present(self) -> int:
        with self._changed:
            for seat in [seat for seat in self._waiting if seat.relay.cause_of_loss(seat.slot)]:
                del self._waiting[seat]
            return len(self._waiting)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            while self._unpaired:
                self._unpaired.popitem()[1].close()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which ends the thread that accepts
        connections = [relay.connection for relay in self._relays]
        try:
            for connection in connections:
                connection.tell(Goodbye())
            deadline = time.monotonic() + _EXIT_SECONDS
            for connection in connections:
                connection.ended.wait(deadline - time.monotonic())
        finally:
            for connection in connections:
                connection.close()

    def send_away_waiting(self) -> None:
        with self._changed:
            waiting, self._waiting = self._waiting, {}
        for relay, slot in waiting:
            relay.connection.tell(Dismiss(slot))

    def disown(self) -> None:
        self._listener.close()
        for relay in self._relays:
            relay.connection.disown()

    def _timeout_message(self, count: int, timeout: float) -> str:
        hosts = Counter(new.host for new in self._waiting.values())
        names = [f"{h} ({hosts[h]})" if hosts[h] > 1 else h for h in sorted(hosts, key=natural_key)]
        text = f"{len(self._waiting)} of {count} workers joined at {self.address}"
        text += f"{': ' if names else ''}{', '.join(names)}. No other came within {timeout:g} s."
        if self._private:
            text += " That is a loopback address, which other hosts cannot reach."
        return text + "".join(f" Refused {refusal}." for refusal in self._refusals)

    def _accept(self) -> None:
        with self._listener:
            while self._handshakes.acquire() and not self._closed:
                try:
                    connection, peer = self._listener.accept()
                except OSError:
                    self._handshakes.release()
                    time.sleep(0 if self._closed else 0.1)
                    continue
                threading.Thread(target=self._shake_hands, args=(connection, peer[0]), daemon=True).start()

    def _shake_hands(self, connection: socket.socket, ip: str) -> None:
        try:
            secure = SecureSocket(connection, self._context, joining.HANDSHAKE_SECONDS)
            if not self._register(secure, joining.receive_note(secure), ip):
                connection.close()
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            connection.close()
            if isinstance(error, ssl.SSLError):
                self._refuse(f"{ip}: it does not have this ONEMESH_TOKEN")
        finally:
            self._handshakes.release()

    def _register(self, secure: SecureSocket, note: dict[str, Any], ip: str) -> bool:
        """Says whether to keep the connection. A worker's is only for the verdict.

        A relay makes two: first for commands, then for its health.
        """
        theirs, host = dict(note["versions"]), str(note["host"])
        differences = [
            f"it has {name} {theirs.get(name)}, but the controller has {name} {version}"
            for name, version in self._versions.items()
            if theirs.get(name) != version
        ]
        if differences:
            if self._refuse(refusal := f"a worker on {host}: {'; '.join(differences)}"):
                print(f"onemesh: refused {refusal}", file=sys.stderr)
            joining.send_note(secure, refused="; ".join(differences))
            return False
        with self._changed:
            if self._closed:
                return False
            first = self._unpaired.pop(note["key"]) if note["role"] == "health" else None
            joining.send_note(secure, timeout=self._timeout, job=self._job)
            if note["role"] == "worker":
                return False
            if first is None:
                secure.raw.settimeout(None)
                self._unpaired[note["key"]] = secure
            else:
                secure.raw.settimeout(min(self._timeout, 86400.0))  # for a link cut in the middle of a beat
                connection = Connection(Channel(first), Channel(secure), self._timeout)
                relay = RelayLink(connection, note["key"], host, note["pid"])
                self._relays = [*(other for other in self._relays if not other.lost), relay]
                relay.listen(functools.partial(self._joined, relay, secure.raw.getsockname()[0], ip))
        return True

    def _joined(self, relay: RelayLink, towards: str, ip: str, joined: Joined) -> None:
        with self._changed:
            seat = Seat(relay, joined.slot)
            self._waiting[seat] = NewWorker(seat, relay.host, joined.rack, towards, ip)
            self._changed.notify_all()

    def _refuse(self, refusal: str) -> bool:
        with self._changed:
            if new := refusal not in self._refusals and len(self._refusals) < _MOST_REFUSALS:
                self._refusals[refusal] = None
            return new


class JoinLauncher:
    """For workers that Slurm, mpirun or the user starts, with `onemesh worker`. Those that come later are spares."""

    def __init__(self, port: ControlPort, join_timeout: float) -> None:
        self._port, self._join_timeout = port, join_timeout
        self._first = True
        self.stop, self.disown = port.close, port.disown

    def start(self, count: int, running: int, for_gpus: bool) -> list[NewWorker]:
        first, self._first = self._first, False
        if not first and (spares := self._port.present()) < count:
            raise ValueError(
                f"The mesh needs {count} more of the workers than the {running} that run, and {spares} more "
                f"have joined. Make it smaller, or start them with `onemesh worker {self._port.address}`."
            )
        return self._port.admit(count, self._join_timeout)


def _is_loopback(ip: str | None) -> bool:
    return ip is not None and ipaddress.ip_address(ip).is_loopback

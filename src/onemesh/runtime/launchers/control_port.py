"""The port at which workers on other hosts join the controller, and wait until the pool needs them."""

import contextlib
import ipaddress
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
from onemesh.runtime.launchers.launcher import NewWorker
from onemesh.runtime.protocol import joining
from onemesh.runtime.protocol.channel import Channel
from onemesh.runtime.protocol.commands import Goodbye
from onemesh.runtime.protocol.secure import SecureSocket, context_for
from onemesh.topology.model import natural_key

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
        self._waiting: list[NewWorker] = []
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
            new_workers, self._waiting = self._waiting[:count], self._waiting[count:]
        # A worker on this host may have joined through loopback, where the others could not reach it.
        outer = next((one.ip for one in new_workers if one.ip and not _is_loopback(one.ip)), None)
        for new in new_workers:
            if outer and _is_loopback(new.towards):
                new.towards = outer
        return new_workers

    def present(self) -> int:
        with self._changed:
            # A waiting worker says nothing, so there is something to read only if it has gone.
            self._waiting = [new for new in self._waiting if not new.health.ready(0)]
            return len(self._waiting)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            while self._unpaired:
                self._unpaired.popitem()[1].close()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which ends the thread that accepts
        self.send_away_waiting()

    def send_away_waiting(self) -> None:
        with self._changed:
            waiting, self._waiting = self._waiting, []
        for new in waiting:
            with contextlib.suppress(ConnectionError):
                new.health.send(Goodbye())

    def disown(self) -> None:
        self._listener.close()
        for new in self._waiting:
            new.disown()

    def _timeout_message(self, count: int, timeout: float) -> str:
        hosts = Counter(new.host for new in self._waiting)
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
        """A worker makes two connections: first for commands, then for its health."""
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
            joining.send_note(secure, timeout=self._timeout)
            if first is None:
                secure.raw.settimeout(None)
                self._unpaired[note["key"]] = secure
            else:
                secure.raw.settimeout(min(self._timeout, 86400.0))  # for a link cut in the middle of a beat
                towards = secure.raw.getsockname()[0]
                channels = Channel(first), Channel(secure)
                self._waiting.append(NewWorker(*channels, host, note["rack"], towards, ip))
                self._changed.notify_all()
        return True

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

    def start(self, count: int, running: int) -> list[NewWorker]:
        first, self._first = self._first, False
        if not first and (spares := self._port.present()) < count:
            raise ValueError(
                f"The mesh needs {count} more of the workers than the {running} that run, and {spares} more "
                f"have joined. Make it smaller, or start them with `onemesh worker {self._port.address}`."
            )
        return self._port.admit(count, self._join_timeout)


def _is_loopback(ip: str | None) -> bool:
    return ip is not None and ipaddress.ip_address(ip).is_loopback

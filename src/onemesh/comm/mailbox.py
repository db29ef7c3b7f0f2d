"""Short notes between hosts: the addresses that Gloo needs to connect, and word of a failed group."""

import hmac
import secrets
import selectors
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress

from onemesh.comm.address import Address

FAILURE = b"failure"
_HEADER = struct.Struct("!32s32sHH")  # the receiver's secret, the box, and the lengths of name and value
_CONNECT_SECONDS = 60
_POLL_SECONDS = 0.2
# A host that vanishes is noticed after about 25 s. Its kernel answers these however busy the process is.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 3, socket.TCP_KEEPCNT: 5}


class Mailbox:
    """Has a box of named notes for each group. Notes may come before the group is made here."""

    def __init__(self, bind: str) -> None:
        family, *_, where = min(
            socket.getaddrinfo(bind, 0, type=socket.SOCK_STREAM), key=lambda found: found[0]
        )
        self._listener = socket.create_server(where, family=family, backlog=socket.SOMAXCONN)
        self.address: tuple[str, int] = self._listener.getsockname()[:2]
        self.secret = secrets.token_hex(16)
        self._boxes: dict[bytes, dict[bytes, bytes]] = {}
        self._on_failure: dict[bytes, Callable[[bytes], None]] = {}
        self._changed = threading.Condition()
        self._outgoing: dict[Address, socket.socket] = {}
        self._sending: dict[Address, threading.RLock] = {}
        threading.Thread(target=self._serve, name="onemesh-mailbox", daemon=True).start()

    def post(self, to: Address, box: bytes, name: bytes, value: bytes) -> None:
        """Raises OSError if the other process is gone."""
        with self._sending.setdefault(to, threading.RLock()):
            self._connection(to).sendall(
                _HEADER.pack(to.secret.encode(), box, len(name), len(value)) + name + value
            )

    def reachable(self, to: Address) -> bool:
        try:
            connection = self._connection(to)
            with selectors.PollSelector() as selector:
                selector.register(connection, selectors.EVENT_READ)
                return not selector.select(0)  # nothing is ever sent back but the connection's end
        except OSError:
            return False

    def read(self, box: bytes, name: bytes, give_up: Callable[[], bool]) -> bytes | None:
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: name in self._boxes.get(box, ()), _POLL_SECONDS):
                    return self._boxes[box][name]
            if give_up():
                return None

    def open_box(self, box: bytes, on_failure: Callable[[bytes], None]) -> None:
        with self._changed:
            self._on_failure[box] = on_failure
            early = self._boxes.get(box, {}).get(FAILURE)
        if early is not None:
            on_failure(early)

    def close_box(self, box: bytes) -> None:
        with self._changed:
            self._on_failure.pop(box, None)
            self._boxes.pop(box, None)

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # ends the thread
        for connection in list(self._outgoing.values()):
            connection.close()

    def _connection(self, to: Address) -> socket.socket:
        with self._sending.setdefault(to, threading.RLock()):
            if to not in self._outgoing:
                if to.mailbox is None:
                    raise ConnectionError(f"{to.host} has no network address")
                connection = socket.create_connection(to.mailbox, _CONNECT_SECONDS)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in _KEEPALIVE.items():
                    connection.setsockopt(socket.IPPROTO_TCP, option, value)
                self._outgoing[to] = connection
            return self._outgoing[to]

    def _serve(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while all(self._handle(selector, key) for key, _ in selector.select()):
                pass
            for key in list(selector.get_map().values()):
                key.fileobj.close()  # type: ignore[union-attr]

    def _handle(self, selector: selectors.BaseSelector, key: selectors.SelectorKey) -> bool:
        if key.fileobj is self._listener:
            try:
                selector.register(self._listener.accept()[0], selectors.EVENT_READ, bytearray())
            except OSError:
                return bool(self._listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
            return True
        connection: socket.socket = key.fileobj  # type: ignore[assignment]
        received = b""
        with suppress(OSError):
            received = connection.recv(1 << 16)
        key.data.extend(received)
        if not received or not self._file(key.data):
            selector.unregister(connection)
            connection.close()
        return True

    def _file(self, pending: bytearray) -> bool:
        """Take the whole notes out of `pending`. False if the sender does not know the secret."""
        while len(pending) >= _HEADER.size:
            secret, box, name_bytes, value_bytes = _HEADER.unpack_from(pending)
            if not hmac.compare_digest(secret, self.secret.encode()):
                return False
            middle = _HEADER.size + name_bytes
            if len(pending) < middle + value_bytes:
                break
            name, value = bytes(pending[_HEADER.size : middle]), bytes(pending[middle : middle + value_bytes])
            del pending[: middle + value_bytes]
            with self._changed:
                self._boxes.setdefault(box, {})[name] = value
                self._changed.notify_all()
                on_failure = self._on_failure.get(box)
            if name == FAILURE and on_failure is not None:
                on_failure(value)
        return True

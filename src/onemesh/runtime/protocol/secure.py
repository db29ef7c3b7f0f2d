"""TLS 1.3 between the controller and relays, with both ends' keys derived from their shared token.

Each end trusts one certificate: the other's. So a peer without the token fails in OpenSSL's handshake, and
none of its bytes reach onemesh.
"""

import datetime
import functools
import hashlib
import os
import socket
import ssl
import threading
import time
from contextlib import suppress
from typing import Literal

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

_CHUNK_BYTES = 1 << 18
_PEM = serialization.Encoding.PEM


@functools.lru_cache(1)
def _seed(token: str) -> bytes:
    # Anyone who connects sees the controller's public key, so scrypt makes each guess at the token costly.
    return hashlib.scrypt(os.fsencode(token), salt=b"onemesh control 1", n=1 << 15, r=8, p=1, maxmem=1 << 26)


def context_for(role: Literal["controller", "worker"], token: str) -> ssl.SSLContext:
    """A relay has the controller's role towards its children."""
    seed = _seed(token)
    keys = {
        "controller": Ed25519PrivateKey.from_private_bytes(seed[:32]),
        "worker": Ed25519PrivateKey.from_private_bytes(seed[32:]),
    }
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if role == "controller" else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    if role == "controller":
        context.num_tickets = 0
    own = keys.pop(role)
    context.load_verify_locations(cadata=_certificate(*keys.popitem()).decode())
    private = own.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    # ssl reads keys only from files. This one has no name, and never reaches a disk.
    with open(os.memfd_create("onemesh-key"), "wb", buffering=0) as file:
        file.write(private + _certificate(role, own))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


def _certificate(role: str, key: Ed25519PrivateKey) -> bytes:
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"onemesh {role}")])
    always = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *always)
    return builder.sign(key, None).public_bytes(_PEM)


class SecureSocket:
    """As much of a socket as a Channel needs. Unlike on an SSLSocket, one thread may send as another reads."""

    def __init__(self, connection: socket.socket, context: ssl.SSLContext, seconds: float) -> None:
        """Shake hands. Raises ssl.SSLError for a peer without the token, and OSError for a silent one."""
        self.raw = connection
        self.fileno, self.shutdown, self.close = connection.fileno, connection.shutdown, connection.close
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, is_server)
        self._lock = threading.Lock()
        deadline = time.monotonic() + seconds
        while not self._try_handshake():
            connection.settimeout(max(deadline - time.monotonic(), 1e-3))
            self._receive_encrypted()
        connection.settimeout(seconds)

    def sendall(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _CHUNK_BYTES):
            self.raw.sendall(self.encrypt(view[start : start + _CHUNK_BYTES]))

    def encrypt(self, data: bytes | memoryview) -> bytes:
        """The bytes that must be the next on `raw`."""
        rest = memoryview(data)
        with self._lock:
            while rest:
                rest = rest[self._tls.write(rest) :]
            return self._outgoing.read()

    def recv_into(self, view: memoryview) -> int:
        while True:
            with self._lock, suppress(ssl.SSLWantReadError):
                return self._tls.read(min(len(view), _CHUNK_BYTES), view)  # type: ignore[return-value]
            self._receive_encrypted()

    def pending(self) -> bool:
        """Whether bytes have left the socket, where `poll` would see them, but have not been read."""
        with self._lock:
            return bool(self._incoming.pending or self._tls.pending())

    def _try_handshake(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            with suppress(OSError):  # Also the alert that tells the peer why it is refused.
                self.raw.sendall(self._outgoing.read())
        return True

    def _receive_encrypted(self) -> None:
        if not (encrypted := self.raw.recv(_CHUNK_BYTES)):
            raise ConnectionError("the stream has ended")
        with self._lock:
            self._incoming.write(encrypted)

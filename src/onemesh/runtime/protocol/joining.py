"""How a worker or a relay on another host introduces itself, once TLS has shown that both ends hold the token.

These few notes are JSON: pickles are exchanged only by ends that have the same versions.
"""

import importlib.metadata
import json
import os
import socket
import sys
from typing import Any

import onemesh
from onemesh.errors import InputError
from onemesh.runtime.protocol.channel import read_into
from onemesh.runtime.protocol.secure import SecureSocket

HANDSHAKE_SECONDS = 20.0
_MOST_BYTES = 4096


def token() -> str:
    if not (secret := os.environ.get("ONEMESH_TOKEN", "").strip()):
        raise InputError(
            "ONEMESH_TOKEN is not set. The controller and its workers need the same secret in it: "
            "`export ONEMESH_TOKEN=$(openssl rand -hex 32)` makes one."
        )
    return secret


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = str(address).rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 1 << 16):
        raise InputError(f"{address!r} is not an address: give host:port, such as node1:29600.")
    return host.strip("[]"), int(port)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def versions() -> dict[str, str]:
    """What must be equal on both ends. Torch's build need not be: the controller may have the CPU's."""
    torch = getattr(sys.modules.get("torch"), "__version__", None) or importlib.metadata.version("torch")
    python = ".".join(map(str, sys.version_info[:2]))
    return {"onemesh": onemesh.__version__, "torch": torch.partition("+")[0], "Python": python}


def give_up_after(connection: socket.socket, seconds: float) -> None:
    """Fail once the other host is silent. Its kernel answers for a process that is only paused."""
    seconds = min(seconds, 86400.0)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, max(1, int(seconds / 4)))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, max(1000, int(1000 * seconds)))


def send_note(connection: SecureSocket, **note: object) -> None:
    text = json.dumps(note).encode()
    connection.sendall(len(text).to_bytes(4) + text)


def receive_note(connection: SecureSocket) -> dict[str, Any]:
    """Raises ValueError for what is not a note."""
    if (size := int.from_bytes(read_into(connection, bytearray(4)))) > _MOST_BYTES:
        raise ValueError(f"a note of {size} bytes is too long")
    if not isinstance(note := json.loads(read_into(connection, bytearray(size))), dict):
        raise ValueError("a note must be a JSON object")
    return note

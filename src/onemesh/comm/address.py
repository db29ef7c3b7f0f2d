"""An endpoint's address, and the helpers that choose an IP address and open sockets on it."""

import fcntl
import os
import resource
import socket
import struct
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path

_SIOCGIFADDR = 0x8915
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


@dataclass(frozen=True)
class Address:
    host: str
    rack: str | None
    machine: str  # processes can share memory if this is the same
    segments: str  # the name of its SegmentServer
    mailbox: tuple[str, int] | None = None  # its address and port, if other hosts can reach it
    secret: str = field(default="", repr=False)  # opens the mailbox


def machine_id() -> str:
    """This boot of this kernel, and the network namespace, which is as far as an abstract socket reaches."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}/{os.geteuid()}"
    except OSError:
        return socket.gethostname()


def address_towards(host: str) -> str:
    """The local IP address from which `host` is reached, or that of GLOO_SOCKET_IFNAME. Sends nothing."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, suppress(OSError):
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
            return socket.inet_ntoa(reply[20:24])
        raise OSError(
            f"GLOO_SOCKET_IFNAME names {interface!r}, but no interface of that name has an IPv4 address."
        )
    family, kind, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM), key=itemgetter(0))
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def listening(host: str, port: int = 0) -> socket.socket:
    """On IPv4, if the name has both. Each peer takes a few descriptors, so their limit is raised."""
    with suppress(OSError, ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    family, *_, where = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=itemgetter(0))
    return socket.create_server(where, family=family, backlog=socket.SOMAXCONN)


def is_own_user(connection: socket.socket) -> bool:
    """Whether this user holds the other end of a Unix socket. An abstract one has no permissions of its own."""
    credentials = struct.Struct("iII")  # pid, user, group
    found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return bool(credentials.unpack(found)[1] == os.geteuid())


def closed_on_fork(opened: socket.socket) -> socket.socket:
    """A forked child, such as a data loader, must not keep the sockets of a dead parent open."""
    _sockets.add(opened)
    return opened


def _close_all() -> None:
    for opened in list(_sockets):
        if opened.fileno() >= 0:
            os.close(opened.detach())


os.register_at_fork(after_in_child=_close_all)

"""A forked child, such as a data loader, must not keep the sockets of a dead parent open."""

import os
import socket
import weakref

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def kept_from_children(opened: socket.socket) -> socket.socket:
    _sockets.add(opened)
    return opened


def _close_all() -> None:
    for opened in list(_sockets):
        if opened.fileno() >= 0:
            os.close(opened.detach())


os.register_at_fork(after_in_child=_close_all)

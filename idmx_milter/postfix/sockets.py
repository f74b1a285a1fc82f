"""Finds the daemon behind one of our sockets."""

import errno
import socket
import struct
from pathlib import Path

_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid


def listening_process(path: Path) -> int | None:
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(2)
        try:
            link.connect(str(path))
        except OSError:
            return None
        credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[0]) or None


def has_listener(path: Path) -> bool:
    """Asks with a socket of the wrong type, so that the listener does not notice."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        return link.connect_ex(str(path)) == errno.EPROTOTYPE

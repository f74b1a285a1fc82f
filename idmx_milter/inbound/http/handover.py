"""Over a restart, systemd holds a listening socket for us, in which new connections wait.

See FileDescriptorStoreMax in systemd.service(5). It closes the socket if no bridge follows.
"""

import os
import socket
import zlib
from pathlib import Path

from idmx_milter.runtime.daemon import notify
from idmx_milter.runtime.listen import Listen

_FIRST_DESCRIPTOR = 3  # sd_listen_fds(3)


def is_possible() -> bool:
    return "NOTIFY_SOCKET" in os.environ


def leave(listener: socket.socket, listen: Listen | Path) -> None:
    notify(f"FDSTORE=1\nFDNAME={_name(listen)}", [listener.fileno()])


def take(listen: Listen | Path) -> socket.socket | None:
    """The socket that the last bridge left, unless `inbound.listen` has changed."""
    if os.environ.pop("LISTEN_PID", "") != str(os.getpid()):
        return None
    found = None
    for descriptor, name in enumerate(os.environ["LISTEN_FDNAMES"].split(":"), _FIRST_DESCRIPTOR):
        # Or it would stay open, and swallow connections, once no bridge serves it.
        notify(f"FDSTOREREMOVE=1\nFDNAME={name}")
        if name == _name(listen):
            found = socket.socket(fileno=descriptor)
            found.set_inheritable(False)
        else:
            os.close(descriptor)
    return found


def _name(listen: Listen | Path) -> str:
    return f"listen-{zlib.crc32(str(listen).encode()):08x}"

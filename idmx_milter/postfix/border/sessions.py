"""The SMTP sessions that are open. Each keeps the rules under which it began."""

import contextlib
import struct
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from idmx_milter.postfix.border.rule import is_return_port
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.values import port_of

# Unlike Postfix's processes, any account can see these.
_TABLES = (Path("/proc/self/net/tcp"), Path("/proc/self/net/tcp6"))
_OPEN = ("01", "08")  # ESTABLISHED and CLOSE_WAIT


def open_sessions(snapshot: PostfixSnapshot) -> frozenset[str]:
    """Each as its client's ADDRESS:PORT. A filter's session with its return port is not one."""
    settings = snapshot.settings
    listeners = {
        (service.name.rpartition(":")[0].strip("[]"), port_of(service))
        for service in settings.services
        if service.command in ("smtpd", "postscreen") and not is_return_port(service, settings)
    }
    ports = {port for _, port in listeners}
    return frozenset(
        "{}:{}".format(*client)
        for (address, port), client in _connections()
        if port in ports
        and (
            address.is_loopback
            or (str(address), port) in listeners
            or snapshot.is_own_address(str(address))
        )
    )


_End = tuple[IPv4Address | IPv6Address, int]


def _connections() -> Iterator[tuple[_End, _End]]:
    for table in _TABLES:
        with contextlib.suppress(FileNotFoundError), table.open() as rows:  # IPv6 may be off
            for _, near, far, state, *_ in map(str.split, rows):
                if state in _OPEN:
                    yield _end(near), _end(far)


def _end(text: str) -> _End:
    """The kernel prints an address as 32-bit words in the host's byte order."""
    digits, _, port = text.partition(":")
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return ip_address(struct.pack(f"={len(words)}I", *words)), int(port, 16)

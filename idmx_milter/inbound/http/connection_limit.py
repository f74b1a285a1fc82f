"""Keeps one address from taking all connections. granian limits only their total."""

import contextlib
import os
import socket
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from idmx_milter.config.model import Inbound
from idmx_milter.inbound.request import parse_address, source_of

CONNECTIONS_PER_SOURCE = 256

_DESCRIPTORS = Path("/proc/self/fd")


def close_surplus(inbound: Inbound) -> dict[str, int]:
    """Ends the connections that a source has beyond its share, and counts them. Blocks."""
    descriptors = list(_DESCRIPTORS.iterdir())
    if len(descriptors) <= CONNECTIONS_PER_SOURCE:
        return {}
    held: Counter[str] = Counter()
    for link in _tcp_sockets(descriptors):
        with contextlib.suppress(OSError):  # it listens, or has just ended
            if link.getsockname()[1] != inbound.listen.port:
                continue
            address = parse_address(link.getpeername()[0])
            if not any(address in network for network in inbound.trusted_proxies):
                held[source := source_of(address)] += 1
                if held[source] > CONNECTIONS_PER_SOURCE:
                    link.shutdown(socket.SHUT_RDWR)
    return {s: n - CONNECTIONS_PER_SOURCE for s, n in held.items() if n > CONNECTIONS_PER_SOURCE}


def _tcp_sockets(descriptors: list[Path]) -> Iterator[socket.socket]:
    """Duplicates, so that a number which is reused meanwhile cannot be mistaken."""
    for path in descriptors:
        try:
            # Closing a duplicate of a database file would drop SQLite's locks.
            if not path.is_socket():
                continue
            duplicate = os.dup(int(path.name))
        except OSError:
            continue
        try:
            link = socket.socket(fileno=duplicate)
        except OSError:
            os.close(duplicate)
            continue
        with link:
            if link.proto == socket.IPPROTO_TCP:
                yield link

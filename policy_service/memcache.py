"""The `get` of memcached's text protocol, as Postfix's memcache_table(5) speaks it."""

import asyncio
import logging
from collections.abc import Callable
from typing import cast

log = logging.getLogger(__name__)

LookUp = Callable[[str, list[str]], str | None]
_LONGEST_REQUEST = 64 * 1024
_MOST_ADDRESSES = 4


class Connection(asyncio.Protocol):
    """For one recipient, Postfix asks about the address, the domain, and then its parents.

    Only a domain gets an answer, or we would beat the operator's entries.
    """

    def __init__(self, look_up: LookUp, open_connections: set["Connection"]) -> None:
        self._look_up = look_up
        self._open = open_connections
        self._unread = b""
        self._addresses: list[str] = []
        self._leaving = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._open.add(self)

    def connection_lost(self, _error: Exception | None) -> None:
        self._open.discard(self)

    def leave(self) -> None:
        """Postfix takes a closed connection for a miss, so not while it may ask for a domain."""
        self._leaving = True
        if not self._addresses:
            self._transport.close()

    def data_received(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\r\n")
        if len(self._unread) > _LONGEST_REQUEST or not all(x.startswith(b"get ") for x in lines):
            log.warning("closing a connection that does not speak memcache")
            self._transport.close()
            return
        self._transport.write(b"".join(self._answer(line[4:]) for line in lines))
        if self._leaving:
            self.leave()

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._transport.resume_reading()

    def _answer(self, key: bytes) -> bytes:
        if b"@" in key:
            self._addresses = [key.decode(errors="replace"), *self._addresses[:_MOST_ADDRESSES]]
            return b"END\r\n"
        addresses, self._addresses = self._addresses, []
        if key.startswith(b".") or not (
            route := self._look_up(key.decode(errors="replace"), addresses)
        ):
            return b"END\r\n"
        return b"VALUE %s 0 %d\r\n%s\r\nEND\r\n" % (key, len(route), route.encode())

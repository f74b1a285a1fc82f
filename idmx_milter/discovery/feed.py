"""Tells the policy daemon which domains are routed.

A new connection gets `+DOMAIN` for each and an empty line, and then `+DOMAIN` or `-DOMAIN` for
each change. It sends back the domains that the queue manager has asked about in vain.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection

from idmx_milter.protocol.domain import Domain, parse_domain


class Feed:
    def __init__(self) -> None:
        self._served_since = 0.0
        self._routed_since: dict[Domain, float] = {}
        self._listeners: set[asyncio.StreamWriter] = set()  # two while one replaces the other

    @property
    def domains(self) -> Collection[Domain]:
        return self._routed_since.keys()

    def is_served(self) -> bool:
        return bool(self._listeners)

    def served_since(self, domain: Domain) -> float | None:
        """From when Postfix has been given its route without a break."""
        since = self._routed_since.get(domain)
        return max(since, self._served_since) if since and self._listeners else None

    def add(self, domain: Domain) -> None:
        if domain not in self._routed_since:
            self._routed_since[domain] = time.monotonic()
            self._tell(f"+{domain}\n")

    def remove(self, domain: Domain) -> None:
        if self._routed_since.pop(domain, None):
            self._tell(f"-{domain}\n")

    async def serve(
        self,
        asked_in_vain: Callable[[Domain], None],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        if not self._listeners:
            self._served_since = time.monotonic()
        self._listeners.add(writer)
        try:
            writer.write("".join([*(f"+{d}\n" for d in self._routed_since), "\n"]).encode())
            with contextlib.suppress(ConnectionError):
                while (line := await reader.readline()).endswith(b"\n"):
                    asked_in_vain(parse_domain(line[:-1].decode()))
        finally:
            self._listeners.discard(writer)
            writer.close()

    def _tell(self, line: str) -> None:
        for listener in self._listeners:
            if not listener.is_closing():
                listener.write(line.encode())

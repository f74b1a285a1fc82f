"""The domains that we serve or have served. A sender's pin outlasts a domain's stay."""

import asyncio
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from idmx_milter.inbound.notes import read_notes, write_notes
from idmx_milter.net import resolver
from idmx_milter.net.exchangers import Standing, Survey
from idmx_milter.net.svcb_record import is_malformed
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.caches import LookupCache

MOST_DOMAINS = 100_000  # Postfix may take any subdomain that a stranger invents
_FILE = "served.json"
_SAVE_AFTER = 3600  # a later time for a domain that the file has
_LONGEST_LIFETIME = 60
_LOOKUP_TIMEOUT = 1


class Served:
    """When each domain was last known to be ours."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / _FILE
        self._last = read_notes(self._path, "domains", float)  # the oldest first
        self._saved = dict(self._last)
        self._changed = False

    def note(self, domains: Iterable[Domain]) -> None:
        now = time.time()
        for domain in domains:
            self._changed |= now - self._saved.get(domain, 0) > _SAVE_AFTER
            self._last.pop(domain, None)
            self._last[domain] = now
            if len(self._last) > MOST_DOMAINS:
                del self._last[next(iter(self._last))]

    def within(self, domain: Domain, seconds: int) -> bool:
        return time.time() - self._last.get(domain, 0) <= seconds

    def save(self) -> None:
        if self._changed:
            write_notes(self._path, "domains", self._last)
            self._saved, self._changed = dict(self._last), False


class Departures(LookupCache[Domain, bool]):
    """Whether neither a domain's IDMX record nor its MX leads here. In doubt, one does."""

    def __init__(self, our_hosts: Collection[str]) -> None:
        super().__init__(self._has_left)
        self._our_hosts = {host.lower() for host in our_hosts}

    async def _has_left(self, domain: Domain) -> tuple[bool, float]:
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT):
                return await self._look(domain)
        except (resolver.DnsError, TimeoutError):
            return False, _LONGEST_LIFETIME

    async def _look(self, domain: Domain) -> tuple[bool, float]:
        endpoints = await resolver.query(f"_idmx.{domain}", "SVCB")
        lifetime = min(endpoints.ttl, _LONGEST_LIFETIME)
        for record in endpoints.values:
            # An alias is not followed.
            if is_malformed(record) or not record.priority or self._is_ours(record.target):
                return False, lifetime
        found = await Survey(self._our_hosts).ask(domain, implicit=True)
        return found.standing is Standing.BEHIND, lifetime

    def _is_ours(self, host: object) -> bool:
        return str(host).removesuffix(".").lower() in self._our_hosts

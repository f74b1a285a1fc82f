"""Finds a domain's endpoints and their addresses, through the cache and the pins."""

import asyncio
import logging
import time
from dataclasses import replace

from idmx_milter.discovery import store, svcb
from idmx_milter.discovery.cache import Cache
from idmx_milter.discovery.decision import Announcement
from idmx_milter.discovery.endpoint import Advertisement, Endpoint
from idmx_milter.net.addresses import address_records
from idmx_milter.net.https import Peer
from idmx_milter.net.resolver import DnsError
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.caches import TtlCache
from idmx_milter.runtime.database import Database

log = logging.getLogger(__name__)

MAX_TTL = 86_400
MAX_NEGATIVE_TTL = 3600
# Where a pin or a hint will do, mail does not wait for the same timeout again so soon.
_SPARE_THE_WAIT = 30


class Finder:
    def __init__(self, cache: Cache, database: Database) -> None:
        self._cache = cache
        self._database = database
        self._timeouts: TtlCache[Domain, Announcement] = TtlCache()
        self._silent_hosts: TtlCache[str, bool] = TtlCache()

    async def find(self, domain: Domain, fresh: bool) -> Announcement:
        pin = store.read_pin(self._database.reader, domain, time.time())
        announcement = self._timeouts.get(domain) if pin and not fresh else None
        try:
            announcement = announcement or await self._from_dns(domain, fresh)
        except DnsError as error:  # never cached: it does not mean "no IDMX"
            log.warning("%s: DNS error: %s", domain, error)
            self._cache.forget(f"svcb {domain}")
            announcement = Announcement(
                Advertisement(()), time.time(), f"DNS error: {error}", dns_failed=True
            )
            if error.timed_out:
                self._timeouts.set(domain, announcement, _SPARE_THE_WAIT)
        if pin and not announcement.advertisement.endpoints:
            expires = min(announcement.expires, pin.expires)
            return replace(
                announcement, advertisement=pin.advertisement, expires=expires, pinned=True
            )
        return announcement

    async def peers(self, advertisement: Advertisement, fresh: bool) -> list[Peer]:
        endpoints = advertisement.endpoints
        found = await asyncio.gather(*(self._addresses(endpoint, fresh) for endpoint in endpoints))
        return [
            Peer(endpoint.target, endpoint.port, address)
            for endpoint, addresses in zip(endpoints, found, strict=True)
            for address in addresses
        ]

    async def _from_dns(self, domain: Domain, fresh: bool) -> Announcement:
        key = f"svcb {domain}"
        if not fresh and (cached := self._cache.get(key)):
            advertisement, expires, absence = cached
            return Announcement(Advertisement.from_json(advertisement), expires, absence)
        found = await svcb.look_up(domain)
        self._timeouts.forget(domain)
        ttl = min(found.ttl, MAX_TTL if found.advertisement.endpoints else MAX_NEGATIVE_TTL)
        expires = time.time() + ttl
        self._cache.set(key, [found.advertisement.to_json(), expires, found.absence], ttl)
        return Announcement(found.advertisement, expires, found.absence)

    async def _addresses(self, endpoint: Endpoint, fresh: bool) -> list[str]:
        """RFC 9460 §7.3: hints stand in for address records."""
        key = f"addresses {endpoint.target}"
        addresses: list[str] | None = None if fresh else self._cache.get(key)
        if addresses is None and not (endpoint.hints and self._silent_hosts.get(endpoint.target)):
            try:
                addresses, ttl = await address_records(endpoint.target)
                self._cache.set(
                    key, addresses, min(ttl, MAX_TTL if addresses else MAX_NEGATIVE_TTL)
                )
            except DnsError as error:
                log.warning("%s: DNS error: %s", endpoint.target, error)
                self._silent_hosts.set(endpoint.target, error.timed_out, _SPARE_THE_WAIT)
        return addresses or list(endpoint.hints)

"""Fetches and caches a receiver's capabilities, and keeps the pin that they grant."""

import logging
import sqlite3
import time
from dataclasses import replace

from idmx_milter.discovery import store
from idmx_milter.discovery.cache import Cache
from idmx_milter.discovery.decision import Decision
from idmx_milter.net.https import Https, NoResponse, Peer
from idmx_milter.protocol import problems
from idmx_milter.protocol.capabilities import CAPABILITIES_PATH, Capabilities, cache_lifetime
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.response import Response
from idmx_milter.protocol.signature import MAX_CLOCK_SKEW
from idmx_milter.runtime.caches import SingleFlight, TtlCache
from idmx_milter.runtime.database import Change, Database

log = logging.getLogger(__name__)

# Receivers refuse a signature that is 300 seconds off their clock, and that would bounce.
MAX_CLOCK_OFFSET = 240
_FETCH_TIMEOUT = 20
_KEPT_IN_MEMORY = 1  # seconds for which a busy domain spares the cache a read
_NO_VERSION = Capabilities(max_message_size=0, versions=())


class Unusable(Exception):
    """The peer answered, but not so that we can deliver (capabilities §5)."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class ClocksApart(Unusable):
    pass


def _clock_fault(response: Response, peer: Peer) -> str | None:
    offset = abs(response.clock_offset(time.time()))
    if offset > MAX_CLOCK_OFFSET:
        return f"the clocks of this host and {peer.host} are {offset:.0f} seconds apart"
    return None


class CapabilityStore:
    def __init__(self, https: Https, cache: Cache, database: Database, timeout: float) -> None:
        self._https = https
        self._cache = cache
        self._database = database
        self._timeout = min(timeout, _FETCH_TIMEOUT)
        self._fetches: SingleFlight[tuple[Domain, Peer], Capabilities] = SingleFlight()
        self._recent: TtlCache[str, Capabilities] = TtlCache()

    async def get(self, decision: Decision, peer: Peer) -> Capabilities:
        """Raises NoResponse or Unusable."""
        key = _key(decision.domain, peer)
        if found := self._recent.get(key):
            return found
        if cached := self._cache.get(key):
            found = Capabilities(cached[0], cached[1], cached[2], tuple(cached[3]))
            self._recent.set(key, found, _KEPT_IN_MEMORY)
            return found
        return await self.fetch(decision, peer)

    async def fetch(self, decision: Decision, peer: Peer) -> Capabilities:
        return await self._fetches.join(
            (decision.domain, peer), lambda: self._fetch_and_note(decision, peer)
        )

    async def fetch_from_any(self, decision: Decision) -> tuple[Peer, Capabilities]:
        """Raises Unusable with the first peer's failure."""
        failures = []
        for peer in decision.peers:
            try:
                return peer, await self.fetch(decision, peer)
            except (NoResponse, Unusable) as error:
                failures.append(str(error))
        raise Unusable(failures[0] if failures else "the endpoint has no address")

    def forget(self, domain: Domain, peer: Peer) -> None:
        self._recent.forget(_key(domain, peer))
        self._cache.forget(_key(domain, peer))

    async def drop_stale_pin(self, decision: Decision) -> bool:
        """For an endpoint that refuses the domain's mail. True if DNS, too, says it has left."""
        if has_left := bool(decision.announcement.absence) and not decision.announcement.dns_failed:
            await self._pin(decision, 0)
        return has_left

    async def _fetch_and_note(self, decision: Decision, peer: Peer) -> Capabilities:
        domain = decision.domain
        try:
            found = await self._fetch(decision, peer)
        except (NoResponse, Unusable) as error:
            if not store.read_failure(self._database.reader, domain):
                failure = store.Failure(domain, time.time(), str(error))
                await self._store(domain, lambda db: store.write_failure(db, failure))
            raise
        if store.read_failure(self._database.reader, domain):
            await self._store(domain, lambda db: store.delete_failure(db, domain))
        return found

    async def _fetch(self, decision: Decision, peer: Peer) -> Capabilities:
        response = await self._https.request(peer, "GET", CAPABILITIES_PATH, self._timeout)
        lifetime = cache_lifetime(response.fields.get("cache-control", ""), response.age())
        if response.status == 404 and response.problem().known is problems.UNSUPPORTED_VERSION:
            found = _NO_VERSION
        elif response.status != 200:
            reason = f"{peer.host} answered HTTP {response.status} for its capabilities"
            raise Unusable(reason, response.retry_after(time.time()))
        else:
            try:
                found = Capabilities.parse(response.body)
            except ValueError as error:
                raise Unusable(f"the capabilities of {peer.host} are invalid: {error}") from None
            await self._pin(decision, found.discovery_pin_max_age)
        if fault := _clock_fault(response, peer):
            log.warning("%s", fault)
            self.forget(decision.domain, peer)
            raise ClocksApart(fault)
        limits = [found.max_message_size, found.max_recipients, found.discovery_pin_max_age]
        self._recent.forget(_key(decision.domain, peer))
        self._cache.set(_key(decision.domain, peer), [*limits, found.versions], lifetime)
        return found

    async def _pin(self, decision: Decision, max_age: int) -> None:
        """Discovery §3.1. The addresses go in as hints, so the pin works while DNS does not."""
        if max_age and decision.announcement.pinned:
            return  # §3.2: only a record in DNS renews it
        now, advertisement = time.time(), decision.announcement.advertisement
        endpoints = tuple(
            replace(
                e, hints=tuple(p.address for p in decision.peers if p.host == e.target) or e.hints
            )
            for e in advertisement.endpoints
        )
        pin = store.Pin(
            decision.domain, replace(advertisement, endpoints=endpoints), now, now + max_age
        )
        if max_age:
            await self._store(pin.domain, lambda db: store.write_pin(db, pin))
        elif store.read_pin(self._database.reader, pin.domain, now):
            await self._store(pin.domain, lambda db: store.delete_pin(db, pin.domain))

    async def _store(self, domain: Domain, change: Change) -> None:
        try:
            await self._database.write(change)
        except sqlite3.Error as error:
            log.warning("%s: cannot store what its endpoint said: %s", domain, error)


def _key(domain: Domain, peer: Peer) -> str:
    """Once our clock is set, only a new fetch can tell that our signatures will be on time."""
    clock_setting = (time.time() - time.monotonic()) // (MAX_CLOCK_SKEW - MAX_CLOCK_OFFSET)
    return f"capabilities {domain} {peer.authority} {clock_setting:.0f}"

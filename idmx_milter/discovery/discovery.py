"""Decides on domains, and keeps each one's route in step with the decision."""

import hashlib
import logging
import sqlite3
import time
from dataclasses import replace

from idmx_milter.config.live import LiveConfig
from idmx_milter.config.model import Config
from idmx_milter.discovery import store
from idmx_milter.discovery.decision import Announcement, Choice, Decision, decide
from idmx_milter.discovery.finder import Finder
from idmx_milter.discovery.routes import Routes
from idmx_milter.discovery.store import Route
from idmx_milter.net.https import Https, Peer
from idmx_milter.postfix.routing.cache import PostfixRouting
from idmx_milter.postfix.routing.rulings import Ruling
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot, SnapshotWatcher
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.caches import SingleFlight, TtlCache
from idmx_milter.runtime.database import Database

log = logging.getLogger(__name__)

IDLE_REFRESH = 6 * 3600
_IN_USE_FOR = 3600  # a route used this recently is refreshed before its record expires
ROUTE_GRACE = 600  # how long a route outlives a refresh that did not happen
_DECISION_LIFETIME = 5


class Discovery:
    def __init__(
        self,
        config: LiveConfig,
        watcher: SnapshotWatcher,
        routing: PostfixRouting,
        database: Database,
        finder: Finder,
        routes: Routes,
        https: Https,
    ) -> None:
        self._config = config
        self._watcher = watcher
        self._routing = routing
        self._database = database
        self._finder = finder
        self._routes = routes
        self._https = https
        self._announcements: SingleFlight[Domain, Announcement] = SingleFlight()
        self._deciding: SingleFlight[tuple[Domain, PostfixSnapshot], Decision] = SingleFlight()
        self._decisions: TtlCache[tuple[Domain, PostfixSnapshot], Decision] = TtlCache()

    def forget_decisions(self) -> None:
        self._decisions.clear()

    def route(self, domain: Domain) -> Route | None:
        return store.read_route(self._database.reader, domain)

    async def find(self, domain: Domain) -> Announcement:
        """The DNS half of `decide`, for callers that wait only so long for the network."""
        return await self._announcements.join(
            domain, lambda: self._finder.find(domain, fresh=False)
        )

    async def decide(self, domain: Domain, announcement: Announcement | None = None) -> Decision:
        """For mail that is on its way. Updates the route."""
        key = (domain, await self._watcher.current())
        if not (decision := self._decisions.get(key)):

            async def make() -> Decision:
                return await self._decide(*key, announcement or await self.find(domain), used=True)

            decision = await self._deciding.join(key, make)
        return decision

    async def refresh(self, domain: Domain, used: bool = False) -> Decision:
        """Asks DNS and Postfix again, whatever is cached. Updates the route."""
        snapshot = await self._watcher.current()
        announcement = await self._finder.find(domain, fresh=True)
        return await self._decide(domain, snapshot, announcement, used=used, fresh=True)

    def basis(self, domain: Domain, ruling: Ruling) -> str:
        outbound = self._config.current.outbound
        rollout, own = outbound.rollout, self._config.current.inbound
        inputs = (
            (ruling.obstacle, ruling.reason),
            (rollout.mode, rollout.exclusion(domain), domain in rollout.required),
            domain in outbound.despite_tls_policy,
            (outbound.allow_networks, bool(own and domain in own.domains)),
        )
        return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]

    async def write(self, route: Route, judged_under: tuple[PostfixSnapshot, Config]) -> None:
        """If the settings have changed since, their review may have passed before this write."""
        self._routes.follow(route)
        await self._database.write(lambda connection: store.write_route(connection, route))
        if judged_under != (self._watcher.snapshot, self._config.current):
            due = replace(route, refresh_at=0)
            await self._database.write(lambda connection: store.write_route(connection, due))

    async def _decide(
        self,
        domain: Domain,
        snapshot: PostfixSnapshot,
        announcement: Announcement,
        used: bool,
        fresh: bool = False,
    ) -> Decision:
        required = domain in self._config.current.outbound.rollout.required
        known = required or self.route(domain) or domain in self._routes
        if not (announcement.advertisement.endpoints or known):
            return Decision(domain, Choice.ABSENT, announcement.absence, announcement)
        ruling = await self._routing.ruling(domain, snapshot, fresh)
        peers = await self._finder.peers(announcement.advertisement, fresh)
        self._https.sources = snapshot.source_addresses
        decision = decide(
            domain,
            announcement,
            peers,
            ruling,
            self._config.current,
            lambda peer: self._is_this_host(peer, snapshot),
        ).leaving_by(snapshot.egress())
        if decision.choice is Choice.IDMX and (reason := self._why_given_up(domain)):
            decision = replace(decision, choice=Choice.AVOIDED, reason=reason)
        try:
            await self._record(decision, snapshot, self.basis(domain, ruling), used, fresh)
        except (sqlite3.Error, OSError) as error:
            log.warning("%s: cannot store the route: %s", domain, error)
        if decision.choice is Choice.IDMX:
            lifetime = min(_DECISION_LIFETIME, max(1, announcement.expires - time.time()))
            self._decisions.set((domain, snapshot), decision, lifetime)
        else:
            self._decisions.forget((domain, snapshot))
        return decision

    def _why_given_up(self, domain: Domain) -> str | None:
        """Or each message would wait out the window. A pin is the receiver's promise to return."""
        outbound, now, reader = self._config.current.outbound, time.time(), self._database.reader
        failure = store.read_failure(reader, domain)
        if not failure or now - failure.since < outbound.schedule.fallback_window:
            return None
        if domain in outbound.rollout.required or store.read_pin(reader, domain, now):
            return None
        return f"its endpoint has failed for a whole fallback window: {failure.reason}"

    def _is_this_host(self, peer: Peer, snapshot: PostfixSnapshot) -> bool:
        served = self._config.current.inbound.hostnames if self._config.current.inbound else ()
        return peer.authority in served or snapshot.is_own_address(peer.address)

    async def _record(
        self, decision: Decision, snapshot: PostfixSnapshot, basis: str, used: bool, fresh: bool
    ) -> None:
        judged_under = snapshot, self._config.current
        old = self.route(decision.domain)
        route = self._route_for(decision, basis, old, used)
        if old and not fresh and _is_current(old, route):
            self._routes.follow(route)
            return
        await self.write(route, judged_under)
        if not old or (bool(old.valid_until), old.basis) != (bool(route.valid_until), basis):
            log.info(
                "%s: %s: %s", route.domain, "IDMX" if route.valid_until else "SMTP", route.reason
            )

    def _route_for(self, decision: Decision, basis: str, old: Route | None, used: bool) -> Route:
        now, outbound = time.time(), self._config.current.outbound
        domain, reason = decision.domain, decision.reason
        routed = decision.choice is Choice.IDMX and outbound.rollout.sends(domain)
        routed |= domain in outbound.rollout.required
        if decision.choice is Choice.IDMX and not routed:
            reason = outbound.rollout.exclusion(domain) or f"observing only; would use {reason}"
        used_at = now if used or not old else old.used_at
        pin = store.read_pin(self._database.reader, domain, now)
        in_use = now - used_at < _IN_USE_FOR or decision.announcement.dns_failed
        wait = 0.8 * (decision.announcement.expires - now) if in_use else IDLE_REFRESH
        if pin and routed:
            wait = min(wait, max(pin.renew_at - now, (pin.expires - now) / 4))
        if failure := store.read_failure(self._database.reader, domain):
            wait = min(wait, now - failure.since, outbound.schedule.longest_delay)
        if decision.release_after:
            wait = 0  # Postfix's tables could not be read; ask again soon
        refresh_at = now + min(max(wait, outbound.schedule.first_retry), IDLE_REFRESH)
        release_at = None
        if decision.release_after == 0 and not decision.by_accident:
            release_at = store.AT_ONCE
        elif decision.release_after is not None:
            release_at = min(now + decision.release_after, (old and old.release_at) or float("inf"))
        return Route(
            domain=domain,
            reason=reason,
            basis=basis,
            valid_until=max(refresh_at + ROUTE_GRACE, pin.expires if pin else 0) if routed else 0,
            release_at=release_at,
            refresh_at=refresh_at,
            used_at=used_at,
        )


def _is_current(old: Route, new: Route) -> bool:
    """Whether writing `new` would only move its times a little."""
    return (
        (old.basis, old.release_at) == (new.basis, new.release_at)
        and (old.valid_until > time.time()) == bool(new.valid_until)
        and new.used_at - old.used_at < _IN_USE_FOR / 4
    )

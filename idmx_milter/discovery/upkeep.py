"""Refreshes records and pins before they expire, and forgets those that are not used."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Collection
from dataclasses import replace

from idmx_milter.config.live import LiveConfig
from idmx_milter.config.model import Config
from idmx_milter.discovery import store
from idmx_milter.discovery.capabilities import Unusable
from idmx_milter.discovery.discovery import IDLE_REFRESH, ROUTE_GRACE
from idmx_milter.discovery.parts import DiscoveryParts
from idmx_milter.discovery.store import Route
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot, SnapshotWatcher
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.caches import TtlCache

FORGET_AFTER = 30 * 86_400  # without mail for so long, a domain is no longer refreshed
_AT_ONCE = 20
_BATCH = 500


class Upkeep:
    """Each public method is one round of one chore."""

    def __init__(self, config: LiveConfig, watcher: SnapshotWatcher, parts: DiscoveryParts) -> None:
        self._config = config
        self._watcher = watcher
        self._parts = parts
        self._discovery = parts.discovery
        self._database = parts.database
        self._reviewed: tuple[PostfixSnapshot, Config] | None = None
        self._refreshing: dict[Domain, asyncio.Task[None]] = {}
        self._named_at = 0.0
        self._generation = parts.database.generation
        self._clock = time.time()
        self._just_refreshed: TtlCache[Domain, bool] = TtlCache()

    async def restore(self, held: Collection[Domain]) -> None:
        """At the start. The ledger and the lanes still name the domains if the routes were lost."""
        stored = {route.domain: route for route in self._routes("1")}
        lost = [_not_looked_up(d) for d in {*held, *self._parts.lanes.domains()} - stored.keys()]
        for route in (*stored.values(), *lost):
            with contextlib.suppress(OSError):  # the disk is full, so that domain gets no lane
                self._parts.routes.follow(route, has_deliveries=route.domain in held)
        with contextlib.suppress(sqlite3.Error):  # the transport looks a domain up before any POST
            await self._store(lost)

    async def review(self) -> None:
        """When Postfix's settings or ours change, finds the routes that this affects."""
        snapshot, config = await self._watcher.current(), self._config.current
        # Equal settings count as new: a route may have been judged under others in between.
        if not self._reviewed or self._reviewed[0] != snapshot or self._reviewed[1] is not config:
            after = ""
            while routes := self._routes("domain > ? ORDER BY domain LIMIT ?", after, _BATCH):
                await self._review(routes, snapshot)
                after = routes[-1].domain
            self._reviewed, self._named_at = (snapshot, config), 0
        now = time.time()
        if ahead := self._routes("refresh_at > ?", now + IDLE_REFRESH + 1):  # the clock went back
            change = "refresh_at = 0, used_at = min(used_at, ?)"
            await self._update(change, [now], [route.domain for route in ahead])

    async def watch_files(self) -> None:
        self._parts.lanes.restore(self._parts.feed.domains)
        await self._database.watch()
        if self._generation != self._database.generation:
            await self._store([replace(route, refresh_at=0) for route in self._parts.routes.all()])
            self._generation = self._database.generation
        before, self._clock = self._clock, time.time()
        if self._clock < before:
            self._parts.cache.clear()
        self._parts.cache.repair()

    async def refresh(self) -> None:
        """Returns when nothing is left to do. A slow domain holds up no other meanwhile."""
        running = self._refreshing  # it outlives a round that fails
        while True:
            due = self._routes(
                "refresh_at <= ? ORDER BY refresh_at LIMIT ?", time.time(), 2 * _AT_ONCE
            )
            for route in [r for r in due if r.domain not in running][: _AT_ONCE - len(running)]:
                if not self._just_refreshed.get(route.domain):  # its write may have failed
                    running[route.domain] = asyncio.create_task(self._refresh(route))
            if not running:
                return
            await asyncio.wait(running.values(), timeout=0.5, return_when=asyncio.FIRST_COMPLETED)
            for domain in [domain for domain, task in running.items() if task.done()]:
                self._just_refreshed.set(domain, True, 1)
                running.pop(domain).result()

    async def look_up_named(self) -> None:
        """Named domains need no first message: aliases and bounces reach them too."""
        outbound = self._config.current.outbound
        if 0 <= time.time() - self._named_at < outbound.schedule.first_retry:
            return
        self._named_at = time.time()
        for domain in outbound.rollout.named:
            if not outbound.rollout.exclusion(domain) and not self._discovery.route(domain):
                await self._discovery.decide(domain)

    async def forget_unused(self) -> None:
        await self._database.write(_delete_forgotten)
        self._parts.lanes.keep_only(
            r.domain for r in (*self._routes("1"), *self._parts.routes.all())
        )

    async def _store(self, routes: list[Route]) -> None:
        def write(connection: sqlite3.Connection) -> None:
            for route in routes:
                store.write_route(connection, route)

        await self._database.write(write)

    def _routes(self, where: str, *values: object) -> list[Route]:
        return store.read_routes(self._database.reader, where, *values)

    async def _update(self, change: str, values: list[object], domains: list[Domain]) -> None:
        statement = f"UPDATE routes SET {change} WHERE domain = ?"
        rows = [[*values, domain] for domain in domains]
        await self._database.write(lambda connection: connection.executemany(statement, rows))

    async def _review(self, routes: list[Route], snapshot: PostfixSnapshot) -> None:
        rulings = await self._parts.routing.rulings([route.domain for route in routes], snapshot)
        basis = self._discovery.basis
        if changed := [r.domain for r in routes if r.basis != basis(r.domain, rulings[r.domain])]:
            await self._update("refresh_at = 0", [], changed)

    async def _refresh(self, route: Route) -> None:
        discovery, now, config = self._discovery, time.time(), self._config.current
        rollout = config.outbound.rollout
        idle = now - route.used_at > FORGET_AFTER and route.domain not in rollout.named
        if reason := rollout.exclusion(route.domain) or ("no mail for 30 days" if idle else None):
            # No lookups for it; the empty basis has it reviewed at the next change.
            ended = replace(
                route, reason=reason, basis="", valid_until=0, refresh_at=now + IDLE_REFRESH
            )
            await discovery.write(ended, (self._watcher.snapshot, config))
            return
        decision = await discovery.refresh(route.domain)
        pin = store.read_pin(self._database.reader, route.domain, now)
        renewing = pin and pin.renew_at <= now and not decision.announcement.pinned
        failed = store.read_failure(self._database.reader, route.domain)
        if decision.peers and (renewing or failed):
            with contextlib.suppress(Unusable):
                await self._parts.capabilities.fetch_from_any(decision)
                if failed:
                    await discovery.refresh(route.domain)


def _not_looked_up(domain: Domain) -> Route:
    now = time.time()
    return Route(domain, "not looked up yet", "", now + ROUTE_GRACE, None, 0, now)


def _delete_forgotten(connection: sqlite3.Connection) -> None:
    now = time.time()
    connection.execute("DELETE FROM pins WHERE expires < ?", [now])
    connection.execute(
        "DELETE FROM routes WHERE NOT valid_until AND used_at < ?", [now - FORGET_AFTER]
    )
    connection.execute("DELETE FROM failures WHERE domain NOT IN (SELECT domain FROM routes)")

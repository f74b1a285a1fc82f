"""Refreshes records and pins before they expire, and prunes the routes table."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable
from dataclasses import replace

from idmx_milter.config.live import LiveConfig
from idmx_milter.config.model import Config
from idmx_milter.discovery import store
from idmx_milter.discovery.capabilities import CapabilityStore, Unusable
from idmx_milter.discovery.decision import Choice
from idmx_milter.discovery.discovery import IDLE_REFRESH, ROUTE_GRACE, Discovery
from idmx_milter.discovery.store import Route
from idmx_milter.discovery.table import RoutesTable
from idmx_milter.postfix.routing.cache import PostfixRouting
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot, SnapshotWatcher
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.caches import TtlCache
from idmx_milter.runtime.recovery import RecoveringDatabase

FORGET_AFTER = 30 * 86_400  # without mail for so long, a domain is no longer refreshed
_AT_ONCE = 20
_BATCH = 500


class Upkeep:
    """Each public method is one round of one chore."""

    def __init__(
        self,
        config: LiveConfig,
        watcher: SnapshotWatcher,
        routing: PostfixRouting,
        discovery: Discovery,
        capabilities: CapabilityStore,
        database: RecoveringDatabase,
        table: RoutesTable,
        has_unfinished: Callable[[Domain], bool],
        has_committed: Callable[[Domain], bool],
    ) -> None:
        self._config = config
        self._watcher = watcher
        self._routing = routing
        self._discovery = discovery
        self._capabilities = capabilities
        self._database = database
        self._table = table
        self._has_unfinished = has_unfinished
        self._has_committed = has_committed
        self._reviewed: tuple[PostfixSnapshot, Config] | None = None
        self._refreshing: dict[Domain, asyncio.Task[None]] = {}
        self._named_at = 0.0
        self._reconciled: tuple[int, int] | None = None  # the hour and the database's generation
        self._clock = time.time()
        self._just_refreshed: TtlCache[Domain, bool] = TtlCache()

    async def review(self) -> None:
        """When Postfix's settings or ours change, finds the routes that this affects."""
        snapshot, config = await self._watcher.current(), self._config.current
        if self._reviewed != (snapshot, config):
            after = ""
            while routes := self._routes("domain > ? ORDER BY domain LIMIT ?", after, _BATCH):
                await self._review(routes, snapshot)
                after = routes[-1].domain
            self._reviewed, self._named_at = (snapshot, config), 0
        await self._unlist()
        now = time.time()
        if ahead := self._routes("refresh_at > ?", now + IDLE_REFRESH + 1):  # the clock went back
            change = "refresh_at = 0, since = min(since, ?), used_at = min(used_at, ?)"
            await self._update(change, [now, now], [route.domain for route in ahead])

    def clock_went_back(self) -> bool:
        before, self._clock = self._clock, time.time()
        return self._clock < before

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
        """Domains in `only` need no first message: aliases and bounces reach them too."""
        outbound = self._config.current.outbound
        if 0 <= time.time() - self._named_at < outbound.schedule.first_retry:
            return
        self._named_at = time.time()
        for domain in outbound.rollout.only:
            if not outbound.rollout.exclusion(domain) and not self._discovery.route(domain):
                await self._discovery.decide(domain)

    async def reconcile(self) -> None:
        """Mends what a crash between the table and the database, or the loss of one, has left."""
        if self._reconciled == (
            state := (int(time.monotonic() // 3600), self._database.generation)
        ):
            return
        async with self._table.lock:
            await self._table.add([])  # creates it, should it be gone
            listed, routes = await self._table.domains(), self._routes("1")
            wanted = {route.domain for route in routes if route.listed}
            known = {route.domain for route in routes}
            if stale := [d for d in listed & known - wanted if not self._has_unfinished(d)]:
                await self._table.remove(stale)
            if missing := wanted - listed:
                await self._table.add(missing)
                await self._update("since = ?", [time.time()], list(missing))
            if lost := listed - known:
                await self._database.write(lambda connection: _adopt(connection, lost))
        await self._database.write(_delete_forgotten)
        self._reconciled = state

    def _routes(self, where: str, *values: object) -> list[Route]:
        return store.read_routes(self._database.reader, where, *values)

    async def _update(self, change: str, values: list[object], domains: list[Domain]) -> None:
        statement = f"UPDATE routes SET {change} WHERE domain = ?"
        rows = [[*values, domain] for domain in domains]
        await self._database.write(lambda connection: connection.executemany(statement, rows))

    async def _review(self, routes: list[Route], snapshot: PostfixSnapshot) -> None:
        rulings = await self._routing.rulings([route.domain for route in routes], snapshot)
        basis = self._discovery.basis
        if changed := [r.domain for r in routes if r.basis != basis(r.domain, rulings[r.domain])]:
            await self._update("refresh_at = 0", [], changed)

    async def _unlist(self) -> None:
        ended = "listed AND valid_until = 0"
        if not self._routes(f"{ended} LIMIT 1"):
            return
        async with self._table.lock:
            now, holds = time.time(), (self._has_unfinished, self._has_committed)
            if free := [r.domain for r in self._routes(ended) if not r.lingers(now, *holds)]:
                await self._update("listed = 0", [], free)
                await self._table.remove(free)

    async def _refresh(self, route: Route) -> None:
        discovery, now, config = self._discovery, time.time(), self._config.current
        rollout = config.outbound.rollout
        idle = now - route.used_at > FORGET_AFTER and route.domain not in rollout.only
        if reason := rollout.exclusion(route.domain) or ("no mail for 30 days" if idle else None):
            # No lookups for it; the empty basis has it reviewed at the next change.
            ended = replace(
                route, reason=reason, basis="", valid_until=0, refresh_at=now + IDLE_REFRESH
            )
            async with self._table.lock:
                if discovery.route(route.domain) == route:
                    await discovery.write(ended, (self._watcher.snapshot, config))
            return
        decision = await discovery.refresh(route.domain)
        pin = store.read_pin(self._database.reader, route.domain, now)
        if pin and pin.renew_at <= now and decision.choice is Choice.IDMX:
            with contextlib.suppress(Unusable):
                await self._capabilities.fetch_from_any(decision)


def _adopt(connection: sqlite3.Connection, domains: set[Domain]) -> None:
    """They stay routed until they are looked up, which the transport does before any POST."""
    now = time.time()
    for domain in domains:
        route = Route(domain, "not looked up yet", "", now, now + ROUTE_GRACE, None, 0, now, True)
        store.write_route(connection, route)


def _delete_forgotten(connection: sqlite3.Connection) -> None:
    now = time.time()
    connection.execute("DELETE FROM pins WHERE expires < ?", [now])
    connection.execute("DELETE FROM routes WHERE NOT listed AND used_at < ?", [now - FORGET_AFTER])

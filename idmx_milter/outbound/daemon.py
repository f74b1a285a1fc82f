"""The `milter` process: builds the milter, the transport and all behind them, and runs them."""

import asyncio
import contextlib
import fcntl
import logging
import socket
import time
from collections.abc import AsyncIterator
from functools import partial

from idmx_milter.config.live import LiveConfig
from idmx_milter.config.load import reload_config, require_sending
from idmx_milter.config.model import Config
from idmx_milter.discovery import store
from idmx_milter.discovery.cache import Cache
from idmx_milter.discovery.capabilities import CapabilityStore
from idmx_milter.discovery.discovery import Discovery
from idmx_milter.discovery.explanation import Explainer
from idmx_milter.discovery.finder import Finder
from idmx_milter.discovery.parts import DiscoveryParts
from idmx_milter.discovery.table_keeper import TableKeeper
from idmx_milter.discovery.upkeep import Upkeep
from idmx_milter.net.https import Https
from idmx_milter.outbound import counts
from idmx_milter.outbound.control import serve_control
from idmx_milter.outbound.engine import Engine
from idmx_milter.outbound.lmtp.lanes import TableWithLanes, make_lanes
from idmx_milter.outbound.lmtp.session import LmtpSession
from idmx_milter.outbound.milter.aliases import AliasPrefetch
from idmx_milter.outbound.milter.callbacks import Milter
from idmx_milter.outbound.milter.direct import DirectDelivery
from idmx_milter.outbound.milter.ports import PortChecks
from idmx_milter.outbound.milter.prefetch import RoutePrefetch
from idmx_milter.outbound.milter.publisher import SnapshotPublisher
from idmx_milter.outbound.signers import Signers, load_signers
from idmx_milter.outbound.trust import Trust
from idmx_milter.outbound.wiring_watch import WiringWatch
from idmx_milter.postfix.routing.cache import PostfixRouting
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher
from idmx_milter.runtime.chores import Chores
from idmx_milter.runtime.daemon import Daemon, listen_for_postfix, only_instance
from idmx_milter.runtime.maillog import start_logging
from idmx_milter.runtime.metrics import serve_metrics
from idmx_milter.runtime.recovery import RecoveringDatabase

log = logging.getLogger(__name__)

DRAIN_TIMEOUT = 20


@contextlib.asynccontextmanager
async def open_discovery(
    live: LiveConfig, watcher: SnapshotWatcher, wait: bool = True
) -> AsyncIterator[DiscoveryParts]:
    """One process at a time writes routes. Another waits, or gets BlockingIOError."""
    config = live.current
    with (watcher.snapshot.settings.socket_directory / "routes.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        database = RecoveringDatabase(store.store_path(config), store.MIGRATIONS)
        cache, https = Cache(config.outbound_dir / "cache"), Https(config.outbound.ca_file)
        table = TableWithLanes(config, watcher, database)
        capabilities = CapabilityStore(https, cache, database, config.outbound.request_timeout)
        routing = PostfixRouting(live)
        discovery = Discovery(
            live, watcher, routing, database, Finder(cache, database), table, https
        )
        explainer = Explainer(discovery, capabilities, database)
        yield DiscoveryParts(
            routing, database, cache, table, https, capabilities, discovery, explainer
        )
        await database.close()
        cache.close()


async def run_sender(config: Config) -> int:
    daemon = Daemon(config.path, config.testing)
    live, watcher = LiveConfig(config), SnapshotWatcher(Postfix(config.postfix_dir))
    settings = watcher.snapshot.settings
    require_sending(config)
    with only_instance(settings.socket_directory, "milter"):
        start_logging("milter", settings["myhostname"], settings.postlog_socket)
        serve_metrics(config.metrics, "milter")
        async with open_discovery(live, watcher) as parts:
            return await _Sender(daemon, live, watcher, parts).run()


class _Sender:
    def __init__(
        self, daemon: Daemon, live: LiveConfig, watcher: SnapshotWatcher, parts: DiscoveryParts
    ) -> None:
        config, discovery, ports = live.current, parts.discovery, PortChecks()
        self._daemon, self._live, self._watcher, self._parts = daemon, live, watcher, parts
        self._signers = signers = Signers(load_signers(config), parts.cache, watcher)
        self._trust = Trust(live, watcher)
        self._engine = engine = Engine(live, watcher, parts, signers, self._trust, lambda: True)
        self._counts, self._faults, self._fallback = engine.counts, engine.faults, engine.fallback
        self._dispatcher = dispatcher = engine.dispatcher
        ledger, pacing = engine.ledger, engine.pacing
        self._prefetch = RoutePrefetch(live, watcher, discovery, self._counts)
        self._publisher = SnapshotPublisher(live, watcher, self._prefetch, ports, pacing)
        direct = DirectDelivery(live, watcher, ports, dispatcher, pacing, discovery.routed_since)
        aliases = AliasPrefetch(self._prefetch.look_up_soon)
        self._milter = Milter(self._publisher.latest, self._prefetch, aliases, direct, self._counts)
        self._upkeep = Upkeep(
            *(live, watcher, parts.routing, discovery),
            *(parts.capabilities, parts.database, parts.table),
            lambda domain: dispatcher.is_delivering_to(domain) or ledger.holds_route(domain),
            ledger.has_committed,
        )
        self._table_keeper = TableKeeper(config, watcher, parts.database, parts.table)
        self._milter_failed = False

    async def run(self) -> int:
        settings = self._watcher.snapshot.settings
        make_lanes(settings.queue_directory)
        fallback = await asyncio.start_unix_server(
            self._fallback.serve_policy, sock=self._socket(names.FALLBACK_POLICY_SOCKET)
        )
        receipts = await self._serve_lmtp(names.RECEIPT_SOCKET)
        transport = await self._serve_lmtp(names.LMTP_SOCKET)
        control = await serve_control(settings.socket_directory, self._parts.explainer.explain)
        self._milter.start(settings.queue_directory / names.MILTER_SOCKET, self._milter_ended)
        chores = self._start_chores()
        await self._daemon.serve(self._reload)
        self._milter.accepting = False
        transport.close()
        control.close()
        chores.cancel()
        await self._dispatcher.drain(DRAIN_TIMEOUT)
        await asyncio.sleep(0.1)  # for the last results to reach Postfix
        fallback.close()
        receipts.close()
        await self._engine.close()
        return int(self._milter_failed)

    def _socket(self, name: str) -> socket.socket:
        return listen_for_postfix(self._watcher.snapshot.settings.queue_directory / name)

    async def _serve_lmtp(self, name: str) -> asyncio.Server:
        parts = (self._dispatcher, self._watcher, self._faults, self._live.current.outbound_dir)
        return await asyncio.get_running_loop().create_unix_server(
            partial(LmtpSession, *parts, for_receipts=name == names.RECEIPT_SOCKET),
            sock=self._socket(name),
            backlog=1024,
        )

    def _milter_ended(self) -> None:
        log.error("libmilter has stopped")
        self._milter_failed = True
        self._daemon.stop()

    async def _reload(self) -> None:
        """All that can fail comes first."""
        require_sending(config := reload_config(self._live.current))
        keys = load_signers(config)
        self._parts.https.trust(config.outbound.ca_file)
        self._live.current = config
        self._signers.replace(keys)
        self._parts.discovery.forget_decisions()
        self._prefetch.forget()
        await self._publisher.publish()

    def _start_chores(self) -> Chores:
        chores, upkeep = Chores(on_error=self._faults.suspect_files), self._upkeep
        chores.every(0.25, "checking the routes table", self._watch_table)
        chores.every(0.25, "the milter's snapshot", self._publisher.publish)
        chores.every(0.5, "the border", self._trust.watch)
        chores.every(0.5, "reviewing routes", upkeep.review)
        chores.every(0.5, "refreshing routes", upkeep.refresh)
        chores.every(0.5, "outbound.only", upkeep.look_up_named)
        chores.every(0.5, "the routes table", upkeep.reconcile)
        chores.every(1, "discovery's files", self._watch_discovery)
        self._engine.start_chores(chores)
        chores.every(1, "the wiring", WiringWatch(self._live, self._watcher).check)
        chores.every(15, "counting routes", self._count_routes)
        return chores

    async def _watch_table(self) -> None:
        await self._table_keeper.watch()
        # Postfix has deferred any mail that it met meanwhile.
        self._faults.last_at = max(self._faults.last_at, self._table_keeper.mended_at)

    async def _watch_discovery(self) -> None:
        await self._parts.database.watch()
        if self._upkeep.clock_went_back():
            self._parts.cache.clear()
        self._parts.cache.repair()

    async def _count_routes(self) -> None:
        counts.ROUTES.set(store.count_routed(self._parts.database.reader, time.time()))

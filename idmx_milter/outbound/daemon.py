"""The `milter` process: builds the milter, the transport and all behind them, and runs them."""

import asyncio
import logging
import socket
import time
from functools import partial

from idmx_milter.config.live import LiveConfig
from idmx_milter.config.load import reload_config, require_sending
from idmx_milter.config.model import Config
from idmx_milter.discovery.parts import DiscoveryParts, open_discovery
from idmx_milter.discovery.upkeep import Upkeep
from idmx_milter.outbound import counts
from idmx_milter.outbound.control import serve_control
from idmx_milter.outbound.engine import Engine
from idmx_milter.outbound.lmtp.session import LmtpSession
from idmx_milter.outbound.milter.callbacks import Milter
from idmx_milter.outbound.milter.direct import DirectDelivery
from idmx_milter.outbound.milter.ports import PortChecks
from idmx_milter.outbound.milter.prefetch import RoutePrefetch
from idmx_milter.outbound.milter.triage import Triage
from idmx_milter.outbound.signers import Signers, load_signers
from idmx_milter.outbound.trust import Trust
from idmx_milter.outbound.wiring_watch import WiringWatch
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher
from idmx_milter.postfix.sockets import listening_process
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.chores import Chores
from idmx_milter.runtime.daemon import Daemon, listen_for_postfix, only_instance, work_in_batches
from idmx_milter.runtime.deadline import die_when_hung
from idmx_milter.runtime.errors import Fatal
from idmx_milter.runtime.maillog import start_logging
from idmx_milter.runtime.memory import return_memory, use_small_pages
from idmx_milter.runtime.metrics import serve_metrics

log = logging.getLogger(__name__)

DRAIN_TIMEOUT = 20
_LONGEST_HANG = 14
_POLICY_WAIT = 2


async def run_sender(config: Config) -> int:
    daemon = Daemon(config.path, config.testing)
    live, watcher = LiveConfig(config), SnapshotWatcher(Postfix(config.postfix_dir))
    settings = watcher.snapshot.settings
    require_sending(config)
    work_in_batches()
    use_small_pages()
    with only_instance(settings.socket_directory, "milter"):
        start_logging("milter", settings["myhostname"], settings.postlog_socket)
        serve_metrics(config.metrics, "milter")
        async with open_discovery(live, watcher) as parts:
            return await _Sender(daemon, live, watcher, parts).run()


class _Sender:
    def __init__(
        self, daemon: Daemon, live: LiveConfig, watcher: SnapshotWatcher, parts: DiscoveryParts
    ) -> None:
        self._daemon, self._live, self._watcher, self._parts = daemon, live, watcher, parts
        self._queue_directory = watcher.snapshot.settings.queue_directory
        self._signers = Signers(load_signers(live.current), watcher)
        self._trust = Trust(live, watcher)
        self._engine = engine = Engine(
            live, watcher, parts, self._signers, self._trust, parts.feed.is_served
        )
        self._upkeep = Upkeep(live, watcher, parts)
        self._prefetch = prefetch = RoutePrefetch(live, watcher, parts, engine.counts)
        ports, pacing = PortChecks(), engine.pacing
        self._milter = Milter(
            Triage(live, watcher, parts.routes, prefetch.why_not, pacing.is_slow, ports),
            prefetch,
            DirectDelivery(
                live, watcher, ports, engine.dispatcher, pacing, parts.feed.served_since
            ),
            engine.early,
            engine.counts,
        )
        self._milter_failed = False
        counts.ROUTES.set_function(parts.routes.__len__)

    async def run(self) -> int:
        engine, parts = self._engine, self._parts
        await self._upkeep.restore(engine.ledger.held_domains())
        fallback = await asyncio.start_unix_server(
            engine.fallback.serve_policy, sock=self._socket(names.FALLBACK_POLICY_SOCKET)
        )
        receipts = await self._serve_lmtp(names.RECEIPT_SOCKET)
        transport = await self._serve_lmtp(names.LMTP_SOCKET)
        feed = await asyncio.start_unix_server(
            partial(parts.feed.serve, self._prefetch.look_up_soon),
            sock=self._socket(names.FEED_SOCKET),
        )
        await self._await_policy_daemon()
        directory = self._watcher.snapshot.settings.socket_directory
        control = await serve_control(directory, parts.explainer.explain)
        self._milter.start(self._queue_directory / names.MILTER_SOCKET, self._milter_ended)
        chores = self._start_chores()
        die_when_hung(_LONGEST_HANG)
        await self._daemon.serve(self._reload)
        self._milter.accepting = False
        for server in (feed, transport, control):
            server.close()
        chores.cancel()
        await engine.dispatcher.drain(DRAIN_TIMEOUT)
        await asyncio.sleep(0.1)  # for the last results to reach Postfix
        fallback.close()
        receipts.close()
        await engine.close()
        return int(self._milter_failed)

    def _socket(self, name: str) -> socket.socket:
        return listen_for_postfix(self._queue_directory / name)

    async def _serve_lmtp(self, name: str) -> asyncio.Server:
        engine, spool = self._engine, self._live.current.outbound_dir
        parts = (engine.dispatcher, engine.early, self._watcher, engine.faults, spool)
        return await asyncio.get_running_loop().create_unix_server(
            partial(LmtpSession, *parts, for_receipts=name == names.RECEIPT_SOCKET),
            sock=self._socket(name),
            backlog=1024,
        )

    async def _await_policy_daemon(self) -> None:
        """So that Postfix, which is started after us, finds the routes."""
        if listening_process(self._queue_directory / names.POLICY_SOCKET):
            deadline = time.monotonic() + _POLICY_WAIT
            while not self._parts.feed.is_served() and time.monotonic() < deadline:
                await asyncio.sleep(0.01)

    def _milter_ended(self) -> None:
        log.error("libmilter has stopped")
        self._milter_failed = True
        self._daemon.stop()

    async def _reload(self) -> None:
        """All that can fail comes first."""
        require_sending(config := await asyncio.to_thread(reload_config, self._live.current))
        keys = load_signers(config)
        self._parts.https.trust(config.outbound.ca_file)
        self._live.current = config
        self._signers.replace(keys)
        self._parts.discovery.forget_decisions()
        self._parts.routes.follow_rollout()
        self._prefetch.forget()

    def _start_chores(self) -> Chores:
        chores, upkeep = Chores(on_error=self._engine.faults.suspect_files), self._upkeep
        holds = self._has_unfinished, self._engine.ledger.has_committed
        chores.every(1, "our sockets", self._require_sockets)
        chores.every(1, "the border", self._trust.watch)
        chores.every(1, "the wiring", WiringWatch(self._live, self._watcher).check)
        chores.every(1, "discovery's files", upkeep.watch_files)
        chores.every(1, "outbound.only", upkeep.look_up_named)
        chores.every(1, "reviewing routes", upkeep.review)
        chores.every(1, "refreshing routes", upkeep.refresh)
        chores.every(5, "memory", return_memory)
        chores.every(3600, "forgetting routes", upkeep.forget_unused)
        chores.every(0, "ending routes", partial(self._parts.routes.withdraw_ended, *holds))
        self._engine.start_chores(chores)
        return chores

    def _has_unfinished(self, domain: Domain) -> bool:
        engine = self._engine
        return engine.dispatcher.is_delivering_to(domain) or engine.ledger.holds_route(domain)

    async def _require_sockets(self) -> None:
        """While this process lives, its domains are routed, whether Postfix can reach it or not."""
        for name in (names.LMTP_SOCKET, names.LANES, names.FEED_SOCKET):
            if not (path := self._queue_directory / name).exists():
                raise Fatal(f"{path} was deleted")

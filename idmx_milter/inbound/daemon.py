"""The bridge's life: start, following changed files, reload and drain."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from idmx_milter.config.load import reload_config
from idmx_milter.config.model import Config, Inbound
from idmx_milter.inbound import report
from idmx_milter.inbound.admission import Admission
from idmx_milter.inbound.context import BridgeContext
from idmx_milter.inbound.http.app import App
from idmx_milter.inbound.http.connections import Connections
from idmx_milter.inbound.http.descriptors import Descriptors
from idmx_milter.inbound.http.port import Port
from idmx_milter.inbound.inject.choice import postfix_problem
from idmx_milter.inbound.inject.result_keeper import ResultKeeper
from idmx_milter.inbound.reception import Reception
from idmx_milter.inbound.stamp import stamp
from idmx_milter.inbound.store.base import Store, StoreError
from idmx_milter.inbound.store.idempotency import Idempotency
from idmx_milter.inbound.store.sqlite_store import SqliteStore
from idmx_milter.inbound.verifier import Verifier
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.names import KEEPER_SOCKET
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.runtime.chores import Chores
from idmx_milter.runtime.daemon import Daemon, InstanceLock, only_instance
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.maillog import start_logging
from idmx_milter.runtime.metrics import serve_metrics
from idmx_milter.runtime.state_directory import own_directory

log = logging.getLogger(__name__)

CHORE_INTERVAL = 1
UPLOAD_GRACE = 30
INJECTION_GRACE = 30
_FLUSH_GRACE = 1
_fixed_at_start = attrgetter("listen", "tls", "store", "store_persistence")


async def serve(config: Config) -> None:
    inbound = _inbound_of(config)
    daemon = Daemon(config.path, config.testing)
    postfix = Postfix(config.postfix_dir)
    postfix_stamp = stamp(*_files_of(postfix))
    settings = postfix.settings()
    start_logging("bridge", settings["myhostname"], settings.postlog_socket)
    own_directory(config.inbound_dir)
    with only_instance(config.inbound_dir, "bridge") as lock:
        async with contextlib.aclosing(await _open_store(config)) as store:
            idempotency, admission = Idempotency(store), Admission(store)
            reception = Reception(Verifier(store), idempotency, admission)
            connections = Connections(Descriptors())
            keeper = ResultKeeper()
            app = App(_checked_context(config, settings, keeper), reception, connections)
            bridge = Bridge(
                config=config,
                postfix=postfix,
                postfix_stamp=postfix_stamp,
                store=store,
                idempotency=idempotency,
                admission=admission,
                reception=reception,
                connections=connections,
                keeper=keeper,
                app=app,
                port=Port(app, inbound),
            )
            serve_metrics(config.metrics, "bridge")
            async with keeper.serving(settings.queue_directory / KEEPER_SOCKET):
                await bridge.run(daemon, lock)


@dataclass(kw_only=True)
class Bridge:
    config: Config
    postfix: Postfix
    postfix_stamp: object
    store: Store
    idempotency: Idempotency
    admission: Admission
    reception: Reception
    connections: Connections
    keeper: ResultKeeper
    app: App
    port: Port

    @property
    def _inbound(self) -> Inbound:
        return _inbound_of(self.config)

    async def run(self, daemon: Daemon, lock: InstanceLock) -> None:
        await self.port.keep_open()
        if self._inbound.inject == "sendmail":
            log.warning('with inject = "sendmail", smtpd\'s filters see recipients but no content')
        chores, during_drain = Chores(), Chores(expected=(StoreError,))
        chores.every(
            CHORE_INTERVAL, "certificate" if self._inbound.tls else "port", self.port.keep_open
        )
        chores.every(CHORE_INTERVAL, "Postfix's settings", self._follow_postfix)
        chores.every(CHORE_INTERVAL, "connections", lambda: self.connections.thin(self._inbound))
        chores.every(CHORE_INTERVAL, "the keeper's socket", self.keeper.listen)
        chores.every(CHORE_INTERVAL, "the lock", lock.keep)
        during_drain.every(CHORE_INTERVAL, "store", self._maintain_store)
        during_drain.every(0, "counts and metrics", report.ReportUpkeep(self.config).run)
        await daemon.serve(self._reload)
        chores.cancel()
        await self._drain()
        during_drain.cancel()
        try:
            await self.idempotency.catch_up()
        except StoreError as error:
            log.error("some deliveries have no record, so a retry could double them: %s", error)

    async def _reload(self) -> None:
        config = reload_config(self.config)
        inbound = _inbound_of(config)
        if _fixed_at_start(inbound) != _fixed_at_start(self._inbound):
            raise OperatorError("inbound.listen, tls, store and store_persistence need a restart")
        context = _checked_context(
            config, await asyncio.to_thread(self.postfix.settings), self.keeper
        )
        self.port.configure(inbound)
        self.config, self.app.context = config, context

    async def _follow_postfix(self) -> None:
        if (current := stamp(*_files_of(self.postfix))) != self.postfix_stamp:
            settings = await asyncio.to_thread(self.postfix.settings)
            if stamp(*_files_of(self.postfix)) != current:
                return  # a reload may have brought newer ones meanwhile
            self.postfix_stamp = current
            self.app.context = BridgeContext(self.config, self._inbound, settings, self.keeper)
            if problem := postfix_problem(self._inbound, settings):
                log.warning("%s", problem)

    async def _maintain_store(self) -> None:
        try:
            await self.store.maintain()  # first, since it replaces a damaged file
            self.admission.store_fill = await self.store.fill(self._inbound.limits.store_size)
            report.STORE_FILL.set(self.admission.store_fill)
            await self.idempotency.catch_up()
        except Exception:
            report.STORE_UP.set(0)
            raise
        report.STORE_UP.set(1)

    async def _drain(self) -> None:
        """Uploads get time to finish. Those that miss it are sent again by their senders."""
        self.port.drain()
        await _until(lambda: not self.app.running, UPLOAD_GRACE)
        await _until(lambda: self.port.drained, _FLUSH_GRACE)
        self.reception.closed = True
        if self.reception.injecting:
            await _until(lambda: not self.reception.injecting, INJECTION_GRACE)
            await asyncio.sleep(_FLUSH_GRACE)


def _inbound_of(config: Config) -> Inbound:
    if config.inbound is None:
        raise OperatorError(f"{config.path} has no [inbound] table, so there is nothing to receive")
    return config.inbound


async def _open_store(config: Config) -> Store:
    inbound = _inbound_of(config)
    if inbound.store is None:
        return SqliteStore(config.inbound_dir)
    from idmx_milter.inbound.store.redis_store import RedisStore, UnsafeStore

    store = RedisStore(inbound.store, inbound.store_persistence)
    try:
        await store.check()
    except UnsafeStore as error:
        await store.aclose()
        raise OperatorError(f"inbound.store: {error}") from None
    except StoreError:
        pass  # logged by the first round of upkeep; senders get 503 until it is there
    return store


def _checked_context(config: Config, settings: Settings, keeper: ResultKeeper) -> BridgeContext:
    inbound = _inbound_of(config)
    if problem := postfix_problem(inbound, settings):
        raise OperatorError(problem)
    return BridgeContext(config, inbound, settings, keeper)


def _files_of(postfix: Postfix) -> list[Path]:
    return [postfix.config_dir / name for name in ("main.cf", "master.cf")]


async def _until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)

"""The bridge's life: start, following changed files, reload and drain."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from idmx_milter.config.load import reload_config
from idmx_milter.config.model import Config, Inbound
from idmx_milter.inbound import report
from idmx_milter.inbound.context import BridgeContext
from idmx_milter.inbound.http.app import App
from idmx_milter.inbound.http.certificate import Pair, load_pair
from idmx_milter.inbound.http.connection_limit import close_surplus
from idmx_milter.inbound.http.listener import listen_on
from idmx_milter.inbound.http.server import HttpsServer
from idmx_milter.inbound.inject.choice import postfix_problem
from idmx_milter.inbound.reception import Reception
from idmx_milter.inbound.store.base import Store, StoreError
from idmx_milter.inbound.store.sqlite_store import SqliteStore
from idmx_milter.postfix.instance import Postfix
from idmx_milter.postfix.settings import Settings
from idmx_milter.runtime.daemon import Daemon
from idmx_milter.runtime.errors import OperatorError

log = logging.getLogger(__name__)

CHORE_INTERVAL = 1
HANDSHAKE_GRACE = 3  # for connections that reached the old socket just before a renewal
UPLOAD_GRACE = 30
INJECTION_GRACE = 30
_FLUSH_GRACE = 1


def inbound_of(config: Config) -> Inbound:
    if config.inbound is None:
        raise OperatorError(f"{config.path} has no [inbound] table, so there is nothing to receive")
    return config.inbound


async def open_store(config: Config) -> Store:
    if (url := inbound_of(config).store) is None:
        return SqliteStore(config.inbound_dir)
    from idmx_milter.inbound.store.redis_store import RedisStore, UnsafeStore

    store = RedisStore(url)
    try:
        await store.check()
    except UnsafeStore as error:
        await store.aclose()
        raise OperatorError(f"inbound.store: {error}") from None
    except StoreError:
        pass  # logged by the first round of upkeep; senders get 503 until it is there
    return store


class Bridge:
    def __init__(self, daemon: Daemon, config: Config, settings: Settings, store: Store) -> None:
        self._daemon = daemon
        self._config = config
        self._postfix = Postfix(self._config.postfix_dir)
        self._postfix_files = [self._postfix.config_dir / name for name in ("main.cf", "master.cf")]
        self._postfix_stamp = _stamp(*self._postfix_files)
        self._store = store
        self._reception = Reception(store)
        self._app = App(_checked_context(self._config, settings), self._reception)
        self._pair_stamp = _stamp(self._inbound.certificate, self._inbound.private_key)
        self._pair = load_pair(self._inbound.certificate, self._inbound.private_key)
        self._servers: list[HttpsServer] = []  # the last one takes new connections
        self._serving: tuple[Pair, bool] | None = None
        report.IN_FLIGHT.set_function(lambda: self._reception.requests.used)
        report.SPOOL.set_function(lambda: self._reception.spool.used)

    @property
    def _inbound(self) -> Inbound:
        return self._app.context.inbound

    async def run(self) -> None:
        await self._follow_certificate()
        if self._inbound.inject == "sendmail":
            log.warning('with inject = "sendmail", smtpd\'s filters see recipients but no content')
        chores = [
            asyncio.create_task(self._repeat("certificate", self._follow_certificate)),
            asyncio.create_task(self._repeat("Postfix's settings", self._follow_postfix)),
            asyncio.create_task(self._repeat("connections", self._thin_out_connections)),
        ]
        upkeep = asyncio.create_task(self._repeat("store", self._maintain_store))
        await self._daemon.serve(self._reload)
        for chore in chores:
            chore.cancel()
        await self._drain()
        upkeep.cancel()
        try:
            await self._reception.idempotency.catch_up()
        except StoreError as error:
            log.error("some deliveries have no record, so a retry could double them: %s", error)

    async def _reload(self) -> None:
        config = reload_config(self._config)
        inbound = inbound_of(config)
        if (inbound.listen, inbound.store) != (self._inbound.listen, self._inbound.store):
            raise OperatorError("inbound.listen and inbound.store need a restart")
        context = _checked_context(config, await asyncio.to_thread(self._postfix.settings))
        self._pair = load_pair(inbound.certificate, inbound.private_key)
        self._config, self._app.context = config, context

    async def _repeat(self, subject: str, chore: Callable[[], Awaitable[None]]) -> None:
        """A lasting fault is logged once, and so is its end."""
        complaint = ""
        while True:
            try:
                await chore()
            except Exception as error:
                if complaint != (complaint := str(error)):
                    log.warning("%s: %s", subject, complaint)
            else:
                if complaint:
                    log.info("%s: in order again", subject)
                complaint = ""
            await asyncio.sleep(CHORE_INTERVAL)

    async def _follow_certificate(self) -> None:
        files = self._inbound.certificate, self._inbound.private_key
        if (stamp := _stamp(*files)) != self._pair_stamp:
            try:
                self._pair = load_pair(*files)
            except OperatorError as error:
                raise OperatorError(f"keeping the old one: {error}") from None
            self._pair_stamp = stamp
        wanted = self._pair, bool(self._inbound.trusted_proxies)
        if wanted == self._serving:
            if not (done := self._servers[-1].done).done():
                return
            log.error("the HTTPS server ended; starting it again", exc_info=done.exception())
        old = [server for server in self._servers if not server.done.done()]
        listener = listen_on(self._inbound.listen, beside_ours=bool(old))
        self._servers = [*old, HttpsServer(self._app, listener, *wanted)]
        self._serving = wanted
        expires = self._pair.leaf.not_valid_after_utc
        report.CERTIFICATE_EXPIRY.set(expires.timestamp())
        if old:
            log.info("serving a certificate that is valid until %s", expires.date())
            await asyncio.sleep(HANDSHAKE_GRACE)
            old[-1].drain()

    async def _follow_postfix(self) -> None:
        if (stamp := _stamp(*self._postfix_files)) != self._postfix_stamp:
            settings = await asyncio.to_thread(self._postfix.settings)
            self._postfix_stamp = stamp
            self._app.context = BridgeContext(self._config, self._inbound, settings)
            if problem := postfix_problem(self._inbound, settings):
                log.warning("%s", problem)

    async def _thin_out_connections(self) -> None:
        for source, count in (await asyncio.to_thread(close_surplus, self._inbound)).items():
            log.warning("%s has too many connections; closed %d", source, count)

    async def _maintain_store(self) -> None:
        try:
            await self._store.maintain()
            await self._reception.idempotency.catch_up()
        except Exception:
            report.STORE_UP.set(0)
            raise
        report.STORE_UP.set(1)

    async def _drain(self) -> None:
        """Uploads get time to finish. Those that miss it are sent again by their senders."""
        for server in self._servers:
            server.drain()
        await _until(lambda: not self._app.running, UPLOAD_GRACE)
        await _until(lambda: all(server.done.done() for server in self._servers), _FLUSH_GRACE)
        self._reception.closed = True
        if self._reception.injecting:
            await _until(lambda: not self._reception.injecting, INJECTION_GRACE)
            await asyncio.sleep(_FLUSH_GRACE)


def _checked_context(config: Config, settings: Settings) -> BridgeContext:
    inbound = inbound_of(config)
    if problem := postfix_problem(inbound, settings):
        raise OperatorError(problem)
    return BridgeContext(config, inbound, settings)


def _stamp(*paths: Path) -> object:
    """Differs after any of the files was written, replaced or given other permissions."""
    with contextlib.suppress(OSError):
        return [(status.st_ino, status.st_ctime_ns) for status in map(Path.stat, paths)]
    return None


async def _until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)

"""The bridge's life: start, following changed files, reload and drain."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from idmx_milter.config.load import reload_config
from idmx_milter.config.model import Config, Inbound
from idmx_milter.inbound import report
from idmx_milter.inbound.admission import Admission
from idmx_milter.inbound.context import LiveContext, inbound_of
from idmx_milter.inbound.counts import DailyCounts
from idmx_milter.inbound.http import handover
from idmx_milter.inbound.http.app import App
from idmx_milter.inbound.http.port import Port
from idmx_milter.inbound.inject.result_keeper import ResultKeeper
from idmx_milter.inbound.reception import Reception
from idmx_milter.inbound.senders import Senders
from idmx_milter.inbound.served import Served
from idmx_milter.inbound.store.base import Store, StoreError
from idmx_milter.inbound.store.idempotency import Idempotency
from idmx_milter.inbound.store.sqlite_store import SqliteStore
from idmx_milter.inbound.verifier import Verifier
from idmx_milter.postfix.settings.names import KEEPER_SOCKET
from idmx_milter.runtime.chores import Chores
from idmx_milter.runtime.daemon import Daemon, InstanceLock, only_instance, work_in_batches
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.memory import return_memory
from idmx_milter.runtime.metrics import serve_metrics
from idmx_milter.runtime.state_directory import own_directory

log = logging.getLogger(__name__)

CHORE_INTERVAL = 1
UPLOAD_GRACE = 30
INJECTION_GRACE = 30
_FLUSH_GRACE = 1
_MOMENT = 0.5
_fixed_at_start = attrgetter("listen", "tls", "store", "store_persistence")


async def serve(config: Config) -> None:
    inbound = inbound_of(config)
    work_in_batches()
    daemon = Daemon(config.path, config.testing)
    keeper = ResultKeeper()
    context = LiveContext(config, keeper)
    own_directory(directory := config.inbound_dir)
    with only_instance(directory, "bridge") as lock:
        async with contextlib.aclosing(await _open_store(config)) as store:
            idempotency, admission = Idempotency(store), Admission(store)
            served, senders = Served(directory), Senders(directory)
            reception = Reception(Verifier(store), idempotency, admission, served, senders)
            app = App(context, reception)
            bridge = Bridge(
                context=context,
                store=store,
                idempotency=idempotency,
                admission=admission,
                reception=reception,
                keeper=keeper,
                served=served,
                savers=[served.save, senders.save, DailyCounts(directory, report.totals).save],
                app=app,
                port=Port(app, inbound),
            )
            serve_metrics(config.metrics, "bridge")
            await bridge.run(daemon, lock)


@dataclass(kw_only=True)
class Bridge:
    context: LiveContext
    store: Store
    idempotency: Idempotency
    admission: Admission
    reception: Reception
    keeper: ResultKeeper
    served: Served
    savers: list[Callable[[], None]]
    app: App
    port: Port

    @property
    def _inbound(self) -> Inbound:
        return self.context.last.inbound

    async def run(self, daemon: Daemon, lock: InstanceLock) -> None:
        with contextlib.suppress(OperatorError):  # mail flows without it; the chore says why
            await self._listen_as_keeper()
        self.port.open()
        if self._inbound.inject == "sendmail":
            log.warning('with inject = "sendmail", smtpd\'s filters see recipients but no content')
        chores, during_drain = Chores(), Chores(expected=(StoreError,))
        chores.every(CHORE_INTERVAL, "certificate", self.port.follow_certificate)
        chores.every(CHORE_INTERVAL, "Postfix's settings", self._follow_postfix)
        chores.every(CHORE_INTERVAL, "connections", self.port.thin)
        chores.every(CHORE_INTERVAL, "the keeper's socket", self._listen_as_keeper)
        chores.every(CHORE_INTERVAL, "the lock", lock.keep)
        chores.every(5 * CHORE_INTERVAL, "memory", return_memory)
        during_drain.every(CHORE_INTERVAL, "store", self._maintain_store)
        during_drain.every(2 * CHORE_INTERVAL, "counts", self._save_notes)
        await daemon.serve(self._reload)
        chores.cancel()
        await self._drain()
        during_drain.cancel()
        try:
            await self.idempotency.catch_up()
        except StoreError as error:
            log.error("some deliveries have no record, so a retry could double them: %s", error)
        self.served.note(self._inbound.domains)  # the next bridge may have fewer
        try:
            await self._save_notes()
        except OSError as error:
            log.warning("counts: %s", error)

    async def _reload(self) -> None:
        config = await asyncio.to_thread(reload_config, self.context.last.config)
        old, new = self._inbound, inbound_of(config)
        if _fixed_at_start(new) != _fixed_at_start(old):
            raise OperatorError("inbound.listen, tls, store and store_persistence need a restart")
        await self.context.reload(config, before=lambda: self.port.configure(new))
        self.served.note(old.domains - new.domains)

    async def _follow_postfix(self) -> None:
        await self.context.current()

    async def _listen_as_keeper(self) -> None:
        await self.keeper.listen(self.context.queue_directory / KEEPER_SOCKET)

    async def _save_notes(self) -> None:
        for save in self.savers:
            save()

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
        if handover.is_possible():
            # Once we stop serving, newcomers wait for as long as the slowest upload takes.
            stopped_at = time.monotonic()
            await _until(lambda: not self._has_slow_request(stopped_at), UPLOAD_GRACE)
            await self.port.hand_over()
        self.port.drain()
        await _until(lambda: not self.app.running, UPLOAD_GRACE)
        await _until(lambda: self.port.drained, _FLUSH_GRACE)
        self.reception.closed = True
        if self.reception.injecting:
            await _until(lambda: not self.reception.injecting, INJECTION_GRACE)
            await asyncio.sleep(_FLUSH_GRACE)

    def _has_slow_request(self, stopped_at: float) -> bool:
        lately = max(stopped_at, time.monotonic() - _MOMENT)
        return any(request.began < lately for request in self.app.running)


async def _open_store(config: Config) -> Store:
    inbound = inbound_of(config)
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


async def _until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)

"""Builds what delivers mail: the ledger, the dispatcher and the waker, and their chores."""

import contextlib
import sqlite3
from collections.abc import Callable

from idmx_milter.config.live import LiveConfig
from idmx_milter.discovery.parts import DiscoveryParts
from idmx_milter.outbound.counts import HELD, REQUIRED_WAITING, Counts
from idmx_milter.outbound.delivery import schema
from idmx_milter.outbound.delivery.dispatcher import Dispatcher
from idmx_milter.outbound.delivery.early_connection import EarlyConnection
from idmx_milter.outbound.delivery.fallback import Fallback
from idmx_milter.outbound.delivery.faults import LocalFaults
from idmx_milter.outbound.delivery.ledger import Ledger
from idmx_milter.outbound.delivery.pacing import Pacing
from idmx_milter.outbound.delivery.post import Poster
from idmx_milter.outbound.delivery.runner import Runner
from idmx_milter.outbound.delivery.smtp_reasons import SmtpReasons
from idmx_milter.outbound.delivery.waker import Waker
from idmx_milter.outbound.queue_survey import QueueSurvey
from idmx_milter.outbound.signers import Signers
from idmx_milter.outbound.trust import Trust
from idmx_milter.postfix.queue import Postqueue
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher
from idmx_milter.runtime.chores import Chores
from idmx_milter.runtime.recovery import RecoveringDatabase


class Engine:
    def __init__(
        self,
        live: LiveConfig,
        watcher: SnapshotWatcher,
        parts: DiscoveryParts,
        signers: Signers,
        trust: Trust,
        routes_are_served: Callable[[], bool],
    ) -> None:
        """While routes are not served, Postfix would send a message that is woken by SMTP."""
        self._database = RecoveringDatabase(schema.ledger_path(live.current), schema.MIGRATIONS)
        self.ledger = ledger = Ledger(self._database)
        self.counts = Counts(ledger.add_counts)
        queue = Postqueue(watcher)
        waker = Waker(queue, lambda: live.current.outbound.schedule, routes_are_served)
        self.faults = LocalFaults([self._database, parts.database], waker)
        self.fallback = Fallback(watcher, parts.routing, queue)
        self.pacing = pacing = Pacing(live, waker, lambda: watcher.snapshot.usual_concurrency)
        reasons = SmtpReasons(live, watcher, parts.routing, parts.discovery, signers, trust)
        poster = Poster(live, ledger, parts.https, parts.capabilities, pacing, signers, waker)
        runner = Runner(
            live, ledger, waker, reasons, poster, self.fallback, self.counts, self.faults
        )
        self.dispatcher = Dispatcher(runner, self.faults)
        self.early = EarlyConnection(parts)
        self._waker, self._survey = waker, QueueSurvey(live, ledger, waker, queue)
        HELD.set_function(waker.alarms.__len__)
        REQUIRED_WAITING.set_function(lambda: sum(a.required for a in list(waker.alarms.values())))

    def start_chores(self, chores: Chores) -> None:
        """The first two sleep until they have work. The others share one wake-up."""
        chores.every(0.1, "retries", self._waker.run)
        chores.every(0.2, "saving results", self.ledger.flush_when_needed)
        chores.every(1, "reading the queue", self._survey.run)
        chores.every(1, "the ledger", self._watch_ledger)
        chores.every(2, "erasing headers", self.ledger.erase_old_headers)
        chores.every(1, "the counts", self.counts.flush)

    async def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):  # Postfix has heard these results
            await self.ledger.flush()
            await self.counts.flush()
        await self._database.close()

    async def _watch_ledger(self) -> None:
        generation = self._database.generation
        await self._database.watch()
        if self._database.generation != generation:
            self._survey.ledger_was_lost()

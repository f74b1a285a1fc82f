"""Builds what delivers mail: the ledger, the dispatcher and the waker, and their chores."""

import contextlib
import sqlite3
import time
from collections.abc import Callable

from idmx_milter.config.live import LiveConfig
from idmx_milter.discovery.parts import DiscoveryParts
from idmx_milter.outbound.counts import Counts
from idmx_milter.outbound.delivery import schema
from idmx_milter.outbound.delivery.dispatcher import Dispatcher
from idmx_milter.outbound.delivery.fallback import Fallback
from idmx_milter.outbound.delivery.ledger import Ledger
from idmx_milter.outbound.delivery.pacing import Pacing
from idmx_milter.outbound.delivery.post import Poster
from idmx_milter.outbound.delivery.runner import Runner
from idmx_milter.outbound.delivery.situation import Situations
from idmx_milter.outbound.faults import LocalFaults
from idmx_milter.outbound.queue_sync import QueueSync
from idmx_milter.outbound.retries import RetryScheduler
from idmx_milter.outbound.signers import Signers
from idmx_milter.outbound.trust import Trust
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
        self.faults = LocalFaults([self._database, parts.database])
        self.fallback = Fallback(watcher, parts.routing)
        self.pacing = Pacing()
        runner = Runner(
            ledger,
            Situations(live, watcher, parts.routing, parts.discovery, signers, trust),
            Poster(live, ledger, parts.https, parts.capabilities, self.pacing, signers),
            self.fallback,
            self.counts,
        )
        self.dispatcher = Dispatcher(runner, self.faults)
        self._retries = RetryScheduler(live, ledger, self.pacing, watcher, routes_are_served)
        self._queue_sync = QueueSync(live, ledger, watcher, self._retries, self.faults)

    def start_chores(self, chores: Chores) -> None:
        chores.every(0.2, "retries", self._retries.wake_due)
        chores.every(0.5, "reading the queue", self._queue_sync.survey)
        chores.every(1, "the ledger", self._watch_ledger)
        chores.every(0.2, "saving results", self.ledger.flush)
        chores.every(0.1, "slow deliveries", self.dispatcher.release_overdue)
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
            self.faults.last_at = time.time()  # queued mail has lost what would have woken it

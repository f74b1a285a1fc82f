"""Gets a submission's routes in place before Postfix queues it."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Mapping

from idmx_milter.config.live import LiveConfig
from idmx_milter.discovery.decision import Choice, Decision
from idmx_milter.discovery.parts import DiscoveryParts
from idmx_milter.outbound.counts import OBSERVING, Counts, MailPath
from idmx_milter.outbound.milter.rehearsal import Rehearsal
from idmx_milter.outbound.milter.submission import Submission
from idmx_milter.outbound.milter.triage import Verdict
from idmx_milter.postfix.routing.rulings import Obstacle
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot, SnapshotWatcher
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.caches import SingleFlight, TtlCache

log = logging.getLogger(__name__)

DISCOVERY_WAIT = 2
_PICKUP_SHARE = 2 / 3  # of the allowance, even for a first message: pickup takes one at a time
_MAX_LOOKUPS = 200
_ABSENT_FOR = 300
_REFUSED_FOR = 5
_SLOW_FOR = 60
_DEAD_AFTER = 2  # lookups in a row without a timely answer; then nobody waits until one has it


class RoutePrefetch:
    def __init__(
        self, config: LiveConfig, watcher: SnapshotWatcher, parts: DiscoveryParts, counts: Counts
    ) -> None:
        self._config = config
        self._watcher = watcher
        self._discovery = parts.discovery
        self._routes = parts.routes
        self._routing = parts.routing
        self._counts = counts
        self._rehearsal = Rehearsal(config, parts, counts)
        self._lookups: SingleFlight[Domain, Decision | None] = SingleFlight()
        self._checks: SingleFlight[Domain, None] = SingleFlight()
        self._answered: set[Domain] = set()  # DNS has spoken; the rest is local work
        self._in_vain: TtlCache[Domain, tuple[PostfixSnapshot, str]] = TtlCache()
        self._silent_in_a_row = 0
        self._slow: TtlCache[Domain, bool] = TtlCache()

    def forget(self) -> None:
        self._in_vain.clear()

    def why_not(self, domain: Domain, postfix: PostfixSnapshot) -> str:
        seen, why = self._in_vain.get(domain) or (None, "")
        return why if seen is postfix else ""

    async def prepare(self, submission: Submission, verdict: Verdict, patience: float) -> None:
        """Looks its new domains up and waits a little for them, then counts the submission."""
        postfix = await self._watcher.current()
        domains = {domain for domain in verdict.look_up if not self.why_not(domain, postfix)}
        routed = {domain for domain in domains if domain in self._routes}
        lookups = {domain: task for domain in domains - routed if (task := self._start(domain))}
        observing = self._config.current.outbound.rollout.mode == "observe"
        if observing or self._silent_in_a_row < _DEAD_AFTER:
            patience = DISCOVERY_WAIT if observing else patience
            await self._wait_for(lookups, patience, by_pickup=submission.client is None)
        decided = [task.result() for task in lookups.values() if task.done()]
        usable = {d.domain: d for d in decided if d and d.choice is Choice.IDMX}
        routed = set() if observing else routed | usable.keys()
        for domain in (target.domain for target in verdict.unrouted if target.domain not in routed):
            reason = (verdict.reasons[domain] or self.why_not(domain, postfix)) if domain else ""
            if observing and domain in usable:
                reason = OBSERVING
            self._counts.add(MailPath.SMTP, 1, domain or "", reason)
        if observing:
            await self._rehearsal.observe(submission, usable, postfix)

    def look_up_soon(self, domain: Domain) -> None:
        """For a domain in the queue. No milter is shown those of aliases, bounces or some ports."""
        postfix, rollout = self._watcher.snapshot, self._config.current.outbound.rollout
        known = (
            self._in_vain.get(domain) or domain in self._routes or domain in postfix.local_domains
        )
        if not (known or rollout.exclusion(domain)) and len(self._checks.tasks) < _MAX_LOOKUPS:
            self._checks.start(domain, lambda: self._look_up_unless_ours(domain, postfix))

    async def _look_up_unless_ours(self, domain: Domain, postfix: PostfixSnapshot) -> None:
        ruling = await self._routing.ruling(domain, postfix)
        if ruling.obstacle is not Obstacle.ROUTE:
            self._start(domain)

    async def _wait_for(
        self,
        lookups: "Mapping[Domain, asyncio.Task[Decision | None]]",
        patience: float,
        by_pickup: bool,
    ) -> None:
        deadline = time.monotonic() + patience
        awaited = [domain for domain in lookups if patience and not self._slow.get(domain)]
        if by_pickup and awaited:
            for_dns = _PICKUP_SHARE * self._config.current.outbound.wait_allowance
            await asyncio.wait([lookups[d] for d in awaited], timeout=min(patience, for_dns))
            awaited = [domain for domain in awaited if domain in self._answered]
        if awaited:
            await asyncio.wait([lookups[d] for d in awaited], timeout=deadline - time.monotonic())

    def _start(self, domain: Domain) -> "asyncio.Task[Decision | None] | None":
        if domain not in self._lookups.tasks and len(self._lookups.tasks) >= _MAX_LOOKUPS:
            return None
        return self._lookups.start(domain, lambda: self._look_up(domain))

    async def _look_up(self, domain: Domain) -> Decision | None:
        started, postfix = time.monotonic(), self._watcher.snapshot
        try:
            announcement = await self._discovery.find(domain)
            if time.monotonic() - started > DISCOVERY_WAIT:
                self._slow.set(domain, True, _SLOW_FOR)  # do not keep the next sender waiting
                self._silent_in_a_row += 1
            else:
                self._slow.forget(domain)
                self._silent_in_a_row = 0
            self._answered.add(domain)
            decision = await self._discovery.decide(domain, announcement)
        except (sqlite3.Error, PostfixError) as error:
            log.warning("%s: left to Postfix: %s", domain, error)
            return None
        finally:
            self._answered.discard(domain)
        if decision.choice is not Choice.IDMX:
            longest = _ABSENT_FOR if decision.choice is Choice.ABSENT else _REFUSED_FOR
            lifetime = min(announcement.expires - time.time(), longest)
            self._in_vain.set(domain, (postfix, sanitize(decision.reason, 400)), lifetime)
        return decision

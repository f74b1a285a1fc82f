"""Gets a submission's routes in place before Postfix queues it."""

import asyncio
import logging
import sqlite3
import time
from collections import Counter

from idmx_milter.discovery.decision import Choice, Decision
from idmx_milter.outbound.counts import MailPath
from idmx_milter.outbound.delivery.engine import Engine
from idmx_milter.outbound.message.mail import domain_of
from idmx_milter.outbound.milter.submission import Submission, Target
from idmx_milter.postfix import names
from idmx_milter.postfix.instance import PostfixError
from idmx_milter.postfix.snapshot import PostfixSnapshot
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.caches import SingleFlight, TtlCache

log = logging.getLogger(__name__)

DISCOVERY_WAIT = 2
PICKUP_DNS_WAIT = 0.2  # pickup takes one message at a time
_MAX_LOOKUPS = 200
_SETTLED_FOR = 300
_REFUSED_FOR = 5
_SLOW_FOR = 60


class RoutePrefetch:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._discovery = engine.discovery
        self._lookups: SingleFlight[Domain, Decision | None] = SingleFlight()
        self._answered: set[Domain] = set()  # DNS has spoken; the rest is local work
        self._settled: TtlCache[tuple[Domain, PostfixSnapshot], bool] = TtlCache()
        self._slow: TtlCache[Domain, bool] = TtlCache()

    def forget(self) -> None:
        self._settled.clear()

    def must_look_up(self, target: Target) -> bool:
        """Any thread may ask. For most mail the answer is no, and costs no more than this."""
        domain, snapshot = target.domain, self._discovery.watcher.snapshot
        return (
            domain is not None
            and self._is_remote(target)
            and target.mailer != names.TRANSPORT
            and not self._settled.get((domain, snapshot))
            and not self._engine.config.outbound.rollout.exclusion(domain)
        )

    def _start(self, domain: Domain) -> "asyncio.Task[Decision | None] | None":
        if domain not in self._lookups.tasks and len(self._lookups.tasks) >= _MAX_LOOKUPS:
            return None
        return self._lookups.start(domain, lambda: self._look_up(domain))

    async def prepare(self, submission: Submission) -> None:
        """Looks its new domains up and waits a little for them, then counts the submission."""
        domains = {t.domain for t in submission.targets if t.domain and self.must_look_up(t)}
        routed = {domain for domain in domains if self._discovery.routed_since(domain)}
        lookups = {domain: task for domain in domains - routed if (task := self._start(domain))}
        deadline = time.monotonic() + DISCOVERY_WAIT
        awaited = [domain for domain in lookups if not self._slow.get(domain)]
        if submission.client is None and awaited:
            await asyncio.wait([lookups[domain] for domain in awaited], timeout=PICKUP_DNS_WAIT)
            awaited = [domain for domain in awaited if domain in self._answered]
        if awaited:
            await asyncio.wait([lookups[d] for d in awaited], timeout=deadline - time.monotonic())
        decided = [task.result() for task in lookups.values() if task.done()]
        usable = {d.domain: d for d in decided if d and d.choice is Choice.IDMX}
        if self._engine.config.outbound.rollout.mode == "observe":
            self._observe(submission, usable)
            self.count_smtp(submission, set())
        else:
            self.count_smtp(submission, routed | usable.keys())

    def count_smtp(self, submission: Submission, routed: set[Domain]) -> None:
        """Any thread may call it."""
        others = (
            t for t in submission.targets if t.mailer != names.TRANSPORT and t.domain not in routed
        )
        self._engine.counts.add(MailPath.SMTP, sum(map(self._is_remote, others)))

    def _is_remote(self, target: Target) -> bool:
        snapshot, config = self._discovery.watcher.snapshot, self._engine.config
        if target.mailer is not None:
            # Other transports mean a route of the operator's, which only the override passes.
            chosen = target.mailer in (snapshot.default_transport, names.TRANSPORT)
            return chosen or (
                config.outbound.override_relayhost and target.mailer not in snapshot.own_transports
            )
        return "." in (target.domain or "") and target.domain not in snapshot.local_domains

    def _observe(self, submission: Submission, usable: dict[Domain, Decision]) -> None:
        config, settings = self._engine.config, self._discovery.watcher.snapshot.settings
        sender = submission.sender.bare
        if domain_of(sender if "@" in sender else f"@{settings.origin}") not in config.signing:
            return
        targets = [target for target in submission.targets if target.domain in usable]
        for domain, recipients in Counter(target.domain or "" for target in targets).items():
            self._engine.counts.add(MailPath.OBSERVED, recipients, domain)
        for target in targets:
            assert target.domain
            log.info(
                "%s: to=<%s>, status=observed (would go over IDMX to %s)",
                *(
                    submission.queue_id,
                    sanitize(target.path.bare, 320),
                    usable[target.domain].reason,
                ),
            )

    async def _look_up(self, domain: Domain) -> Decision | None:
        started, snapshot = time.monotonic(), self._discovery.watcher.snapshot
        try:
            announcement = await self._discovery.find(domain)
            if time.monotonic() - started > DISCOVERY_WAIT:
                self._slow.set(domain, True, _SLOW_FOR)  # do not keep the next sender waiting
            else:
                self._slow.forget(domain)
            self._answered.add(domain)
            decision = await self._discovery.decide(domain, announcement)
        except (sqlite3.Error, PostfixError) as error:
            log.warning("%s: left to Postfix: %s", domain, error)
            return None
        finally:
            self._answered.discard(domain)
        if decision.choice is not Choice.IDMX:
            longest = _SETTLED_FOR if decision.choice is Choice.ABSENT else _REFUSED_FOR
            self._settled.set(
                (domain, snapshot), True, min(announcement.expires - time.time(), longest)
            )
        return decision

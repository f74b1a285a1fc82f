"""Delivery from the milter, while the author waits. In any doubt it holds."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from idmx_milter.outbound.delivery.engine import Engine, Report
from idmx_milter.outbound.delivery.state import Recipient, State
from idmx_milter.outbound.message.identity import read_trace
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.outbound.milter.submission import SmtpPath, Submission, Target
from idmx_milter.postfix import hold_reasons, names
from idmx_milter.postfix.snapshot import PostfixSnapshot
from idmx_milter.postfix.syntax import Service
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.caches import SingleFlight, TtlCache

log = logging.getLogger(__name__)

PATIENCE = 5
_RECHECK = 10  # an earlier milter can change without any file of Postfix changing
_ROUTE_MEMO = 1  # only the event loop may read the routes, so other threads get a recent copy
_NOT_ROUTED = math.inf  # as the start of a route, it never settles


@dataclass
class DirectResult:
    """What the milter tells Postfix. A recipient that it does not name is held."""

    mail: Mail
    reports: dict[Domain, Report]
    delivered: list[SmtpPath] = field(default_factory=list)
    refusal: Recipient | None = None  # set only if every recipient was rejected


@dataclass(frozen=True)
class _Callers:
    """The smtpd services that may have taken a submission."""

    clear: bool  # none of them has a step that we cannot see
    rewriting: list[Service]


class DirectDelivery:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._checks: SingleFlight[tuple[PostfixSnapshot, int | None], _Callers] = SingleFlight()
        self._callers: TtlCache[tuple[PostfixSnapshot, int | None], _Callers] = TtlCache()
        self._routed_since: TtlCache[Domain, float] = TtlCache()

    def plan_at_once(self, submission: Submission) -> bool:
        """Like `plan`, from memory and in any thread. Returns False if it takes `plan`."""
        if not (domains := self._candidates(submission)):
            return True
        snapshot = self._engine.discovery.watcher.snapshot
        callers = self._callers.get((snapshot, submission.server_port))
        if callers is None or not snapshot.is_current():
            return False
        if not callers.clear:
            return True
        since = {d: moment for d in domains if (moment := self._routed_since.get(d))}
        if callers.rewriting or since.keys() != domains:
            return False
        submission.direct = dict(self._choose(submission, snapshot, since).values())
        return True

    async def plan(self, submission: Submission) -> None:
        """Fills `submission.direct`."""
        discovery = self._engine.discovery
        snapshot = await discovery.watcher.current()
        callers = await self._check_callers(snapshot, submission.server_port)
        if not callers.clear:
            return
        since = {d: discovery.routed_since(d) or _NOT_ROUTED for d in self._candidates(submission)}
        for domain, moment in since.items():
            self._routed_since.set(domain, moment, _ROUTE_MEMO)
        chosen = self._choose(submission, snapshot, since)
        sender = Address.parse(submission.sender.bare).mailbox
        for service in callers.rewriting:
            if chosen:
                rewritten = await asyncio.to_thread(
                    hold_reasons.rewritten_addresses, snapshot, service, sender, list(chosen)
                )
                chosen = {mailbox: it for mailbox, it in chosen.items() if mailbox not in rewritten}
        submission.direct = dict(chosen.values())

    async def deliver(self, submission: Submission) -> DirectResult:
        snapshot, content = self._engine.discovery.watcher.snapshot, submission.content
        assert content
        content.finish()
        sender = Address.parse(submission.sender.bare) if submission.sender.bare else None
        trace = read_trace(content.fields(), snapshot.hostnames, snapshot.postfix_uid)
        mail = Mail(sender, content, trace, queued=False)
        by_domain: dict[Domain, list[Address]] = defaultdict(list)
        for address in submission.direct:
            assert address.mailbox
            by_domain[address.mailbox.domain].append(address)
        if content.head_too_long or not trace.origin:  # the transport could not recognise it
            by_domain.clear()
        result = DirectResult(mail, await self._engine.deliver_all(mail, by_domain, PATIENCE))
        rejected: list[Recipient] = []
        for domain, addresses in by_domain.items():
            for address in addresses:
                recipient = result.reports[domain].recipients[address.name]
                if recipient.state is State.ACCEPTED:
                    result.delivered += submission.direct[address]
                elif recipient.state is State.REJECTED:
                    rejected += [recipient] * len(submission.direct[address])
        if len(rejected) == len(submission.targets):
            result.refusal = rejected[0]
        return result

    def conclude(self, submission: Submission, result: DirectResult) -> None:
        """Call it once Postfix has been told. It logs those who never reach the queue."""
        told = State.REJECTED if result.refusal else State.ACCEPTED
        for report in result.reports.values():
            heard = {name: r for name, r in report.recipients.items() if r.state is told}
            peer = report.delivery and report.delivery.peer
            relay = "{0}[{2}]:{1}".format(*peer) if peer else "none"
            for name, recipient in heard.items():
                log.info(
                    "%s: to=<%s>, relay=%s, delay=%.2f, dsn=%s, status=%s (%s)",
                    *(submission.queue_id, name, relay, time.time() - submission.arrived),
                    *(
                        recipient.dsn,
                        "refused" if result.refusal else "sent",
                        sanitize(recipient.text, 600),
                    ),
                )
            self._engine.confirm(result.mail, report, list(heard))

    def _candidates(self, submission: Submission) -> set[Domain]:
        config, sender = self._engine.config, submission.sender
        domains = {t.domain for t in submission.targets if t.domain and t.mailer == names.TRANSPORT}
        if not (domains and config.outbound.direct and sender.is_plain):
            return set()
        mailbox = Address.parse(sender.bare).mailbox
        can_sign = not sender.bare or (mailbox and mailbox.domain in config.signing)
        return domains if can_sign else set()

    def _choose(
        self,
        submission: Submission,
        snapshot: PostfixSnapshot,
        routed_since: Mapping[Domain, float],
    ) -> dict[Mailbox, tuple[Address, list[SmtpPath]]]:
        ready = {d for d, since in routed_since.items() if self._is_ready(d, since, snapshot)}
        # Postfix delivers once to addresses that differ only in case.
        spellings: dict[str, list[tuple[Address, Target]]] = defaultdict(list)
        for target in submission.targets:
            address = Address.parse(target.path.bare)
            spellings[address.name.lower()].append((address, target))
        chosen = {}
        for same in spellings.values():
            address = same[0][0]
            simple = all(t.mailer == names.TRANSPORT and t.path.is_plain for _, t in same)
            if simple and address.mailbox and address.mailbox.domain in ready:
                chosen[address.mailbox] = (address, [target.path for _, target in same])
        return chosen

    def _is_ready(self, domain: Domain, routed_since: float, snapshot: PostfixSnapshot) -> bool:
        """Whether a held recipient is sure to reach the transport, and an answer likely soon."""
        outbound = self._engine.config.outbound
        if self._engine.pacing.is_slow(domain) or not outbound.rollout.sends(domain):
            return False
        # The queue manager may still hold an answer from before the last change.
        changed = max(routed_since, snapshot.changed_at, snapshot.policy_changed_at())
        return time.time() - changed >= outbound.route_settle

    async def _check_callers(self, snapshot: PostfixSnapshot, port: int | None) -> _Callers:
        def check() -> _Callers:
            services = hold_reasons.submission_services(snapshot.settings, port)
            blocked = any(
                next(hold_reasons.reasons_for(snapshot, service), None) for service in services
            )
            rewriting = [
                service for service in services if hold_reasons.may_rewrite(snapshot, service)
            ]
            return _Callers(bool(services) and not blocked, rewriting)

        if (callers := self._callers.get((snapshot, port))) is None:
            callers = await self._checks.join((snapshot, port), lambda: asyncio.to_thread(check))
            self._callers.set((snapshot, port), callers, _RECHECK)
        return callers

"""Delivery from the milter, while the author waits. In any doubt it holds."""

import asyncio
import logging
import time
from collections import defaultdict
from dataclasses import dataclass, field

from idmx_milter.flights import Flights, Memo
from idmx_milter.outbound.delivery import Recipient, State
from idmx_milter.outbound.engine import Engine, Report
from idmx_milter.outbound.mail import Address, Mail
from idmx_milter.outbound.origin import read_trace
from idmx_milter.outbound.submission import Path, Submission, Target
from idmx_milter.postfix import names, unseen
from idmx_milter.postfix.syntax import Service
from idmx_milter.postfix.view import View
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.text import inert

log = logging.getLogger(__name__)

PATIENCE = 5
_RECHECK = 10  # an earlier milter can change without any file of Postfix changing


@dataclass
class Result:
    """What the milter tells Postfix. A recipient that it does not name is held."""

    mail: Mail
    reports: dict[Domain, Report]
    delivered: list[Path] = field(default_factory=list)
    refusal: Recipient | None = None  # set only if every recipient was rejected


class Direct:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._checks: Flights[tuple[View, int | None], list[Service]] = Flights()
        self._clear: Memo[tuple[View, int | None], list[Service]] = Memo()

    def is_candidate(self, submission: Submission) -> bool:
        """Any thread may ask."""
        config, view = self._engine.config, self._engine.discovery.watcher.view
        return (
            config.outbound.direct
            and any(target.mailer == names.TRANSPORT for target in submission.targets)
            and submission.sender.is_plain
            and (self._clear.get((view, submission.server_port)) != [] or not view.is_current())
        )

    async def plan(self, submission: Submission) -> None:
        """Fills `submission.direct`."""
        view = await self._engine.discovery.watcher.current()
        sender = Address.parse(submission.sender.bare).mailbox
        if submission.sender.bare and not (sender and sender.domain in self._engine.config.signing):
            return
        if not (services := await self._clear_services(view, submission.server_port)):
            return
        # Postfix delivers once to addresses that differ only in case.
        spellings: dict[str, list[Target]] = defaultdict(list)
        for target in submission.targets:
            spellings[Address.parse(target.path.bare).name.lower()].append(target)
        ready = {
            d
            for d in {target.domain for target in submission.targets}
            if d and self._is_ready(d, view)
        }
        chosen = {}
        for targets in spellings.values():
            address = Address.parse(targets[0].path.bare)
            simple = all(t.mailer == names.TRANSPORT and t.path.is_plain for t in targets)
            if simple and address.mailbox and address.mailbox.domain in ready:
                chosen[address.mailbox] = (address, [target.path for target in targets])
        for service in services:
            if chosen and unseen.may_rewrite(view, service):
                rewritten = await asyncio.to_thread(
                    unseen.rewritten_addresses, view, service, sender, list(chosen)
                )
                chosen = {mailbox: it for mailbox, it in chosen.items() if mailbox not in rewritten}
        submission.direct = dict(chosen.values())

    async def deliver(self, submission: Submission) -> Result:
        view, content = self._engine.discovery.watcher.view, submission.content
        assert content
        content.finish()
        sender = Address.parse(submission.sender.bare) if submission.sender.bare else None
        trace = read_trace(content.fields(), view.hostnames, view.postfix_uid)
        mail = Mail(sender, content, trace, queued=False)
        by_domain: dict[Domain, list[Address]] = defaultdict(list)
        for address in submission.direct:
            assert address.mailbox
            by_domain[address.mailbox.domain].append(address)
        if content.head_too_long or not trace.origin:  # the transport could not recognise it
            by_domain.clear()
        result = Result(mail, await self._engine.deliver_all(mail, by_domain, PATIENCE))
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

    def conclude(self, submission: Submission, result: Result) -> None:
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
                        inert(recipient.text, 600),
                    ),
                )
            self._engine.confirm(result.mail, report, list(heard))

    def _is_ready(self, domain: Domain, view: View) -> bool:
        """Whether a held recipient is sure to reach the transport, and an answer likely soon."""
        engine = self._engine
        since = engine.discovery.routed_since(domain)
        if since is None or engine.pacing.is_slow(domain):
            return False
        # The queue manager may still hold an answer from before the last change.
        changed = max(since, view.changed_at, view.policy_changed_at())
        outbound = engine.config.outbound
        return outbound.rollout.sends(domain) and time.time() - changed >= outbound.route_settle

    async def _clear_services(self, view: View, port: int | None) -> list[Service]:
        """The services that may be calling, if none of them has a step that we cannot see."""

        def check() -> list[Service]:
            services = unseen.submission_services(view.settings, port)
            blocked = any(next(unseen.unseen_steps(view, service), None) for service in services)
            return [] if blocked else services

        if (services := self._clear.get((view, port))) is None:
            services = await self._checks.join((view, port), lambda: asyncio.to_thread(check))
            self._clear.set((view, port), services, _RECHECK)
        return services

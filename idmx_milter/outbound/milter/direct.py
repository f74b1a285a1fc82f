"""Delivery from the milter, while the author waits. In any doubt it leaves mail to the queue."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from idmx_milter.config.live import LiveConfig
from idmx_milter.outbound.delivery.dispatcher import Dispatcher
from idmx_milter.outbound.delivery.pacing import Pacing
from idmx_milter.outbound.delivery.runner import Report
from idmx_milter.outbound.delivery.state import Recipient, State
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.outbound.milter.ports import Port, PortChecks
from idmx_milter.outbound.milter.submission import SmtpPath, Submission, Target
from idmx_milter.outbound.milter.triage import leaves_by_default
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot, SnapshotWatcher
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.text import sanitize

log = logging.getLogger(__name__)


Spellings = dict[Mailbox, list[SmtpPath]]


@dataclass
class DirectResult:
    """What the milter tells Postfix. A recipient that it does not name is queued."""

    mail: Mail
    reports: dict[Domain, Report]
    delivered: list[SmtpPath] = field(default_factory=list)
    refusal: Recipient | None = None  # set only if every recipient was rejected

    @property
    def leaves_a_request(self) -> bool:
        """Whether the transport may have to repeat one. A report without entry is of a late one."""
        return any(
            report.entry is None or any(each.request for each in report.recipients.values())
            for report in self.reports.values()
        )


class DirectDelivery:
    def __init__(
        self,
        config: LiveConfig,
        watcher: SnapshotWatcher,
        ports: PortChecks,
        dispatcher: Dispatcher,
        pacing: Pacing,
        served_since: Callable[[Domain], float | None],
    ) -> None:
        self._config = config
        self._watcher = watcher
        self._ports = ports
        self._dispatcher = dispatcher
        self._pacing = pacing
        self._served_since = served_since

    async def deliver(self, submission: Submission, deadline: float) -> DirectResult | None:
        content = submission.content
        assert content
        postfix = await self._watcher.current()
        sender = Address.parse(submission.sender.bare) if submission.sender.bare else None
        despite = self._config.current.outbound.direct_despite
        port = await self._ports.check(postfix, submission.server_port, despite)
        chosen = await self._choose(submission, sender, port, postfix)
        told = port.told_of_login if submission.authenticated else port.told_of_others
        content.prepend(submission.received_field(postfix.settings["myhostname"], told))
        if not chosen or content.head_too_long:  # the transport could not recognise it
            return None
        mail = Mail.read(sender, content, postfix, submission_id=submission.queue_id, queued=False)
        submission.posted_as = mail.own_received()
        if time.monotonic() >= deadline:  # the milter's thread may have left without seeing that
            return None
        by_domain: dict[Domain, list[Address]] = defaultdict(list)
        for mailbox in chosen:
            by_domain[mailbox.domain].append(Address(mailbox.written, mailbox))
        reports = await self._dispatcher.deliver(mail, by_domain, deadline - time.monotonic())
        result, rejected = DirectResult(mail, reports), []
        for mailbox, paths in chosen.items():
            recipient = reports[mailbox.domain].recipients[str(mailbox)]
            if recipient.state is State.ACCEPTED:
                result.delivered += paths
            elif recipient.state is State.REJECTED:
                rejected += [recipient] * len(paths)
        if len(rejected) == len(submission.targets):
            result.refusal = rejected[0]
        return result

    def conclude(self, submission: Submission, result: DirectResult) -> None:
        """Call it once Postfix has been told. It logs those who never reach the queue."""
        state, status = (State.REJECTED, "refused") if result.refusal else (State.ACCEPTED, "sent")
        for report in result.reports.values():
            heard = {name: r for name, r in report.recipients.items() if r.state is state}
            peer = report.entry and report.entry.delivery.peer
            relay = "{0}[{2}]:{1}".format(*peer) if peer else "none"
            for name, recipient in heard.items():
                log.info(
                    "%s: to=<%s>, relay=%s, delay=%.2f, dsn=%s, status=%s (%s)",
                    *(submission.queue_id, name, relay, time.time() - submission.arrived),
                    *(recipient.dsn, status, sanitize(recipient.text, 600)),
                )
            self._dispatcher.confirm(result.mail, report, list(heard))

    async def _choose(
        self, submission: Submission, sender: Address | None, port: Port, postfix: PostfixSnapshot
    ) -> Spellings:
        """The recipients on whom nothing in Postfix could still act."""
        if not (port.clear and submission.queue_id):
            return {}
        domains = {target.domain for target in submission.targets if target.domain}
        chosen = _plain_recipients(
            submission,
            {domain for domain in domains if self._is_ready(domain, postfix)},
            lambda target: leaves_by_default(target, postfix, self._config.current),
        )
        if chosen and port.rewritten:
            author = sender.mailbox.written if sender and sender.mailbox else ""
            rewritten = await port.rewritten.get((author, tuple(to.written for to in chosen)))
            chosen = {to: paths for to, paths in chosen.items() if to.written not in rewritten}
        return chosen

    def _is_ready(self, domain: Domain, postfix: PostfixSnapshot) -> bool:
        """Whether a queued recipient is sure to reach the transport, and an answer likely soon."""
        outbound = self._config.current.outbound
        if self._pacing.is_slow(domain) or not outbound.rollout.sends(domain):
            return False
        if (served_since := self._served_since(domain)) is None or not postfix.has_our_routes:
            return False
        if postfix.is_paced:  # only the queue manager can keep the pace
            return False
        # The queue manager may still hold an answer from before the last change.
        unchanged_for = min(time.monotonic() - served_since, time.time() - postfix.changed_at)
        return unchanged_for >= outbound.route_settle


def _plain_recipients(
    submission: Submission, domains: set[Domain], leaves: Callable[[Target], bool]
) -> Spellings:
    # Postfix delivers once to addresses that differ only in case.
    alike: dict[str, list[tuple[Address, Target]]] = defaultdict(list)
    for target in submission.targets:
        address = Address.parse(target.path.bare)
        alike[address.name.lower()].append((address, target))
    return {
        mailbox: [target.path for _, target in same]
        for same in alike.values()
        if (mailbox := same[0][0].mailbox)
        and mailbox.domain in domains
        and all(leaves(t) and t.path.is_plain for _, t in same)
    }

"""Does the I/O that `machine.plan` asks for, and tells `machine.apply` what came of it."""

import contextlib
import logging
import random
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from idmx_milter.config.live import LiveConfig
from idmx_milter.outbound.counts import Counts, MailPath
from idmx_milter.outbound.delivery import events, machine
from idmx_milter.outbound.delivery.fallback import Fallback
from idmx_milter.outbound.delivery.faults import LocalFaults
from idmx_milter.outbound.delivery.ledger import Entry, Ledger
from idmx_milter.outbound.delivery.post import Poster
from idmx_milter.outbound.delivery.smtp_reasons import SmtpReasons
from idmx_milter.outbound.delivery.state import Recipient, State
from idmx_milter.outbound.delivery.waker import Waker
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.outbound.signers import CannotSign
from idmx_milter.postfix.smtp.client import SmtpError
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.outcome import unreachable
from idmx_milter.protocol.text import sanitize

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Report:
    """What Postfix is to hear of one domain's recipients, by `Address.name`."""

    recipients: Mapping[str, Recipient]
    entry: Entry | None = None  # None if the ledger has nothing to confirm

    @classmethod
    def deferring(cls, addresses: Sequence[Address], dsn: str, text: str) -> "Report":
        return cls({address.name: Recipient(dsn=dsn, text=text) for address in addresses})


class Runner:
    def __init__(
        self,
        config: LiveConfig,
        ledger: Ledger,
        waker: Waker,
        reasons: SmtpReasons,
        poster: Poster,
        fallback: Fallback,
        counts: Counts,
        faults: LocalFaults,
    ) -> None:
        self._config = config
        self._ledger = ledger
        self._waker = waker
        self._reasons = reasons
        self._poster = poster
        self._fallback = fallback
        self._counts = counts
        self._faults = faults

    async def run(
        self, mail: Mail, domain: Domain, addresses: Sequence[Address], awaited: Callable[[], bool]
    ) -> Report | None:
        """Takes a delivery as far as it can go now. `awaited` says if Postfix still listens."""
        names = [address.name for address in addresses]
        while (entry := self._ledger.entry_for(mail, domain, names)).running:
            await entry.wait_for_run()
            if not awaited():
                return None
        entry.running = True
        self._waker.brought(entry.row)
        try:
            entry.apply(events.Brought(names, mail.identity.queue_id, time.time()))
            try:
                if not all(entry.delivery.recipients[name].final for name in names):
                    await self._advance(entry, mail, addresses, awaited)
                await self._save(entry, names)
            except Exception as error:
                text = self._faults.report(mail.identity.queue_id, error)
                entry.apply(events.NotAttempted(names, "4.3.0", text, self._timing()))
                self._ledger.save_soon(entry)
            report = Report({name: entry.delivery.recipients[name] for name in names}, entry)
            if mail.queued and awaited():
                report = await self._with_success_reports(mail, addresses, report)
            if mail.identity.may_have_twins and awaited():
                # A twin would be given this result too, so it is used up before Postfix hears it.
                self._apply_report(mail, entry, report.recipients)
                with contextlib.suppress(sqlite3.Error):  # the ledger then keeps it in memory
                    await self._ledger.save(entry)
            return report
        finally:
            entry.end_run()
            self._waker.follow(entry.row, entry.delivery)

    def confirm(self, mail: Mail, report: Report, names: Sequence[str]) -> None:
        """Call it once Postfix has been given the report on these recipients."""
        if report.entry and names and not mail.identity.may_have_twins:
            self._apply_report(mail, report.entry, {n: report.recipients[n] for n in names})
            self._ledger.save_soon(report.entry)
            if not report.entry.running:
                self._waker.follow(report.entry.row, report.entry.delivery)

    async def _advance(
        self, entry: Entry, mail: Mail, addresses: Sequence[Address], awaited: Callable[[], bool]
    ) -> None:
        found = await self._reasons.assess(entry.delivery, mail, addresses)
        if found.required != entry.delivery.required:
            entry.apply(events.Assessed(found.required))
        if due := self._decide(entry, [address.name for address in addresses], found.facts):
            if isinstance(found.signer, CannotSign):
                text = sanitize(f"cannot sign: {found.signer}", 400)
                entry.apply(events.NotAttempted(due, "4.7.0", text, self._timing()))
            else:
                await self._poster.attempt(entry, mail, due, found.decision, found.signer)
                self._decide(entry, due, found.facts)  # it may have been the last attempt
        states = entry.delivery.recipients
        leaving = [a for a in addresses if states[a.name].state is State.TO_SMTP]
        if found.facts.rerouted:  # Postfix sends them itself once the route is gone
            self._decide(entry, [a.name for a in leaving if not states[a.name].pause], found.facts)
        # Should Postfix not hear of the hand-over, only the ledger would prevent a second copy.
        elif leaving and mail.queued and awaited():
            await self._hand_over(entry, mail, leaving)

    def _decide(self, entry: Entry, names: Sequence[str], facts: machine.Facts) -> list[str]:
        """Applies the part of the plan that needs no I/O. Returns those who are to be posted."""
        by_action = defaultdict(list)
        for name, action in machine.plan(entry.delivery, names, facts, time.time()).items():
            by_action[action].append(name)
        for action, same in by_action.items():
            match action:
                case machine.HandOver(reason):
                    entry.apply(events.LeftToSmtp(same, sanitize(reason, 400)))
                case machine.Fail(reason):
                    failed = dict.fromkeys(same, unreachable(reason, "4.7.0"))
                    entry.apply(events.Attempted(failed, self._timing()))
                    self._decide(entry, same, facts)  # it may have been the last attempt
                case machine.GiveUp():
                    entry.apply(events.Expired(same))
                case machine.Wait(str(reason)):
                    entry.apply(events.NotAttempted(same, "4.4.4", reason, self._timing()))
        return by_action.get(machine.Post(), [])

    def _timing(self) -> events.Timing:
        now = time.time()
        return events.Timing(self._config.current.outbound.schedule, now, now, random.random())

    async def _hand_over(self, entry: Entry, mail: Mail, addresses: Sequence[Address]) -> None:
        await self._ledger.save(entry)  # from here on no crash leads back to IDMX
        names = [address.name for address in addresses]
        try:
            replies = await self._fallback.hand_over(mail, addresses)
        except SmtpError as error:
            entry.apply(events.HandOverFailed(names, sanitize(str(error)), self._timing()))
            return
        by_reply = defaultdict(list)
        for name, reply in zip(names, replies, strict=True):
            by_reply[reply].append(name)
        for reply, same in by_reply.items():
            if reply.ok:
                entry.apply(events.HandedOver(same, reply.queue_id or "?"))
            else:
                entry.apply(events.HandOverFailed(same, sanitize(str(reply)), self._timing()))

    async def _with_success_reports(
        self, mail: Mail, addresses: Sequence[Address], report: Report
    ) -> Report:
        """Like Postfix, it defers a delivered recipient until the report can be written."""
        owed = [
            address
            for address in addresses
            if address.wants_success_report
            and (known := report.recipients[address.name]).state is State.ACCEPTED
            and not known.finished
        ]
        try:
            replies = await self._fallback.request_report(mail, owed) if owed else []
            failed = {
                to.name: str(said) for to, said in zip(owed, replies, strict=True) if not said.ok
            }
        except SmtpError as error:
            failed = {address.name: str(error) for address in owed}
        waiting = {
            name: Recipient(dsn="4.3.0", text=sanitize(f"delivered, but not yet reported: {cause}"))
            for name, cause in failed.items()
        }
        return Report({**report.recipients, **waiting}, report.entry) if waiting else report

    async def _save(self, entry: Entry, names: Sequence[str]) -> None:
        recipients = [entry.delivery.recipients[name] for name in names]
        if all(recipient.state is State.ACCEPTED for recipient in recipients):
            # The request is on disk. Repeated after a crash, it would get this answer again.
            self._ledger.save_soon(entry)
            return
        try:
            await self._ledger.save(entry)
        except sqlite3.Error as error:
            # What the receiver or SMTP has taken is best known to Postfix, ledger or not.
            if not any(recipient.final for recipient in recipients):
                raise
            log.warning("%s: cannot store the result: %s", entry.delivery.queue_id, error)

    def _apply_report(self, mail: Mail, entry: Entry, heard: Mapping[str, Recipient]) -> None:
        before = entry.delivery.recipients
        entry.apply(events.Reported(heard, mail.identity.queue_id))
        for name in heard:
            recipient = entry.delivery.recipients[name]
            if recipient.finished and not before[name].finished:
                self._count(mail, entry.delivery.domain, recipient)

    def _count(self, mail: Mail, domain: Domain, recipient: Recipient) -> None:
        if recipient.state is State.REJECTED:
            self._counts.add(MailPath.REJECTED, 1, domain)
        elif recipient.state is State.HANDED_OVER:
            reason = recipient.text.partition(": ")[2]  # after the new queue ID
            self._counts.add(MailPath.FALLBACK, 1, domain, reason)
        else:
            path = MailPath.TRANSPORT if mail.queued else MailPath.DIRECT
            took = time.time() - recipient.history.first_attempt if recipient.history else 0
            self._counts.add_accepted(path, domain, took)

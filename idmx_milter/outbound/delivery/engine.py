"""Moves a delivery one step on, for whichever smtpd brings the message."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from idmx_milter.config.model import Config
from idmx_milter.discovery.discovery import Discovery
from idmx_milter.outbound import counts
from idmx_milter.outbound.counts import Counts, MailPath
from idmx_milter.outbound.delivery.ledger import Ledger
from idmx_milter.outbound.delivery.pacing import Pacing
from idmx_milter.outbound.delivery.runner import Turn
from idmx_milter.outbound.delivery.state import Delivery, Recipient, State
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.outbound.signers import Signers
from idmx_milter.outbound.trust import Trust
from idmx_milter.postfix.instance import PostfixError
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.caches import SingleFlight

log = logging.getLogger(__name__)

_PATHS = {State.REJECTED: MailPath.REJECTED, State.HANDED_OVER: MailPath.FALLBACK}


@dataclass(frozen=True)
class Report:
    """What Postfix is to hear of one domain's recipients, by `Address.name`."""

    recipients: dict[str, Recipient]
    delivery: Delivery | None = None  # None if the ledger has nothing to confirm


class Engine:
    def __init__(self, config: Config, discovery: Discovery) -> None:
        self.config = config
        self.discovery = discovery
        self.signers = Signers(config, discovery.cache)
        self.trust = Trust(config.outbound_dir, discovery.watcher)
        self.ledger = Ledger(config)
        self.counts = Counts(self.ledger.database)
        self.pacing = Pacing()
        self.troubled_at = time.time()  # when mail was last deferred without a ledger entry
        self._turns: SingleFlight[tuple[bytes, Domain], Report] = SingleFlight()

    def reconfigure(self, config: Config, signers: Signers) -> None:
        self.config = self.ledger.config = config
        self.signers = signers

    def is_running(self, fingerprint: bytes, domain: Domain) -> bool:
        return (fingerprint, domain) in self._turns.tasks

    def has_unfinished(self, domain: Domain) -> bool:
        return any(key[1] == domain for key in self._turns.tasks) or self.ledger.holds_route(domain)

    async def drain(self, timeout: float) -> None:
        if self._turns.tasks:
            await asyncio.wait(list(self._turns.tasks.values()), timeout=timeout)

    async def deliver_all(
        self,
        mail: Mail,
        by_domain: Mapping[Domain, Sequence[Address]],
        patience: float,
        postfix_listens: Callable[[], bool] = lambda: True,
    ) -> dict[Domain, Report]:
        """Never fails. Work that outlasts `patience` goes on, and the ledger keeps its result."""

        async def deliver(domain: Domain) -> Report:
            addresses = list({address.name: address for address in by_domain[domain]}.values())
            report = await self._await_turn(mail, domain, addresses, patience)
            if report.delivery and mail.trace.origin is None and postfix_listens():
                # An identical twin would match this entry, so it is used up before Postfix hears.
                self._mark_told(mail, report.delivery, report.recipients)
                with contextlib.suppress(sqlite3.Error):  # the ledger then keeps it in memory
                    await self.ledger.save(report.delivery)
            return report

        turns = [deliver(domain) for domain in by_domain]
        reports = [await turns[0]] if len(turns) == 1 else await asyncio.gather(*turns)
        return dict(zip(by_domain, reports, strict=True))

    async def _await_turn(
        self, mail: Mail, domain: Domain, addresses: list[Address], patience: float
    ) -> Report:
        key, deadline = (mail.fingerprint, domain), time.monotonic() + patience
        while (other := self._turns.tasks.get(key)) and time.monotonic() < deadline:
            await asyncio.wait([other], timeout=deadline - time.monotonic())
        if key not in self._turns.tasks:
            turn = self._turns.start(key, lambda: self._take_turn(mail, domain, addresses))
            await asyncio.wait([turn], timeout=max(0, deadline - time.monotonic()))
            if turn.done():
                return turn.result()
        return _deferred(addresses, "4.4.5", f"the IDMX attempt for {domain} is still under way")

    def confirm(self, mail: Mail, report: Report, names: Sequence[str]) -> None:
        """Call it once Postfix has been given the report on these recipients."""
        if report.delivery and mail.trace.origin and names:
            self._mark_told(mail, report.delivery, {n: report.recipients[n] for n in names})
            self.ledger.save(report.delivery, lazily=True)

    def local_fault(self, mail_id: str, error: Exception) -> str:
        """Logs a fault of this host, and returns the text for Postfix."""
        expected = isinstance(error, OSError | sqlite3.Error | PostfixError)
        log.error(
            "%s: deferred: %s", mail_id or "NOQUEUE", error, exc_info=None if expected else error
        )
        counts.LOCAL_ERRORS.inc()
        self.troubled_at = time.time()
        return sanitize(f"local problem in postfix-idmx: {error}")

    async def _take_turn(self, mail: Mail, domain: Domain, addresses: list[Address]) -> Report:
        try:
            delivery = self.ledger.delivery_of(mail, domain)
            turn = Turn(
                delivery,
                mail,
                addresses,
                self.config,
                self.discovery,
                self.ledger,
                self.pacing,
                self.signers,
                self.trust,
            )
            await turn.run()
            recipients = {address.name: delivery.recipients[address.name] for address in addresses}
            await self._save(delivery, recipients)
        except Exception as error:
            return _deferred(addresses, "4.3.0", self.local_fault(mail.queue_id, error))
        return Report(recipients, delivery)

    async def _save(self, delivery: Delivery, recipients: dict[str, Recipient]) -> None:
        if all(recipient.state is State.ACCEPTED for recipient in recipients.values()):
            # The request is on disk. Repeated after a crash, it would get this answer again.
            self.ledger.save(delivery, lazily=True)
            return
        try:
            await self.ledger.save(delivery)
        except sqlite3.Error as error:
            # What the receiver or SMTP has taken is best known to Postfix, ledger or not.
            if not any(recipient.final for recipient in recipients.values()):
                raise
            log.warning("%s: cannot store the result: %s", delivery.queue_id, error)

    def _mark_told(self, mail: Mail, delivery: Delivery, heard: dict[str, Recipient]) -> None:
        for name, recipient in heard.items():
            if delivery.recipients[name] is recipient and recipient.told is None:
                delivery.recipients[name] = replace(recipient, told=mail.queue_id)
                if recipient.final:
                    smtpd = MailPath.TRANSPORT if mail.queued else MailPath.DIRECT
                    self.counts.add(_PATHS.get(recipient.state, smtpd))


def _deferred(addresses: Sequence[Address], dsn: str, text: str) -> Report:
    return Report({address.name: Recipient(dsn=dsn, text=text) for address in addresses})

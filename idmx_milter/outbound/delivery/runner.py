"""One turn of a delivery: chooses each recipient's next step, and takes it."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from idmx_milter.config.model import Config
from idmx_milter.discovery.decision import Choice, Decision
from idmx_milter.discovery.discovery import Discovery
from idmx_milter.net.addresses import may_connect
from idmx_milter.net.https import Peer
from idmx_milter.outbound.delivery.fallback import hand_over
from idmx_milter.outbound.delivery.ledger import Ledger
from idmx_milter.outbound.delivery.pacing import Pacing
from idmx_milter.outbound.delivery.post import Attempt
from idmx_milter.outbound.delivery.state import Delivery, Recipient, State
from idmx_milter.outbound.message.content import MAX_HEAD
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.outbound.signers import CannotSign, Signers
from idmx_milter.outbound.trust import Trust
from idmx_milter.postfix.smtp_client import SmtpError
from idmx_milter.protocol import outcome
from idmx_milter.protocol.domain import typed_domain
from idmx_milter.protocol.outcome import Kind, Outcome
from idmx_milter.protocol.schedule import Step
from idmx_milter.protocol.signature import Signer
from idmx_milter.protocol.text import sanitize

_HANDING_OVER = "; handing over to SMTP failed: "


@dataclass
class Turn:
    delivery: Delivery
    mail: Mail
    addresses: Sequence[Address]
    config: Config
    discovery: Discovery
    ledger: Ledger
    pacing: Pacing
    signers: Signers
    trust: Trust

    async def run(self) -> None:
        self._enrol()
        delivery, now = self.delivery, time.time()
        steps: dict[Step, list[str]] = {step: [] for step in Step}
        for name in self._in_state(State.PENDING):
            steps[delivery.step(name, self.config.outbound.schedule, now)].append(name)
        for name in delivery.with_companions(steps[Step.GIVE_UP]):
            text = f"Delivery time expired. The last answer: {delivery.recipients[name].text}"
            self._record([name], Outcome(Kind.REJECTED, "5.4.7", text))
        falling = delivery.with_companions(steps[Step.FALL_BACK])
        # SMTP would double what may have arrived, so the receiver is asked once more first.
        doubtful = [name for name in falling if self._can_settle_doubt(name, now)]
        self._end_window([name for name in falling if not self._can_settle_doubt(name, now)])
        due = self._still_pending(delivery.with_companions(steps[Step.ATTEMPT] + doubtful))
        if not due and not self._in_state(State.TO_SMTP):
            return
        decision = await self.discovery.decide(delivery.domain)
        if decision.choice is Choice.POSTFIX:
            # The fallback smtpd would bypass the operator's route. Ours has just been withdrawn.
            delivery.note(due, "4.4.4", sanitize(f"leaving it to Postfix: {decision.reason}", 400))
            return
        await self._attempt(due, decision)
        self._end_window(doubtful)
        if self.mail.queued:
            await self._fall_back()

    def _can_settle_doubt(self, name: str, now: float) -> bool:
        """After the give-up time the receiver may have forgotten the key."""
        history, schedule = self.delivery.recipients[name].history, self.config.outbound.schedule
        recent = history is not None and now - history.first_attempt < schedule.give_up
        return recent and self.delivery.may_have_arrived(name)

    def _end_window(self, names: list[str]) -> None:
        for name in names:
            recipient = self.delivery.recipients[name]
            if recipient.history and recipient.history.may_fall_back:
                text = f"IDMX failed throughout the fallback window: {recipient.text}"
                self._record([name], outcome.not_idmx(text))

    def _enrol(self) -> None:
        delivery, mail = self.delivery, self.mail
        if mail.queue_id != delivery.claimed_id:
            delivery.queue_id = delivery.claimed_id = mail.queue_id
        for address in self.addresses:
            known = delivery.recipients.setdefault(address.name, Recipient())
            # With no Received field to go by, this is either a twin or a lost reply.
            # Unless the queue ID proves the latter, send it: that cannot lose mail.
            if (
                known.finished
                and mail.trace.origin is None
                and not (known.told and known.told == mail.queue_id)
            ):
                delivery.recipients[address.name] = Recipient()
                delivery.trusted = False
                if known.state is State.HANDED_OVER:
                    self._record([address.name], outcome.not_idmx("it has fallen back before"))

    async def _attempt(self, due: list[str], decision: Decision) -> None:
        delivery, outbound = self.delivery, self.config.outbound
        if decision.choice is Choice.FORBIDDEN:
            self._record(due, outcome.not_idmx(decision.reason))
        for address in self.addresses:
            if not address.mailbox and address.name in due:
                self._record(
                    [address.name],
                    outcome.not_idmx(f"IDMX cannot carry the recipient: {address.fault}"),
                )
        # Neither the rollout nor DNS ends a delivery that IDMX is committed to.
        if not outbound.rollout.sends(delivery.domain):
            self._leave(
                due, outbound.rollout.exclusion(delivery.domain) or "outbound.mode is observe"
            )
        elif decision.choice is Choice.ABSENT:
            self._leave(due, decision.reason)
        if not (due := self._still_pending(due)):
            return
        try:
            signer = await self._signer()
        except CannotSign as reason:
            self._leave(due, str(reason))
            self._record(due, outcome.unreachable(f"cannot sign: {reason}", "4.7.0"))
            return
        peers = decision.peers
        if not peers and delivery.peer and may_connect(delivery.peer[2], outbound.allow_networks):
            peers = (Peer(*delivery.peer),)
        capabilities = self.discovery.capabilities
        await Attempt(
            delivery,
            self.mail,
            due,
            decision,
            signer,
            outbound,
            self.ledger,
            capabilities,
            self.pacing,
            self.signers,
        ).run(peers)

    async def _signer(self) -> Signer:
        mail, snapshot = self.mail, self.discovery.watcher.snapshot
        if any(hop.fell_back for hop in mail.trace.hops):
            raise CannotSign("it has fallen back before")
        if mail.content.head_too_long:
            raise CannotSign(f"its header is longer than {MAX_HEAD} bytes")
        if objection := await self.trust.objection(mail, self.delivery.trusted):
            raise CannotSign(objection)
        self.delivery.trusted = True
        if mail.sender is None:
            try:
                return await self.signers.choose(typed_domain(snapshot.settings.origin))
            except ValueError as error:
                raise CannotSign(f"myorigin: {error}") from None
        if mail.sender.mailbox is None:
            raise CannotSign(f"IDMX cannot carry the sender: {mail.sender.fault}")
        return await self.signers.choose(mail.sender.mailbox.domain)

    async def _fall_back(self) -> None:
        delivery, names = self.delivery, set(self._in_state(State.TO_SMTP))
        if not (addresses := [address for address in self.addresses if address.name in names]):
            return
        await self.ledger.save(delivery)  # from here on no crash leads back to IDMX
        failure = ""
        try:
            replies = await hand_over(
                self.mail, addresses, self.discovery.watcher.snapshot.settings
            )
        except SmtpError as error:
            replies, failure = [], str(error)
        for index, address in enumerate(addresses):
            reason = delivery.recipients[address.name].text.partition(_HANDING_OVER)[0]
            if replies and replies[index].ok:
                text = f"handed to SMTP as {replies[index].queue_id}: {reason}"
                delivery.note([address.name], "2.0.0", text, State.HANDED_OVER)
            else:
                text = f"{reason}{_HANDING_OVER}{sanitize(failure or str(replies[index]))}"
                delivery.note([address.name], "4.3.0", text)

    def _leave(self, names: list[str], reason: str) -> None:
        """Sends by SMTP those for whom that is safe."""
        free = [name for name in names if not self.delivery.is_committed(name)]
        self._record(free, outcome.not_idmx(reason))

    def _record(self, names: list[str], result: Outcome) -> None:
        outcomes = dict.fromkeys(self._still_pending(names), result)
        self.delivery.record(outcomes, self.config.outbound.schedule, time.time(), random.random())

    def _still_pending(self, names: list[str]) -> list[str]:
        return [name for name in names if self.delivery.recipients[name].state is State.PENDING]

    def _in_state(self, state: State) -> list[str]:
        return [a.name for a in self.addresses if self.delivery.recipients[a.name].state is state]

"""Why a message that Postfix has routed to us goes by SMTP. The first reason that holds is given.

The draft's reasons (errors §3), which `machine.plan` finds in the delivery itself:

 1. The receiver serves no version of IDMX that we do.
 2. It could not be reached throughout the fallback window.

Those that hold even for mail that is committed to IDMX, in `_demand`:

 3. The operator's relay is to get the domain's mail.
 4. The sender demands REQUIRETLS.
 5. The operator routes this sender's mail elsewhere.
 6. IDMX cannot express the recipient's address.

Those for which committed mail stays on IDMX, or waits, in `_preference`:

 7. The rollout leaves the domain out.
 8. Discovery gives no endpoint that we may use.
 9. The message has fallen back before.
10. Its header is too long.
11. It is not ours to sign.
12. IDMX cannot express the sender's address.
13. The sender's domain has no published key.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from idmx_milter.config.live import LiveConfig
from idmx_milter.discovery.decision import Choice, Decision
from idmx_milter.discovery.discovery import Discovery
from idmx_milter.outbound.delivery.machine import Facts
from idmx_milter.outbound.delivery.state import Delivery
from idmx_milter.outbound.message.content import MAX_HEAD
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.outbound.signers import CannotSign, Signers
from idmx_milter.outbound.trust import Trust
from idmx_milter.postfix.routing.cache import PostfixRouting
from idmx_milter.postfix.routing.conflicts import REQUIRE_TLS_FIELD
from idmx_milter.postfix.routing.sender_routes import keeps_off_idmx
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher
from idmx_milter.protocol.domain import typed_domain
from idmx_milter.protocol.signature import Signer
from idmx_milter.protocol.text import sanitize

_REQUIRE_TLS = re.compile(rb"(?i)%s[ \t]*:\s*yes" % REQUIRE_TLS_FIELD.encode())


@dataclass(frozen=True, slots=True)
class Assessment:
    """The reasons that hold, and what a request needs if none does."""

    facts: Facts
    decision: Decision
    signer: Signer | CannotSign


class SmtpReasons:
    def __init__(
        self,
        config: LiveConfig,
        watcher: SnapshotWatcher,
        routing: PostfixRouting,
        discovery: Discovery,
        signers: Signers,
        trust: Trust,
    ) -> None:
        self._config = config
        self._watcher = watcher
        self._routing = routing
        self._discovery = discovery
        self._signers = signers
        self._trust = trust

    async def assess(
        self, delivery: Delivery, mail: Mail, addresses: Sequence[Address]
    ) -> Assessment:
        decision = await self._discovery.decide(delivery.domain)
        signer: Signer | CannotSign
        try:
            signer = await self._signer(mail, delivery.trusted, addresses)
        except CannotSign as refusal:
            signer = refusal.with_traceback(None)
        rerouted = decision.choice is Choice.POSTFIX
        facts = Facts(
            self._config.current.outbound.schedule,
            rerouted=sanitize(decision.reason, 400) if rerouted else None,
            by_accident=decision.by_accident,
            smtp_demanded={} if rerouted else await self._demand(decision, mail, addresses),
            smtp_preferred=self._preference(decision, signer),
        )
        return Assessment(facts, decision, signer)

    async def _demand(
        self, decision: Decision, mail: Mail, addresses: Sequence[Address]
    ) -> dict[str, str]:
        if decision.choice is Choice.RELAYED:
            reason = decision.reason
        elif any(map(_REQUIRE_TLS.match, mail.content.fields())):
            reason = "its sender demands REQUIRETLS, which IDMX cannot pass on"
        elif route := await self._route_of_sender(mail, addresses):
            reason = f"a sender-dependent table routes its sender to {route}"
        else:
            uncarried = (address for address in addresses if not address.mailbox)
            return {to.name: f"IDMX cannot carry the recipient: {to.fault}" for to in uncarried}
        return {address.name: reason for address in addresses}

    def _preference(self, decision: Decision, signer: Signer | CannotSign) -> str | None:
        rollout = self._config.current.outbound.rollout
        if not rollout.sends(decision.domain):
            return rollout.exclusion(decision.domain) or "outbound.mode is observe"
        if decision.choice is not Choice.IDMX:
            return decision.reason
        return str(signer) if isinstance(signer, CannotSign) else None

    async def _signer(
        self, mail: Mail, trusted_before: bool, addresses: Sequence[Address]
    ) -> Signer:
        if mail.has_fallen_back:
            raise CannotSign("it has fallen back before")
        if mail.content.head_too_long:
            raise CannotSign(f"its header is longer than {MAX_HEAD} bytes")
        if objection := await self._trust.objection(mail, trusted_before, addresses):
            raise CannotSign(objection)
        if mail.sender is None:
            try:
                domain = typed_domain(self._watcher.snapshot.settings.origin)
            except ValueError as error:
                raise CannotSign(f"myorigin: {error}") from None
        elif mail.sender.mailbox is None:
            raise CannotSign(f"IDMX cannot carry the sender: {mail.sender.fault}")
        else:
            domain = mail.sender.mailbox.domain
        return await self._signers.choose(domain)

    async def _route_of_sender(self, mail: Mail, addresses: Sequence[Address]) -> object | None:
        postfix, override = self._watcher.snapshot, self._config.current.outbound.override_relayhost
        recipients = [address.written for address in addresses] if mail.queued else []
        route = await self._routing.route_of(mail.written_sender, recipients, postfix)
        return route if keeps_off_idmx(route, postfix, override) else None

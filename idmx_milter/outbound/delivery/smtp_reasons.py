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
 8. Discovery gives no endpoint that we may use, or that meets Postfix's TLS policy.
 9. The message has fallen back before.
10. Its header is too long.
11. It is not ours to sign.
12. IDMX cannot express the sender's address.
13. The sender's domain has no published key.

For our own mail to a domain in `outbound.require`, each is a reason to wait instead.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from idmx_milter.config.live import LiveConfig
from idmx_milter.discovery.decision import Choice, Decision
from idmx_milter.discovery.discovery import Discovery
from idmx_milter.outbound.counts import OBSERVING
from idmx_milter.outbound.delivery.machine import Facts
from idmx_milter.outbound.delivery.state import Delivery
from idmx_milter.outbound.message.content import MAX_HEAD
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.outbound.signers import CannotSign, Signers
from idmx_milter.outbound.trust import Trust, is_from_stranger
from idmx_milter.postfix.routing.cache import PostfixRouting
from idmx_milter.postfix.routing.conflicts import REQUIRE_TLS_FIELD
from idmx_milter.postfix.routing.hosting import hosted
from idmx_milter.postfix.routing.sender_routes import (
    SmtpRoute,
    keeps_off_idmx,
    route_without_tables,
)
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher
from idmx_milter.postfix.settings.threads import ask_tables
from idmx_milter.protocol.domain import spellings, typed_domain
from idmx_milter.protocol.signature import Signer
from idmx_milter.protocol.text import sanitize

_REQUIRE_TLS = re.compile(rb"(?i)%s[ \t]*:\s*yes" % REQUIRE_TLS_FIELD.encode())


@dataclass(frozen=True, slots=True)
class Assessment:
    """The reasons that hold, and what a request needs if none does."""

    facts: Facts
    decision: Decision
    signer: Signer | CannotSign
    required: bool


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
        postfix, rerouted = self._watcher.snapshot, decision.choice is Choice.POSTFIX
        route = usual = route_without_tables(postfix)
        if not rerouted:
            recipients = [address.written for address in addresses] if mail.queued else []
            route = await self._routing.route_of(mail.written_sender, recipients, postfix)
        if route.transport != usual.transport:
            decision = decision.leaving_by(postfix.egress(route.transport))
        facts = Facts(
            self._config.current.outbound.schedule,
            rerouted=sanitize(decision.reason, 400) if rerouted else None,
            by_accident=decision.by_accident,
            smtp_demanded=self._demand(decision, route, mail, addresses),
            smtp_preferred=self._preference(decision, signer),
        )
        named = delivery.domain in self._config.current.outbound.rollout.required
        return Assessment(facts, decision, signer, named and await self._is_ours(mail))

    async def _is_ours(self, mail: Mail) -> bool:
        """Unlike a forward. A missing key or a gap in the border does not change that."""
        postfix = self._watcher.snapshot
        if mail.has_fallen_back or is_from_stranger(mail, postfix):
            return False
        domain = mail.sender.domain if mail.sender else None
        if domain is None or domain in self._config.current.signing.named:
            return True
        is_origin = postfix.settings.origin.lower() in spellings(domain)
        return is_origin or bool(await ask_tables(lambda: hosted(postfix, [domain])))

    def _demand(
        self, decision: Decision, route: SmtpRoute, mail: Mail, addresses: Sequence[Address]
    ) -> dict[str, str]:
        override = self._config.current.outbound.override_relayhost
        if decision.choice is Choice.RELAYED:
            reason = decision.reason
        elif any(map(_REQUIRE_TLS.match, mail.content.fields())):
            reason = "its sender demands REQUIRETLS, which IDMX cannot pass on"
        elif keeps_off_idmx(route, self._watcher.snapshot, override):
            reason = f"a sender-dependent table routes its sender to {route}"
        else:
            uncarried = (address for address in addresses if not address.mailbox)
            return {to.name: f"IDMX cannot carry the recipient: {to.fault}" for to in uncarried}
        return {address.name: reason for address in addresses}

    def _preference(self, decision: Decision, signer: Signer | CannotSign) -> str | None:
        rollout = self._config.current.outbound.rollout
        if not rollout.sends(decision.domain):
            return rollout.exclusion(decision.domain) or OBSERVING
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

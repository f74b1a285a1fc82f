"""Finds out what `plan` needs to know: the route, the rollout, and whether we can sign."""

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
class Situation:
    facts: Facts
    decision: Decision
    signer: Signer | CannotSign


class Situations:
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

    async def of(self, delivery: Delivery, mail: Mail, addresses: Sequence[Address]) -> Situation:
        decision = await self._discovery.decide(delivery.domain)
        signer: Signer | CannotSign
        try:
            signer = await self._signer(mail, delivery.trusted)
        except CannotSign as refusal:
            signer = refusal.with_traceback(None)
        outbound, reason = self._config.current.outbound, sanitize(decision.reason, 400)
        if not outbound.rollout.sends(delivery.domain):
            preferred = outbound.rollout.exclusion(delivery.domain) or "outbound.mode is observe"
        elif decision.choice is not Choice.IDMX:
            preferred = reason
        else:
            preferred = sanitize(str(signer), 400) if isinstance(signer, CannotSign) else ""
        relayed = reason if decision.choice is Choice.RELAYED else None
        if decision.choice is not Choice.POSTFIX:
            relayed = relayed or await self._own_route(mail, addresses)
        facts = Facts(
            outbound.schedule,
            rerouted=reason if decision.choice is Choice.POSTFIX else None,
            by_accident=decision.by_accident,
            relayed=relayed,
            smtp_preferred=preferred or None,
            uncarried={
                address.name: f"IDMX cannot carry the recipient: {address.fault}"
                for address in addresses
                if not address.mailbox
            },
        )
        return Situation(facts, decision, signer)

    async def _own_route(self, mail: Mail, addresses: Sequence[Address]) -> str | None:
        """Why this message must go by SMTP, whatever its domain."""
        if any(map(_REQUIRE_TLS.match, mail.content.fields())):
            return "its sender demands REQUIRETLS, which IDMX cannot pass on"
        postfix, override = self._watcher.snapshot, self._config.current.outbound.override_relayhost
        recipients = [address.written for address in addresses] if mail.queued else []
        route = await self._routing.route_of(mail.written_sender, recipients, postfix)
        if keeps_off_idmx(route, postfix, override):
            return sanitize(f"a sender-dependent table routes its sender to {route}")
        return None

    async def _signer(self, mail: Mail, trusted_before: bool) -> Signer:
        if mail.has_fallen_back:
            raise CannotSign("it has fallen back before")
        if mail.content.head_too_long:
            raise CannotSign(f"its header is longer than {MAX_HEAD} bytes")
        if objection := await self._trust.objection(mail, trusted_before):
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

"""Looks a domain up afresh, and gathers what `discover` prints."""

import time
from typing import Any

from idmx_milter.discovery import store
from idmx_milter.discovery.capabilities import CapabilityStore, Unusable
from idmx_milter.discovery.decision import Choice, Decision
from idmx_milter.discovery.discovery import Discovery
from idmx_milter.protocol.capabilities import VERSION
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.database import Database


class Explainer:
    def __init__(
        self, discovery: Discovery, capabilities: CapabilityStore, database: Database
    ) -> None:
        self._discovery = discovery
        self._capabilities = capabilities
        self._database = database

    async def explain(self, domain: Domain, drop_pin: bool) -> dict[str, Any]:
        dropped = drop_pin and await self._database.write(lambda db: store.delete_pin(db, domain))
        decision = await self._discovery.refresh(domain, used=True)
        if decision.peers and store.read_failure(self._database.reader, domain):
            await self._ask_receiver(decision)  # an answer brings back a domain that was given up
            decision = await self._discovery.refresh(domain, used=True)
        announcement, route = decision.announcement, self._discovery.route(domain)
        receiver = await self._ask_receiver(decision) if decision.choice is Choice.IDMX else None
        pin = store.read_pin(self._database.reader, domain, time.time())
        return {
            "domain": domain,
            "route": "idmx" if route and route.valid_until > time.time() else "smtp",
            "reason": route.reason if route else decision.reason,
            "dns": "error"
            if announcement.dns_failed
            else "none"
            if announcement.absence
            else "found",
            "dnssec": announcement.advertisement.validated,
            "endpoints": [str(endpoint) for endpoint in announcement.advertisement.endpoints],
            "addresses": [peer.address for peer in decision.peers],
            "receiver": receiver,
            "pinned_until": pin and pin.expires,
            "pin_dropped": dropped,
        }

    async def _ask_receiver(self, decision: Decision) -> dict[str, Any]:
        try:
            peer, limits = await self._capabilities.fetch_from_any(decision)
        except Unusable as error:
            return {"error": f"{error}; mail would wait for it, then fall back to SMTP"}
        if VERSION not in limits.versions:
            unserved = f"{peer.host} does not serve IDMX {VERSION}"
            return {"error": f"{unserved}; mail falls back to SMTP at once"}
        return {
            "peer": str(peer),
            "max_message_size": limits.max_message_size,
            "max_recipients": limits.max_recipients,
            "abuse_contact": limits.abuse_contact and sanitize(limits.abuse_contact),
        }

"""Observe mode: all that a delivery would do, short of posting the message."""

import logging
from collections.abc import Mapping
from ipaddress import ip_address

from idmx_milter.config.live import LiveConfig
from idmx_milter.discovery.capabilities import Unusable
from idmx_milter.discovery.decision import Decision
from idmx_milter.discovery.parts import DiscoveryParts
from idmx_milter.net.addresses import is_internal, source_towards
from idmx_milter.net.https import Peer
from idmx_milter.net.spf import spf_result
from idmx_milter.outbound.counts import Counts, MailPath
from idmx_milter.outbound.message.mail import domain_of
from idmx_milter.outbound.milter.submission import Submission
from idmx_milter.outbound.notes import REHEARSAL_FILE, Notes
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.capabilities import VERSION
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.caches import SingleFlight, TtlCache

log = logging.getLogger(__name__)

_Pair = tuple[Domain, Domain]  # of the sender and the recipient


class Rehearsal:
    def __init__(self, config: LiveConfig, parts: DiscoveryParts, counts: Counts) -> None:
        self._config = config
        self._capabilities = parts.capabilities
        self._counts = counts
        self._failures = Notes(config.current.outbound_dir / REHEARSAL_FILE)
        self._trials: SingleFlight[_Pair, str] = SingleFlight()
        self._faults: TtlCache[_Pair, str] = TtlCache()  # empty if there is none

    async def observe(
        self, submission: Submission, usable: Mapping[Domain, Decision], postfix: PostfixSnapshot
    ) -> None:
        """No mail waits for this."""
        sender = submission.sender.bare
        domain = domain_of(sender if "@" in sender else f"@{postfix.settings.origin}")
        if not domain or domain not in self._config.current.signing:
            return
        for target in submission.targets:
            if target.domain and (decision := usable.get(target.domain)):
                self._counts.add(MailPath.OBSERVED, 1, target.domain)
                fault = await self._fault(domain, decision, postfix)
                log.info(
                    "%s: to=<%s>, status=observed (would go over IDMX to %s%s)",
                    *(submission.queue_id, sanitize(target.path.bare, 320), decision.reason),
                    fault and f", but {fault}",
                )

    async def _fault(self, sender: Domain, decision: Decision, postfix: PostfixSnapshot) -> str:
        pair = sender, decision.domain

        async def try_anew() -> str:
            fault = sanitize(await self._try(sender, decision, postfix), 400)
            self._faults.set(pair, fault, 10 * self._config.current.outbound.schedule.first_retry)
            self._failures.forget(decision.domain)
            if fault:
                self._failures.note(decision.domain, fault)
            return fault

        known = self._faults.get(pair)
        return await self._trials.join(pair, try_anew) if known is None else known

    async def _try(self, sender: Domain, decision: Decision, postfix: PostfixSnapshot) -> str:
        try:
            peer, limits = await self._capabilities.fetch_from_any(decision)
        except Unusable as error:
            return str(error)
        if VERSION not in limits.versions:
            return f"{peer.host} does not serve IDMX {VERSION}"
        address = _public_source(peer, postfix)
        if address and (result := await spf_result(address, sender)) in ("fail", "softfail"):
            return f"the SPF record of {sender} does not allow our address {address} ({result})"
        return ""


def _public_source(peer: Peer, postfix: PostfixSnapshot) -> str | None:
    """None behind a NAT, where the receiver would see another."""
    bound = (each for each in postfix.source_addresses if (":" in each) == (":" in peer.address))
    address = next(bound, None) or source_towards(peer.address)
    return address if address and not is_internal(ip_address(address)) else None

"""Whether a domain's mail may go over IDMX, given its record and Postfix's rules. No I/O.

The first reason against it that holds is given:

1. Its mail comes here.
2. Postfix has another route for it, is paused, or cannot be asked (`routing/rulings.py`).
3. It has neither a record nor a pin.
4. No endpoint meets Postfix's TLS policy.
5. Its endpoint is this host, or has no address that we may connect to.
6. Our copies of Postfix's SMTP client are out of date.
7. Its endpoint needs an IP version that Postfix does not use (`Decision.leaving_by`).

`Discovery` adds two that depend on time and on our own settings: the endpoint has failed for a
whole fallback window, or the rollout leaves the domain out.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from ipaddress import ip_address

from idmx_milter.config.model import Config
from idmx_milter.discovery.endpoint import Advertisement
from idmx_milter.net.addresses import may_connect
from idmx_milter.net.https import Peer
from idmx_milter.postfix.routing.rulings import Obstacle, Ruling
from idmx_milter.postfix.settings.egress import Egress
from idmx_milter.protocol.domain import Domain

# For how many seconds unfinished deliveries keep a domain routed; None is until they end.
_ROUTE_LINGERS = {
    Obstacle.ROUTE: 0,
    Obstacle.CONFLICT: 0,
    Obstacle.DOUBT: 600,
    Obstacle.PAUSE: None,
}


class Choice(enum.Enum):
    IDMX = enum.auto()
    ABSENT = enum.auto()  # no record and no pin
    AVOIDED = enum.auto()  # until our wiring is brought up to date, or its endpoint is back
    UNUSABLE = enum.auto()  # we may not connect to its endpoint
    RELAYED = enum.auto()  # the operator's relay is to get it, as it does by the fallback
    POSTFIX = enum.auto()  # only Postfix itself can route it


@dataclass(frozen=True)
class Announcement:
    """What DNS and the pin say (discovery §3.2)."""

    advertisement: Advertisement
    expires: float
    absence: str = ""  # why DNS gave no endpoints
    dns_failed: bool = False
    pinned: bool = False  # the endpoints come from the pin


@dataclass(frozen=True)
class Decision:
    """It leaves the rollout settings out: they do not stop a delivery that has begun."""

    domain: Domain
    choice: Choice
    reason: str
    announcement: Announcement
    peers: tuple[Peer, ...] = ()
    release_after: float | None = None
    by_accident: bool = False  # although the choice is POSTFIX

    def leaving_by(self, egress: Egress) -> "Decision":
        """With the peers that this SMTP client could reach, in its order and from its address."""
        hosts, sources = [peer.authority for peer in self.peers], egress.sources
        places = {
            replace(peer, sources=sources): (hosts.index(peer.authority), egress.versions.index(v))
            for peer in self.peers
            if (v := ip_address(peer.address).version) in egress.versions
        }
        if self.peers and not places:
            reason = f"its endpoint {self.peers[0]} needs an IP version that Postfix does not use"
            return replace(self, choice=Choice.UNUSABLE, reason=reason, peers=())
        return replace(self, peers=tuple(sorted(places, key=places.__getitem__)))


def decide(
    domain: Domain,
    announcement: Announcement,
    peers: Sequence[Peer],
    ruling: Ruling,
    config: Config,
    is_this_host: Callable[[Peer], bool],
) -> Decision:
    def refuse(choice: Choice, reason: str, release_after: float | None = None) -> Decision:
        return Decision(domain, choice, reason, announcement, release_after=release_after)

    outbound, endpoints = config.outbound, announcement.advertisement.endpoints
    if config.inbound and domain in config.inbound.domains:
        return refuse(Choice.POSTFIX, "it is in inbound.domains, so its mail comes here", 0)
    if ruling.obstacle in _ROUTE_LINGERS:
        refusal = refuse(Choice.POSTFIX, ruling.reason, _ROUTE_LINGERS[ruling.obstacle])
        return replace(refusal, by_accident=ruling.obstacle.is_unintended)
    if ruling.obstacle is Obstacle.RELAY:
        return refuse(Choice.RELAYED, ruling.reason)
    if not endpoints:
        return refuse(Choice.ABSENT, announcement.absence)
    if ruling.tls and domain not in outbound.despite_tls_policy:
        validated = announcement.advertisement.validated
        accepted = {e.target for e in endpoints if ruling.tls.accepts(e.target, domain, validated)}
        if not accepted:
            return refuse(
                Choice.UNUSABLE,
                f"{ruling.reason}, and nothing proves that the endpoint {endpoints[0].target}"
                " meets it; to use IDMX anyway, name the domain in outbound.despite_tls_policy",
            )
        peers = [replace(p, authorities=ruling.authorities) for p in peers if p.host in accepted]
    if own := next(filter(is_this_host, peers), None):
        return refuse(Choice.UNUSABLE, f"its endpoint {own} is this host")
    allowed = tuple(peer for peer in peers if may_connect(peer.address, outbound.allow_networks))
    if peers and not allowed:
        reason = f"its endpoint {peers[0]} is not public, nor in outbound.allow_networks"
        return refuse(Choice.UNUSABLE, reason)
    if ruling.obstacle is Obstacle.STALE and domain not in outbound.rollout.required:
        return Decision(domain, Choice.AVOIDED, ruling.reason, announcement, allowed)
    source = f"pinned, although {announcement.absence}" if announcement.pinned else "SVCB record"
    return Decision(domain, Choice.IDMX, f"{endpoints[0]} ({source})", announcement, allowed)

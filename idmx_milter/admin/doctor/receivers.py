"""Whether this host reaches the endpoints that its mail has lately been for."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import ip_address

from idmx_milter.admin import accounts
from idmx_milter.admin.doctor.finding import (
    Finding,
    Subject,
    as_account,
    condensed,
    error,
    note,
    ok,
    warning,
)
from idmx_milter.admin.publication import ask_all
from idmx_milter.config.model import Config
from idmx_milter.discovery import store
from idmx_milter.discovery.capabilities import MAX_CLOCK_OFFSET
from idmx_milter.discovery.decision import Announcement, Choice, decide
from idmx_milter.discovery.endpoint import Advertisement
from idmx_milter.discovery.svcb import look_up
from idmx_milter.net.addresses import address_records
from idmx_milter.net.https import Https, NoResponse, Peer
from idmx_milter.net.resolver import DnsError
from idmx_milter.postfix.routing.rulings import rule_on
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.capabilities import CAPABILITIES_PATH, Capabilities
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.database import open_read_only

_MOST, _LATELY, _TIMEOUT = 12, 7 * 86_400, 6
_CONFLICTS = (Choice.POSTFIX, Choice.RELAYED)  # the check of routing reports them


@dataclass(frozen=True)
class _Tried:
    peer: Peer | None  # None if there is none that we may use
    connected: bool
    fault: str | None
    clocks_apart: bool = False


def receivers(subject: Subject) -> Iterator[Finding]:
    return as_account(accounts.SENDER, _receivers, subject)


def _receivers(subject: Subject) -> Iterator[Finding]:
    config = subject.config
    if config.outbound.rollout.mode == "off":
        return
    try:
        routed, pins = _in_use(config)
    except sqlite3.Error:
        return  # the check of the state reports it
    tried = _try_all(list(routed), pins, subject) if routed else {}
    if not tried:
        yield note("no IDMX domain has had mail lately, so it is not known if HTTPS gets out")
        return
    open_ports = {each.peer.port for each in tried.values() if each.peer and each.connected}
    findings = []
    for domain, each in tried.items():
        if not each.fault:
            continue
        fate = "waits, and goes by SMTP after some hours" if routed[domain] else "goes by SMTP"
        if required := domain in config.outbound.rollout.required:
            fate = "waits, and bounces in the end"
        ours = None  # the cause is taken for this host's unless another receiver shows otherwise
        if each.peer and each.peer.port not in open_ports:
            ours = f"allow outgoing connections to port {each.peer.port}"
        elif each.clocks_apart and all(other.fault for other in tried.values()):
            ours = "set this host's clock by NTP"
        theirs = "tell its postmaster" + ("" if required else "; outbound.never keeps it on SMTP")
        report = error if required or (ours and routed[domain]) else warning
        mend = f"{ours}, or else {theirs}" if ours else theirs
        findings.append(report(f"mail to {domain} {fate}: {each.fault}", mend))
    yield from condensed(findings, "'postfix-idmx status' lists the mail that waits")
    if reached := len(tried) - len(findings):
        yield ok(f"{reached} of {len(tried)} IDMX domains that had mail lately can be reached")


def reached_by_version(subject: Subject) -> dict[int, Domain]:
    """For each IP version, a domain in use whose endpoint this host reaches by it."""
    routed, pins = _in_use(subject.config)
    tried = _try_all(list(routed), pins, subject) if routed else {}
    return {
        ip_address(t.peer.address).version: d for d, t in tried.items() if t.peer and t.connected
    }


def _in_use(config: Config) -> tuple[dict[Domain, bool], dict[Domain, Advertisement]]:
    """Whether each domain is routed to IDMX now, and the pins."""
    now, rollout = time.time(), config.outbound.rollout
    routes, pins = [], []
    if connection := open_read_only(store.store_path(config), store.MIGRATIONS):
        with contextlib.closing(connection):
            routes = store.read_routes(connection, "used_at > ?", now - _LATELY)
            pins = store.read_pins(connection, now)
    routes.sort(key=lambda route: (route.valid_until < now, -route.used_at))
    routed = {route.domain: route.valid_until > now for route in routes}
    routed |= {domain: rollout.sends(domain) for domain in rollout.named if domain not in routed}
    chosen = [domain for domain in routed if not rollout.exclusion(domain)][:_MOST]
    chosen += sorted(rollout.required)
    return {d: routed[d] for d in chosen}, {pin.domain: pin.advertisement for pin in pins}


def _try_all(
    domains: list[Domain], pins: dict[Domain, Advertisement], subject: Subject
) -> dict[Domain, _Tried]:
    config, snapshot = subject.config, PostfixSnapshot(subject.postfix)
    rulings = rule_on(domains, snapshot, config.outbound.override_relayhost)
    https, required = Https(config.outbound.ca_file), config.outbound.rollout.required

    async def ask(domain: Domain) -> _Tried | None:
        lookup = await look_up(domain)
        found = lookup.advertisement
        found = found if found.endpoints else pins.get(domain, found)
        answers = await asyncio.gather(*(address_records(e.target) for e in found.endpoints))
        peers = [
            Peer(endpoint.target, endpoint.port, address)
            for endpoint, (addresses, _) in zip(found.endpoints, answers, strict=True)
            for address in addresses or endpoint.hints
        ]
        decision = decide(
            domain,
            Announcement(found, 0, lookup.absence),
            peers,
            rulings[domain],
            config,
            lambda peer: snapshot.is_own_address(peer.address),
        ).leaving_by(snapshot.egress())
        if domain in required and not decision.peers and decision.choice not in _CONFLICTS:
            unaddressed = decision.choice is Choice.IDMX
            fault = f"{decision.reason} has no address" if unaddressed else decision.reason
            return _Tried(None, False, fault)
        tried = await asyncio.gather(*(_try(https, peer) for peer in decision.peers))
        return min(tried, key=lambda each: (bool(each.fault), not each.connected), default=None)

    answers = dict(zip(domains, ask_all(ask, domains), strict=True))
    for domain in required:
        if isinstance(failure := answers[domain], DnsError):
            answers[domain] = _Tried(None, False, f"DNS gave no answer: {failure}")
    return {domain: found for domain, found in answers.items() if isinstance(found, _Tried)}


async def _try(https: Https, peer: Peer) -> _Tried:
    try:
        response = await https.request(peer, "GET", CAPABILITIES_PATH, _TIMEOUT)
    except NoResponse as failure:
        # Under a TLS policy of Postfix's, such mail goes by SMTP at once.
        return _Tried(peer, failure.untrusted and bool(peer.authorities), str(failure))
    if (offset := abs(response.clock_offset(time.time()))) > MAX_CLOCK_OFFSET:
        return _Tried(peer, True, f"its clock and ours are {offset:.0f} seconds apart", True)
    with contextlib.suppress(ValueError):
        Capabilities.parse(response.body)
        return _Tried(peer, True, None)
    return _Tried(peer, True, f"{peer} answers HTTP {response.status}, without capabilities")

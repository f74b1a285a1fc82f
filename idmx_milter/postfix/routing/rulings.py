"""Asks Postfix whether it would deliver a domain's mail straight to its MX."""

import enum
import ssl
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from idmx_milter.postfix.routing.conflicts import conflict_in, routes_do_harm, stale_copy_in
from idmx_milter.postfix.routing.domain_lists import first_hits, listed_in, with_parents
from idmx_milter.postfix.routing.sender_routes import SENDS_NO_MAIL, routes_of
from idmx_milter.postfix.routing.tls_policy import TlsDemand, demand_of
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import DOMAIN_LISTS, PostfixSnapshot
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.domain import Domain, spellings
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.authorities import Authorities
from idmx_milter.runtime.stamps import stamps_of

_ANY_SENDER = "postmaster@sender.invalid"


class Obstacle(enum.Enum):
    NONE = enum.auto()
    ROUTE = enum.auto()  # it is our own, or the operator sends it somewhere
    RELAY = enum.auto()  # it goes by a general route, as the fallback does
    TLS = enum.auto()  # it must go by authenticated TLS
    PAUSE = enum.auto()  # the operator has stopped outgoing mail
    DOUBT = enum.auto()  # the answer cannot be had
    CONFLICT = enum.auto()  # our wiring would bypass one of Postfix's settings
    STALE = enum.auto()  # as CONFLICT, but mail can fall back

    @property
    def is_unintended(self) -> bool:
        """The operator chose no other route, so mail that is committed to IDMX stays on it."""
        return self in (Obstacle.DOUBT, Obstacle.CONFLICT)


@dataclass(frozen=True)
class Ruling:
    obstacle: Obstacle = Obstacle.NONE
    reason: str = ""
    tls: TlsDemand | None = None
    authorities: Authorities | None = None  # those that `tls` trusts


def rule_on(
    domains: Sequence[Domain], snapshot: PostfixSnapshot, override_relayhost: bool
) -> dict[Domain, Ruling]:
    """Blocks. It runs one postmap for each table list, however many domains there are."""
    rulings: dict[Domain, Ruling] = {}
    try:
        for domain, ruling in _rulings(domains, snapshot, override_relayhost):
            rulings.setdefault(domain, ruling)
    except (PostfixError, OSError) as error:
        doubt = Ruling(Obstacle.DOUBT, sanitize(f"Postfix's tables cannot be read: {error}", 300))
        return {domain: rulings.get(domain, doubt) for domain in domains}
    return {domain: rulings.get(domain, Ruling()) for domain in domains}


def _rulings(
    domains: Sequence[Domain], snapshot: PostfixSnapshot, override_relayhost: bool
) -> Iterator[tuple[Domain, Ruling]]:
    """The weightiest first."""
    if routes_do_harm(snapshot) and (harm := general_ruling(snapshot, override_relayhost)):
        yield from ((domain, harm) for domain in domains)
        return
    for parameter in DOMAIN_LISTS:
        for domain in listed_in(parameter, domains, snapshot):
            yield domain, Ruling(Obstacle.ROUTE, f"it is in {parameter}, so its mail comes here")
    routed = first_hits(
        snapshot,
        snapshot.routing.items("transport_maps"),
        domains,
        lambda d: [*with_parents(d), "*"],
    )
    for domain, (key, value) in routed.items():
        if value.strip() != ":":  # transport(5): that changes nothing
            reason = sanitize(f"transport_maps has your own route for it: {key} {value}")
            yield domain, Ruling(Obstacle.ROUTE, reason)
        elif key in spellings(domain):  # Postfix looks no further, and so never asks us
            yield domain, Ruling(Obstacle.ROUTE, f"transport_maps has the entry '{key} :'")
    if general := general_ruling(snapshot, override_relayhost):
        yield from ((domain, general) for domain in domains)
        return
    routes_of([_ANY_SENDER], snapshot)  # were the tables unreadable, every sender's mail would wait
    smtp = snapshot.smtp
    policies = first_hits(snapshot, smtp.items("smtp_tls_policy_maps"), domains, with_parents)
    for domain in domains:
        # The general level is not what another kind of transport demands.
        unlisted = None if snapshot.settings.smtp_service else "none"
        if demand := demand_of(policies[domain][1] if domain in policies else unlisted, smtp):
            reason = sanitize(f"Postfix's TLS policy for it is '{demand.policy}'", 300)
            yield domain, Ruling(Obstacle.TLS, reason, demand, _authorities(demand, smtp))


def _authorities(demand: TlsDemand, smtp: Settings) -> Authorities | None:
    file, directory = smtp["smtp_tls_CAfile"], smtp["smtp_tls_CApath"]
    if not (demand.names and (file or directory)):  # no authority has a say
        return None
    stamps = stamps_of(map(Path, filter(None, (file, directory))))
    default = ssl.get_default_verify_paths().openssl_capath * smtp.enabled("tls_append_default_CA")
    return Authorities(file, ":".join(filter(None, (directory, default))), stamps)


def general_ruling(snapshot: PostfixSnapshot, override_relayhost: bool) -> Ruling | None:
    """What keeps every domain off IDMX, if anything does."""
    settings = snapshot.routing
    transport = snapshot.default_transport
    if conflict := conflict_in(snapshot):
        return Ruling(Obstacle.ROUTE if routes_do_harm(snapshot) else Obstacle.CONFLICT, conflict)
    paused = snapshot.deferred_transports
    if transport in paused and names.TRANSPORT not in paused:
        return Ruling(Obstacle.PAUSE, f"defer_transports names {transport}")
    if (service := settings.service(transport)) and service.command in SENDS_NO_MAIL:
        return Ruling(Obstacle.ROUTE, f"default_transport is {transport}, which sends no mail")
    if not override_relayhost and (relay := _general_route(snapshot)):
        return Ruling(Obstacle.RELAY, relay)
    if stale := stale_copy_in(snapshot):
        return Ruling(Obstacle.STALE, stale)
    return None


def _general_route(snapshot: PostfixSnapshot) -> str | None:
    settings = snapshot.routing
    if settings["default_transport"].partition(":")[2] or not settings.smtp_service:
        return f"default_transport is {settings['default_transport']}"
    if settings["relayhost"]:
        return "relayhost is set"
    return "Postfix's SMTP client does not ask DNS" if _ignores_dns(snapshot) else None


def _ignores_dns(snapshot: PostfixSnapshot) -> bool:
    level = snapshot.smtp["smtp_dns_support_level"]
    return level.lower() == "disabled" if level else snapshot.smtp.enabled("disable_dns_lookups")

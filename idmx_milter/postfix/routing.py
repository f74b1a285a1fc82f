"""Asks Postfix whether it would deliver a domain's mail straight to its MX."""

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from idmx_milter.postfix import names
from idmx_milter.postfix.instance import PostfixError
from idmx_milter.postfix.names import DELIVERY_STEPS, MAY_NAME_OUR_ROUTES, is_our_table
from idmx_milter.postfix.snapshot import DOMAIN_LISTS, PostfixSnapshot
from idmx_milter.postfix.syntax import is_table, split_list, with_files_read
from idmx_milter.protocol.domain import Domain, parents, spellings
from idmx_milter.protocol.text import sanitize

_UNAUTHENTICATED_TLS = ("", "none", "may", "encrypt")
_NO_DELIVERY = ("error", "discard")
_SENDER_ROUTES = ("sender_dependent_relayhost_maps", "sender_dependent_default_transport_maps")


class Obstacle(enum.Enum):
    NONE = enum.auto()
    ROUTE = enum.auto()  # it is our own, or the operator sends it somewhere
    RELAY = enum.auto()  # it goes to relayhost, as the fallback does
    TLS = enum.auto()  # it must go by authenticated TLS
    PAUSE = enum.auto()  # the operator has stopped outgoing mail
    DOUBT = enum.auto()  # the answer cannot be had


@dataclass(frozen=True)
class Ruling:
    obstacle: Obstacle = Obstacle.NONE
    reason: str = ""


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
    if conflict := _conflict(snapshot):
        yield from ((domain, Ruling(Obstacle.ROUTE, conflict)) for domain in domains)
        return
    for parameter in DOMAIN_LISTS:
        for domain in _listed_in(parameter, domains, snapshot):
            yield domain, Ruling(Obstacle.ROUTE, f"it is in {parameter}, so it is our own")
    routed = _first_hits(
        snapshot, snapshot.own_transport_maps, domains, lambda d: [*_with_parents(d), "*"]
    )
    for domain, (key, value) in routed.items():
        yield domain, Ruling(Obstacle.ROUTE, sanitize(f"transport_maps routes it: {key} {value}"))
    if general := general_ruling(snapshot, override_relayhost):
        yield from ((domain, general) for domain in domains)
        return
    policies = _first_hits(
        snapshot, snapshot.smtp.items("smtp_tls_policy_maps"), domains, _with_parents
    )
    for domain in domains:
        policy = split_list(policies[domain][1]) if domain in policies else []
        level = policy[0] if policy else _tls_level(snapshot)
        if level.lower() not in _UNAUTHENTICATED_TLS:
            yield (
                domain,
                Ruling(Obstacle.TLS, sanitize(f"Postfix demands TLS at level '{level}' for it")),
            )


def general_ruling(snapshot: PostfixSnapshot, override_relayhost: bool) -> Ruling | None:
    """What keeps every domain off IDMX, if anything does."""
    settings = snapshot.routing
    transport, _, next_hop = settings["default_transport"].partition(":")
    if conflict := _conflict(snapshot):
        return Ruling(Obstacle.ROUTE, conflict)
    paused = snapshot.deferred_transports
    if transport in paused and names.TRANSPORT not in paused:
        return Ruling(Obstacle.PAUSE, f"defer_transports names {transport}")
    if (service := settings.service(transport)) and service.command in _NO_DELIVERY:
        return Ruling(Obstacle.ROUTE, f"default_transport is {transport}, which sends no mail")
    if override_relayhost:
        return None
    mend = "; outbound.override_relayhost allows IDMX all the same"
    if next_hop or not settings.smtp_service:
        return Ruling(Obstacle.ROUTE, f"default_transport is {settings['default_transport']}{mend}")
    for parameter in _SENDER_ROUTES:
        if settings[parameter]:
            return Ruling(Obstacle.ROUTE, f"{parameter} is set{mend}")
    if settings["relayhost"]:
        return Ruling(Obstacle.RELAY, f"relayhost is set{mend}")
    if _ignores_dns(snapshot):
        return Ruling(Obstacle.ROUTE, f"Postfix's SMTP client does not ask DNS{mend}")
    return None


def _conflict(snapshot: PostfixSnapshot) -> str | None:
    """A setting under which any route of ours would change what the operator relies on."""
    settings = snapshot.routing
    if "transport_maps" in settings.items("parent_domain_matches_subdomains"):
        return "with transport_maps in parent_domain_matches_subdomains, routes catch subdomains"
    if settings["default_filter_nexthop"] and not settings["relayhost"]:
        return "default_filter_nexthop would receive the mail that falls back"
    mend = "; run 'postfix-idmx setup'"
    # In relay_domains, for one, our routes would open a relay.
    for name in sorted(snapshot.settings.parameters, key=lambda name: name not in DOMAIN_LISTS):
        if name not in MAY_NAME_OUR_ROUTES and is_our_table(settings[name]):
            return f"{name} includes our routes, by way of $transport_maps{mend}"
    if drifted := next(_not_taken_over(snapshot), None):
        return f"the IDMX services in master.cf lack the SMTP client's {drifted}{mend}"
    return None


def _not_taken_over(snapshot: PostfixSnapshot) -> Iterator[str]:
    """Overrides of the operator's SMTP client that the transport or the fallback would skip."""
    settings, smtp = snapshot.settings, snapshot.settings.smtp_service
    transport, fallback = map(settings.service, (names.TRANSPORT, names.FALLBACK_TRANSPORT))
    if not (smtp and transport and fallback):
        return
    for step in DELIVERY_STEPS:
        applied = settings.seen_by(transport).items(f"lmtp_{step}")
        if not set(snapshot.smtp.items(f"smtp_{step}")).issubset(applied):
            yield f"smtp_{step}"
    yield from sorted(smtp.options.keys() - fallback.options.keys() - {"syslog_name"})


def _ignores_dns(snapshot: PostfixSnapshot) -> bool:
    level = snapshot.smtp["smtp_dns_support_level"]
    return level.lower() == "disabled" if level else snapshot.smtp.enabled("disable_dns_lookups")


def _tls_level(snapshot: PostfixSnapshot) -> str:
    if level := snapshot.smtp["smtp_tls_security_level"]:
        return level
    return (
        "verify"
        if snapshot.smtp.enabled("smtp_enforce_tls") or snapshot.smtp["smtp_tls_per_site"]
        else ""
    )


def _listed_in(
    parameter: str, domains: Sequence[Domain], snapshot: PostfixSnapshot
) -> Iterator[Domain]:
    """Exclusions with `!` are passed over, which errs towards leaving a domain to Postfix."""
    entries = [
        e for e in with_files_read(snapshot.routing.items(parameter)) if not e.startswith("!")
    ]

    def keys(domain: Domain) -> list[str]:
        if parameter != "relay_domains":
            return spellings(domain)
        dotless = parameter in snapshot.routing.items("parent_domain_matches_subdomains")
        return [key.lstrip(".") if dotless else key for key in _with_parents(domain)]

    literal = {entry.lower() for entry in entries}
    yield from (domain for domain in domains if literal.intersection(keys(domain)))
    yield from _first_hits(snapshot, list(filter(is_table, entries)), domains, keys)


def _with_parents(domain: Domain) -> list[str]:
    written = spellings(domain)
    return written + [f".{parent}" for name in written for parent in parents(name)]


def _first_hits(
    snapshot: PostfixSnapshot,
    tables: list[str],
    domains: Iterable[Domain],
    keys: Callable[[Domain], list[str]],
) -> dict[Domain, tuple[str, str]]:
    asked = {domain: keys(domain) for domain in domains} if tables else {}
    found = snapshot.lookup(tables, (key for listed in asked.values() for key in listed))
    hits = {
        domain: [(k, found[k]) for k in listed if k in found] for domain, listed in asked.items()
    }
    return {domain: listed[0] for domain, listed in hits.items() if listed}

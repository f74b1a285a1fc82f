"""Asks Postfix whether it would deliver a domain's mail straight to its MX."""

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from idmx_milter.postfix import names
from idmx_milter.postfix.instance import PostfixError
from idmx_milter.postfix.outbound_services import DELIVERY_STEPS
from idmx_milter.postfix.syntax import is_table, split_list, with_files_read
from idmx_milter.postfix.view import DOMAIN_LISTS, View
from idmx_milter.postfix.wiring import MAY_NAME_OUR_ROUTES, is_our_table
from idmx_milter.protocol.domain import Domain, parents, spellings
from idmx_milter.protocol.text import inert

_UNAUTHENTICATED_TLS = ("", "none", "may", "encrypt")
_NO_DELIVERY = ("error", "discard")
_SENDER_ROUTES = ("sender_dependent_relayhost_maps", "sender_dependent_default_transport_maps")


class Claim(enum.Enum):
    NONE = enum.auto()
    ROUTE = enum.auto()  # it is our own, or the operator sends it somewhere
    RELAY = enum.auto()  # it goes to relayhost, as the fallback does
    TLS = enum.auto()  # it must go by authenticated TLS
    PAUSE = enum.auto()  # the operator has stopped outgoing mail
    DOUBT = enum.auto()  # the answer cannot be had


@dataclass(frozen=True)
class Ruling:
    claim: Claim = Claim.NONE
    reason: str = ""


def rule_on(
    domains: Sequence[Domain], view: View, override_relayhost: bool
) -> dict[Domain, Ruling]:
    """Blocks. It runs one postmap for each table list, however many domains there are."""
    rulings: dict[Domain, Ruling] = {}
    try:
        for domain, ruling in _rulings(domains, view, override_relayhost):
            rulings.setdefault(domain, ruling)
    except (PostfixError, OSError) as error:
        doubt = Ruling(Claim.DOUBT, inert(f"Postfix's tables cannot be read: {error}", 300))
        return {domain: rulings.get(domain, doubt) for domain in domains}
    return {domain: rulings.get(domain, Ruling()) for domain in domains}


def _rulings(
    domains: Sequence[Domain], view: View, override_relayhost: bool
) -> Iterator[tuple[Domain, Ruling]]:
    """The weightiest first."""
    if obstacle := _obstacle(view):
        yield from ((domain, Ruling(Claim.ROUTE, obstacle)) for domain in domains)
        return
    for parameter in DOMAIN_LISTS:
        for domain in _listed_in(parameter, domains, view):
            yield domain, Ruling(Claim.ROUTE, f"it is in {parameter}, so it is our own")
    routed = _first_hits(view, view.own_transport_maps, domains, lambda d: [*_with_parents(d), "*"])
    for domain, (key, value) in routed.items():
        yield domain, Ruling(Claim.ROUTE, inert(f"transport_maps routes it: {key} {value}"))
    if general := general_ruling(view, override_relayhost):
        yield from ((domain, general) for domain in domains)
        return
    policies = _first_hits(view, view.smtp.items("smtp_tls_policy_maps"), domains, _with_parents)
    for domain in domains:
        policy = split_list(policies[domain][1]) if domain in policies else []
        level = policy[0] if policy else _tls_level(view)
        if level.lower() not in _UNAUTHENTICATED_TLS:
            yield domain, Ruling(Claim.TLS, inert(f"Postfix demands TLS at level '{level}' for it"))


def general_ruling(view: View, override_relayhost: bool) -> Ruling | None:
    """What keeps every domain off IDMX, if anything does."""
    settings = view.routing
    transport, _, next_hop = settings["default_transport"].partition(":")
    if obstacle := _obstacle(view):
        return Ruling(Claim.ROUTE, obstacle)
    paused = view.deferred_transports
    if transport in paused and names.TRANSPORT not in paused:
        return Ruling(Claim.PAUSE, f"defer_transports names {transport}")
    if (service := settings.service(transport)) and service.command in _NO_DELIVERY:
        return Ruling(Claim.ROUTE, f"default_transport is {transport}, which sends no mail")
    if override_relayhost:
        return None
    mend = "; outbound.override_relayhost allows IDMX all the same"
    if next_hop or not settings.smtp_service:
        return Ruling(Claim.ROUTE, f"default_transport is {settings['default_transport']}{mend}")
    for parameter in _SENDER_ROUTES:
        if settings[parameter]:
            return Ruling(Claim.ROUTE, f"{parameter} is set{mend}")
    if settings["relayhost"]:
        return Ruling(Claim.RELAY, f"relayhost is set{mend}")
    if _ignores_dns(view):
        return Ruling(Claim.ROUTE, f"Postfix's SMTP client does not ask DNS{mend}")
    return None


def _obstacle(view: View) -> str | None:
    """A setting under which any route of ours would change what the operator relies on."""
    settings = view.routing
    if "transport_maps" in settings.items("parent_domain_matches_subdomains"):
        return "with transport_maps in parent_domain_matches_subdomains, routes catch subdomains"
    if settings["default_filter_nexthop"] and not settings["relayhost"]:
        return "default_filter_nexthop would receive the mail that falls back"
    mend = "; run 'postfix-idmx setup'"
    # In relay_domains, for one, our routes would open a relay.
    for name in sorted(view.settings.parameters, key=lambda name: name not in DOMAIN_LISTS):
        if name not in MAY_NAME_OUR_ROUTES and is_our_table(settings[name]):
            return f"{name} includes our routes, by way of $transport_maps{mend}"
    if drifted := next(_not_taken_over(view), None):
        return f"the IDMX services in master.cf lack the SMTP client's {drifted}{mend}"
    return None


def _not_taken_over(view: View) -> Iterator[str]:
    """Overrides of the operator's SMTP client that the transport or the fallback would skip."""
    settings, smtp = view.settings, view.settings.smtp_service
    transport, fallback = map(settings.service, (names.TRANSPORT, names.FALLBACK_TRANSPORT))
    if not (smtp and transport and fallback):
        return
    for step in DELIVERY_STEPS:
        applied = settings.seen_by(transport).items(f"lmtp_{step}")
        if not set(view.smtp.items(f"smtp_{step}")).issubset(applied):
            yield f"smtp_{step}"
    yield from sorted(smtp.options.keys() - fallback.options.keys() - {"syslog_name"})


def _ignores_dns(view: View) -> bool:
    level = view.smtp["smtp_dns_support_level"]
    return level.lower() == "disabled" if level else view.smtp.enabled("disable_dns_lookups")


def _tls_level(view: View) -> str:
    if level := view.smtp["smtp_tls_security_level"]:
        return level
    return (
        "verify" if view.smtp.enabled("smtp_enforce_tls") or view.smtp["smtp_tls_per_site"] else ""
    )


def _listed_in(parameter: str, domains: Sequence[Domain], view: View) -> Iterator[Domain]:
    """Exclusions with `!` are passed over, which errs towards leaving a domain to Postfix."""
    entries = [e for e in with_files_read(view.routing.items(parameter)) if not e.startswith("!")]

    def keys(domain: Domain) -> list[str]:
        if parameter != "relay_domains":
            return spellings(domain)
        dotless = parameter in view.routing.items("parent_domain_matches_subdomains")
        return [key.lstrip(".") if dotless else key for key in _with_parents(domain)]

    literal = {entry.lower() for entry in entries}
    yield from (domain for domain in domains if literal.intersection(keys(domain)))
    yield from _first_hits(view, list(filter(is_table, entries)), domains, keys)


def _with_parents(domain: Domain) -> list[str]:
    written = spellings(domain)
    return written + [f".{parent}" for name in written for parent in parents(name)]


def _first_hits(
    view: View, tables: list[str], domains: Iterable[Domain], keys: Callable[[Domain], list[str]]
) -> dict[Domain, tuple[str, str]]:
    asked = {domain: keys(domain) for domain in domains} if tables else {}
    found = view.lookup(tables, (key for listed in asked.values() for key in listed))
    hits = {
        domain: [(k, found[k]) for k in listed if k in found] for domain, listed in asked.items()
    }
    return {domain: listed[0] for domain, listed in hits.items() if listed}

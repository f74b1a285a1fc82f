"""Settings under which any route of ours would change what the operator relies on."""

import functools
from collections.abc import Iterator

from idmx_milter.postfix.routing.sender_routes import (
    SENDER_TABLES,
    fallback_filter,
    has_sender_tables,
    lacking_in_clone,
    needing_clones,
    route_without_tables,
)
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.names import DELIVERY_STEPS, is_our_table
from idmx_milter.postfix.settings.snapshot import DOMAIN_LISTS, PostfixSnapshot
from idmx_milter.postfix.settings.values import Settings

REQUIRE_TLS_FIELD = "Require-TLS-ESMTP"
_RUN_SETUP = "; run 'postfix-idmx setup'"
_RESOLVER_TABLES = (*DOMAIN_LISTS, *SENDER_TABLES, "relocated_maps")
_SERVICES = (
    names.TRANSPORT,
    names.FALLBACK_SMTPD,
    names.FALLBACK_CLEANUP,
    names.FALLBACK_TRANSPORT,
)


@functools.lru_cache(1)
def conflict_in(postfix: PostfixSnapshot) -> str | None:
    """Blocks."""
    return next(_conflicts(postfix), None)


@functools.lru_cache(1)
def stale_copy_in(postfix: PostfixSnapshot) -> str | None:
    """Why new mail must not take IDMX, although mail can still fall back."""
    name = next(_not_taken_over(postfix), None)
    return name and f"the IDMX services in master.cf lack the SMTP client's {name}{_RUN_SETUP}"


def _not_taken_over(postfix: PostfixSnapshot) -> Iterator[str]:
    """Overrides of the operator's SMTP clients that the transport or the fallback would skip."""
    settings, smtp = postfix.settings, postfix.settings.smtp_service
    if not (transport := settings.service(names.TRANSPORT)):
        return
    for step in DELIVERY_STEPS if smtp else ():
        applied = settings.seen_by(transport).items(f"lmtp_{step}")
        if not set(postfix.smtp.items(f"smtp_{step}")).issubset(applied):
            yield f"smtp_{step}"
    if postfix.is_paced_more(postfix.default_transport, than=names.TRANSPORT):
        yield "rate delay"
    for original in filter(None, (*needing_clones(settings), smtp)):
        yield from lacking_in_clone(original, postfix)


def routes_do_harm(postfix: PostfixSnapshot) -> bool:
    """Whether the conflict is in a route's mere presence, so that none may linger."""
    return any(_harms(postfix))


def fallback_asks_us(postfix: PostfixSnapshot) -> bool:
    smtpd = postfix.settings.seen_by(postfix.settings.service(names.FALLBACK_SMTPD))
    return f"unix:{names.FALLBACK_POLICY_SOCKET}" in smtpd.items("smtpd_data_restrictions")


def lacking_services(settings: Settings) -> list[str]:
    """Those without which routed mail, or mail that falls back, would stay in the queue."""
    return [name for name in _SERVICES if settings.service(name) is None]


def _harms(postfix: PostfixSnapshot) -> Iterator[str]:
    settings = postfix.queue_routing
    for name in lacking_services(settings) if postfix.has_our_routes else ():
        yield f"master.cf lacks the service {name}{_RUN_SETUP}"
    if "transport_maps" in settings.items("parent_domain_matches_subdomains"):
        yield (
            "parent_domain_matches_subdomains names transport_maps, so a domain's IDMX route"
            " would also take its subdomains' mail"
        )
    # In relay_domains, for one, our routes would change the transport of subdomains.
    for name in _RESOLVER_TABLES:
        if is_our_table(settings[name]):
            yield f"{name} includes our routes, by way of $transport_maps{_RUN_SETUP}"
    for_probes = next(filter(is_our_table, settings.items("address_verify_transport_maps")), None)
    if for_probes and names.NO_CHANGE not in for_probes:
        yield f"address probes would take our routes{_RUN_SETUP}"


def _conflicts(postfix: PostfixSnapshot) -> Iterator[str]:
    yield from _harms(postfix)
    settings = postfix.routing
    by_sender = has_sender_tables(settings)
    if settings["default_filter_nexthop"] and not settings["relayhost"]:
        yield "default_filter_nexthop is set, so mail that falls back would go there, not to the MX"
    if by_sender and postfix.smtp["smtp_generic_maps"]:
        yield "smtp_generic_maps would hide the sender from the sender-dependent tables"
    if _logs_in_by_sender(postfix.smtp) and postfix.smtp["smtp_generic_maps"]:
        yield "smtp_generic_maps would hide the sender from smtp_sender_dependent_authentication"
    own_route = by_sender or fallback_filter(route_without_tables(postfix), postfix)
    if own_route and not fallback_asks_us(postfix):
        yield f"{names.FALLBACK_SMTPD} cannot take the route that Postfix would choose{_RUN_SETUP}"
    yield from _hiding_requiretls(postfix)


def _logs_in_by_sender(smtp: Settings) -> bool:
    return all(map(smtp.enabled, ("smtp_sasl_auth_enable", "smtp_sender_dependent_authentication")))


def _hiding_requiretls(postfix: PostfixSnapshot) -> Iterator[str]:
    """Over LMTP without TLS, only that header field tells us of the demand (Postfix 3.11)."""
    settings = postfix.settings
    if not settings.enabled("requiretls_enable"):
        return
    cleanups = (settings.seen_by(s) for s in settings.services if s.command == "cleanup")
    if not all(cleanup.enabled("requiretls_esmtp_header") for cleanup in cleanups):
        yield "with requiretls_esmtp_header = no, a sender's REQUIRETLS would be lost"
    checks = settings.seen_by(settings.service(names.TRANSPORT)).items("lmtp_header_checks")
    for action in postfix.lookup(checks, [f"{REQUIRE_TLS_FIELD}: yes"]).values():
        if action.upper().startswith(("IGNORE", "STRIP", "REPLACE")):
            yield f"smtp_header_checks remove {REQUIRE_TLS_FIELD}, so REQUIRETLS would be lost"

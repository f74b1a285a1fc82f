"""The transport and next hop that Postfix would choose for a sender's mail to other domains."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from idmx_milter.postfix.routing.address_tables import find_addresses
from idmx_milter.postfix.routing.tls_policy import demand_of
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import Settings

# Each table, and the parameter that holds its key for the null sender.
SENDER_TABLES = {
    "sender_dependent_default_transport_maps": "empty_address_default_transport_maps_lookup_key",
    "sender_dependent_relayhost_maps": "empty_address_relayhost_maps_lookup_key",
}
SENDS_NO_MAIL = ("error", "discard")


@dataclass(frozen=True, slots=True)
class SmtpRoute:
    transport: str
    next_hop: str  # empty for the recipient's MX

    def __str__(self) -> str:
        return f"{self.transport}:{self.next_hop}"


def has_sender_tables(settings: Settings) -> bool:
    return any(settings[parameter] for parameter in SENDER_TABLES)


def route_without_tables(postfix: PostfixSnapshot) -> SmtpRoute:
    return _route(postfix.routing, None, None)


def routes_of(senders: Sequence[str], postfix: PostfixSnapshot) -> dict[str, SmtpRoute]:
    """The null sender is the empty string. Blocks."""
    transports, relays = (_find(table, senders, postfix) for table in SENDER_TABLES)
    return {s: _route(postfix.routing, transports.get(s), relays.get(s)) for s in senders}


def keeps_off_idmx(route: SmtpRoute, postfix: PostfixSnapshot, override: bool) -> bool:
    """Whether a sender's route is one that IDMX must not stand in for."""
    usual = route_without_tables(postfix)
    if route.transport == usual.transport:
        return not override and route.next_hop != usual.next_hop
    service = postfix.settings.service(route.transport)
    if not (override and service) or service.command in SENDS_NO_MAIL:
        return True
    own = postfix.settings.seen_by(service)
    paused = route.transport in postfix.deferred_transports
    if paused or postfix.is_paced_more(route.transport, than=usual.transport):
        return True
    compared = ["smtp_tls_policy_maps"]
    if demand_of(None, own) or own["smtp_tls_policy_maps"]:
        compared += ["smtp_tls_CAfile", "smtp_tls_CApath"]
    return service.command == "smtp" and (
        demand_of(None, own) not in (None, demand_of(None, postfix.smtp))
        or any(own[name] != postfix.smtp[name] for name in compared)
    )


def fallback_filter(route: SmtpRoute, postfix: PostfixSnapshot) -> str | None:
    """The content filter that takes `route`; None if it is the one that idmx-fallback has."""
    settings = postfix.settings
    service = settings.service(route.transport)
    if not (service and (service == settings.smtp_service or applied_already(service, settings))):
        return str(route)
    if any(lacking_in_clone(service, postfix)):  # a second rewrite is better than a lost option
        return str(route)
    clone = _clone_name(service, settings)
    # A pause counts for more than a second rewrite. Mail that has passed a pause of our own
    # transport was flushed by the operator, and is meant to leave.
    paused = postfix.deferred_transports
    if route.transport in paused and clone not in paused and names.TRANSPORT not in paused:
        return str(route)
    if clone == names.FALLBACK_TRANSPORT and route.next_hop == settings["relayhost"]:
        return None
    return f"{clone}:{route.next_hop}"


def lacking_in_clone(original: Service, postfix: PostfixSnapshot) -> Iterator[str]:
    """What has been added to an SMTP client since it was copied for mail that falls back."""
    settings = postfix.settings
    if (clone := settings.service(name := _clone_name(original, settings))) is None:
        yield f"clone {name}"
        return
    made_already = settings.seen_by(settings.service(names.TRANSPORT))
    for option, value in original.options.items():
        if (rewrite := option.removeprefix("smtp_")) in names.DELIVERY_REWRITES:
            if original == settings.smtp_service and made_already[f"lmtp_{rewrite}"] != value:
                yield option
        elif option != "syslog_name" and clone.options.get(option) != value:
            yield option


def _clone_name(original: Service, settings: Settings) -> str:
    usual = original == settings.smtp_service
    return names.FALLBACK_TRANSPORT if usual else names.clone_of(original.name)


def applied_already(service: Service, settings: Settings) -> list[str]:
    """The rewrites of an SMTP client that our transport has made, so that it needs a clone."""
    own, usual = settings.seen_by(service), settings.seen_by(settings.smtp_service)
    parameters = (f"smtp_{name}" for name in names.DELIVERY_REWRITES)
    same = [name for name in parameters if own[name] and own[name] == usual[name]]
    return same if service.command == "smtp" else []


def needing_clones(settings: Settings) -> list[Service]:
    """A table in SQL cannot be listed, so any SMTP client may be a sender's."""
    if not settings["sender_dependent_default_transport_maps"]:
        return []
    return [
        service
        for service in settings.services
        if applied_already(service, settings)
        and service != settings.smtp_service
        and not names.is_our_service(service)
    ]


def _route(settings: Settings, transport: str | None, relay: str | None) -> SmtpRoute:
    """As trivial-rewrite(8) combines them. A table's answer may be DUNNO."""
    transport, relay = (None if (a or "").upper() == "DUNNO" else a for a in (transport, relay))
    name, _, next_hop = (transport or settings["default_transport"]).partition(":")
    return SmtpRoute(name, next_hop or relay or settings["relayhost"])


def _find(parameter: str, senders: Sequence[str], postfix: PostfixSnapshot) -> dict[str, str]:
    null = postfix.routing[SENDER_TABLES[parameter]]
    found = find_addresses(postfix.routing.items(parameter), [s or null for s in senders], postfix)
    return {sender: found[sender or null] for sender in senders if (sender or null) in found}

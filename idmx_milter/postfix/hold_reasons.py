"""What Postfix might still do to a message after our milter has seen it.

Each finding is a reason for the milter to hold the message and leave it to the transport.
"""

import re
from collections.abc import Iterator, Sequence

from idmx_milter.postfix import names
from idmx_milter.postfix.milter_powers import hidden_power
from idmx_milter.postfix.names import DELIVERY_STEPS, is_our_milter
from idmx_milter.postfix.settings import RESTRICTION_LISTS, Settings, port_of
from idmx_milter.postfix.snapshot import PostfixSnapshot
from idmx_milter.postfix.syntax import Service, is_table
from idmx_milter.protocol.domain import is_within
from idmx_milter.protocol.mailbox import Mailbox

_SMTPD_FEATURES = (
    "content_filter",
    "smtpd_proxy_filter",
    "smtpd_milter_maps",
    "smtpd_authorized_xforward_hosts",  # the real client is hidden from milters
)
_CLEANUP_FEATURES = (
    "header_checks",
    "mime_header_checks",
    "nested_header_checks",
    "body_checks",
    "milter_header_checks",
)
_SMTPD_SWITCHES = (
    "soft_bounce",
    "smtpd_hide_client_session",  # our Received field would name the client
)
# With these, a service may report a port that is not its own.
_PROXIES = ("smtpd_upstream_proxy_protocol", "smtpd_authorized_xclient_hosts")
_PERMITS_TRUSTED = {"permit_mynetworks", "permit_sasl_authenticated"}


def submission_services(settings: Settings, port: int | None = None) -> list[Service]:
    """The smtpd services that call our milter; with `port`, those that may be listening there."""
    ours = [
        service
        for service in settings.services
        if service.command == "smtpd"
        and not service.name.startswith(names.INBOUND_SMTPD)
        and any(map(is_our_milter, settings.seen_by(service).items("smtpd_milters")))
    ]
    listening = [s for s in settings.services if port is not None and port_of(s) == port]
    # Behind postscreen a service has no port of its own.
    if not listening or any(service not in ours for service in listening):
        return ours
    return [s for s in ours if s in listening or any(settings.seen_by(s)[p] for p in _PROXIES)]


def reasons_for(snapshot: PostfixSnapshot, service: Service) -> Iterator[str]:
    """For any message from a trusted client of `service`. Blocks."""
    settings = snapshot.settings
    smtpd, cleanup = settings.seen_by(service), _cleanup_of(settings, service)
    yield from (f"{name} is set" for name in _SMTPD_FEATURES if smtpd[name])
    yield from (f"{name} is set" for name in _CLEANUP_FEATURES if cleanup[name])
    transport = settings.seen_by(settings.service(names.TRANSPORT))
    yield from (f"smtp_{name} is set" for name in DELIVERY_STEPS if transport[f"lmtp_{name}"])
    if snapshot.deferred_transports:
        yield "defer_transports is set"
    if re.search("[(),]", smtpd["mail_name"]):  # the transport could not recognise the message
        yield "mail_name has a comma or a parenthesis"
    yield from (f"{name} is set" for name in _SMTPD_SWITCHES if smtpd.enabled(name))
    yield from _access_checks(smtpd, same_networks=smtpd["mynetworks"] == settings["mynetworks"])
    *earlier, last = smtpd.items("smtpd_milters")
    if not is_our_milter(last):
        yield f"the milter {last} comes after ours"
    elif earlier and re.search("quarantine", f"{smtpd['milter_default_action']} {earlier}", re.I):
        yield "an earlier milter's default action is quarantine"
    else:
        yield from filter(None, (hidden_power(m, settings.queue_directory) for m in earlier))


def _access_checks(smtpd: Settings, same_networks: bool) -> Iterator[str]:
    """Access maps and policy services can answer HOLD, REDIRECT, FILTER, BCC or PREPEND."""
    classes = smtpd.items("smtpd_restriction_classes")
    for parameter in RESTRICTION_LISTS:
        passed: set[str] = set()
        for word in smtpd.items(parameter):
            final = word in ("permit", "reject") and "warn_if_reject" not in passed
            if final or (same_networks and passed >= _PERMITS_TRUSTED):
                break  # no trusted client gets further
            if word.lower().startswith("check_") or is_table(word) or word in classes:
                yield f"{parameter} has {word}"
                break
            passed.add(word)


def rewritten_addresses(
    snapshot: PostfixSnapshot,
    service: Service,
    sender: Mailbox | None,
    recipients: Sequence[Mailbox],
) -> set[Mailbox]:
    """The recipients that a table might redirect; all, if it might change the sender. Blocks."""
    cleanup = _cleanup_of(snapshot.settings, service)
    sender_tables, recipient_tables = _address_tables(snapshot, service)
    # A pattern table can rewrite the null sender too.
    if (
        _matching(snapshot, cleanup, sender_tables, [sender], local=True)
        if sender
        else sender_tables
    ):
        return set(recipients)
    return _matching(snapshot, cleanup, recipient_tables, recipients, local=False)


def may_rewrite(snapshot: PostfixSnapshot, service: Service) -> bool:
    masquerades = _cleanup_of(snapshot.settings, service)["masquerade_domains"]
    return bool(masquerades) or any(_address_tables(snapshot, service))


def _address_tables(snapshot: PostfixSnapshot, service: Service) -> tuple[list[str], list[str]]:
    """The tables that apply to the sender, and those that apply to a recipient."""
    cleanup = _cleanup_of(snapshot.settings, service)
    both = cleanup.items("canonical_maps")
    recipient = cleanup.items("recipient_canonical_maps") + cleanup.items("virtual_alias_maps")
    # smtpd caches the transport of an address, so what it tells us may predate an entry.
    recipient += snapshot.own_transport_maps + snapshot.routing.items("relocated_maps")
    return both + cleanup.items("sender_canonical_maps"), both + recipient


def _matching(
    snapshot: PostfixSnapshot,
    cleanup: Settings,
    tables: list[str],
    mailboxes: Sequence[Mailbox],
    local: bool,
) -> set[Mailbox]:
    keys = {mailbox: _lookup_keys(mailbox, cleanup, local) for mailbox in mailboxes}
    found = snapshot.lookup(tables, (key for listed in keys.values() for key in listed))
    masks = [name.lower() for name in cleanup.items("masquerade_domains")]
    return {
        mailbox
        for mailbox, listed in keys.items()
        if found.keys() & listed
        or any(is_within(mailbox.domain, mask) and mailbox.domain != mask for mask in masks)
    }


def _lookup_keys(mailbox: Mailbox, cleanup: Settings, local: bool) -> list[str]:
    """As virtual(5) and canonical(5) search: with and without extension, then the domain."""
    cuts = (mailbox.local.partition(delimiter)[0] for delimiter in cleanup["recipient_delimiter"])
    users = [mailbox.local, *filter(None, cuts)]
    keys = [mailbox.written, *(f"{user}@{mailbox.domain}" for user in users), f"@{mailbox.domain}"]
    return keys + users if local or mailbox.domain == cleanup.origin.lower() else keys


def _cleanup_of(settings: Settings, service: Service) -> Settings:
    return settings.seen_by(settings.service(settings.seen_by(service)["cleanup_service_name"]))

"""What Postfix might still do to a message after our milter has seen it.

Each is a reason for the milter to leave the message to the queue, and so to the transport.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from idmx_milter.postfix.border.rule import is_return_port
from idmx_milter.postfix.direct import restrictions
from idmx_milter.postfix.direct.header_checks import (
    LOGGING,
    SEEN,
    checks_of,
    cleanup_of,
    other_actions,
)
from idmx_milter.postfix.direct.milter_powers import hidden_power
from idmx_milter.postfix.direct.vouching import address_of, plain_name
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.names import is_our_milter
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import Settings, port_of

_SMTPD_FEATURES = (
    "content_filter",
    "smtpd_proxy_filter",
    "smtpd_milter_maps",
    "smtpd_authorized_xforward_hosts",  # the transport would not be told the queue ID
)
_CHECKS = ("header_checks", "mime_header_checks", "nested_header_checks", "body_checks")
# With these, a service may report a port that is not its own.
_PROXIES = ("smtpd_upstream_proxy_protocol", "smtpd_authorized_xclient_hosts")


@dataclass(frozen=True)
class HoldReason:
    text: str
    suspect: str = ""  # the milter, table or policy service, if the operator may vouch for it


def submission_services(settings: Settings, port: int | None = None) -> list[Service]:
    """The smtpd services that call our milter; with `port`, those that may be listening there."""
    ours = [
        service
        for service in settings.services
        if service.command == "smtpd"
        and not service.name.startswith(names.INBOUND_SMTPD)
        and calls_our_milter(settings.seen_by(service))
    ]
    listening = [s for s in settings.services if port is not None and port_of(s) == port]
    # Behind postscreen a service has no port of its own.
    if not listening or any(service not in ours for service in listening):
        return ours
    return [s for s in ours if s in listening or any(settings.seen_by(s)[p] for p in _PROXIES)]


def calls_our_milter(smtpd: Settings) -> bool:
    overrides = map(str.lower, smtpd.items("receive_override_options"))
    return "no_milters" not in overrides and any(map(is_our_milter, smtpd.items("smtpd_milters")))


def tables_of(settings: Settings, service: Service) -> list[str]:
    """The tables and policy services whose results `reasons_for` may have to know."""
    cleanup, transport = cleanup_of(settings, service), _transport(settings)
    return [
        *(table for name in (*_CHECKS, "milter_header_checks") for table in cleanup.items(name)),
        *(table for name in _CHECKS for table in transport.items(f"lmtp_{name}")),
        *restrictions.all_checks(settings.seen_by(service)),
    ]


def reasons_for(
    snapshot: PostfixSnapshot, service: Service, vouched: Collection[str]
) -> Iterator[HoldReason]:
    """For any message from a trusted client of `service`. Blocks."""
    settings = snapshot.settings

    def is_vouched(suspect: str) -> bool:
        return plain_name(suspect, settings) in vouched

    yield from map(HoldReason, _settings(snapshot, service))
    yield from (r for r in _tables(snapshot, service) if not is_vouched(r.suspect))
    for milter in settings.seen_by(service).items("smtpd_milters")[:-1]:
        asked = not (is_our_milter(milter) or is_vouched(milter))
        if asked and (power := hidden_power(address_of(milter), settings.queue_directory)):
            yield HoldReason(power, address_of(milter))


def _settings(snapshot: PostfixSnapshot, service: Service) -> Iterator[str]:
    """The reasons that no operator can vouch away."""
    settings = snapshot.settings
    smtpd, transport = settings.seen_by(service), _transport(settings)
    yield from (f"{name} is set" for name in _SMTPD_FEATURES if smtpd[name])
    # No author waits there, and the filter's few processes would.
    if is_return_port(service, settings) and _has_content_filter(settings):
        yield "a content filter hands mail back on this port"
    # What these do, even a refusal, Postfix does after the last milter.
    late = {f"smtp_{name}": transport.items(f"lmtp_{name}") for name in _CHECKS}
    late["milter_header_checks"] = cleanup_of(settings, service).items("milter_header_checks")
    for name, tables in late.items():
        if any(other_actions(table, LOGGING, snapshot) != [] for table in tables):
            yield f"{name} is set"
    steps = (name for name in names.DELIVERY_STEPS if name not in _CHECKS)
    yield from (f"smtp_{name} is set" for name in steps if transport[f"lmtp_{name}"])
    if snapshot.deferred_transports:
        yield "defer_transports is set"
    if re.search("[(),]", smtpd["mail_name"]):  # the transport could not recognise the message
        yield "mail_name has a comma or a parenthesis"
    if smtpd.enabled("soft_bounce"):
        yield "soft_bounce is set"
    *earlier, last = smtpd.items("smtpd_milters")
    if not is_our_milter(last):
        yield f"the milter {last} comes after ours"
    elif earlier and re.search("quarantine", f"{smtpd['milter_default_action']} {earlier}", re.I):
        yield "an earlier milter's default action is quarantine"


def _tables(snapshot: PostfixSnapshot, service: Service) -> Iterator[HoldReason]:
    """Those that may answer HOLD, REDIRECT, FILTER or BCC."""
    settings = snapshot.settings
    for name in _CHECKS:
        for table in checks_of(settings, service, name):
            if (actions := other_actions(table, SEEN, snapshot)) is None:
                yield HoldReason(f"{name} has {table}, whose answers cannot be listed", table)
            elif actions:
                yield HoldReason(f"{name} has {table}, which can answer {actions[0]}", table)
    # The lack of the border's mark shows a client to be trusted, but not behind a filter.
    trusted = not is_return_port(service, settings)
    smtpd = settings.seen_by(service)
    for name, check in restrictions.unseen_checks(smtpd, snapshot.postfix, trusted):
        yield HoldReason(f"{name} asks {check}, which may hold or redirect mail", check)


def _has_content_filter(settings: Settings) -> bool:
    theirs = (s for s in settings.services if s.command in ("smtpd", "pickup"))
    return any(
        settings.seen_by(s)["content_filter"] for s in theirs if s.name != names.FALLBACK_SMTPD
    )


def _transport(settings: Settings) -> Settings:
    return settings.seen_by(settings.service(names.TRANSPORT))

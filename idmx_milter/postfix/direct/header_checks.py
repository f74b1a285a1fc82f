"""What the operator's checks may do to Postfix's Received field, which no milter sees."""

import enum
import functools
import re
from collections.abc import Iterable

from idmx_milter.postfix.direct.table_results import action_of, results_of, rules_of
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.syntax import Service, without_proxy
from idmx_milter.postfix.settings.values import Settings

LOGGING = frozenset(["DUNNO", "OK", "INFO", "WARN"])
# After these a milter gets no message, or gets it with their work done. See header_checks(5).
SEEN = LOGGING | {"PASS", "REJECT", "DISCARD", "PREPEND", "IGNORE", "STRIP", "REPLACE"}
_REMOVING = frozenset(["IGNORE", "STRIP"])
_LEAVING = (SEEN | {"HOLD", "REDIRECT", "FILTER", "BCC"}) - _REMOVING - {"REPLACE"}
# The letters that a pattern demands at the start of a field.
_FIELD_NAME = re.compile(r"/\^(?:\\s\*)?([A-Za-z][\w:-]*)(?![?*{])")


class Disclosure(enum.IntEnum):
    """What a Received field may tell. Each includes those before it."""

    NOTHING = enum.auto()  # there is no such field
    QUEUE_ID = enum.auto()
    HOST = enum.auto()
    PROTOCOL = enum.auto()
    CLIENT = enum.auto()


@functools.lru_cache(1)
def keeps_received(postfix: PostfixSnapshot) -> bool:
    """Whether Postfix's own Received field is sure to reach the transport."""
    settings = postfix.settings
    cleanups = (settings.seen_by(s) for s in settings.services if s.command == "cleanup")
    transport = settings.seen_by(settings.service(names.TRANSPORT))
    tables = {table for cleanup in cleanups for table in cleanup.items("header_checks")}
    return all(map(spares_received, {*tables, *transport.items("lmtp_header_checks")}))


def spares_received(table: str) -> bool:
    """Whether each rule that can remove a field is plainly about a field of another name."""
    rules = rules_of(table)
    return rules is not None and all(
        action_of(result) in _LEAVING or _is_about_another_field(pattern)
        for pattern, result in rules
    )


def _is_about_another_field(pattern: str) -> bool:
    start = _FIELD_NAME.match(pattern)
    if not start or "|" in pattern:
        return False
    name = start[1].lower()
    return not ("received:".startswith(name) or name.startswith("received:"))


def cleanup_of(settings: Settings, service: Service) -> Settings:
    return settings.seen_by(settings.service(settings.seen_by(service)["cleanup_service_name"]))


def checks_of(settings: Settings, service: Service, parameter: str) -> list[str]:
    """The tables that cleanup(8) applies to mail from `service`."""
    overrides = map(str.lower, settings.seen_by(service).items("receive_override_options"))
    skipped = "no_header_body_checks" in overrides
    return [] if skipped else cleanup_of(settings, service).items(parameter)


def other_actions(table: str, allowed: Iterable[str], postfix: PostfixSnapshot) -> list[str] | None:
    """Those that the table can give beside `allowed`; None if they cannot be known. Blocks."""
    if (results := results_of(table, postfix.postfix)) is None:
        return None
    actions = sorted(set(map(action_of, results)).difference(allowed))
    return actions if all(map(str.isalpha, actions)) else None


@functools.lru_cache(64)
def disclosure(postfix: PostfixSnapshot, service: Service, logged_in: bool) -> Disclosure:
    """No more than Postfix's field would tell after the checks. Blocks.

    A rule may hide only some clients, so ours names none where any rule changes fields.
    For the rest, Postfix is asked about a typical field.
    """
    smtpd = postfix.settings.seen_by(service)
    hidden = smtpd.enabled("smtpd_hide_client_session")
    tables = checks_of(postfix.settings, service, "header_checks")
    if all(other_actions(table, _LEAVING, postfix) == [] for table in tables):
        return Disclosure.HOST if hidden else Disclosure.CLIENT
    field = _typical_field(smtpd, logged_in, hidden)
    answer = postfix.postfix.run(
        "postmap",
        *("-q", field, *map(without_proxy, tables)),
        quiet_statuses=(0, 1),
        timeout=10,
        cwd=postfix.settings.queue_directory,
    ).strip()
    if (action := action_of(answer)) == "REPLACE":
        field = answer[len(action) :].strip()
    if action in _REMOVING or not field.lower().startswith("received:"):
        return Disclosure.NOTHING
    if smtpd["myhostname"] not in field:
        return Disclosure.QUEUE_ID
    return Disclosure.PROTOCOL if " with ESMTP" in field else Disclosure.HOST


def _typical_field(smtpd: Settings, logged_in: bool, hidden: bool) -> str:
    """As smtpd(8) writes it."""
    by = f"by {smtpd['myhostname']} ({smtpd['mail_name']})"
    end = "id 0123456789\n\tfor <user@example.net>; Thu,  1 Jan 2026 00:00:00 +0000 (UTC)"
    if hidden:
        return f"Received: {by} {end}"
    lines = ["Received: from client.invalid (unknown [192.0.2.1])"]
    if logged_in and smtpd.enabled("smtpd_tls_received_header"):
        lines.append("(using TLSv1.3 with cipher TLS_AES_256_GCM_SHA384 (256/256 bits))")
    if logged_in and smtpd.enabled("smtpd_sasl_authenticated_header"):
        lines.append("(Authenticated sender: user@example.org)")
    return "\n\t".join([*lines, f"{by} with ESMTP{'SA' if logged_in else ''} {end}"])

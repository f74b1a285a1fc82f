"""The rule by which Postfix marks a stranger's mail, and where it must stand. No I/O.

It stands in smtpd_data_restrictions and nowhere else: Postfix skips every earlier list for
`RCPT TO:<postmaster>`, and cannot add a header field in a later one.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import dropwhile

from idmx_milter.config.model import Network
from idmx_milter.postfix.border.marks import TABLE
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.syntax import Service, referenced_name, split_list
from idmx_milter.postfix.settings.values import Settings

LIST = "smtpd_data_restrictions"
RULE = "idmx_border"  # our parameter in main.cf
TRUSTED = ("permit_mynetworks", "permit_sasl_authenticated")

_TAKES_ARGUMENT = ("reject_rbl", "reject_rhsbl", "sleep")
_NEVER_PERMITS = ("reject", "defer", "warn_if_reject", "sleep")
_LOOPBACK = ("127.", "[127.", "[::1]:", "localhost:")
_FILTERS = ("content_filter", "smtpd_proxy_filter")
_PROXIES = ("smtpd_upstream_proxy_protocol", "smtpd_authorized_xclient_hosts")


def rule_text(strangers: Collection[Network]) -> str:
    """`strangers` are marked although they are in mynetworks."""
    permits = list(TRUSTED)
    if strangers:
        rows = [f"{{{network} DUNNO}}" for network in strangers]
        rows += [f"{{{everyone} permit_mynetworks}}" for everyone in ("0.0.0.0/0", "::/0")]
        permits = ["permit_sasl_authenticated", f"check_client_access cidr:{{{', '.join(rows)}}}"]
    return ", ".join([*permits, f"check_sender_access {TABLE}"])


@dataclass(frozen=True)
class Walk:
    """How far every stranger gets in a restriction list."""

    end: int  # the first item that might let one pass, or the length of the list
    refused: bool  # none gets past it
    permitted: frozenset[str]  # those of TRUSTED that come before `end`


def walk(
    items: Sequence[str], settings: Settings, strangers: Collection[Network] = (), depth: int = 0
) -> Walk:
    classes = settings.items("smtpd_restriction_classes")
    permitted: set[str] = set()
    previous = ""
    for index, item in enumerate(items):
        word, warned = item.lower(), previous == "warn_if_reject"
        here = Walk(index - warned, False, frozenset(permitted))
        if previous.startswith(_TAKES_ARGUMENT):
            word = ""
        elif word == "permit_mynetworks" and strangers:
            return here
        elif word in TRUSTED:
            permitted.add(word)
        elif word in ("reject", "defer") and not warned:
            return Walk(index, True, here.permitted)
        elif name := (item if item in classes else referenced_name(item)):
            named = settings.items(name)
            inner = walk(named, settings, strangers, depth + 1) if depth < 10 else None
            if inner and inner.refused and not warned:
                return Walk(index, True, here.permitted)
            if not inner or inner.end < len(named):
                return here
            permitted |= inner.permitted
        elif not word.startswith(_NEVER_PERMITS):
            return here
        previous = word
    return Walk(len(items), False, frozenset(permitted))


def obstacle(smtpd: Settings, strangers: Collection[Network]) -> str | None:
    """What a stranger meets before the rule: empty for the end of the list, None for nothing."""
    items = smtpd.items(LIST)
    reach = walk(items, smtpd, strangers)
    checks = list(dropwhile(TRUSTED.__contains__, split_list(rule_text(strangers))))
    rest = items[reach.end :]
    if reach.refused or _words(" ".join(rest[: len(checks)])) == _words(" ".join(checks)):
        return None
    return next((item for item in rest if item != "warn_if_reject"), "")


def is_rule(text: str, strangers: Collection[Network]) -> bool:
    return _words(text) == _words(rule_text(strangers))


def _words(text: str) -> list[str]:
    return text.replace(",", " ").replace("{", " { ").replace("}", " } ").split()


def entrances(settings: Settings) -> list[Service]:
    """The smtpd services by which a stranger's mail may come in."""
    return [
        service
        for service in settings.services
        if service.command == "smtpd"
        and service.name != names.FALLBACK_SMTPD
        and not is_return_port(service, settings)
    ]


def is_return_port(service: Service, settings: Settings) -> bool:
    """Whether it takes mail back from a filter on this host, and so after the border."""
    seen = settings.seen_by(service)
    return (
        service.name.startswith(_LOOPBACK)
        and not any(seen[name] for name in (*_FILTERS, *_PROXIES))
        and bool(filters(settings))
    )


def filters(settings: Settings) -> list[str]:
    theirs = (s for s in settings.services if s.name != names.FALLBACK_SMTPD)
    views = [settings.seen_by(s) for s in theirs if s.command in ("smtpd", "pickup")]
    return [seen[name] for seen in views for name in _FILTERS if seen[name]]

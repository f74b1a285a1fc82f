"""The rule by which Postfix marks a stranger's mail that has a sender of ours. No I/O.

It stands in smtpd_data_restrictions and nowhere else: Postfix skips every earlier list for
`RCPT TO:<postmaster>`, and cannot add a header field in a later one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.syntax import Service, referenced_name, split_list, table_type
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.domain import Domain, spellings

MARK_NAME = "X-IDMX-Outside"
MARK = f"{MARK_NAME}: yes"
LIST = "smtpd_data_restrictions"

# Our parameters in main.cf. The rule names the other three.
RULE = "idmx_border"
DOMAINS = "idmx_domains"  # tables; the first is inline
REWRITES = "idmx_rewrites"  # canonical and generic tables, asked for the whole address
PARTIAL_REWRITES = "idmx_partial_rewrites"  # those also asked for `@domain` and `user`

TRUSTED = ("permit_mynetworks", "permit_sasl_authenticated")
REWRITING_PARAMETERS = ("canonical_maps", "sender_canonical_maps", "smtp_generic_maps")
SERVER_TYPES = ("tcp", "socketmap")
PATTERN_TYPES = (*SERVER_TYPES, "regexp", "pcre", "static")  # Postfix gives them no partial keys

_TAKES_ARGUMENT = ("reject_rbl", "reject_rhsbl", "sleep")
_NEVER_PERMITS = ("reject", "defer", "warn_if_reject", "sleep")
_LOOPBACK = ("127.", "[127.", "[::1]:", "localhost:")
_FILTERS = ("content_filter", "smtpd_proxy_filter")
_PROXIES = ("smtpd_upstream_proxy_protocol", "smtpd_authorized_xclient_hosts")


def rule_text(settings: Settings | None = None) -> str:
    """As main.cf has it or, given `settings`, with their values filled in."""

    def value(name: str) -> str:
        return f"${name}" if settings is None else settings[name]

    def rewritten(keys: str, tables: str) -> str:
        # A unionmap needs one table at least. An SRS address is ours, but no stranger's choice.
        member = (
            f"pipemap:{{regexp:{{{keys}}}, unionmap:{{inline:{{-=-}}, @TABLES@}},"
            " regexp:{{!/^SRS[01][=+-][^,]*$/ 1}}}"
        )
        escaped = member.replace("$", "$$") if settings is None else member
        return escaped.replace("@TABLES@", value(tables))

    whole = rewritten("{/^(.+@.+)$/ $1}", REWRITES)
    partial = rewritten("{/^([^@]+)$/ @$1}, {/^(.+)@$/ $1}", PARTIAL_REWRITES)
    senders = f"unionmap:{{{value(DOMAINS)}, {whole}, {partial}}}"
    return (
        f"{', '.join(TRUSTED)},"
        f" check_sender_access pipemap:{{{senders}, static:{{PREPEND {MARK}}}}}"
    )


def keys_for(domains: Iterable[Domain], settings: Settings) -> list[str]:
    """The access(5) keys that match these domains and their subdomains."""
    dotless = all(
        "smtpd_access_maps" in settings.seen_by(service).items("parent_domain_matches_subdomains")
        for service in entrances(settings)
    )
    dots = [""] if dotless else ["", "."]
    return [dot + name for domain in domains for name in spellings(domain) for dot in dots]


@dataclass(frozen=True)
class Walk:
    """How far every stranger gets in a restriction list."""

    end: int  # the first item that might let one pass, or the length of the list
    refused: bool  # none gets past it
    permitted: frozenset[str]  # those of TRUSTED that come before `end`


def walk(items: Sequence[str], settings: Settings, depth: int = 0) -> Walk:
    classes = settings.items("smtpd_restriction_classes")
    permitted: set[str] = set()
    previous = ""
    for index, item in enumerate(items):
        word, warned = item.lower(), previous == "warn_if_reject"
        here = Walk(index - warned, False, frozenset(permitted))
        if previous.startswith(_TAKES_ARGUMENT):
            word = ""
        elif word in TRUSTED:
            permitted.add(word)
        elif word in ("reject", "defer") and not warned:
            return Walk(index, True, here.permitted)
        elif name := (item if item in classes else referenced_name(item)):
            inner = walk(settings.items(name), settings, depth + 1) if depth < 10 else None
            if inner and inner.refused and not warned:
                return Walk(index, True, here.permitted)
            if not inner or inner.end < len(settings.items(name)):
                return here
            permitted |= inner.permitted
        elif not word.startswith(_NEVER_PERMITS):
            return here
        previous = word
    return Walk(len(items), False, frozenset(permitted))


def obstacle(smtpd: Settings) -> str | None:
    """What a stranger meets before the rule: empty for the end of the list, None for nothing."""
    items = smtpd.items(LIST)
    reach = walk(items, smtpd)
    rest, check = items[reach.end :], split_list(rule_text(smtpd))[len(TRUSTED) :]
    if reach.refused or (
        smtpd[DOMAINS].startswith("inline:") and _squeezed(rest[: len(check)]) == _squeezed(check)
    ):
        return None
    return next((item for item in rest if item != "warn_if_reject"), "")


def _squeezed(items: Sequence[str]) -> list[list[str]]:
    return [
        item.replace(",", " ").replace("{", " { ").replace("}", " } ").split() for item in items
    ]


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


def rewriting_tables(settings: Settings) -> list[str]:
    """Those that may change a sender on its way to the transport, apart from SRS servers."""
    parameters = {"cleanup": REWRITING_PARAMETERS[:2], "smtp": REWRITING_PARAMETERS[2:]}
    tables = [
        table
        for service in settings.services
        for name in (
            ["lmtp_generic_maps"]
            if service.name == names.TRANSPORT
            else parameters.get(service.command, ())
        )
        for table in settings.seen_by(service).items(name)
    ]
    return [table for table in dict.fromkeys(tables) if table_type(table) not in SERVER_TYPES]

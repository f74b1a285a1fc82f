"""Puts the rule that marks a stranger's mail into each smtpd's restrictions."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence

from idmx_milter.config.model import Config
from idmx_milter.postfix.border import rule
from idmx_milter.postfix.routing.hosting import HOSTING_LISTS, written_names
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.syntax import Service, is_table, split_list, table_type
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.domain import Domain, typed_domain

ITEM = f"${rule.RULE}"

_ADDRESS_MAPS = {
    "virtual_alias_domains": "virtual_alias_maps",
    "virtual_mailbox_domains": "virtual_mailbox_maps",
}
# Unlike postconf, smtpd knows the defaults only of its own parameters, such as these.
_KNOWN_TO_SMTPD = (
    *("myhostname", "mydomain", "myorigin", "mydestination"),
    *("config_directory", "data_directory", "queue_directory", "default_database_type"),
)
_REFERENCE = re.compile(r"\$[{(]?(\w+)")
_REMOTE_TYPES = (*rule.SERVER_TYPES, "mysql", "pgsql", "ldap", "mongodb", "memcache", "nis")


def with_border(
    main: Mapping[str, str],
    services: Sequence[Service],
    settings: Settings,
    config: Config,
) -> tuple[dict[str, str], list[Service]]:
    """The parameters to set, and all services. A list where the rule does not fit is left."""
    signing = config.signing
    wired = [_with_rule(service, settings) for service in services]
    parameters, hosting = _hosting_tables(main, settings, several=bool(signing.wildcard))
    parameters |= {
        rule.DOMAINS: ", ".join([_inline(signing, settings), *hosting]),
        rule.REWRITES: _rewrites(settings, partial=False),
        rule.PARTIAL_REWRITES: _rewrites(settings, partial=True),
        rule.RULE: rule.rule_text(),
    }
    if listed := _inserted(main.get(rule.LIST, ""), settings):
        parameters[rule.LIST] = listed
    return parameters, wired


def _with_rule(service: Service, settings: Settings) -> Service:
    if service.command != "smtpd" or service.name == names.FALLBACK_SMTPD:
        return service
    smtpd, own_list = settings.seen_by(service), service.options.get(rule.LIST)
    if rule.is_return_port(service, settings):
        trusts_filter = {"127.0.0.0/8", "127.0.0.1", "127.0.0.1/32"} & {*smtpd.items("mynetworks")}
        spared = own_list is not None or trusts_filter
        return service if spared else service.with_options({rule.RULE: ""})
    listed = own_list is not None and _inserted(own_list, smtpd)
    return service.with_options({rule.LIST: listed}) if listed else service


def _inserted(restrictions: str, settings: Settings) -> str | None:
    """The rule permits trusted clients, so it goes only where the list would permit them too."""
    items = split_list(restrictions)
    reach = rule.walk(items, settings)
    rest = [item.lower() for item in items[reach.end :]]
    if reach.refused or not (rest in ([], ["permit"]) or reach.permitted == set(rule.TRUSTED)):
        return None
    separator = "," if restrictions and " " not in restrictions else ", "
    end = 0
    for item in items[: reach.end]:
        end = restrictions.index(item, end) + len(item)
    if end:
        return f"{restrictions[:end]}{separator}{ITEM}{restrictions[end:]}"
    return separator.join(filter(None, [ITEM, restrictions]))


def _inline(domains: Collection[Domain], settings: Settings) -> str:
    """The signing domains, and the hosted ones that main.cf or a plain file names."""
    listed = set(domains)
    with contextlib.suppress(OSError):
        for name in written_names(settings):
            with contextlib.suppress(ValueError):
                listed.add(typed_domain(name))
    keys = rule.keys_for(sorted(listed), settings) or ["-"]  # an inline table cannot be empty
    return f"inline:{{{', '.join(f'{key}=1' for key in keys)}}}"


def _hosting_tables(
    main: Mapping[str, str], settings: Settings, several: bool
) -> tuple[dict[str, str], list[str]]:
    """The operator's parameters to write anew, and our entries for their tables.

    A table counts only while the list that names it is unchanged, so that deleting it cannot
    stop mail. With `several`, that includes lists of more than one item.
    """
    compacted: dict[str, str] = {}
    entries = []
    for hosting_list in HOSTING_LISTS:
        # By default a list of domains is its list of addresses, which smtpd does not know.
        maps = _ADDRESS_MAPS.get(hosting_list, hosting_list)
        name = maps if settings[maps] == settings[hosting_list] else hosting_list
        items, parts = settings.items(name), _made_of(name, main)
        tables = [table for table in items if _smtpd_can_ask(table, settings)]
        if not tables or (items[1:] and not several) or parts - {*main, *_KNOWN_TO_SMTPD}:
            continue
        # Postfix compares a list with all its white space, which postconf does not show.
        for part in sorted(parts) if items[1:] else ():
            if (written := split_list(main.get(part, "")))[1:]:
                compacted[part] = ",".join(written)
        asked = f"unionmap:{{{_escaped(','.join(tables))}}}" if items[1:] else f"${name}"
        domain_only = "regexp:{{/^([^@<.][^@]*)$$/ $$1}}"
        condition = f"{{${name}}} == {{{_escaped(','.join(items))}}}"
        entries.append(f"${{{condition} ? {{pipemap:{{{domain_only}, {asked}}}}}}}")
    return compacted, entries


def _made_of(name: str, main: Mapping[str, str]) -> set[str]:
    """The parameter, and all that it refers to."""
    found, waiting = set(), [name]
    while waiting:
        if (part := waiting.pop()) not in found:
            found.add(part)
            waiting += _REFERENCE.findall(main.get(part, ""))
    return found


def _smtpd_can_ask(table: str, settings: Settings) -> bool:
    if not is_table(table) or table_type(table) == "static":  # `static` would mark all mail
        return False
    resolver = settings.service(settings["rewrite_service_name"])
    same_root = all(
        resolver and service.fields[4] in ("n", resolver.fields[4])
        for service in rule.entrances(settings)
    )
    return same_root or table_type(table) not in _REMOTE_TYPES or table.startswith("proxy:")


def _rewrites(settings: Settings, partial: bool) -> str:
    """By reference where that is safe, so that the rule follows the operator's edits."""
    referenced = [
        name
        for name in rule.REWRITING_PARAMETERS
        # A server may fail on a key that is no address.
        if not (partial and any(table_type(t) in rule.SERVER_TYPES for t in settings.items(name)))
    ]
    known = {table for name in referenced for table in settings.items(name)}
    others = [
        _escaped(table)
        for table in rule.rewriting_tables(settings)
        if table not in known and not (partial and table_type(table) in rule.PATTERN_TYPES)
    ]
    return ", ".join([*(f"${name}" for name in referenced), *others])


def _escaped(text: str) -> str:
    return text.replace("$", "$$")

"""Puts the rule that marks a stranger's mail into each smtpd's restrictions."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

from idmx_milter.postfix import border_rule as rule
from idmx_milter.postfix import names
from idmx_milter.postfix.settings import Settings
from idmx_milter.postfix.syntax import Service, is_table, split_list, table_type, with_files_read
from idmx_milter.protocol.domain import Domain, typed_domain

ITEM = f"${rule.RULE}"

_HOSTING_LISTS = ("mydestination", "virtual_alias_domains", "virtual_mailbox_domains")
_REMOTE_TYPES = (*rule.SERVER_TYPES, "mysql", "pgsql", "ldap", "mongodb", "memcache", "nis")


def with_border(
    main: Mapping[str, str],
    services: Sequence[Service],
    settings: Settings,
    domains: Collection[Domain],
) -> tuple[dict[str, str], list[Service]]:
    """The parameters to set, and all services. A list where the rule does not fit is left."""
    wired = [_with_rule(service, settings) for service in services]
    parameters = {
        rule.DOMAINS: ", ".join([_inline(domains, settings), *_hosting_tables(settings)]),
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
    hosted = [item for name in _HOSTING_LISTS for item in settings.items(name)]
    with contextlib.suppress(OSError):
        for name in with_files_read(hosted):
            with contextlib.suppress(ValueError):
                listed.add(typed_domain(name))
    keys = rule.keys_for(sorted(listed), settings)
    return f"inline:{{{', '.join(f'{key}=1' for key in keys)}}}"


def _hosting_tables(settings: Settings) -> Iterator[str]:
    """Each counts only while Postfix itself uses it, so that deleting it cannot stop mail."""
    resolver = settings.service(settings["rewrite_service_name"])
    same_root = all(
        resolver and service.fields[4] in ("n", resolver.fields[4])
        for service in rule.entrances(settings)
    )
    for name in _HOSTING_LISTS:
        table = settings[name]
        if settings.items(name) != [table] or not is_table(table) or "{" in table:
            continue
        kind = table_type(table)
        if kind != "static" and (same_root or kind not in _REMOTE_TYPES or table[:6] == "proxy:"):
            domain_only = "regexp:{{/^([^@<.][^@]*)$$/ $$1}}"
            condition = f"{{${name}}} == {{{_escaped(table)}}}"
            yield f"${{{condition} ? {{pipemap:{{{domain_only}, ${name}}}}}}}"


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

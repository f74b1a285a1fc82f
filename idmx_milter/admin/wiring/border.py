"""Puts the rule that marks a stranger's mail into each smtpd's restrictions."""

from collections.abc import Collection, Mapping, Sequence
from ipaddress import ip_address
from itertools import takewhile

from idmx_milter.config.model import Config, Network
from idmx_milter.postfix.border import rule
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.syntax import Service, split_list
from idmx_milter.postfix.settings.values import Settings

ITEM = f"${rule.RULE}"

_LOOPBACK = ip_address("127.0.0.1")


def with_border(
    main: Mapping[str, str],
    services: Sequence[Service],
    settings: Settings,
    config: Config,
) -> tuple[dict[str, str], list[Service]]:
    """The parameters to set, and all services. A list where the rule does not fit is left."""
    strangers = config.outbound.strangers
    parameters = {rule.RULE: rule.rule_text(strangers)}
    if listed := _inserted(main.get(rule.LIST, ""), settings, strangers):
        parameters[rule.LIST] = listed
    return parameters, [_with_rule(service, settings, strangers) for service in services]


def _with_rule(service: Service, settings: Settings, strangers: Collection[Network]) -> Service:
    if service.command != "smtpd" or service.name == names.FALLBACK_SMTPD:
        return service
    smtpd, own_list = settings.seen_by(service), service.options.get(rule.LIST)
    if rule.is_return_port(service, settings):
        spared = own_list is not None or _trusts_loopback(smtpd, strangers)
        return service if spared else service.with_options({rule.RULE: ""})
    listed = own_list is not None and _inserted(own_list, smtpd, strangers)
    return service.with_options({rule.LIST: listed}) if listed else service


def _trusts_loopback(smtpd: Settings, strangers: Collection[Network]) -> bool:
    listed = {"127.0.0.0/8", "127.0.0.1", "127.0.0.1/32"} & {*smtpd.items("mynetworks")}
    return bool(listed) and not any(_LOOPBACK in network for network in strangers)


def _inserted(restrictions: str, settings: Settings, strangers: Collection[Network]) -> str | None:
    """The rule permits trusted clients, so it goes only where the list would permit them too."""
    items = split_list(restrictions)
    reach = rule.walk(items, settings, strangers)
    rest = [item.lower() for item in items[reach.end :]]
    permits = list(takewhile(rule.TRUSTED.__contains__, rest))
    permits_both = {*reach.permitted, *permits} == set(rule.TRUSTED)
    if reach.refused or not (permits_both or rest[len(permits) :] in ([], ["permit"])):
        return None
    separator = "," if restrictions and " " not in restrictions else ", "
    end = 0
    for item in items[: reach.end]:
        end = restrictions.index(item, end) + len(item)
    if end:
        return f"{restrictions[:end]}{separator}{ITEM}{restrictions[end:]}"
    return separator.join(filter(None, [ITEM, restrictions]))

"""The copies of port 25 by which the bridge enters, and whether they are still true. No I/O."""

import ipaddress
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from idmx_milter.inbound.inject import restrictions
from idmx_milter.inbound.inject.port_25 import port_25, public_smtpd, smtpd_of
from idmx_milter.inbound.inject.restrictions import END_OF_DATA, Lists, restriction_lists
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.syntax import Service, split_list
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.capabilities import MESSAGE_SIZE_FLOOR

TRUSTED_SMTPD = "idmx-in-trusted"  # for the domains in inbound.trust
TRIAL_SMTPD = "idmx-in-trial"  # judges the envelope of a client in mynetworks, and takes no mail
OWN_SMTPD = "idmx-in-own"  # then takes that mail as a stranger's; refuses only to relay
CLEANUP_COPY = f"{names.INBOUND_SMTPD}-"  # before the original's name

# No other rule has this code. defer_unauth_destination answers with 100 less.
RELAY_DENIED = 559
# Of message_size_limit, this is left for trace headers and the queue file's own records.
HEADROOM = 256 * 1024
LEAST_SIZE_LIMIT = MESSAGE_SIZE_FLOOR + HEADROOM

_SMTPD_OPTIONS = {
    "inet_protocols": "all",  # the bridge may take both families where Postfix takes one
    "mynetworks": "",
    "smtpd_authorized_xclient_hosts": "",
    "smtpd_authorized_xforward_hosts": "",
    "local_header_rewrite_clients": "",
    "milter_macro_v": "$mail_name/$mail_version/IDMX",  # a sign that no SMTP client can forge
    names.MILTER_MAPS_HOOK: "$idmx_result_keeper",
    "relay_domains_reject_code": str(RELAY_DENIED),
    "smtpd_tls_wrappermode": "no",
    "smtpd_discard_ehlo_keywords": "",
    "smtpd_discard_ehlo_keyword_address_maps": "",
    # These would count the bridge's sessions, not the sender's connections.
    "smtpd_client_connection_count_limit": "0",
    "smtpd_client_connection_rate_limit": "0",
    "smtpd_client_new_tls_session_rate_limit": "0",
    # Each recipient needs a verdict, however many before it were refused.
    "smtpd_soft_error_limit": "1000000",
    "smtpd_hard_error_limit": "1000000",
    "smtpd_error_sleep_time": "0",
}
_POSTSCREEN_OPTIONS = {
    "postscreen_upstream_proxy_protocol": "haproxy",
    "inet_protocols": "all",
    "dnsblog_service_name": names.INBOUND_DNSBLOG,
    "postscreen_cache_map": "internal:idmx",  # the operator's file is locked by its postscreen
    # These test how the client speaks SMTP, and make it wait or come back.
    "postscreen_greet_banner": "",
    "postscreen_pipelining_enable": "no",
    "postscreen_non_smtp_command_enable": "no",
    "postscreen_bare_newline_enable": "no",
    "postscreen_allowlist_interfaces": "static:all",
    "postscreen_tls_security_level": "none",  # for those that it refuses; smtpd has its own
    "postscreen_client_connection_count_limit": "0",
    "postscreen_command_count_limit": "1000000",
}
_PROXY = {"smtpd_upstream_proxy_protocol": "haproxy"}
_CLEANUP = "cleanup_service_name"
# Overrides in which a copy may differ: ours, and those that decide on no message.
_OURS = {*_SMTPD_OPTIONS, *_POSTSCREEN_OPTIONS, *_PROXY, "smtpd_service_name", _CLEANUP}
_HARMLESS = re.compile(
    r"(idmx|syslog|debug_peer)_\w+|\w+_(banner|loglevel|timeout|wait|file|files|footer|drop_headers)"
)


def screen_of(smtpd: str) -> str:
    """The postscreen in front of one of our smtpds."""
    return f"{smtpd}-screen"


def copies_of_port_25(
    services: Sequence[Service], settings: Settings, skips: Collection[str]
) -> list[Service]:
    """With its overrides, and so with its filters. `services` are unexpanded."""
    front, public = _originals(services, settings)
    screen = front if front and front.command == "postscreen" else None
    logs_as = {"syslog_name": f"{settings['syslog_name']}/$service_name"}
    usual = _SMTPD_OPTIONS | logs_as

    def entrance(name: str, options: dict[str, str], screen: Service | None) -> list[Service]:
        if not screen:
            return [_copy(public, name, "unix n - {} - - smtpd", _PROXY | options)]
        screening = _POSTSCREEN_OPTIONS | {"smtpd_service_name": name} | logs_as
        return [
            _copy(public, name, "pass - - {} - - smtpd", options),
            _copy(screen, screen_of(name), "unix n - {} - 1 postscreen", screening),
        ]

    copies = entrance(names.INBOUND_SMTPD, usual, screen)
    if screen:
        # An address of a family that it lacks would end the dnsblog that port 25 relies on.
        dnsblog = next((service for service in services if service.command == "dnsblog"), None)
        families = {"inet_protocols": "all"}
        copies.append(_copy(dnsblog, names.INBOUND_DNSBLOG, "unix - - {} - 0 dnsblog", families))
    smtpd = settings.seen_by(public_smtpd(settings))
    if lists := trusted_lists(settings, skips):
        copies += entrance(TRUSTED_SMTPD, usual | _overrides(lists, smtpd), None)
    if has_others := not all(map(_is_loopback, smtpd.items("mynetworks"))):
        trial = {name: value for name, value in usual.items() if name != "mynetworks"}
        copies += entrance(TRIAL_SMTPD, trial | {END_OF_DATA: "reject"}, screen)
    if has_others or restrictions.hides_relay_denial(restriction_lists(smtpd)):
        copies += entrance(OWN_SMTPD, usual | _overrides(own_lists(settings), smtpd), None)
    return copies


def trusted_lists(settings: Settings, skips: Collection[str]) -> Lists | None:
    """None if port 25 has nothing to skip."""
    smtpd, front = settings.seen_by(public_smtpd(settings)), port_25(settings)
    lists = restrictions.for_trusted(smtpd, skips)
    if lists == restriction_lists(smtpd) and not (front and front.command == "postscreen"):
        return None
    return restrictions.without_relaying(lists)


def own_lists(settings: Settings) -> Lists:
    smtpd = settings.seen_by(public_smtpd(settings))
    return restrictions.without_relaying(restrictions.for_own(smtpd))


def differences(
    name: str,
    lists: Lists | None,
    services: Sequence[Service],
    settings: Settings,
    written: Mapping[str, Collection[str]],
) -> Iterator[str]:
    """In what that smtpd is no longer port 25's copy. `lists` are its own, if it has any.

    `written` names the overrides that setup gave each service. The others are the operator's wish.
    """
    front, public = _originals(services, settings)
    ours = {service.name: service for service in services if names.is_our_service(service)}
    if not front or not public:
        copied = any(s.command == "cleanup" and n.startswith(CLEANUP_COPY) for n, s in ours.items())
        if copied and not any(CLEANUP_COPY in s.options.get(_CLEANUP, "") for s in services):
            yield "its entry in master.cf"
        return
    pairs = [(public, ours[name])]
    apart = set()
    if name == TRIAL_SMTPD:
        apart = {END_OF_DATA}
        if _value(public, "mynetworks") != _value(ours[name], "mynetworks"):
            yield "mynetworks"
    if lists:
        actual, apart = restriction_lists(settings.seen_by(settings.service(name))), set(lists)
        yield from (listed for listed in lists if actual.get(listed) != lists[listed])
    elif (front.command == "postscreen") != (screen_of(name) in ours):
        yield "postscreen"
    elif front.command == "postscreen":
        pairs.append((front, ours[screen_of(name)]))
    for original, copy in pairs:
        for option in sorted({*original.options, *written.get(copy.name, ())} - {*_OURS, *apart}):
            if not _HARMLESS.fullmatch(option) and _value(original, option) != _value(copy, option):
                yield option
    yield from _cleanup_differences(settings, name)


def _value(service: Service, option: str) -> list[str] | None:
    """As it was before setup edited it."""
    if (value := service.options.get(option)) is None:
        return None
    items = split_list(value.replace("$idmx_no_", "no_"))
    return [item for item in items if not item.startswith("$idmx_")]


def _cleanup_differences(settings: Settings, name: str) -> Iterator[str]:
    """Port 25 has a copy of the cleanup service that ours use."""
    smtpds = [settings.seen_by(s) for s in (public_smtpd(settings), settings.service(name))]
    cleanups = [settings.service(smtpd[_CLEANUP]) for smtpd in smtpds]
    unchecked = "no_header_body_checks" in smtpds[1].items("receive_override_options")
    theirs, ours = map(settings.seen_by, cleanups)
    for option in sorted({option for s in filter(None, cleanups) for option in s.options}):
        idle = _HARMLESS.fullmatch(option) or (unchecked and option.endswith("_checks"))
        if not idle and theirs.items(option) != ours.items(option):
            yield f"{option} of its cleanup service"


def _originals(
    services: Sequence[Service], settings: Settings
) -> tuple[Service | None, Service | None]:
    """The listener and its smtpd, unexpanded."""
    chosen = port_25(settings)
    front = next((s for s in services if chosen and s.key == chosen.key), None)
    return front, _with_room(smtpd_of(front, services))


def _overrides(lists: Lists, smtpd: Settings) -> dict[str, str]:
    """A list that needs no change is left to follow main.cf."""
    usual = restriction_lists(smtpd)
    return {
        name: ", ".join(map(str, rules)).replace("$", "$$")
        for name, rules in lists.items()
        if rules != usual[name]
    }


def _is_loopback(network: str) -> bool:
    try:
        first = ipaddress.ip_address(network.partition("/")[0].strip("[]"))
    except ValueError:
        return network == "localhost"
    return (getattr(first, "ipv4_mapped", None) or first).is_loopback


def _with_room(smtpd: Service | None) -> Service | None:
    """Port 25 may keep a size limit of its own that is too low for IDMX."""
    if not smtpd or (limit := smtpd.options.get("message_size_limit")) is None:
        return smtpd
    if limit.isdecimal() and not 0 < int(limit) < LEAST_SIZE_LIMIT:
        return smtpd
    return smtpd.with_options({"message_size_limit": str(LEAST_SIZE_LIMIT)})


def _copy(original: Service | None, name: str, columns: str, options: dict[str, str]) -> Service:
    """`columns` has a place for the original's chroot."""
    service = Service.parse(f"{name} {columns.format(original.fields[4] if original else '-')}")
    return service.with_options((original.options if original else {}) | options)

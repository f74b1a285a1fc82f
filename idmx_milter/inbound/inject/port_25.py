"""Which of Postfix's listeners takes mail from the internet."""

import ipaddress
from collections.abc import Sequence

from idmx_milter.net.addresses import is_internal
from idmx_milter.postfix.border import rule as border_rule
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import RESTRICTION_LISTS, Settings, port_of


def refuses_strangers(smtpd: Settings) -> bool:
    return any(border_rule.walk(smtpd.items(name), smtpd).refused for name in RESTRICTION_LISTS)


def public_listeners(settings: Settings) -> list[Service]:
    """The smtpd or postscreen that strangers are most likely to reach, and any that tie with it."""
    services = settings.services
    servers = [s for s in services if s.command in ("smtpd", "postscreen") and port_of(s) == 25]
    # Behind a load balancer or a port mapping, it may listen elsewhere.
    screens = (s for s in services if s.command == "postscreen" and not names.is_our_service(s))
    servers += [screen for screen in screens if screen not in servers]
    ranks = [_seclusion(server, settings) for server in servers]
    return [server for server, rank in zip(servers, ranks, strict=True) if rank == min(ranks)]


def port_25(settings: Settings) -> Service | None:
    return next(iter(public_listeners(settings)), None)


def public_smtpd(settings: Settings) -> Service | None:
    """The smtpd that takes mail from the internet, on port 25 or behind postscreen."""
    return smtpd_of(port_25(settings), settings.services)


def closure(settings: Settings) -> str | None:
    """The setting that closes port 25 to other hosts, if one does."""
    if not (listener := port_25(settings)):
        return None
    if all(_is_disabled(each, settings) for each in public_listeners(settings)):
        return "master_service_disable"
    seen = settings.seen_by(listener)
    interfaces = {host.strip("[]").lower() for host in settings.items("inet_interfaces")}
    proxied = (f"{listener.command}_upstream_proxy_protocol", "smtpd_authorized_xclient_hosts")
    local = interfaces and interfaces <= {"loopback-only", "localhost", "127.0.0.1", "::1"}
    if local and ":" not in listener.name and not any(seen[name] for name in proxied):
        return "inet_interfaces"
    return None


def _is_disabled(listener: Service, settings: Settings) -> bool:
    name = listener.name.lower()
    for pattern in settings.items("master_service_disable"):
        if (bare := pattern.lstrip("!")).lower() in ("inet", f"{name}/inet", f"{name}.inet"):
            return (len(pattern) - len(bare)) % 2 == 0
    return False


def smtpd_of(listener: Service | None, services: Sequence[Service]) -> Service | None:
    """The listener itself, or the smtpd behind it if it is a postscreen."""
    if not listener or listener.command == "smtpd":
        return listener
    behind = [s for s in services if s.fields[1] == "pass" and not names.is_our_service(s)]
    name = listener.options.get("smtpd_service_name", "smtpd")
    return min(behind, key=lambda server: server.name != name, default=None)


def _seclusion(listener: Service, settings: Settings) -> tuple[bool, bool, bool]:
    """An entry for local programs comes last, since it may have the filters switched off."""
    host = listener.name.rpartition(":")[0].strip("[]").lower()
    try:
        address = ipaddress.ip_address(host)
        local, private = (
            address.is_loopback,
            is_internal(address) and not address.is_unspecified,
        )
    except ValueError:
        local = private = host == "localhost"
    if settings.seen_by(listener)[f"{listener.command}_upstream_proxy_protocol"]:
        local = False
    smtpd = settings.seen_by(smtpd_of(listener, settings.services))
    return local, refuses_strangers(smtpd), private

"""How one of Postfix's SMTP clients leaves this host, as SPF and PTR records expect it."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterator

from idmx_milter.postfix.settings.values import Settings

Ip = ipaddress.IPv4Address | ipaddress.IPv6Address


class Egress:
    def __init__(self, smtp: Settings) -> None:
        """Blocks while it resolves a host name."""
        self._sources = list(_sources(smtp))
        protocols = [word.lower() for word in smtp.items("inet_protocols")]
        order = (6, 4) if smtp["smtp_address_preference"].lower() == "ipv6" else (4, 6)
        # The IP versions that it uses, the preferred one first.
        self.versions = [v for v in order if f"ipv{v}" in protocols] or list(order)

    @property
    def sources(self) -> tuple[str, ...]:
        """The addresses that it would bind now, at most one for each IP version."""
        return tuple(str(ip) for ip, enforced in self._sources if enforced or _can_bind(ip))


def addresses_in(settings: Settings, parameter: str) -> list[Ip]:
    """Blocks while it resolves a host name. `all` and `loopback-only` give none."""
    found = []
    for item in settings.items(parameter):
        if item not in ("all", "loopback-only"):
            with contextlib.suppress(OSError, UnicodeError):
                found += socket.getaddrinfo(item.strip("[]"), None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(ipaddress.ip_address(entry[4][0]) for entry in found))


def _sources(smtp: Settings) -> Iterator[tuple[Ip, bool]]:
    """Each address that the SMTP client tries to bind, and whether it insists."""
    interfaces = addresses_in(smtp, "inet_interfaces")
    for parameter, version in (("smtp_bind_address", 4), ("smtp_bind_address6", 6)):
        listening = [address for address in interfaces if address.version == version]
        if chosen := addresses_in(smtp, parameter):
            yield chosen[0], smtp.enabled("smtp_bind_address_enforce")
        elif len(listening) == 1 and not listening[0].is_loopback:
            yield listening[0], False


def _can_bind(address: Ip) -> bool:
    try:
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as probe:
            probe.bind((str(address), 0))
    except OSError:
        return False
    return True

"""What Postfix is told of the host that a message came from."""

import asyncio
import functools
import ipaddress
import re
from dataclasses import dataclass

import dns.name

from idmx_milter.inbound.request import Address
from idmx_milter.net import resolver
from idmx_milter.postfix.instance import Postfix
from idmx_milter.postfix.networks import Networks
from idmx_milter.postfix.settings import Settings
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.caches import LookupCache

# Milters trust internal addresses, and OpenDKIM takes a missing one for 127.0.0.1. It would
# sign such mail as ours, so Postfix is given an address that nobody has (RFC 5737).
STAND_IN = "192.0.2.1"
_INTERNAL = tuple(
    ipaddress.ip_network(network)
    for network in (
        *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
        *("172.16.0.0/12", "192.168.0.0/16", "::/127", "fc00::/7", "fe80::/9"),
    )
)
# Postfix's valid_hostname(), which allows underscores.
_HOST_NAME = re.compile(r"(?![0-9.]+$)(?:(?!-)[a-z0-9_-]{1,63}(?<!-)(?:\.|$))+")
_MOST_EXCHANGERS = 5
_LONGEST_LIFETIME = 600
_FAILURE_LIFETIME = 30


@dataclass(frozen=True, slots=True)
class Client:
    address: str
    helo: str
    helo_in_doubt: bool = False  # DNS failed, so the host may have a better name

    @property
    def proxy_line(self) -> bytes:
        """Version 1 of HAProxy's protocol. Filters and policy services are told of port 25."""
        family, server = ("TCP6", "::1") if ":" in self.address else ("TCP4", "127.0.0.1")
        return f"PROXY {family} {self.address} {server} 0 25\r\n".encode()


class Clients(LookupCache[tuple[Address, Domain], Client]):
    """By the address that a request came from, and the domain that signed it."""

    def __init__(self, postfix: Postfix, settings: Settings) -> None:
        super().__init__(self._identify)
        lookup = functools.partial(postfix.lookup, cwd=settings.queue_directory)
        self._mynetworks = Networks(settings.items("mynetworks"), lookup)

    async def _identify(self, origin: tuple[Address, Domain]) -> tuple[Client, float]:
        address, domain = origin
        private = any(address in network for network in _INTERNAL)
        if private or await asyncio.to_thread(self._mynetworks.trusts, str(address)):
            return Client(STAND_IN, domain), _LONGEST_LIFETIME
        try:
            async with asyncio.timeout(resolver.TIMEOUT):
                name, ttl = await _host_name(address, domain)
        except (resolver.DnsError, TimeoutError):
            return Client(str(address), domain, helo_in_doubt=True), _FAILURE_LIFETIME
        return Client(str(address), name or domain), min(ttl, _LONGEST_LIFETIME)


async def _host_name(address: Address, domain: Domain) -> tuple[str | None, float]:
    """What that host would say in HELO: its reverse name, or else its name as the domain's MX."""
    pointers = await resolver.query(address.reverse_pointer, "PTR")
    if name := await _confirmed(address, [record.target for record in pointers.values[:1]]):
        return name, pointers.ttl
    exchangers = await resolver.query(domain, "MX")
    hosts = [record.exchange for record in sorted(exchangers.values)[:_MOST_EXCHANGERS]]
    return await _confirmed(address, hosts), min(pointers.ttl, exchangers.ttl)


async def _confirmed(address: Address, names: list[dns.name.Name]) -> str | None:
    """The first of the names that resolves to the address."""
    texts = (name.to_text(omit_final_dot=True).lower() for name in names)
    for name in filter(_HOST_NAME.fullmatch, texts):
        forward = await resolver.query(name, "A" if address.version == 4 else "AAAA")
        if any(ipaddress.ip_address(record.address) == address for record in forward.values):
            return name
    return None

"""The addresses of an endpoint, and whether we may connect to them."""

import asyncio
import ipaddress
import socket
from collections.abc import Iterable

from idmx_milter.config.model import Network
from idmx_milter.net import resolver

MAX_PER_VERSION = 4
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_INTERNAL = tuple(
    ipaddress.ip_network(network)
    for network in (
        *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
        *("172.16.0.0/12", "192.168.0.0/16", "::/127", "fc00::/7", "fe80::/9"),
    )
)


async def address_records(host: str) -> tuple[list[str], float]:
    """IPv4 first, and the TTL. Raises DnsError only if that leaves no address at all."""
    answers = await asyncio.gather(
        resolver.query(host, "A"), resolver.query(host, "AAAA"), return_exceptions=True
    )
    found = [answer for answer in answers if isinstance(answer, resolver.Records)]
    addresses = [record.address for answer in found for record in answer.values[:MAX_PER_VERSION]]
    for answer in answers:
        if isinstance(answer, BaseException) and not addresses:
            raise answer
    return addresses, min(answer.ttl for answer in found if answer.values or not addresses)


def may_connect(address: str, allowed: Iterable[Network]) -> bool:
    """Anyone can publish a record, so it must not lead into our own network."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        ip = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip
    public = ip.is_global and not (ip.is_multicast or ip.is_reserved)
    if isinstance(ip, ipaddress.IPv6Address) and (ip.is_site_local or ip.sixtofour):
        public = False
    return public or any(ip in network for network in allowed)


def is_internal(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    """Whether the internet never sees it. A host that has no other is behind NAT."""
    return any(address in network for network in _INTERNAL)


def source_towards(address: str) -> str | None:
    """The local address that the kernel would use, if it has a route. Nothing is sent."""
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            return str(probe.getsockname()[0])
    except OSError:
        return None

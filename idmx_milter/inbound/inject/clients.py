"""What Postfix is told of the host that a message came from."""

import asyncio
import functools
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from idmx_milter.inbound.request import Address
from idmx_milter.net import resolver
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.networks import Networks
from idmx_milter.postfix.settings.values import Settings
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


def is_internal(address: Address) -> bool:
    return any(address in network for network in _INTERNAL)


@dataclass(frozen=True, slots=True)
class Client:
    address: str
    helo: str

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
        if is_internal(address) or await asyncio.to_thread(self._mynetworks.trusts, str(address)):
            return Client(STAND_IN, domain), _LONGEST_LIFETIME
        name, ttl = await _host_name(address, domain)
        return Client(str(address), name or domain), min(ttl, _LONGEST_LIFETIME)


async def _host_name(address: Address, domain: Domain) -> tuple[str | None, float]:
    """What that host would say in HELO: a name that the domain gave it, before its provider's."""
    lifetimes: list[float] = []
    deadline = asyncio.get_running_loop().time() + resolver.TIMEOUT

    async def ask(name: str, kind: str) -> list[Any]:
        try:
            async with asyncio.timeout_at(deadline):
                answer = await resolver.query(name, kind)
        except (resolver.DnsError, TimeoutError):
            lifetimes.append(_FAILURE_LIFETIME)
            return []
        lifetimes.append(answer.ttl)
        return sorted(answer.values)

    async def confirmed(names: Iterable[object]) -> list[str]:
        """Those that resolve to the address."""
        texts = [str(name).removesuffix(".").lower() for name in names]
        valid = list(filter(_HOST_NAME.fullmatch, texts))
        found = await asyncio.gather(
            *(ask(n, "A" if address.version == 4 else "AAAA") for n in valid)
        )
        return [
            name
            for name, records in zip(valid, found, strict=True)
            if any(ipaddress.ip_address(record.address) == address for record in records)
        ]

    async def as_exchanger() -> list[str]:
        return await confirmed(r.exchange for r in (await ask(domain, "MX"))[:_MOST_EXCHANGERS])

    async def in_reverse() -> list[str]:
        return await confirmed(r.target for r in (await ask(address.reverse_pointer, "PTR"))[:1])

    exchangers, reverse, bare = await asyncio.gather(
        as_exchanger(), in_reverse(), confirmed([domain])
    )
    within = [name for name in reverse if name.endswith(f".{domain}")]
    return next(iter(exchangers + within + bare + reverse), None), min(lifetimes)

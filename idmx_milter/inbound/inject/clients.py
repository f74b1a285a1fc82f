"""What Postfix is told of the host that a message came from."""

import asyncio
import functools
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from idmx_milter.inbound.inject.port_25 import public_smtpd
from idmx_milter.inbound.request import Address
from idmx_milter.net import resolver
from idmx_milter.net.addresses import is_internal
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.networks import Networks
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.caches import LookupCache

# Milters trust internal addresses, and OpenDKIM takes a missing one for 127.0.0.1. It would
# sign such mail as ours, so Postfix is given an address that nobody has (RFC 5737).
STAND_IN = "192.0.2.1"
# Postfix's valid_hostname(), which allows underscores.
_HOST_NAME = re.compile(r"(?![0-9.]+$)(?:(?!-)[a-z0-9_-]{1,63}(?<!-)(?:\.|$))+")
_MOST_EXCHANGERS = 5
_LONGEST_LIFETIME = 600
_FAILURE_LIFETIME = 30


@dataclass(frozen=True, slots=True)
class Client:
    address: str
    helo: str

    @property
    def proxy_line(self) -> bytes:
        """Version 1 of HAProxy's protocol. Filters and policy services are told of port 25."""
        family, server = ("TCP6", "::1") if ":" in self.address else ("TCP4", "127.0.0.1")
        return f"PROXY {family} {self.address} {server} 0 25\r\n".encode()


@dataclass(frozen=True, slots=True)
class Origin:
    client: Client
    is_inside: bool  # so milters must not see its address with a message
    is_own: bool  # another host in port 25's mynetworks

    @property
    def stand_in(self) -> Client:
        return Client(STAND_IN, self.client.helo)


class Origins(LookupCache[tuple[Address, Domain], Origin]):
    """By the address that a request came from, and the domain that signed it."""

    def __init__(self, postfix: Postfix, settings: Settings) -> None:
        super().__init__(self._identify)
        lookup = functools.partial(postfix.lookup, cwd=settings.queue_directory)
        views = settings, settings.seen_by(public_smtpd(settings))
        self._mynetworks = [Networks(view.items("mynetworks"), lookup) for view in views]

    async def _identify(self, request: tuple[Address, Domain]) -> tuple[Origin, float]:
        address, domain = request
        in_main, on_port_25 = await asyncio.to_thread(self._listings, address)
        name, ttl = await _host_name(address, domain)
        client = Client(str(address), name or domain)
        is_inside = in_main or on_port_25 or is_internal(address)
        # Loopback is a proxy that does not name its client, who may be anybody.
        origin = Origin(client, is_inside, on_port_25 and not address.is_loopback)
        return origin, min(ttl, _LONGEST_LIFETIME)

    def _listings(self, address: Address) -> list[bool]:
        return [networks.trusts(str(address)) for networks in self._mynetworks]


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

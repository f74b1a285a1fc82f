"""What Postfix is told of the host that a message came from."""

import asyncio
import functools
import ipaddress
from dataclasses import dataclass

from idmx_milter.inbound.request import Address
from idmx_milter.net import resolver
from idmx_milter.postfix.instance import Postfix
from idmx_milter.postfix.networks import Networks
from idmx_milter.postfix.settings import Settings
from idmx_milter.protocol.domain import parse_domain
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
_NO_NAME, _NO_ANSWER = "[UNAVAILABLE]", "[TEMPUNAVAIL]"  # XCLIENT_README
_LONGEST_LIFETIME = 600
_FAILURE_LIFETIME = 30


@dataclass(frozen=True, slots=True)
class Client:
    address: str
    name: str = _NO_NAME  # resolves back to the address
    reverse_name: str = _NO_NAME

    @property
    def xclient(self) -> str:
        address = f"IPV6:{self.address}" if ":" in self.address else self.address
        return f"XCLIENT ADDR={address} NAME={self.name} REVERSE_NAME={self.reverse_name}"


class Clients(LookupCache[Address, Client]):
    def __init__(self, postfix: Postfix, settings: Settings) -> None:
        super().__init__(self._identify)
        lookup = functools.partial(postfix.lookup, cwd=settings.queue_directory)
        self._mynetworks = Networks(settings.items("mynetworks"), lookup)
        self._wants_names = settings.enabled("smtpd_peername_lookup")

    async def _identify(self, address: Address) -> tuple[Client, float]:
        private = any(address in network for network in _INTERNAL)
        if private or await asyncio.to_thread(self._mynetworks.trusts, str(address)):
            return Client(STAND_IN), _LONGEST_LIFETIME
        if not self._wants_names:
            return Client(str(address)), _LONGEST_LIFETIME
        client, ttl = await _with_names(address)
        return client, min(ttl, _LONGEST_LIFETIME)


async def _with_names(address: Address) -> tuple[Client, float]:
    """Looks the name up and confirms it, as smtpd(8) does for its own clients."""
    name = _NO_ANSWER
    try:
        pointers = await resolver.query(address.reverse_pointer, "PTR")
        try:
            name = parse_domain(pointers.values[0].target.to_text(omit_final_dot=True))
        except (IndexError, ValueError):
            return Client(str(address)), pointers.ttl
        forward = await resolver.query(name, "A" if address.version == 4 else "AAAA")
    except resolver.DnsError:
        return Client(str(address), _NO_ANSWER, name), _FAILURE_LIFETIME
    confirmed = any(ipaddress.ip_address(record.address) == address for record in forward.values)
    client = Client(str(address), name if confirmed else _NO_NAME, name)
    return client, min(pointers.ttl, forward.ttl)

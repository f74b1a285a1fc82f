"""The SVCB lookup at `_idmx.<domain>` (discovery §2; RFC 9460)."""

import random
import re
from dataclasses import dataclass
from typing import Any

import dns.name
from dns.rdtypes.svcbbase import ParamKey

from idmx_milter.discovery.endpoint import Advertisement, Endpoint
from idmx_milter.net import resolver
from idmx_milter.net.addresses import address_records
from idmx_milter.net.svcb_record import is_malformed
from idmx_milter.protocol.domain import Domain

MAX_ALIASES = 8
MAX_ENDPOINTS = 8
_UNDERSTOOD = {ParamKey.ALPN, ParamKey.PORT, ParamKey.IPV4HINT, ParamKey.IPV6HINT}
# A last label that starts with a digit could be read as an address by the URL parser.
_TARGET = re.compile(r"(?:[a-z0-9_-]+\.)+[a-z][a-z0-9-]*")


@dataclass(frozen=True)
class Lookup:
    advertisement: Advertisement
    ttl: float
    absence: str = ""  # why there are no endpoints


async def look_up(domain: Domain) -> Lookup:
    """Raises DnsError when DNS gives no answer."""
    name, ttl, validated = f"_idmx.{domain}", float("inf"), True
    visited: list[str] = []

    def none(reason: str) -> Lookup:
        return Lookup(Advertisement(()), ttl, reason)

    while name not in visited and len(visited) <= MAX_ALIASES:
        visited.append(name)
        records = await resolver.query(name, "SVCB")
        ttl = min(ttl, records.ttl)
        if not records.values:
            # §2.4.2: an alias may lead straight to a host.
            if len(visited) > 1 and _TARGET.fullmatch(name) and (await address_records(name))[0]:
                return Lookup(Advertisement((Endpoint(name),), validated), ttl)
            return none(f"no SVCB record at {name}")
        if any(map(is_malformed, records.values)):  # §2.2: that rejects the whole set
            raise resolver.DnsError(f"an SVCB record at {name} is malformed")
        validated = validated and records.validated
        aliases = [record for record in records.values if record.priority == 0]
        if not aliases:
            if endpoints := _endpoints(records):
                return Lookup(Advertisement(endpoints, validated), ttl)
            return none(f"no usable SVCB record at {name}")
        target = random.choice(aliases).target  # §2.4.1: service records beside it are ignored
        if target == dns.name.root:
            return none(f"the SVCB record at {name} says that there is no service")
        name = target.to_text(omit_final_dot=True).lower()
    return none(f"the SVCB aliases of _idmx.{domain} loop or go on too long")


def _endpoints(records: resolver.Records) -> tuple[Endpoint, ...]:
    ordered = sorted(records.values, key=lambda record: (record.priority, random.random()))
    usable = filter(None, (_endpoint(record, records.owner) for record in ordered))
    return tuple(usable)[:MAX_ENDPOINTS]


def _endpoint(record: Any, owner: str) -> Endpoint | None:
    parameters = record.params
    mandatory = parameters[ParamKey.MANDATORY].keys if ParamKey.MANDATORY in parameters else ()
    if not _UNDERSTOOD.issuperset(mandatory) or ParamKey.NO_DEFAULT_ALPN in parameters:
        return None
    target = record.target.to_text(omit_final_dot=True).lower()
    if record.target == dns.name.root:
        target = owner  # §2.5.2
    port = parameters[ParamKey.PORT].port if ParamKey.PORT in parameters else 443
    hints = [
        address
        for key in (ParamKey.IPV4HINT, ParamKey.IPV6HINT)
        for address in getattr(parameters.get(key), "addresses", ())
    ]
    return Endpoint(target, port, tuple(hints)) if port and _TARGET.fullmatch(target) else None

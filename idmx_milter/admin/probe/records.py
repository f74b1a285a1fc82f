"""The SVCB record, and the servers that it leads to."""

from typing import Any

import dns.name
from dns.rdtypes.svcbbase import ParamKey

from idmx_milter.admin.probe.report import ProbeReport, Rule
from idmx_milter.discovery import svcb
from idmx_milter.discovery.endpoint import Endpoint
from idmx_milter.net import resolver
from idmx_milter.net.addresses import address_records
from idmx_milter.net.https import Peer
from idmx_milter.protocol.domain import Domain

RECORD = Rule("svcb", "discovery §2", "an SVCB record names an endpoint")
DEFAULT_ALPN = Rule("default-alpn", "discovery §4", "no record has no-default-alpn")
TARGET = Rule("explicit-target", "discovery §2.1", "each record names its target", "SHOULD")
ADDRESS = Rule("address", "discovery §2.3", "the target has an address")


async def check_records(report: ProbeReport, domain: Domain) -> tuple[Endpoint, ...]:
    report.subject = f"_idmx.{domain}"
    try:
        found = await svcb.look_up(domain)
        records = await _service_records(report.subject)
    except resolver.DnsError as error:
        report.check(RECORD, str(error))
        return ()
    report.check(RECORD, found.absence)
    if records:
        forbidden = [str(r) for r in records if ParamKey.NO_DEFAULT_ALPN in r.params]
        report.check(DEFAULT_ALPN, ", ".join(forbidden))
        report.check(TARGET, ", ".join(str(r) for r in records if r.target == dns.name.root))
    return found.advertisement.endpoints


async def _service_records(name: str) -> list[Any]:
    """As they are published, with those that a sender passes over."""
    for _ in range(svcb.MAX_ALIASES + 1):
        records = (await resolver.query(name, "SVCB")).values
        aliases = [record for record in records if record.priority == 0]
        if not aliases:
            return records
        name = aliases[0].target.to_text()
    return []


async def check_addresses(report: ProbeReport, endpoint: Endpoint) -> list[Peer]:
    report.subject = str(endpoint)
    try:
        addresses, fault = (await address_records(endpoint.target))[0], "no A or AAAA record"
    except resolver.DnsError as error:
        addresses, fault = [], str(error)
    addresses = addresses or list(endpoint.hints)
    report.check(ADDRESS, None if addresses else fault)
    return [Peer(endpoint.target, endpoint.port, address) for address in addresses]

"""RFC 9460, against a real name server."""

import asyncio
import contextlib
from pathlib import Path

import dns.flags
import dns.message
import dns.rrset
import pytest

from idmx_milter.discovery.endpoint import Advertisement, Endpoint
from idmx_milter.discovery.svcb import look_up
from idmx_milter.net import resolver
from tests.lab.nameserver import BROKEN_ZONE

H, OTHER = Endpoint("h.test"), Endpoint("other.test")

# The records of each case, with @ for its own domain, and the endpoints that they give.
CASES = {
    "plain": (["_idmx.@ SVCB 1 H.Test."], [H]),
    "port": (["_idmx.@ SVCB 1 h.test. port=8443 alpn=h3"], [Endpoint("h.test", 8443)]),
    "priority": (["_idmx.@ SVCB 20 other.test.", "_idmx.@ SVCB 3 h.test."], [H, OTHER]),
    "dot": (["_idmx.@ SVCB 1 ."], [Endpoint("_idmx.dot.test")]),
    "dot-behind-cname": (
        ["_idmx.@ CNAME svc.@.", "svc.@ SVCB 1 ."],
        [Endpoint("svc.dot-behind-cname.test")],
    ),
    "hints": (
        ["_idmx.@ SVCB 1 h.test. ipv4hint=198.51.100.9 ipv6hint=2001:db8::9"],
        [Endpoint("h.test", 443, ("198.51.100.9", "2001:db8::9"))],
    ),
    "unknown-key": (["_idmx.@ SVCB 1 h.test. key999=x"], [H]),
    "mandatory-known": (["_idmx.@ SVCB 1 h.test. mandatory=port port=443"], [H]),
    "mandatory-unknown": (
        ["_idmx.@ SVCB 1 h.test. mandatory=key999 key999=x", "_idmx.@ SVCB 2 other.test."],
        [OTHER],
    ),
    "no-default-alpn": (["_idmx.@ SVCB 1 h.test. alpn=h3 no-default-alpn"], []),
    "target-like-an-address": (["_idmx.@ SVCB 1 127.0.0.1."], []),
    "alias": (["_idmx.@ SVCB 0 a.@.", "a.@ SVCB 0 b.@.", "b.@ SVCB 1 h.test."], [H]),
    "alias-beside-service": (
        ["_idmx.@ SVCB 0 a.@.", "_idmx.@ SVCB 1 other.test.", "a.@ SVCB 1 h.test."],
        [H],
    ),
    "alias-to-host": (
        ["_idmx.@ SVCB 0 a.@.", "a.@ A 198.51.100.9"],
        [Endpoint("a.alias-to-host.test")],
    ),
    "alias-to-nothing": (["_idmx.@ SVCB 0 a.@."], []),
    "alias-to-dot": (["_idmx.@ SVCB 0 ."], []),
    "alias-loop": (["_idmx.@ SVCB 0 a.@.", "a.@ SVCB 0 _idmx.@."], []),
    "alias-chain": (
        [
            "_idmx.@ SVCB 0 0.@.",
            *(f"{n}.@ SVCB 0 {n + 1}.@." for n in range(12)),
            "12.@ SVCB 1 h.test.",
        ],
        [],
    ),
    "nodata": (['_idmx.@ TXT "v=IDMX1"'], []),
    "nxdomain": ([], []),
}


@pytest.fixture(scope="module", autouse=True)
def zone(lab):
    for name, (records, _) in CASES.items():
        sets = {}
        for record in records:
            owner, kind, value = record.replace("@", f"{name}.test").split(" ", 2)
            sets.setdefault((owner, kind), []).append(value)
        for (owner, kind), values in sets.items():
            lab.dns.set(owner, kind, *values, publish=False)
    lab.dns.negative_ttl = 77
    lab.dns.set("_idmx.ttl.test", "SVCB", "0 svc.ttl.test.", ttl=40, publish=False)
    lab.dns.set("svc.ttl.test", "SVCB", "1 h.test.", ttl=900)


@pytest.mark.parametrize("name", CASES)
def test_records(name):
    found = asyncio.run(look_up(f"{name}.test"))
    assert list(found.advertisement.endpoints) == CASES[name][1]
    assert bool(found.absence) == (not CASES[name][1])


def test_the_shortest_ttl_on_the_way_counts_and_absence_has_the_zones():
    assert asyncio.run(look_up("ttl.test")).ttl == 40
    assert asyncio.run(look_up("nxdomain.test")).ttl == 77
    assert asyncio.run(look_up("nodata.test")).ttl == 77


def test_servfail_is_an_error_and_not_an_absence():
    with pytest.raises(resolver.DnsError, match="SERVFAIL"):
        asyncio.run(look_up(BROKEN_ZONE))


def test_a_domain_too_long_for_the_prefix_has_no_record():
    domain = ".".join(["x" * 62] * 4)
    assert asyncio.run(look_up(domain)).advertisement.endpoints == ()


@pytest.mark.parametrize(
    ("on_loopback", "authentic", "validated"),
    [(True, True, True), (True, False, False), (False, True, False)],
)
def test_only_a_resolver_on_loopback_can_vouch_for_dnssec(lab, on_loopback, authentic, validated):
    address, resolv_conf = (
        "127.0.0.54" if on_loopback else lab.new_address(),
        Path("/etc/resolv.conf"),
    )

    class Vouching(asyncio.DatagramProtocol):
        def connection_made(self, transport):
            self.transport = transport

        def datagram_received(self, data, client):
            response = dns.message.make_response(dns.message.from_wire(data))
            response.answer.append(
                dns.rrset.from_text("_idmx.signed.test.", 9, "IN", "SVCB", "1 h.test.")
            )
            response.flags |= dns.flags.AD if authentic else 0
            self.transport.sendto(response.to_wire(), client)

    async def ask():
        server, _ = await asyncio.get_running_loop().create_datagram_endpoint(
            Vouching, (address, 53)
        )
        with contextlib.closing(server):
            return await look_up("signed.test")

    usual = resolv_conf.read_text()
    resolv_conf.write_text(f"nameserver {address}\n")
    try:
        assert asyncio.run(ask()).advertisement == Advertisement((H,), validated)
    finally:
        resolv_conf.write_text(usual)

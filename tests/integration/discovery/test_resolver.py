"""Name servers that are stopped, slow or odd, on the event loop that the daemons use."""

import asyncio
import contextlib
from pathlib import Path

import dns.flags
import dns.message
import dns.rcode
import dns.rdata
import dns.rrset
import pytest
import uvloop

from idmx_milter.discovery.endpoint import Endpoint
from idmx_milter.discovery.svcb import look_up
from idmx_milter.net import nameserver, resolver
from tests.lab.nameserver import ADDRESS as GOOD

FIRST = "127.0.0.54"
TARGET = b"\x01h\x04test\x00"
PORT = b"\x00\x03\x00\x02\x01\xbb"


@pytest.fixture(scope="module", autouse=True)
def zone(lab):
    lab.dns.set("h.test", "SVCB", "1 .", publish=False)
    lab.dns.set("long.test", "TXT", *(f'"{n:0200}"' for n in range(20)), publish=False)
    lab.dns.set("who.test", "TXT", '"nsd"')


@pytest.fixture
def resolv_conf(request):
    path = Path("/etc/resolv.conf")  # the lab's own
    usual = path.read_text()
    assert GOOD in usual
    yield lambda text: path.write_text(f"# {request.node.name}\n{text}\n")
    path.write_text(usual)


class Scripted(asyncio.DatagramProtocol):
    """`script(response)` fills the response in, and returns its delay, or None for silence."""

    def __init__(self, script):
        self.script, self.names = script, []

    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, client):
        response = dns.message.make_response(dns.message.from_wire(data))
        self.names.append(str(response.question[0].name))
        if (delay := self.script(response)) is not None:
            loop = asyncio.get_running_loop()
            loop.call_later(delay, self.transport.sendto, response.to_wire(), client)


def with_server(script, work):
    async def run():
        loop = asyncio.get_running_loop()
        transport, server = await loop.create_datagram_endpoint(
            lambda: Scripted(script), (FIRST, 53)
        )
        with contextlib.closing(transport):
            return await work(server)

    return uvloop.run(run())


def first_answers(response):
    name = response.question[0].name
    response.answer.append(dns.rrset.from_text(name, 9, "IN", "TXT", '"first"'))
    return 0


async def who(_=None):
    return (await resolver.query_txt("who.test"))[0][0]


@pytest.mark.parametrize(
    "before",
    ["nameserver localhost", f"nameserver {FIRST}", "nameserver fe80::1%none", "options use-vc"],
)
def test_a_line_that_leads_nowhere_is_passed_over(resolv_conf, before):
    resolv_conf(f"{before}\nnameserver {GOOD}\noptions timeout:5")
    assert uvloop.run(who()) == b"nsd"


def test_without_any_server_it_is_a_dns_error_and_no_timeout(resolv_conf):
    resolv_conf("nameserver localhost")
    with pytest.raises(resolver.DnsError, match=r"127\.0\.0\.1: Connection refused") as failure:
        uvloop.run(who())
    assert not failure.value.timed_out


def test_a_long_answer_comes_by_tcp():
    assert len(uvloop.run(resolver.query_txt("long.test"))[0]) == 20


def test_a_silent_server_is_left_out_until_it_is_back(resolv_conf, monkeypatch):
    resolv_conf(f"nameserver {FIRST}\nnameserver {GOOD}\noptions timeout:5")

    async def work(server):
        assert await who() == b"nsd"
        monkeypatch.setattr(resolver, "_PROBE_TIMEOUT", 4)  # a busy nsd is not a silent one
        assert [await who() for _ in range(4)] == [b"nsd"] * 4
        assert server.names.count("who.test.") == 1
        server.script = first_answers
        monkeypatch.setattr(nameserver, "_RECHECK_EVERY", 0)
        async with asyncio.timeout(30):
            while await who() != b"first":
                await asyncio.sleep(0.01)

    with_server(lambda _: None, work)


def test_a_server_that_is_slow_for_one_name_keeps_its_place(resolv_conf, monkeypatch):
    monkeypatch.setattr(resolver, "_PROBE_TIMEOUT", 4)
    resolv_conf(f"nameserver {FIRST}\nnameserver {GOOD}")

    def slow(response):
        return first_answers(response) + (str(response.question[0].name) == "who.test.")

    assert with_server(slow, who) == b"first"


@pytest.mark.parametrize("rcode", ["SERVFAIL", "REFUSED"])
def test_a_server_that_fails_is_followed_by_the_next(resolv_conf, rcode):
    resolv_conf(f"nameserver {FIRST}\nnameserver {GOOD}")
    assert with_server(lambda r: r.set_rcode(dns.rcode.from_text(rcode)) or 0, who) == b"nsd"


def test_a_server_that_knows_no_edns_is_asked_without(resolv_conf):
    resolv_conf(f"nameserver {FIRST}")

    def old(response):
        if response.edns < 0:
            return first_answers(response)
        response.use_edns(False)
        response.set_rcode(dns.rcode.FORMERR)
        return 0

    assert with_server(old, who) == b"first"


def look_up_with(resolv_conf, record):
    resolv_conf(f"nameserver {FIRST}")

    def serve(response):
        name = response.question[0].name
        raw = b"\0\1\0" if str(name) == "h.test." else record
        response.answer.append(dns.rrset.from_rdata(name, 9, dns.rdata.GenericRdata(1, 64, raw)))
        return 0

    return with_server(serve, lambda _: look_up("odd.test"))


@pytest.mark.parametrize("parameters", [PORT, PORT[:3]])
def test_the_parameters_of_an_alias_are_ignored(resolv_conf, parameters):
    found = look_up_with(resolv_conf, b"\0\0" + TARGET + parameters)
    assert found.advertisement.endpoints == (Endpoint("h.test"),)


@pytest.mark.parametrize("parameters", [PORT + PORT, PORT[:-1], b"\0\0\0\2\0\3"])
def test_a_malformed_record_is_reported_as_that(resolv_conf, parameters):
    with pytest.raises(resolver.DnsError, match="is malformed"):
        look_up_with(resolv_conf, b"\0\1" + TARGET + parameters)

"""pyreqwest tells some failures apart only by their text. These fail when that text changes."""

import asyncio
import socket
import ssl

import pytest

from idmx_milter.net import https
from idmx_milter.net.https import Https, NoResponse, Peer
from tests.integration.outbound.test_connections import go_away, refuse, reset
from tests.lab.answers import hang_up

TRAITS = ("not_sent", "untrusted", "timed_out", "worth_repeating")


def failure(lab, receiver, trust=True):
    async def post():
        client = Https(lab.ca.certificate if trust else None)
        peer = Peer(receiver.name, receiver.port, receiver.address)
        await client.request(peer, "POST", "/v1/messages", 60, body=b"mail")

    with pytest.raises(NoResponse) as raised:
        asyncio.run(post())
    return {trait for trait in TRAITS if getattr(raised.value, trait)}


def test_a_closed_port_proves_that_nothing_was_sent(lab):
    assert failure(lab, lab.receiver("closed.test", up=False, advertise=False)) == {"not_sent"}


def test_so_does_a_failed_handshake(lab):
    def old(context):
        context.maximum_version = ssl.TLSVersion.TLSv1_2

    assert failure(lab, lab.receiver("old.test", tls=old, advertise=False)) == {"not_sent"}


def test_so_does_a_handshake_that_times_out(lab, monkeypatch):
    monkeypatch.setattr(https, "CONNECT_TIMEOUT", 0.2)
    receiver = lab.receiver("silent.test", up=False, advertise=False)
    with socket.create_server((receiver.address, receiver.port)):
        assert failure(lab, receiver) == {"not_sent", "timed_out"}


def test_so_does_a_certificate_that_is_not_trusted(lab):
    receiver = lab.receiver("unknown.test", advertise=False)
    assert failure(lab, receiver, trust=False) == {"not_sent", "untrusted"}


@pytest.mark.parametrize("answer", [hang_up, reset, refuse, go_away])
def test_nothing_after_the_handshake_proves_it(lab, answer):
    receiver = lab.receiver(f"{answer.__name__.replace('_', '-')}.test", answer, advertise=False)
    assert failure(lab, receiver) == {"worth_repeating"}

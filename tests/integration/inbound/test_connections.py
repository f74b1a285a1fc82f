"""Connections that are silent or too many are closed, and mail still arrives."""

import contextlib
import resource
import socket

import pytest

from tests.lab import wait_for
from tests.lab.client import Connection


@pytest.fixture(scope="module")
def host(lab):
    return lab.host("b.test", receives=True)


@pytest.fixture
def links():
    with contextlib.ExitStack() as links:
        yield links


@pytest.fixture(scope="module")
def few_descriptors(host):
    """From here on the bridge has 200. It allows 75 connections."""
    host.bridge.stop()
    host.bridge.command[:0] = ["prlimit", "--nofile=200"]
    host.bridge.start()


def test_a_connection_without_a_request_is_closed_and_those_in_use_are_not(lab, host, sender):
    post = sender.post(host)
    with Connection(lab, host) as used, Connection(lab, host) as busy:
        used.request("GET", "/v1/capabilities")
        busy.write(stream := busy.begin(post), post.body[:100])
        with Connection(lab, host) as silent:
            silent.wait_for_close()
        host.wait_for_log("closed 1 connections without a request")
        assert used.request("GET", "/v1/capabilities").status == 200
        busy.write(stream, post.body[100:], end=True)
        assert busy.response(stream).results == ["accepted"]


def test_one_address_cannot_hoard_connections(lab, host, sender, links):
    source = lab.new_address()
    for _ in range(300):
        links.enter_context(socket.create_connection((host.address, 443), 30, (source, 0)))
    assert sender.deliver(host)[0] == ["accepted"]
    host.wait_for_log(f"{source} has too many connections")
    wait_for(lambda: host.bridge.descriptors() < 300, "the surplus to close", timeout=5)


def test_idle_connections_make_way_at_the_limit(lab, host, sender, links, few_descriptors):
    oldest = links.enter_context(Connection(lab, host))
    oldest.request("GET", "/v1/capabilities")
    for source in (lab.new_address(), lab.new_address()):
        for _ in range(60):
            links.enter_context(Connection(lab, host, source)).request("GET", "/v1/capabilities")
    host.wait_for_log("at the limit of connections")
    wait_for(lambda: sender.send(host, sender.post(host)).status == 200, "mail to arrive")
    assert oldest.send(sender.post(host)).results == ["accepted"]


def test_too_many_connections_leave_descriptors_for_mail(lab, host, sender, links, few_descriptors):
    source, most = lab.new_address(), 0
    for _ in range(300):
        links.enter_context(socket.create_connection((host.address, 443), 30, (source, 0)))
        most = max(most, host.bridge.descriptors())
    host.wait_for_log("at the limit of connections", source)
    assert sender.deliver(host)[0] == ["accepted"]
    assert most < 150


def test_a_bridge_out_of_descriptors_recovers(host, sender, few_descriptors):
    resource.prlimit(host.bridge.pid, resource.RLIMIT_NOFILE, (8, 200))
    with socket.create_connection((host.address, 443)):
        wait_for(lambda: "new connections wait" in host.log() + host.bridge.output())
    resource.prlimit(host.bridge.pid, resource.RLIMIT_NOFILE, (200, 200))
    assert sender.deliver(host)[0] == ["accepted"]

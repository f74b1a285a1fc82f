"""Faults that take a minute to show. They run side by side, in a file of their own."""

import threading
import time

import pytest

from tests.integration.outbound.helpers import one_request
from tests.lab import compose, new_tag, wait_for
from tests.lab.answers import accept, after


async def freeze(exchange):
    """It has the POST, and from then on answers nothing, not even a PING."""
    await exchange.complete.wait()
    exchange.connection.transport.pause_reading()


@pytest.fixture(scope="module")
def frozen(lab, sender, mx):
    first = lab.receiver("frozen.test", freeze, accept, name="one.frozen.test", mx=mx)
    second = lab.receiver("frozen.test", name="two.frozen.test")
    lab.dns.set("_idmx.frozen.test", "SVCB", f"1 {first.name}.", f"2 {second.name}.")
    sender.cli("discover", "frozen.test")
    return first, second, sender.send("bob@frozen.test", by="sendmail")


def test_a_long_pause_before_data_changes_no_key(sender, routed, frozen):
    release, tag = threading.Event(), new_tag()
    receiver = routed(after(release))
    with sender.smtp() as client:
        client.ehlo()
        client.mail("alice@a.test")
        client.rcpt(f"bob@{receiver.domain}")
        time.sleep(62)
        assert client.data(compose("alice@a.test", tag))[0] == 250  # the milter has given up
    release.set()
    sender.wait_for_log(f"bob@{receiver.domain}", "status=sent")
    [post] = receiver.posts
    assert b"(postfix-idmx)" in post.message


def test_a_timeout_on_an_open_connection_leaves_the_request_in_doubt(sender, mx, frozen):
    first, second, tag = frozen
    wait_for(lambda: sender.log_lines("bob@frozen.test", "status=sent"), timeout=90)
    assert (len(first.posts), second.posts, mx.mail(tag)) == (2, [], [])
    assert one_request(first.posts)

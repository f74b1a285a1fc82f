"""A request whose connection is dead or breaks is repeated at once, and stays in doubt."""

import asyncio
import socket
import struct
import time

import pytest
from h2.errors import ErrorCodes

from tests.integration.outbound.helpers import one_request
from tests.lab import wait_for
from tests.lab.answers import accept, hang_up, problem

LARGE = b"A line of a body that is too large to be kept in memory.\r\n" * 5000


@pytest.fixture(scope="module")
def sender(lab):
    """Within a test, nothing comes back by the schedule."""
    return lab.host("a.test", sends=True, config={"testing": {"first_retry": "10m"}})


async def refuse(exchange):
    exchange.connection.h2.reset_stream(exchange.stream_id, ErrorCodes.REFUSED_STREAM)
    exchange.connection.flush()


async def go_away(exchange):
    await exchange.complete.wait()
    exchange.connection.h2.close_connection(last_stream_id=max(exchange.stream_id - 2, 0))
    exchange.connection.flush()


async def reset(exchange):
    """As a firewall does that no longer knows the connection."""
    await exchange.complete.wait()
    link = exchange.connection.transport.get_extra_info("socket")
    link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    exchange.connection.transport.abort()


def sent_without_deferral(sender, receiver, count=1):
    address = f"@{receiver.domain}>"
    wait_for(lambda: len(sender.log_lines(address, "status=")) >= count, "the outcomes")
    assert len(sender.log_lines(address, "status=sent")) == count


def used_and_idle(sender, receiver, *bodies):
    for body in bodies:
        sender.send(f"bob@{receiver.domain}", body)
    sent_without_deferral(sender, receiver, len(bodies))
    time.sleep(1.1)


@pytest.mark.parametrize("answer", [refuse, go_away])
def test_a_large_request_that_is_turned_away(sender, routed, answer):
    receiver = routed(answer, accept)
    tag = sender.send(f"bob@{receiver.domain}", LARGE, by="sendmail")
    sent_without_deferral(sender, receiver)
    assert [post.key for post in receiver.posts] == [receiver.posts[0].key] * 2
    assert receiver.posts_of(tag)[-1].message.endswith(LARGE)


@pytest.mark.parametrize("by", ["submit", "sendmail"])
@pytest.mark.parametrize("answer", [hang_up, reset])
def test_a_connection_that_breaks_before_the_answer(sender, routed, answer, by):
    receiver = routed(answer, accept)
    sender.send(f"bob@{receiver.domain}", by=by)
    sent_without_deferral(sender, receiver)
    assert len(receiver.posts) == 2
    assert one_request(receiver.posts)


@pytest.mark.parametrize("answer", [refuse, hang_up])
def test_endless_failures_defer_the_message(sender, routed, answer):
    receiver = routed(answer)
    sender.send(f"bob@{receiver.domain}", LARGE, by="sendmail")
    sender.wait_for_deferral(f"bob@{receiver.domain}")
    assert len(receiver.posts) == 3


@pytest.mark.parametrize("by", ["submit", "sendmail"])
@pytest.mark.parametrize("answer", [refuse, hang_up, problem(503, "temporary_failure")])
def test_a_failed_request_frees_its_spool_file(sender, routed, answer, by):
    receiver = routed(answer)
    sender.send(f"bob@{receiver.domain}", LARGE * 20, by=by)
    sender.wait_for_deferral(f"bob@{receiver.domain}")
    assert not sender.milter.nameless_files(sender.state_dir)


def test_connections_that_a_nat_has_forgotten(sender, routed):
    receiver = routed()
    used_and_idle(sender, receiver, b"Hello.\r\n", LARGE)
    receiver.forget_connections()
    bodies = [LARGE, *[b"Hello.\r\n"] * 6]
    tags = [sender.send(f"bob@{receiver.domain}", body, by="sendmail") for body in bodies]
    sent_without_deferral(sender, receiver, 2 + len(tags))
    assert [len(receiver.posts_of(tag)) for tag in tags] == [1] * len(tags)


@pytest.mark.parametrize("repeat", ["cannot connect", "is refused"])
def test_a_failed_repeat_leaves_the_doubt(lab, sender, routed, repeat):
    async def reset_and_fail(exchange):
        if repeat == "cannot connect":
            first.stop_listening()
        await reset(exchange)

    first = routed(accept, reset_and_fail, problem(503, "temporary_failure"))
    second = lab.receiver(first.domain, name=f"two.{first.domain}", advertise=False)
    lab.dns.set(f"_idmx.{first.domain}", "SVCB", f"1 {first.name}.", f"2 {second.name}.")
    sender.cli("discover", first.domain)
    used_and_idle(sender, first, b"Hello.\r\n")
    sender.send(f"bob@{first.domain}", by="sendmail")
    sender.wait_for_deferral(f"bob@{first.domain}")
    sender.tool("postqueue", "-f")
    wait_for(lambda: len(sender.log_lines(f"bob@{first.domain}", "status=deferred")) > 1)
    assert not second.posts


def test_a_slow_upload_and_a_slow_answer_are_not_cut(sender, routed):
    async def stall_the_upload(exchange):
        exchange.connection.transport.pause_reading()  # a PING waits behind the body
        await asyncio.sleep(8)
        exchange.connection.transport.resume_reading()
        await accept(exchange)

    async def think(exchange):
        await asyncio.sleep(8)
        await accept(exchange)

    cases = {routed(stall_the_upload): LARGE, routed(think): b"Hello.\r\n"}
    for receiver, body in cases.items():
        sender.send(f"bob@{receiver.domain}", body, by="sendmail")
    for receiver in cases:
        sent_without_deferral(sender, receiver)
        assert len(receiver.posts) == 1


@pytest.mark.parametrize("by", ["submit", "sendmail"])
def test_a_connection_is_opened_while_postfix_hands_a_large_message_over(sender, routed, by):
    receiver = routed(accept)
    sender.send(f"bob@{receiver.domain}", by=by)
    sent_without_deferral(sender, receiver)
    asked = len(receiver.gets)
    tag = sender.send(f"bob@{receiver.domain}", 5 * LARGE, by=by)
    sent_without_deferral(sender, receiver, 2)
    [early] = wait_for(lambda: receiver.gets[asked:], "the early request")
    assert early.connection is not receiver.posts[0].connection
    assert [post.message.endswith(5 * LARGE) for post in receiver.posts_of(tag)] == [True]

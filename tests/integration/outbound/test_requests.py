"""What goes into each request, and when."""

import asyncio
import email.utils
import smtplib
import threading
import time
from collections import Counter

import pytest

from tests.lab import compose, wait_for
from tests.lab.answers import (
    PROBLEMS,
    accept,
    after,
    capabilities,
    each,
    problem,
    respond,
    result,
    results,
)
from tests.lab.awkward import AWKWARD

MEGABYTES = (b"x" * 998 + b"\r\n") * 9000


def delivered(sender, address):
    return sender.log_lines(f"to=<{address}>", "status=sent")


def test_deferred_recipients_go_again_alone_under_a_new_key(sender, routed, way_out):
    def mixed(to):
        verdicts = [
            ("accepted",),
            ("deferred", "mailbox_full"),
            ("rejected", "recipient_not_found"),
        ]
        return [
            result(*each) for each in reversed([(a, *v) for a, v in zip(to, verdicts, strict=True)])
        ]

    receiver = routed(results(mixed), accept)
    a, b, c = (f"{user}@{receiver.domain}" for user in "abc")
    tag = sender.send([a, b, c])
    [bounce] = sender.wait_for_mail(tag)
    sender.drain()
    assert [block["Final-Recipient"] for block in bounce.report] == [f"rfc822; {c}"]
    assert [post.envelope["to"] for post in receiver.posts] == [[a, b, c], [b]]
    assert receiver.posts[0].key != receiver.posts[1].key
    assert [len(delivered(sender, address)) for address in (a, b, c)] == [1, 1, 0]


def test_the_transport_recognises_whatever_the_milter_has_tried(sender, routed):
    sender.configure(outbound={"direct": "auto"})
    messages = [compose("alice@a.test", "x", **parts) for parts in AWKWARD.values()]
    messages += [
        b"Subject: no empty line\r\n",
        b"no header at all\r\n",
        b"\r\nonly a body\r\n",
        b"",
    ]
    messages += [b"Subject: a\0b\r\n\r\nbare\nLF and bare\rCR\r\r\n\r\n\r\n"]
    seen = set()

    async def lose_the_first_answer(exchange):
        await exchange.complete.wait()
        answer = accept if exchange.key in seen else respond(502)
        seen.add(exchange.key)
        await answer(exchange)

    receiver = routed(lose_the_first_answer)
    with sender.smtp() as client:
        client.ehlo()
        for number, message in enumerate(messages):
            client.mail("alice@a.test")
            client.rcpt(f"user{number}@{receiver.domain}")
            client.send(b"BDAT %d LAST\r\n%s" % (len(message), message))
            assert client.getreply()[0] == 250
    sender.drain()
    assert all(b"(postfix-idmx)" in post.message for post in receiver.posts)
    requests = Counter((post.key, bytes(post.body)) for post in receiver.posts)
    assert list(requests.values()) == [2] * len(messages)


def test_short_results_repeat_the_request_for_the_rest(sender, routed, way_out):
    receiver = routed(results(lambda to: [result(to[0])]), accept)
    a, b = (f"{user}@{receiver.domain}" for user in "ab")
    sender.send([a, b])
    sender.drain()
    first, second = receiver.posts
    assert (first.key, first.body) == (second.key, second.body)
    wait_for(lambda: delivered(sender, b))
    assert [len(delivered(sender, address)) for address in (a, b)] == [1, 1]


def test_recipients_over_the_limit_are_split(sender, routed, way_out):
    receiver = routed(capabilities=capabilities(max_recipients=100))
    recipients = [f"user{number}@{receiver.domain}" for number in range(230)]
    sender.send(recipients)
    sender.drain()
    assert [len(post.envelope["to"]) for post in receiver.posts] == [100, 100, 30]
    assert len({post.key for post in receiver.posts}) == 3
    assert sorted(to for post in receiver.posts for to in post.envelope["to"]) == sorted(recipients)


def test_a_message_that_comes_in_several_transactions_reaches_each_once(sender, routed):
    sender.postconf(idmx_destination_recipient_limit=2)
    sender.reload_postfix()
    receiver = routed(problem(503, "temporary_failure"), accept)
    recipients = [f"user{number}@{receiver.domain}" for number in range(5)]
    sender.send(recipients, by="sendmail")
    sender.drain()
    sender.postconf(idmx_destination_recipient_limit=1000)
    sender.reload_postfix()
    accepted = [to for post in receiver.posts[1:] for to in post.envelope["to"]]
    assert sorted(accepted) == recipients


async def wait_until_a_date(exchange):
    dates = {
        name: email.utils.formatdate(time.time() + ahead, usegmt=True)
        for name, ahead in (("date", 0), ("retry-after", 4))
    }
    await problem(503, "temporary_failure", dates)(exchange)


def test_the_receivers_wait_is_a_lower_bound_even_for_a_flush(sender, routed):
    waits = [
        problem(429, "rate_limited", {"retry-after": "3"}),
        wait_until_a_date,
        each("deferred", "mailbox_full", retry_after=3),
    ]
    receivers = [routed(answer, accept) for answer in waits]
    sender.send([f"bob@{receiver.domain}" for receiver in receivers])
    sender.wait_for_log(f"bob@{receivers[0].domain}", "status=deferred")
    sender.tool("postqueue", "-f")
    sender.drain()
    for receiver in receivers:
        first, second = receiver.posts
        assert second.at - first.at >= 3


def test_a_flush_is_an_attempt_and_holding_is_not(sender, routed, way_out):
    sender.configure(testing={"first_retry": "1h"})
    receiver = routed(problem(503, "temporary_failure"), accept)
    sender.send(f"bob@{receiver.domain}")
    sender.wait_for_deferral(f"bob@{receiver.domain}", "temporary_failure")
    assert len(receiver.posts) == 1
    sender.tool("postqueue", "-f")
    sender.drain()
    sender.configure(testing={"first_retry": "1s"})
    assert len(receiver.posts) == 2


def test_a_receivers_text_stays_text(sender, routed, way_out):
    detail = "100% %s full\r\n250 2.0.0 Ok\r\nX-Injected: yes \x1b[31m ü"
    refusal = {"type": PROBLEMS + "policy_rejected", "detail": detail, "request_id": "r-1\nfake"}
    receiver = routed(each("rejected", problem=refusal))
    expected = "100% %s full 250 2.0.0 Ok X-Injected: yes ?[31m ? (request r-1 fake), id "
    if way_out == "milter":
        with pytest.raises(smtplib.SMTPDataError) as refused:
            sender.send(f"bob@{receiver.domain}")
        assert refused.value.smtp_error.decode().endswith(expected + receiver.posts[0].key)
    else:
        [bounce] = sender.wait_for_mail(sender.send(f"bob@{receiver.domain}"))
        assert bounce.report[0]["Diagnostic-Code"].endswith(expected + receiver.posts[0].key)
    sender.wait_for_log(f"to=<bob@{receiver.domain}>", expected)


@pytest.mark.parametrize(
    ("status", "identifier", "dsn"),
    [(413, "message_too_large", "5.3.4"), (401, "invalid_signature", "5.7.7")],
)
def test_a_refusal_in_mid_upload_bounces_and_spares_other_streams(
    sender, routed, mx, status, identifier, dsn
):
    async def refuse_at_once(exchange):
        await exchange.respond(status, {"type": PROBLEMS + identifier})
        exchange.connection.h2.reset_stream(exchange.stream_id)
        exchange.connection.flush()

    release = threading.Event()
    receiver = routed(after(release), refuse_at_once)
    sender.send(f"other@{receiver.domain}", by="sendmail")
    wait_for(lambda: receiver.posts)
    tag = sender.send(f"bob@{receiver.domain}", MEGABYTES, by="sendmail")
    [bounce] = sender.wait_for_mail(tag)
    release.set()
    sender.drain()
    assert bounce.report[0]["Status"] == dsn
    assert len(receiver.posts) == 2
    assert delivered(sender, f"other@{receiver.domain}")
    assert not mx.mail(tag)


def test_a_goaway_lets_requests_in_flight_finish(sender, routed, mx):
    release = threading.Event()

    async def go_away(exchange):
        await exchange.complete.wait()
        # h2 would close the connection with it, so the frame is written by hand.
        payload = exchange.stream_id.to_bytes(4) + bytes(4)
        exchange.connection.transport.write(len(payload).to_bytes(3) + b"\x07" + bytes(5) + payload)
        await asyncio.sleep(0.1)
        release.set()
        await accept(exchange)

    receiver = routed(*[after(release)] * 4, go_away, accept)
    tags = [sender.send(f"bob@{receiver.domain}", by="sendmail") for _ in range(8)]
    sender.drain()
    assert [len({post.key for post in receiver.posts_of(tag)}) for tag in tags] == [1] * 8
    assert len(delivered(sender, f"bob@{receiver.domain}")) == 8
    assert not any(mx.mail(tag) for tag in tags)


def test_mail_that_we_cannot_sign_goes_by_smtp_at_once(lab, sender, routed, mx, way_out):
    receiver = routed()
    tag = sender.send(f"bob@{receiver.domain}", sender="someone@forwarded.test")
    mx.wait_for_mail(tag)
    sender.wait_for_log(f"bob@{receiver.domain}", "there is no signing key for forwarded.test")
    published = sender.cli("key", "show").stdout
    for records, reason in (
        ([], "no IDMX key record"),
        ([f'"v=IDMX1; k=ed25519; p={"A" * 43}="'], "another key"),
    ):
        lab.dns.set("s1._idmxkey.a.test", "TXT", *records)
        sender.milter.reload()
        mx.wait_for_mail(sender.send(f"bob@{receiver.domain}"))
        sender.wait_for_log(f"bob@{receiver.domain}", "handed to SMTP", reason)
    sender.publish_records(published)
    sender.milter.reload()
    assert receiver.posts == []


def test_identical_messages_are_each_delivered(sender, routed, way_out):
    receiver = routed()
    for _ in range(3):
        sender.submit(f"bob@{receiver.domain}", b"Message-ID: <same@a.test>\r\n\r\nAgain.\r\n")
    sender.drain()
    assert len({post.key for post in receiver.posts}) == 3

"""Each answer that a receiver can give, to the milter and to the transport.

All messages are sent at once, and each test then looks at what became of its own.
"""

import asyncio
import email.utils
import smtplib
import ssl
from dataclasses import dataclass, field

import pytest

from tests.lab import compose, new_tag, wait_for
from tests.lab.answers import (
    LOST_ATTEMPT,
    accept,
    capabilities,
    each,
    hang,
    hang_up,
    problem,
    respond,
    result,
    results,
)

WAYS_OUT = {"milter": "auto", "transport": "off"}
IDMX, SMTP, EXPIRED = "idmx", "smtp", "5.4.7"
SAME, NEW = "the same key and bytes", "a new key"
LONG_AGO = {"date": "Thu, 01 Jan 2026 00:00:00 GMT"}


async def drip(exchange):
    exchange.start(200)
    for _ in range(1000):
        await exchange.write(b" ")
        await asyncio.sleep(0.2)


async def endless(exchange):
    exchange.start(200)
    for _ in range(10_000):
        await exchange.write(b" " * 65536)
        await asyncio.sleep(0)


async def accept_in_german(exchange):
    await exchange.complete.wait()
    document = {"results": list(map(result, exchange.envelope["to"]))}
    await exchange.respond(200, document, {"server": b"M\xfcller"})


async def from_a_cache(exchange):
    await capabilities({"date": email.utils.formatdate(usegmt=True), "age": "1800"})(exchange)


def only_tls_1_2(context):
    context.maximum_version = ssl.TLSVersion.TLSv1_2


@dataclass
class Case:
    answers: list
    end: str  # IDMX, SMTP, or the status of the bounce
    posts: int | None = 1  # None: as many as the schedule brings, but more than one
    repeats: str | None = None
    options: dict = field(default_factory=dict)

    @property
    def runs_out(self):
        """Whether it needs the end of the fallback window, or the give-up time."""
        return self.end == EXPIRED or (self.end == SMTP and self.posts != 1)


def retried(answer, repeats=SAME):
    return Case([answer, accept], IDMX, 2, repeats)


def never_posted(**options):
    return Case([accept], SMTP, 0, options=options)


CASES = {
    "accepted": Case([accept], IDMX),
    "header-not-ascii": Case([accept_in_german], IDMX),
    "cached-capabilities": Case([accept], IDMX, options={"capabilities": from_a_cache}),
    "invalid-request": Case([problem(400, "invalid_request")], "5.5.2"),
    "invalid-signature": Case([problem(401, "invalid_signature")], "5.7.7"),
    "policy-rejected": Case([problem(403, "policy_rejected")], "5.7.1"),
    "idempotency-conflict": Case([problem(409, "idempotency_conflict")], "5.5.0"),
    "message-too-large": Case([problem(413, "message_too_large")], "5.3.4"),
    "unknown-4xx": Case([problem(422, "something_new")], "5.0.0"),
    "clock-off": Case([problem(401, "invalid_signature", LONG_AGO)], "5.7.7"),
    "recipient-not-found": Case([each("rejected", "recipient_not_found")], "5.1.1"),
    "recipient-policy": Case([each("rejected", "policy_rejected")], "5.7.1"),
    "recipient-unknown-problem": Case([each("rejected", "something_new")], "5.0.0"),
    "unsupported-version": Case([problem(404, "unsupported_version", versions=["v2"])], SMTP),
    "rate-limited": retried(problem(429, "rate_limited")),
    "temporary-failure": retried(problem(503, "temporary_failure")),
    "unknown-5xx": retried(problem(507, "something_new")),
    "bare-502": retried(respond(502, b"Bad Gateway")),
    "redirect": retried(respond(307, headers={"location": "/elsewhere"})),
    "no-content": retried(respond(204)),
    "connection-lost": retried(hang_up),
    "repeats-lost": Case([*LOST_ATTEMPT, accept], IDMX, 4, SAME),
    "not-json": retried(respond(200, b"OK")),
    "no-results": retried(respond(200, {})),
    "empty-results": retried(results(lambda to: [])),
    "result-for-another": retried(results(lambda to: [result("eve@elsewhere.test")])),
    "silence": retried(hang),
    "drip": retried(drip),
    "endless": retried(endless),
    "bare-403": retried(respond(403, b"<html>")),
    "bare-404": retried(respond(404, b"<html>")),
    "mailbox-full": retried(each("deferred", "mailbox_full"), NEW),
    "recipient-rate-limited": retried(each("deferred", "rate_limited"), NEW),
    "recipient-temporary": retried(each("deferred", "temporary_failure"), NEW),
    "unknown-status": retried(each("pondering"), NEW),
    "always-503": Case([problem(503, "temporary_failure")], SMTP, None, SAME),
    "always-lost": Case([hang_up], SMTP, None, SAME),
    "always-429": Case([problem(429, "rate_limited")], EXPIRED, None, SAME),
    "429-then-503": Case([problem(429, "rate_limited"), respond(503)], EXPIRED, None, SAME),
    "always-full": Case([each("deferred", "mailbox_full")], EXPIRED, None, NEW),
    "always-413": Case([respond(413, b"<html>")], SMTP, None, SAME),
    "always-308": Case([respond(308, headers={"location": "/"})], SMTP, None, SAME),
    "maintenance-page": Case([respond(200, b"<html>")], SMTP, None, SAME),
    "wait-a-week": Case([problem(429, "rate_limited", {"retry-after": "604800"})], EXPIRED),
    "refused-connection": never_posted(up=False),
    "old-tls": never_posted(tls=only_tls_1_2),
    "wrong-certificate": never_posted(certificate="elsewhere.test"),
    "no-capabilities": never_posted(capabilities=respond(404)),
    "bad-capabilities": never_posted(capabilities=respond(200, {"max_message_size": "big"})),
    "receiver-clock-off": never_posted(capabilities=capabilities(LONG_AGO)),
    "only-v2": never_posted(capabilities=capabilities(versions=["v2"])),
    "v1-retired": never_posted(capabilities=problem(404, "unsupported_version", versions=["v2"])),
    "over-advertised-size": Case(
        [accept], "5.3.4", 0, options={"capabilities": capabilities(max_message_size=99)}
    ),
}


@dataclass
class Sent:
    sender: object
    receiver: object
    tag: str
    queue_id: str | None = None
    refusal: bytes | None = None


@pytest.fixture(scope="module")
def sent(lab, mx):
    # Two schedules, so that on a slow machine no time runs out by accident.
    short = {"fallback_window": "6s", "give_up": "12s"}
    senders = {
        False: lab.host("patient.test", sends=True, config={"testing": {"request_timeout": "4s"}}),
        True: lab.host("hasty.test", sends=True, config={"testing": short}),
    }
    sent = {}
    for way_out, direct in WAYS_OUT.items():
        for name, case in CASES.items():
            options = dict(case.options)
            if other := options.pop("certificate", None):
                options["certificate"] = lab.ca.issue(lab.directory / other, other)
            receiver = lab.receiver(
                f"{name}.{way_out}.test", *case.answers, mx=mx, publish=False, **options
            )
            sent[name, way_out] = Sent(senders[case.runs_out], receiver, new_tag())
        lab.dns.publish()
        for sender in senders.values():
            sender.configure(outbound={"direct": direct})
            own = [s for (_, d), s in sent.items() if d == way_out and s.sender is sender]
            sender.cli("discover", *(message.receiver.domain for message in own))
            for message in own:
                submit(message)
    return sent


def submit(message):
    content = compose(f"alice@{message.sender.domain}", message.tag)
    try:
        message.queue_id = message.sender.submit(f"bob@{message.receiver.domain}", content)
    except smtplib.SMTPDataError as error:
        message.refusal = b"%d %s" % (error.smtp_code, error.smtp_error)


@pytest.mark.parametrize("way_out", WAYS_OUT)
@pytest.mark.parametrize("name", CASES)
def test_answer(sent, mx, name, way_out):
    case, message = CASES[name], sent[name, way_out]
    sender, posts = message.sender, message.receiver.posts
    if way_out == "milter" and case.end not in (IDMX, SMTP, EXPIRED):
        assert message.refusal.startswith(f"550 {case.end} ".encode())
    else:
        wait_for(lambda: sender.log_lines(f"{message.queue_id}: removed"), "the end", timeout=60)
        if case.end == IDMX:
            assert sender.log_lines(message.queue_id, "status=sent", f"id {posts[-1].key}")
        elif case.end == SMTP:
            mx.wait_for_mail(message.tag)
        else:
            [bounce] = sender.wait_for_mail(message.tag)
            assert [block["Status"] for block in bounce.report] == [case.end]
    assert len(mx.mail(message.tag)) == (case.end == SMTP)
    assert case.end.startswith("5.") or not sender.mail(message.tag)
    assert len(posts) == case.posts or (case.posts is None and len(posts) > 1)
    if case.repeats == SAME:
        assert len({(post.key, bytes(post.body)) for post in posts}) == 1
    elif case.repeats == NEW:
        assert len({post.key for post in posts}) == len(posts)
    if posts:
        assert (b"(postfix-idmx)" in posts[0].message) == (way_out == "milter")

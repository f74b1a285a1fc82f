"""Our own limits on requests in flight delay mail, and do nothing else to it."""

import asyncio
import itertools
import threading

from idmx_milter.outbound.delivery.pacing import (
    MAX_IN_FLIGHT,
    MAX_IN_FLIGHT_AT_ADDRESS,
)
from tests.lab import wait_for
from tests.lab.answers import accept, after


def test_waiting_for_a_slot_is_no_failure_and_ends_when_one_is_free(sender, routed, mx):
    release = threading.Event()
    # No retry falls due in time, and any failure would lead straight to SMTP.
    testing = {"first_retry": "10m", "fallback_window": "0.1s"}
    sender.configure(outbound={"direct": "off"}, testing=testing)
    receiver = routed(after(release))
    tags = [sender.send(f"bob@{receiver.domain}") for _ in range(2 * MAX_IN_FLIGHT + 10)]
    sender.wait_for_log(receiver.domain, "requests unanswered")
    release.set()
    sender.drain(timeout=90)
    assert [len(receiver.posts_of(tag)) for tag in tags] == [1] * len(tags)
    assert not mx.mail()


def test_a_receiver_that_answers_gets_more_requests_at_once(sender, routed):
    changes = []

    async def after_a_round_trip(exchange):
        changes.append(1)
        await asyncio.sleep(1)
        changes.append(-1)
        await accept(exchange)

    receiver = routed(after_a_round_trip)
    sender.postconf(smtpd_helo_restrictions="static:HOLD")
    sender.reload_postfix()
    for _ in range(120):
        sender.send(f"bob@{receiver.domain}")
    sender.postconf(smtpd_helo_restrictions="")
    sender.reload_postfix()
    sender.tool("postsuper", "-H", "ALL")
    sender.tool("postqueue", "-f")
    sender.drain(timeout=90)
    assert changes.index(-1) <= MAX_IN_FLIGHT
    assert MAX_IN_FLIGHT < max(itertools.accumulate(changes)) <= MAX_IN_FLIGHT_AT_ADDRESS


def test_one_message_to_many_domains_behind_one_bridge_is_not_refused(lab, sender):
    domains = [f"d{number}.hosted.test" for number in range(200)]
    lab.dns.set("*.hosted.test", "SVCB", "1 idmx.provider.test.", publish=False)
    config = {"inbound": {"domains": domains}}
    provider = lab.host("provider.test", receives=True, catch_all=True, config=config)
    sender.configure(outbound={"direct": "auto"})
    sender.cli("discover", *domains)
    tag = sender.send([f"bob@{domain}" for domain in domains])
    wait_for(lambda: len(provider.mail(tag)) == len(domains), timeout=90)
    assert all(mail.by_idmx for mail in provider.mail(tag))
    assert not provider.log_lines("reject:")

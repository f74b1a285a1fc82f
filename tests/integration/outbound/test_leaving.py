"""A domain whose endpoint is no longer its own, or is dead, does not keep its mail waiting."""

import pytest

from tests.lab import wait_for
from tests.lab.answers import accept, capabilities, problem
from tests.lab.clock import REAL_SCHEDULE, Clock

PINNING = {"capabilities": capabilities({"cache-control": "no-store"}, discovery_pin_max_age=86400)}
REFUSAL = problem(403, "policy_rejected")


@pytest.fixture(scope="module")
def clock(lab):
    return Clock(lab)


@pytest.fixture(scope="module")
def sender(lab, clock):
    return lab.host("a.test", sends=True, command=clock.command, config=REAL_SCHEDULE)


def discovered(sender, receiver):
    return sender.cli_json("discover", receiver.domain)[0]


def test_only_a_record_renews_a_pin(lab, sender, routed):
    receiver = routed(**PINNING)
    pinned_until = discovered(sender, receiver)["pinned_until"]
    lab.dns.set(f"_idmx.{receiver.domain}", "SVCB")
    later = discovered(sender, receiver)
    assert (later["route"], later["pinned_until"]) == ("idmx", pinned_until)


def test_a_403_without_a_record_drops_the_pin_and_bounces_nothing(lab, sender, routed, mx, way_out):
    receiver = routed(REFUSAL, **PINNING)
    lab.dns.set(f"_idmx.{receiver.domain}", "SVCB")
    assert discovered(sender, receiver)["pinned_until"]
    tag = sender.send(f"bob@{receiver.domain}")
    mx.wait_for_mail(tag)
    later = discovered(sender, receiver)
    assert (later["route"], later["pinned_until"], len(receiver.posts)) == ("smtp", None, 1)
    assert not sender.mail(tag)


def test_a_dead_endpoint_without_a_pin_leaves_the_rollout_until_it_is_back(
    sender, routed, mx, clock
):
    dead, pinned = routed(accept, up=False), routed(**PINNING)
    pinned.down()
    tags = [sender.send(f"bob@{each.domain}") for each in (dead, pinned)]
    for each in (dead, pinned):
        sender.wait_for_deferral(f"bob@{each.domain}")
    clock.advance(2 * 3600 + 60)
    for tag in tags:
        mx.wait_for_mail(tag)
    sender.wait_for_log(dead.domain, "SMTP: its endpoint has failed for a whole fallback")
    mx.wait_for_mail(sender.send(f"carol@{dead.domain}"))
    sender.send(f"carol@{pinned.domain}")
    sender.wait_for_deferral(f"carol@{pinned.domain}")
    wait_for(lambda: dead.domain not in sender.routes())
    dead.up()
    clock.advance(3600)
    wait_for(lambda: dead.domain in sender.routes(), "the route to return without any mail")
    tag = sender.send(f"dave@{dead.domain}")
    wait_for(lambda: dead.posts_of(tag))


def test_a_settled_header_is_gone_from_the_ledgers_files(sender, routed):
    def readable():
        files = (sender.state_dir / "outbound").glob("ledger.sqlite*")
        return any(b"confidential" in file.read_bytes() for file in files)

    receiver = routed(problem(429, "rate_limited"), accept)
    sender.send(f"bob@{receiver.domain}", headers=b"X-Secret: confidential\r\n" * 1000)
    sender.wait_for_deferral(f"bob@{receiver.domain}")
    assert readable()
    sender.tool("postqueue", "-f")
    sender.wait_for_log(f"bob@{receiver.domain}", "status=sent")
    wait_for(lambda: not readable(), "the header to be erased")

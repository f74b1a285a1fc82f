"""The milter's clock jumps ahead for a moment."""

import pytest

from tests.lab import wait_for
from tests.lab.answers import accept, problem
from tests.lab.clock import Clock

DAY = 86_400
THROTTLE = problem(429, "rate_limited")


@pytest.fixture(scope="module")
def clock(lab):
    return Clock(lab)


@pytest.fixture(scope="module")
def sender(lab, clock):
    return lab.host(
        "a.test", sends=True, command=clock.command, config={"testing": {"first_retry": "1h"}}
    )


def test_fresh_mail_gets_an_attempt_instead_of_expiring(sender, routed, clock):
    receiver = routed(THROTTLE, accept)
    tag = sender.send(f"bob@{receiver.domain}")
    sender.wait_for_deferral(f"bob@{receiver.domain}")
    clock.set_ahead(6 * DAY)
    sender.drain()
    clock.set_ahead(0)
    assert len(receiver.posts) == 2
    assert not sender.mail(tag)


def test_mail_that_was_deferred_meanwhile_does_not_sleep_for_days(sender, routed, clock):
    clock.set_ahead(6 * DAY)
    receiver = routed(THROTTLE, accept)
    sender.send(f"bob@{receiver.domain}")
    sender.wait_for_deferral(f"bob@{receiver.domain}")
    clock.set_ahead(0)
    sender.drain()
    assert len(receiver.posts) == 2
    # Nor does the route count as too new for the milter.
    wait_for(
        lambda: (
            sender.send(f"carol@{receiver.domain}")
            and b"(postfix-idmx)" in receiver.posts[-1].message
        )
    )


def test_a_receiver_that_doubts_our_clock_is_no_last_attempt(lab, sender, clock):
    """A real bridge, since it refuses a signature from the future."""
    receiver = lab.host("b.test", receives=True)
    receiver.postconf(smtpd_recipient_restrictions="inline:{{bob@b.test = 452 4.2.2 full}}")
    receiver.reload_postfix()
    sender.cli("discover", "b.test")
    tag = sender.send("bob@b.test")
    sender.wait_for_deferral("bob@b.test")
    receiver.postconf(smtpd_recipient_restrictions="")
    receiver.reload_postfix()
    clock.set_ahead(6 * DAY)
    sender.wait_for_deferral("bob@b.test", "seconds apart")
    clock.set_ahead(0)
    receiver.wait_for_mail(tag)

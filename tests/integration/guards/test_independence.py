"""Other mail never depends on us, and costs us nothing."""

import signal
import time

import pytest

from tests.lab import OUTSIDE, answers
from tests.lab.scene import LOCAL, MILTER, SMTP, TRANSPORT


def assert_other_mail_flows(scene):
    assert scene.way("bob@plain.test") == SMTP
    assert scene.way("bob@plain.test", by="sendmail") == SMTP
    assert scene.way("bob@a.test", source=OUTSIDE, sender="carol@plain.test") == LOCAL


def test_mail_flows_with_all_our_processes_killed(scene, host, peer):
    for daemon in host.daemons:
        daemon.kill()
    try:
        assert_other_mail_flows(scene)
        assert scene.way(f"bob@{scene.new_domain()}") == SMTP
        tag = host.send(f"waits@{peer}", by="sendmail")
        host.wait_for_deferral(f"waits@{peer}")
    finally:
        for daemon in host.daemons:  # over the socket files that they left, under umask 077
            daemon.start()
    host.reload_postfix()  # or Postfix remembers the failed lookup for 30 seconds
    assert scene.ways(tag) == {f"waits@{peer}": TRANSPORT}
    assert scene.way(f"bob@{peer}") == MILTER


def test_a_frozen_milter_is_passed_over(scene, host):
    host.milter.signal(signal.SIGSTOP)
    try:
        outbound = host.send("bob@plain.test", by="sendmail")
        with host.smtp(OUTSIDE) as client:  # greeted once our timeout is over
            assert not client.sendmail("carol@plain.test", "bob@a.test", b"\r\nIn.")
        assert scene.ways(outbound) == {"bob@plain.test": SMTP}
        # Postfix's own timeout for a milter is 30 seconds.
        delay = host.wait_for_log("to=<bob@plain.test>", "status=sent").split("delay=")[1]
        assert 3 < float(delay.partition(",")[0]) < 25
    finally:
        host.milter.signal(signal.SIGCONT)


def test_a_frozen_policy_daemon_is_not_asked_about_other_mail(scene, host, peer):
    host.policy.signal(signal.SIGSTOP)
    try:
        assert_other_mail_flows(scene)
    finally:
        host.policy.kill()  # after five seconds it would have ended itself
        host.policy.start()


def test_inbound_spam_makes_us_look_nothing_up(scene, host, peer):
    """A lookup of any of these domains would find IDMX, and leave a route."""
    routes, requests = host.routes(), len(scene.receiver.gets + scene.receiver.posts)
    with host.smtp(OUTSIDE) as client:
        for domain in [peer, *(scene.new_domain() for _ in range(5))]:
            refused = client.sendmail(f"spam@{domain}", ["bob@a.test", f"x@{domain}"], b"\r\nBuy")
            assert list(refused) == [f"x@{domain}"]
    assert len(scene.receiver.gets + scene.receiver.posts) == requests
    later = scene.routed_domain()  # by then any earlier lookup has ended
    assert host.routes() == routes | {later}


@pytest.mark.parametrize("paused", ["smtp", "smtp idmx"])
def test_our_retries_do_not_break_through_defer_transports(scene, host, paused):
    domain = scene.routed_domain()
    with scene.answering(answers.problem(503, "temporary_failure")):
        tag = host.send(f"bob@{domain}")
        host.wait_for_deferral(f"bob@{domain}")
        with scene.changed(defer_transports=paused):
            mixed = host.send([f"carol@{domain}", "carol@plain.test"])
            host.wait_for_deferral("carol@plain.test", "deferred transport")
            tried = len(scene.receiver.posts)
            time.sleep(4)  # nothing may happen, although retries of both messages fall due
            assert not scene.mx.mail(tag) + scene.mx.mail(mixed) + scene.receiver.posts[tried:]

"""Other mail costs us nothing, and we do not disturb it."""

import time

import pytest

from tests.lab import OUTSIDE, answers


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

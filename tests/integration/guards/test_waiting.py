"""The milter keeps people waiting for a moment, and programs not at all."""

import asyncio
import threading
import time

from idmx_milter.config.load import LONGEST_WAIT
from idmx_milter.outbound.milter.allowance import PAUSE
from tests.lab import OUTSIDE, answers, compose, new_tag, wait_for
from tests.lab.scene import MILTER, TRANSPORT


def accept_after(seconds):
    async def answer(exchange):
        await asyncio.sleep(seconds)
        await answers.accept(exchange)

    return answer


def ways(scene, tags):
    return [way for tag in tags for way in scene.ways(tag).values()]


def test_a_client_that_sends_without_a_pause_is_served_from_the_queue(scene, host, peer):
    with scene.configured(testing={"wait_allowance": None}), scene.answering(accept_after(0.4)):
        time.sleep(PAUSE)
        tags = [host.send(f"bob@{peer}") for _ in range(4)]
        tags.append(host.send(f"bob@{peer}", source="127.0.0.2"))
        unknown = scene.new_domain()
        host.send(f"bob@{unknown}")
        scene.wait_for_route(unknown)
        time.sleep(PAUSE)
        tags.append(host.send(f"bob@{peer}"))
        assert ways(scene, tags) == [MILTER, TRANSPORT, TRANSPORT, TRANSPORT, MILTER, MILTER]


def test_nobody_waits_for_a_domain_that_was_lately_slow_until_it_is_quick_again(
    scene, host, domain
):
    usual_wait = scene.configured(testing={"longest_wait": None})
    with usual_wait, scene.answering(accept_after(LONGEST_WAIT + 0.5)):
        scene.way(f"bob@{domain}")
    assert scene.way(f"bob@{domain}") == TRANSPORT
    scene.wait_for_way(domain, MILTER)


def test_a_client_with_a_short_timeout_outlasts_a_hanging_receiver(scene, host, domain):
    answered, tag = threading.Event(), new_tag()
    recipients = [f"bob@{domain}", f"bob@{scene.new_domain()}", "bob@plain.test"]
    with scene.configured(testing={"longest_wait": None}), scene.answering(answers.after(answered)):
        with host.smtp() as client:
            client.sock.settimeout(5)  # Ruby's default
            client.sendmail("alice@a.test", recipients, compose("alice@a.test", tag))
        answered.set()
        assert sorted(scene.ways(tag)) == sorted(recipients)


def test_a_domain_that_only_aliases_lead_to_is_found_by_its_first_message(scene, host):
    virtual, nested, local, early = (scene.new_domain() for _ in range(4))
    lines = f"fwd@a.test bob@{virtual}, team@a.test\nteam@a.test carol@{nested}"
    table = host.table("virtual", f"{lines}\nearly@a.test bob@{early}")
    aliases = host.table("aliases", f"staff Dave <dave@{local}>, |/bin/true", "texthash")
    main = {"mydestination": "local.a.test", "alias_maps": aliases, "recipient_delimiter": "+"}
    with scene.changed(virtual_alias_maps=table, **main):
        wait_for(lambda: host.send("early@a.test") and early in host.routes(), "the new settings")
        host.send("fwd+tag@a.test", sender="x@plain.test", source=OUTSIDE)
        host.send("staff@local.a.test", by="sendmail")
        wait_for(lambda: {virtual, nested, local} <= host.routes(), timeout=120)
        scene.drain()
        wait_for(lambda: set(scene.ways(host.send("fwd@a.test")).values()) == {TRANSPORT})

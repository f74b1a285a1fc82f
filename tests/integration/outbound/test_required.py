"""Our mail to a domain in outbound.require goes by IDMX, or waits and then bounces."""

import urllib.request

import pytest

from tests.lab import wait_for
from tests.lab.answers import accept, capabilities
from tests.lab.clock import REAL_SCHEDULE, Clock
from tests.lab.lab import OUTSIDE

REQUIRED = ["up.test", "stripped.test", "blocked.test", "v2.test", "xn--bcher-kva.test"]
DAY = 86_400


@pytest.fixture(scope="module")
def clock(lab):
    return Clock(lab)


@pytest.fixture(scope="module")
def up(lab, mx):
    lab.receiver("stripped.test", mx=mx, advertise=False)
    lab.receiver("blocked.test", mx=mx, up=False)
    lab.receiver("v2.test", mx=mx, capabilities=capabilities(versions=["v2"]))
    lab.receiver("xn--bcher-kva.test", mx=mx, advertise=False)
    return lab.receiver("up.test", accept, mx=mx)


@pytest.fixture(scope="module")
def sender(lab, clock, up):
    outbound = {"require": [*REQUIRED[:-1], "Bücher.test."], "only": ["other.test"]}
    config = REAL_SCHEDULE | {"outbound": outbound, "metrics": {"listen": "127.0.0.1:9464"}}
    main = {"virtual_alias_maps": "inline:{forward@a.test=bob@stripped.test}"}
    host = lab.host("a.test", sends=True, command=clock.command, config=config, main=main)
    wait_for(lambda: host.routes() >= set(REQUIRED))
    return host


def waiting():
    metrics = urllib.request.urlopen("http://127.0.0.1:9464/metrics").read().decode()
    return float(metrics.split("\nidmx_required_waiting ")[1].split()[0])


def test_it_goes_by_idmx_whatever_the_rollout(sender, up, way_out):
    tag = sender.send("bob@up.test")
    wait_for(lambda: up.posts_of(tag))


def test_mail_that_is_not_ours_goes_by_smtp(sender, mx):
    mx.wait_for_mail(sender.send("forward@a.test", sender="x@far.test", source=OUTSIDE))
    mx.wait_for_mail(sender.send("bob@stripped.test", sender="x@far.test"))


def test_a_redirect_cannot_be_told_from_a_strangers_forward(sender, up, mx):
    tag = sender.send("bob@up.test", headers=b"X-IDMX-Outside: forwardable\r\n")
    mx.wait_for_mail(tag)
    assert not up.posts_of(tag)


def test_it_waits_while_our_daemons_are_dead(sender, up, mx):
    # A kill would lose results that are not yet saved, and their mail would count as waiting.
    wait_for(lambda: not sender.cli_json("status")["held"])
    for daemon in sender.daemons:
        daemon.kill()
    tag = sender.send("dead@up.test")
    sender.wait_for_deferral("dead@up.test")
    other = sender.send("dead@bücher.test", mail_options=["SMTPUTF8"])
    sender.wait_for_deferral("dead@bücher.test", "[idmx/")
    sender.tool("postsuper", "-d", sender.wait_for_deferral("dead@bücher.test")["queue_id"])
    for daemon in sender.daemons:
        daemon.start()
    wait_for(lambda: up.posts_of(tag))
    assert mx.mail(tag) + mx.mail(other) == []


def test_a_change_needs_setup_and_a_conflict_is_named(sender):
    sender.configure(outbound={"require": ["up.test"]})
    sender.wait_for_log("outbound.require is not what Postfix was last given")
    sender.configure(outbound={"require": ["a.test"]})
    sender.wait_for_log("outbound.require names a.test, but it is in virtual_mailbox_domains")
    assert not sender.configure(outbound={"require": REQUIRED, "never": ["up.test"]})
    sender.wait_for_log("outbound.require", "names up.test, which outbound.never keeps on SMTP")
    assert not sender.configure(outbound={"never": None, "mode": "observe"})
    sender.wait_for_log("outbound.require", 'but outbound.mode = "observe"')
    assert sender.configure(outbound={"mode": None})


def test_it_waits_and_then_bounces_with_the_reason(lab, sender, mx, clock):
    reasons = {
        "stripped.test": "outbound.require rules SMTP out",
        "blocked.test": "connect to idmx.blocked.test",
        "v2.test": "does not serve IDMX v1",
        "up.test": "no IDMX key record",
    }
    tags = {}
    for domain, reason in reasons.items():
        if domain == "up.test":
            lab.dns.set("s1._idmxkey.a.test", "TXT")
            sender.milter.reload()
        tags[domain] = sender.send(f"late@{domain}")
        sender.wait_for_deferral(f"late@{domain}", reason)
    assert waiting() == len(tags)
    clock.advance(DAY)
    for domain in tags:
        wait_for(lambda d=domain: len(sender.log_lines(f"late@{d}", "status=deferred")) > 1)
    assert {row["next_step"] for row in sender.cli_json("status")["held"]} == {"retry"}
    clock.advance(5 * DAY)
    for tag in tags.values():
        [bounce] = sender.wait_for_mail(tag)
        assert bounce.report[0]["Status"] == "5.4.7"
        assert (
            "The last answer: outbound.require rules SMTP out"
            in bounce.report[0]["Diagnostic-Code"]
        )
        assert not mx.mail(tag)
    wait_for(lambda: waiting() == 0)


def test_the_manuals_steps_to_stop_sending_release_it(lab, up, mx):
    host = lab.host("off.test", sends=True, config={"outbound": {"require": ["blocked.test"]}})
    queued = host.send("bob@blocked.test")
    host.wait_for_deferral("bob@blocked.test", "connect to idmx.blocked.test")
    host.configure(outbound={"mode": "off", "require": None})
    host.cli("setup")
    host.tool("postqueue", "-f")
    mx.wait_for_mail(queued)
    mx.wait_for_mail(host.send("carol@blocked.test"))

"""From DNS to the route, with real mail: failover, caching, pins and refreshes."""

import time

import pytest

from tests.lab import answers, memcache, new_tag, wait_for

PINNING = answers.capabilities(discovery_pin_max_age=3600)
# Its port parameter is one byte long.
UNPARSEABLE = r"\# 8 0001 00 0003 0001 01"
FAULTS = {
    "nxdomain": ("SVCB",),
    "nodata": ("TXT", '"other"'),
    "servfail": ("SVCB",),
    "malformed": ("TYPE64", UNPARSEABLE),
}


@pytest.fixture(scope="module")
def sender(lab):
    return lab.host("a.test", sends=True)


@pytest.fixture(scope="module")
def mx(lab):
    return lab.host("mx.test", catch_all=True)


def arrives(sender, receiver, domain=None, **options):
    tag = sender.send(f"bob@{domain or receiver.domain}", **options)
    return wait_for(lambda: receiver.posts_of(tag), f"a POST to {receiver.name}")[0]


def pin_of(sender, domain):
    routes = sender.cli_json("status")["routes"]
    return next(row["pinned_until"] for row in routes if row["domain"] == domain)


def test_failover_passes_a_target_without_address_and_one_that_is_down(lab, sender):
    down = lab.receiver("failover.test", name="down.failover.test", up=False)
    up = lab.receiver("failover.test", name="up.failover.test", port=8443)
    last = lab.receiver("failover.test", name="last.failover.test")
    records = ["1 missing.test.", f"2 {down.name}.", f"3 {up.name}. port=8443", f"4 {last.name}."]
    lab.dns.set("_idmx.failover.test", "SVCB", *records)
    assert arrives(sender, up).headers[":authority"] == "up.failover.test:8443"
    assert not sender.log_lines("failover.test", "status=deferred")
    assert last.gets == []


def test_a_request_in_doubt_returns_to_the_endpoint_that_may_have_it(lab, sender):
    script = (*answers.LOST_ATTEMPT, answers.accept)
    first = lab.receiver("doubt.test", *script, name="one.doubt.test")
    second = lab.receiver("doubt.test", name="two.doubt.test")
    lab.dns.set("_idmx.doubt.test", "SVCB", f"1 {first.name}.", f"2 {second.name}.")
    arrives(sender, first)
    sender.drain()
    assert (len(first.posts), len(second.posts)) == (len(script), 0)


def test_ipv6_is_used_when_ipv4_fails(lab, sender):
    receiver = lab.receiver("six.test", version=6)
    lab.dns.set(receiver.name, "A", lab.new_address())
    arrives(sender, receiver)


def test_hints_stand_in_for_address_records(lab, sender):
    receiver = lab.receiver("hint.test", address=lab.new_address())
    lab.dns.set("_idmx.hint.test", "SVCB", f"1 {receiver.name}. ipv4hint={receiver.address}")
    arrives(sender, receiver)


def test_an_idn_is_routed_in_both_spellings(lab, sender):
    receiver = lab.receiver("xn--bcher-kva.test")
    for spelling in ("Bücher.test", "XN--bcher-kva.test", "bücher.test"):
        post = arrives(sender, receiver, spelling, mail_options=["SMTPUTF8"])
        assert post.envelope["to"] == ["bob@xn--bcher-kva.test"]
    with memcache.connect(sender) as link:
        assert all(
            memcache.ask(link, name.encode()) for name in ("bücher.test", "xn--bcher-kva.test")
        )


@pytest.mark.parametrize(
    ("cache_control", "fetches"), [("max-age=3600", 1), ("no-store", 3), (None, 1)]
)
def test_capabilities_are_cached_as_the_receiver_says(lab, sender, cache_control, fetches):
    fields = {"cache-control": cache_control} if cache_control else {}
    name = (cache_control or "default").replace("=", "-")
    receiver = lab.receiver(f"{name}.test", capabilities=answers.capabilities(fields))
    for _ in range(3):
        arrives(sender, receiver)
    assert len(receiver.gets) == fetches


@pytest.mark.parametrize("fault", FAULTS)
def test_without_a_record_the_pin_decides(lab, sender, mx, fault):
    pinned = lab.receiver(f"pinned-{fault}.test", capabilities=PINNING, mx=mx)
    unpinned = lab.receiver(f"unpinned-{fault}.test", mx=mx)
    sender.cli("discover", pinned.domain, unpinned.domain)
    for receiver in (pinned, unpinned):
        lab.dns.set(f"_idmx.{receiver.domain}", "SVCB", publish=False)
        lab.dns.set(f"_idmx.{receiver.domain}", *FAULTS[fault])
    if fault == "servfail":
        lab.dns.fail_for(f"_idmx.{pinned.domain}", f"_idmx.{unpinned.domain}")
    reports = sender.cli_json("discover", pinned.domain, unpinned.domain)
    assert [report["route"] for report in reports] == ["idmx", "smtp"]
    assert {r["dns"] for r in reports} == {"none" if fault in ("nxdomain", "nodata") else "error"}
    tag = sender.send([f"bob@{pinned.domain}", f"bob@{unpinned.domain}"])
    wait_for(lambda: pinned.posts_of(tag))
    assert [mail.recipient for mail in mx.wait_for_mail(tag)] == [f"bob@{unpinned.domain}"]
    assert "Traceback" not in sender.milter.output()


def test_a_fresh_record_beats_the_pin_and_zero_deletes_it(lab, sender):
    lab.receiver("moving.test", capabilities=PINNING, name="old.moving.test")
    sender.cli("discover", "moving.test")
    assert pin_of(sender, "moving.test")
    new = lab.receiver("moving.test", name="new.moving.test")
    sender.cli("discover", "moving.test")
    arrives(sender, new)
    assert pin_of(sender, "moving.test") is None


def test_a_pin_outlives_a_restart_the_cache_and_dns_until_it_is_dropped(lab, sender, mx):
    receiver = lab.receiver("durable.test", capabilities=PINNING, mx=mx)
    arrives(sender, receiver)
    sender.drain()
    sender.milter.kill()
    (sender.state_dir / "outbound/cache/cache.db").unlink()
    lab.dns.set(receiver.name, "A", publish=False)
    lab.dns.set("_idmx.durable.test", "SVCB")
    sender.milter.start()
    arrives(sender, receiver)
    assert "pin        dropped" in sender.cli("discover", "--drop-pin", "durable.test").stdout
    wait_for(lambda: "durable.test" not in sender.routes())
    mx.wait_for_mail(sender.send("carol@durable.test"))


def test_a_pin_is_renewed_before_it_runs_out(lab, sender):
    receiver = lab.receiver(
        "renewed.test", capabilities=answers.capabilities(discovery_pin_max_age=6)
    )
    arrives(sender, receiver)
    wait_for(lambda: len(receiver.gets) >= 2, "a fetch without any mail")
    wait_for(lambda: (pin_of(sender, "renewed.test") or 0) > receiver.gets[0].at + 8)


def test_records_are_followed_as_their_ttl_runs_out(lab, sender, mx):
    receiver = lab.receiver("brief.test", mx=mx, advertise=False)
    mx.wait_for_mail(sender.send("bob@brief.test"))
    lab.dns.set("_idmx.brief.test", "SVCB", f"1 {receiver.name}.", ttl=1)
    wait_for(
        lambda: sender.send(f"{new_tag()}@brief.test") and receiver.posts, "the absence to expire"
    )
    lab.dns.set("_idmx.brief.test", "SVCB")
    wait_for(lambda: "brief.test" not in sender.routes(), "the refresh to end the route")


def test_absence_is_cached_but_an_error_is_not(lab, sender, mx):
    lab.dns.negative_ttl = 300
    absent = lab.receiver("absent.test", mx=mx, advertise=False)
    failing = lab.receiver("failing.test", mx=mx, advertise=False)
    lab.dns.fail_for("_idmx.failing.test")
    mx.wait_for_mail(sender.send(["a@absent.test", "a@failing.test"]), count=2)
    sender.wait_for_log("warning: failing.test: DNS error", "SERVFAIL")
    done = sender.cli("discover", "failing.test", check=False)
    assert (done.returncode, "not known whether" in done.stdout) == (1, True)
    lab.dns.fail_for()
    for receiver in (absent, failing):
        lab.dns.set(f"_idmx.{receiver.domain}", "SVCB", f"1 {receiver.name}.")
    tag = sender.send(["b@absent.test", "b@failing.test"])
    wait_for(lambda: failing.posts_of(tag))
    assert [mail.recipient for mail in mx.wait_for_mail(tag)] == ["b@absent.test"]


def test_with_the_resolver_down_a_pinned_domain_still_gets_its_mail(lab, sender):
    receiver = lab.receiver("no-dns.test", capabilities=PINNING)
    arrives(sender, receiver)
    lab.dns.set("_idmx.no-dns.test", "SVCB", f"1 {receiver.name}.", ttl=0, publish=False)
    lab.dns.set(receiver.name, "A", receiver.address, ttl=0)
    sender.cli("discover", "no-dns.test")
    lab.dns.stop()
    sender.milter.reload()  # forgets that it has checked its own key
    arrives(sender, receiver, by="sendmail")
    sender.wait_for_log("warning: no-dns.test: DNS error")
    lab.dns.publish()


def test_a_lookup_that_outlasts_a_change_of_settings_is_made_again(lab, sender):
    receiver = lab.receiver("undone.test")
    sender.cli("discover", receiver.domain)
    relay_domains = sender.postconf("-h", "relay_domains")
    with lab.dns.frozen():
        sender.postconf(relay_domains=receiver.domain)
        time.sleep(2)  # for a lookup to start under this setting
        sender.postconf(relay_domains=relay_domains)
        time.sleep(2)  # for the review to find nothing wrong with the route
    sender.wait_for_log("undone.test: SMTP")
    wait_for(lambda: "IDMX" in sender.log_lines("milter", "undone.test: ")[-1].split(": ")[2])

"""`mode`, `only`, `never` and `percent`, as SIGHUP applies them."""

import concurrent.futures
import itertools
import threading

import pytest

from tests.lab import answers, new_tag, wait_for
from tests.lab.scene import BY_SMTP, FALLBACK, MILTER, SMTP, TRANSPORT

IDN, IDN_ASCII = "bücher.peer.test", "xn--bcher-kva.peer.test"


def over_idmx(scene, domains):
    user = new_tag()  # Postfix caches the transport of an address
    ways = scene.ways(scene.host.send([f"{user}@{domain}" for domain in domains]))
    assert len(ways) == len(domains)
    return {to.partition("@")[2] for to, way in ways.items() if way in (MILTER, TRANSPORT)}


def test_off_sends_everything_by_smtp_and_on_brings_the_routes_back(scene, host, peer):
    with scene.configured(outbound={"mode": "off"}):
        assert scene.way(f"bob@{peer}") in BY_SMTP
        assert scene.way(f"bob@{scene.new_domain()}") == SMTP
        wait_for(lambda: not host.routes(), "all routes to go")
    scene.wait_for_route(peer)
    scene.wait_for_way(peer, MILTER)


def test_observe_sends_by_smtp_and_records_what_would_have_gone_over_idmx(scene, host, peer):
    new = scene.new_domain()
    with scene.configured(outbound={"mode": "observe"}):
        recipients = [f"seen@{peer}", f"seen@{new}", "seen@plain.test"]
        scene.wait_for_route(peer, listed=False)
        assert scene.ways(host.send(recipients)) == dict.fromkeys(recipients, SMTP)
        assert scene.way(f"local@{new}", by="sendmail") == SMTP
        assert scene.way(f"unsigned@{new}", sender="x@elsewhere.test") == SMTP
        wait_for(lambda: len(host.log_lines("status=observed")) >= 3)  # mail does not wait for it
        assert new not in host.routes()
        wait_for(lambda: "outbound.mode is observe" in host.cli("status").stdout)
        assert host.cli("status").stdout.startswith("Sending is in observe mode.")
    observed = [line.split("to=<")[1].split(">")[0] for line in host.log_lines("status=observed")]
    assert sorted(observed) == sorted([f"seen@{peer}", f"seen@{new}", f"local@{new}"])


def test_observe_rehearses_and_says_what_would_have_failed(lab, scene, host):
    dead, good = lab.receiver("dead.test", mx=scene.mx, up=False), scene.new_domain()

    def rehearsed(domain):
        to = f"{new_tag()}@{domain}"
        assert scene.way(to) == SMTP
        return host.wait_for_log(to, "status=observed")

    with scene.configured(outbound={"mode": "observe"}):
        posts = len(scene.receiver.posts)
        assert "but connect to idmx.dead.test" in rehearsed(dead.domain)
        assert ", but" not in rehearsed(good)
        lab.dns.set("a.test", "TXT", '"v=spf1 ip4:192.0.2.1 -all"')
        refusing = scene.new_domain()
        assert f"does not allow our address {host.address} (fail)" in rehearsed(refusing)
        assert len(scene.receiver.posts) == posts
        failing = {row["domain"] for row in host.cli_json("status")["would_fail"]}
        assert failing == {dead.domain, refusing}


def test_only_and_never_take_domains_as_people_type_them(scene):
    first, second, third = (scene.routed_domain() for _ in range(3))
    domains = [first, second, third, IDN_ASCII]
    with scene.configured(outbound={"never": [f"{first.upper()}.", IDN.upper()]}):
        assert over_idmx(scene, domains) == {second, third}
    rollout = {"only": [f"{first.title()}.", second, IDN], "never": [second]}
    with scene.configured(outbound=rollout):
        for domain in (first, IDN_ASCII):
            scene.wait_for_route(domain)
        assert over_idmx(scene, domains) == {first, IDN_ASCII}
        tag = scene.host.send(f"bob@{IDN}", mail_options=["SMTPUTF8"])
        assert scene.ways(tag) == {f"bob@{IDN_ASCII}": TRANSPORT}


def test_only_reaches_a_domain_that_is_mailed_through_an_alias(scene, host):
    domain = scene.new_domain()
    with (
        scene.changed(virtual_alias_maps=f"inline:{{fwd@a.test=bob@{domain}}}"),
        scene.configured(outbound={"only": [domain]}),
    ):
        scene.wait_for_route(domain)
        assert scene.ways(host.send("fwd@a.test")) == {f"bob@{domain}": TRANSPORT}


def test_percent_is_a_stable_share_that_only_grows(scene, host):
    domains = [f"share{number}.peer.test" for number in range(8)]
    host.cli("discover", *domains)
    assert over_idmx(scene, domains) == set(domains)
    shares = []
    for percent in (70, 30, 0):
        with scene.configured(outbound={"percent": percent}):
            share = over_idmx(scene, domains)
            assert over_idmx(scene, domains) == share
            shares.append(share)
        wait_for(lambda: host.routes() >= set(domains), "the routes to come back")
    assert set(domains) > shares[0] > shares[1] > shares[2] == set()


def test_a_change_that_is_undone_between_two_reviews_leaves_no_verdict(scene, host):
    domain = scene.routed_domain()
    for _ in range(5):  # a review may come in between
        with scene.configured(outbound={"percent": 0}):
            host.cli("discover", domain)
        scene.wait_for_route(domain)


@pytest.mark.parametrize(
    ("text", "cause"),
    [('[outbound\nmode = "off"', "not valid TOML"), ('[outbound]\nmode = "of"', "outbound.mode")],
)
def test_a_bad_file_keeps_the_old_settings(scene, host, peer, text, cause):
    excluded = scene.routed_domain()
    with scene.configured(outbound={"never": [excluded]}):
        host.config_file.write_text(text)
        for name in ("milter", "policy"):
            assert not getattr(host, name).reload()
            assert host.wait_for_log(f"postfix-idmx/{name}", "keeping the old settings", cause)
        assert over_idmx(scene, [peer, excluded]) == {peer}


def test_switching_off_hands_waiting_mail_to_smtp_unless_that_could_double_it(scene, host):
    refused, unsure = scene.routed_domain(), scene.routed_domain()

    async def answer(exchange):
        await exchange.complete.wait()
        lost = exchange.envelope["to"] == [f"bob@{unsure}"]
        await (answers.hang_up if lost else answers.problem(503, "temporary_failure"))(exchange)

    with scene.answering(answer):
        tags = {domain: host.send(f"bob@{domain}") for domain in (refused, unsure)}
        host.wait_for_deferral(f"bob@{unsure}")
        with scene.configured(outbound={"mode": "off"}):
            scene.mx.wait_for_mail(tags[refused])
            with scene.answering(answers.accept):
                scene.drain()
    assert [way for way, _, _ in scene.copies(tags[refused])].count(FALLBACK) == 1
    assert not scene.mx.mail(tags[unsure])
    assert len({post.key for post in scene.receiver.posts_of(tags[unsure])}) == 1


def test_no_message_is_lost_or_doubled_while_the_settings_change(scene, host, peer):
    done = threading.Event()

    def traffic(by):
        tags = []
        while not done.wait(0.05) and len(tags) < 200:
            tags.append(host.send([f"bob@{peer}", "bob@plain.test"], by=by))
        return tags

    changes = [{"mode": "off"}, {"never": [peer]}, {"mode": "observe"}, {"percent": 0}]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        senders = [pool.submit(traffic, by) for by in ("submit", "sendmail")]
        try:
            for change in changes:
                with scene.configured(outbound=change):
                    count = len(scene.mx.mail())
                    scene.mx.wait_for_mail("", count + 6)
                count = len(scene.receiver.posts)
                wait_for(lambda count=count: scene.receiver.posts[count + 1 :], "IDMX again")
        finally:
            done.set()
    for tag in itertools.chain(*(sender.result() for sender in senders)):
        assert sorted(scene.ways(tag)) == sorted([f"bob@{peer}", "bob@plain.test"])

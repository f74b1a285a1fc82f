"""Postfix's rules act exactly once, on IDMX mail and on mail that falls back."""

import smtplib

import pytest

from tests.lab import OUTSIDE, answers
from tests.lab.filters import REINJECTION, start_smtp_filter
from tests.lab.scene import FALLBACK, LOCAL, MILTER, RELAY, TRANSPORT


@pytest.fixture(scope="module")
def both(peer, old):
    """Two recipients, and the way of each when the milter holds."""
    return {f"bob@{peer}": TRANSPORT, f"bob@{old}": FALLBACK}


@pytest.fixture(scope="module")
def scanner(lab):
    start_smtp_filter(lab)
    return "smtp:[127.0.0.1]:10024"


def rule(host, place, action):
    """One action in each place where Postfix can be told to take it."""
    if place.endswith("_checks"):
        return {place: host.table("checks", f"/^(X-Mark|Marked)/ {action}", "regexp")}
    return {place: f"check_sender_access {host.table('access', f'alice@a.test {action}')}"}


def send_marked(host, to):
    return host.send(list(to), headers=b"X-Mark: 1\r\n", body=b"Marked\r\n")


def values(scene, tag, field):
    return [mail.fields(field) for _, _, mail in scene.copies(tag)]


@pytest.mark.parametrize(
    "place",
    ["header_checks", "body_checks", "smtpd_sender_restrictions", "smtpd_end_of_data_restrictions"],
)
def test_hold_keeps_the_message_until_it_is_released(scene, host, both, place):
    with scene.changed(**rule(host, place, "HOLD")):
        tag = send_marked(host, both)
        [held] = host.queue()
        assert (held["queue_name"], len(held["recipients"])) == ("hold", 2)
        assert not list(scene.copies(tag))
        host.tool("postsuper", "-H", held["queue_id"])
        host.tool("postqueue", "-f")
        assert scene.ways(tag) == both


@pytest.mark.parametrize(
    "main",
    [
        {"smtpd_recipient_restrictions": "warn_if_reject reject, static:HOLD"},
        {
            "smtpd_restriction_classes": "vet",
            "vet": "static:HOLD",
            "smtpd_helo_restrictions": "vet",
        },
        {"overrides": ["smtp/inet/smtpd_helo_restrictions=static:HOLD"]},
        {"overrides": ["cleanup/unix/header_checks=static:HOLD"]},
    ],
    ids=["after a warning", "in a class", "smtpd override", "cleanup override"],
)
def test_hold_is_found_wherever_it_hides(scene, host, peer, main):
    with scene.changed(**main):
        tag = host.send(f"bob@{peer}")
        assert not list(scene.copies(tag))
        assert [entry["queue_name"] for entry in host.queue()] == ["hold"]


def test_checks_that_no_trusted_client_reaches_cost_nothing(scene, peer):
    usual = "permit_mynetworks, permit_sasl_authenticated, check_client_access static:HOLD"
    with scene.changed(smtpd_recipient_restrictions=usual):
        assert scene.way(f"bob@{peer}") == MILTER


@pytest.mark.parametrize("place", ["header_checks", "smtpd_recipient_restrictions"])
def test_redirect_sends_it_only_to_the_new_address(scene, host, peer, old, place):
    with scene.changed(**rule(host, place, f"REDIRECT carol@{old}")):
        assert scene.ways(send_marked(host, [f"bob@{peer}"])) == {f"carol@{old}": FALLBACK}


def test_a_filter_action_takes_the_message(scene, host, both):
    with scene.changed(**rule(host, "header_checks", f"FILTER smtp:{scene.relay}")):
        assert scene.ways(send_marked(host, both)) == dict.fromkeys(both, RELAY)


@pytest.mark.parametrize("kind", ["content_filter", "smtpd_proxy_filter"])
def test_a_filter_sees_each_message_once(scene, host, both, scanner, kind):
    address = scanner if kind == "content_filter" else "127.0.0.1:10024"
    with scene.changed(f"{REINJECTION} -o smtpd_milters=", **{kind: address}):
        tag = host.send(list(both))
        assert scene.ways(tag) == both
    assert values(scene, tag, "X-Scanned") == [["yes"], ["yes"]]


@pytest.mark.parametrize("place", ["header_checks", "smtp_header_checks"])
def test_a_header_is_prepended_once(scene, host, peer, both, place):
    with scene.changed(**rule(host, place, "PREPEND X-Added: yes")):
        tag = send_marked(host, both)
        assert scene.ways(tag) == both | (
            {f"bob@{peer}": MILTER} if place == "header_checks" else {}
        )
    assert values(scene, tag, "X-Added") == [["yes"], ["yes"]]


def test_smtp_body_checks_apply_once(scene, host, both):
    with scene.changed(**rule(host, "smtp_body_checks", "REPLACE Marked again: $1")):
        tag = send_marked(host, both)
        assert scene.ways(tag) == both
    assert [mail.body for _, _, mail in scene.copies(tag)] == [b"Marked again: Marked\n"] * 2


def test_aliases_are_expanded_once(scene, host, peer, old):
    aliases = f"bob@{peer} carol@{peer}\nbob@{old} bob@{old}, archive@a.test"
    with scene.changed(virtual_alias_maps=host.table("virtual", aliases), recipient_delimiter="+"):
        ways = scene.ways(host.send([f"bob+x@{peer}", f"dave@{peer}", f"bob@{old}"]))
    assert ways == {
        f"carol+x@{peer}": TRANSPORT,
        f"dave@{peer}": MILTER,
        f"bob@{old}": FALLBACK,
        "archive@a.test": LOCAL,
    }


def test_an_alias_for_a_recipient_of_the_same_message_does_not_double_it(scene, host, peer):
    with scene.changed(virtual_alias_maps=f"inline:{{team@a.test=bob@{peer}}}"):
        assert scene.ways(host.send(["team@a.test", f"bob@{peer}"])) == {f"bob@{peer}": MILTER}


def senders(scene, tag):
    posted = [post.envelope["from"] for post in scene.receiver.posts_of(tag)]
    return posted + [mail.fields("Return-Path")[0][1:-1] for mail in scene.mx.mail(tag)]


@pytest.mark.parametrize("maps", ["sender_canonical_maps", "canonical_maps", "smtp_generic_maps"])
def test_the_sender_is_rewritten_once(scene, host, both, maps):
    # Only a generic map can show a second round, because canonical maps recurse anyway.
    steps = "alice@a.test once@a.test" + "\nonce@a.test twice@a.test" * ("generic" in maps)
    with scene.changed(**{maps: host.table("rewrite", steps)}):
        tag = host.send(list(both))
        assert scene.ways(tag) == both
    assert senders(scene, tag) == ["once@a.test"] * 2


def test_the_null_sender_is_rewritten_too(scene, host, peer):
    with scene.changed(sender_canonical_maps="static:noreply@a.test"):
        tag = host.send(f"bob@{peer}", sender="")
        assert scene.ways(tag) == {f"bob@{peer}": TRANSPORT}
    assert senders(scene, tag) == ["noreply@a.test"]


def test_recipient_canonical_maps_apply(scene, host, peer):
    with scene.changed(recipient_canonical_maps=f"inline:{{bob@{peer}=robert@{peer}}}"):
        assert scene.ways(host.send(f"bob@{peer}")) == {f"robert@{peer}": TRANSPORT}


def test_masquerading_applies(scene, host, peer):
    with scene.changed(masquerade_domains="peer.test", masquerade_classes="envelope_recipient"):
        scene.advertise("peer.test", scene.receiver.name)
        assert list(scene.ways(host.send(f"bob@{peer}"))) == ["bob@peer.test"]


def test_each_bcc_copy_is_made_once(scene, host, peer, old):
    with scene.changed(
        always_bcc="archive@a.test",
        sender_bcc_maps=f"inline:{{alice@a.test=boss@{peer}}}",
        recipient_bcc_maps=f"inline:{{bob@{old}=carol@a.test}}",
    ):
        copies = {"archive@a.test": LOCAL, f"boss@{peer}": TRANSPORT}
        assert scene.ways(host.send(f"bob@{peer}")) == copies | {f"bob@{peer}": MILTER}
        copies |= {f"bob@{old}": FALLBACK, "carol@a.test": LOCAL}
        assert scene.ways(host.send(f"bob@{old}")) == copies


def test_address_verification_asks_the_mx(lab, scene, host):
    strict = lab.host("strict.test")
    scene.advertise("strict.test", scene.receiver.name)
    lab.dns.set("strict.test", "MX", f"10 {strict.hostname}.")
    host.send("bob@strict.test")
    scene.wait_for_route("strict.test")
    with scene.changed(
        smtpd_recipient_restrictions="reject_unverified_recipient",
        address_verify_poll_delay="1s",
        address_verify_poll_count=20,
    ):
        with pytest.raises(smtplib.SMTPRecipientsRefused, match="User unknown"):
            host.send("nobody@strict.test")
        assert scene.way("bob@strict.test") == MILTER
    assert not strict.mail()


def test_address_verification_follows_a_transport_table_that_is_added_later(lab, scene, host):
    inner = lab.host("inner.test")
    lab.dns.set("inner.test", "MX", f"10 {host.hostname}.")
    table = host.table("inner", f"inner.test smtp:[{inner.address}]")
    with scene.changed(
        transport_maps=f"{table}, {host.postconf('-h', 'transport_maps')}",
        relay_domains="inner.test",
        smtpd_recipient_restrictions="reject_unverified_recipient",
        address_verify_poll_delay="1s",
        address_verify_poll_count=20,
    ):
        inner.wait_for_mail(host.send("bob@inner.test", sender="x@plain.test", source=OUTSIDE))


@pytest.mark.parametrize(
    "main",
    [{"soft_bounce": "yes"}, {"smtp_delivery_status_filter": "regexp:{{/^5(.*)/ 4$$1}}"}],
    ids=["soft_bounce", "smtp_delivery_status_filter"],
)
def test_a_rejection_that_the_operator_softens_stays_in_the_queue(scene, host, peer, main):
    with scene.answering(answers.each("rejected", "recipient_not_found")), scene.changed(**main):
        host.send(f"nobody@{peer}")
        host.wait_for_deferral(f"nobody@{peer}")


def test_a_message_that_postfix_refuses_at_its_end_is_not_delivered(scene, host, peer):
    posts = len(scene.receiver.posts)
    with pytest.raises(smtplib.SMTPDataError, match="too many hops"):
        host.send(f"bob@{peer}", headers=b"Received: by somewhere\r\n" * 60)
    assert len(scene.receiver.posts) == posts


@pytest.mark.parametrize("paused", ["smtp", "smtp idmx", "idmx"])
def test_defer_transports_stops_mail(scene, host, paused):
    domain = scene.routed_domain()
    with scene.changed(defer_transports=paused):
        tag = host.send(f"bob@{domain}")
        host.wait_for_deferral(f"bob@{domain}")
        assert not list(scene.copies(tag))

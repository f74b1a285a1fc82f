"""Checks that cannot hold, redirect, filter or copy a message do not stop direct delivery."""

import contextlib
import re
import smtplib
import ssl
from pathlib import Path

import pytest

from tests.lab import OUTSIDE, answers, compose, filters, new_tag, wait_for
from tests.lab.sasl import add_login, send_logged_in
from tests.lab.scene import FALLBACK, MILTER, TRANSPORT

UNKNOWN = answers.each("rejected", "recipient_not_found")
NO_RECEIVED = "regexp:{{/^Received:/ IGNORE}}"


def assert_refused_at_send(scene, send):
    with scene.answering(UNKNOWN), pytest.raises(smtplib.SMTPDataError, match=r"5\.1\.1"):
        send()


@pytest.fixture(scope="module")
def submission(host):
    """The sample service of this release's master.cf, with its comment signs removed."""
    add_login(host)
    samples = Path("/usr/share/postfix/master.cf.dist").read_text()
    sample = re.search(r"(?m)^#submission .*\n(?:#[ \t].*\n)*", samples)[0]
    lines = re.findall(r"(?m)^#(submission .*| +-o .*)", sample)
    return " ".join(re.sub(r"\$mua_\w+", "", line) for line in lines)


def test_debians_sample_submission_service(scene, host, peer, submission):
    with scene.changed(submission):
        assert_refused_at_send(scene, lambda: send_logged_in(host, f"nobody@{peer}"))
        mail = scene.only_copy(send_logged_in(host, f"bob@{peer}"))
    hidden = "smtpd_hide_client_session=yes" in submission
    assert hidden == bool(host.postconf("-dh", "smtpd_hide_client_session"))  # from Postfix 3.10
    told = "by mx.a.test (postfix-idmx)"
    told = told if hidden else f"from [{OUTSIDE}] (unknown [{OUTSIDE}]) {told} with ESMTPSA"
    assert mail.fields("Received")[0].startswith(f"{told} id ")


def test_received_tells_tls_and_login_apart(scene, host, peer):
    trust = ssl.create_default_context(cafile=host.lab.ca.certificate)
    trust.check_hostname = False
    with host.smtp() as client:
        for protocol in ("ESMTP", "ESMTPS"):
            if protocol == "ESMTPS":
                client.starttls(context=trust)
            client.sendmail(
                "alice@a.test", f"bob@{peer}", compose("alice@a.test", tag := new_tag())
            )
            assert (
                f"(postfix-idmx) with {protocol} id" in scene.only_copy(tag).fields("Received")[0]
            )


@pytest.mark.parametrize(
    ("rule", "received"),
    [
        ("/^Subject: spam/ REJECT", r"from \[127.0.0.1\] .* with ESMTP id"),
        ("/^Received: from .*127.0.0/ IGNORE", r"by mx.a.test \S+ with ESMTP id"),
        ("/^Received:/ REPLACE Received: by mx.a.test", r"by mx.a.test \S+ id"),
        ("/^Received:/ REPLACE Received: by nobody", r"by localhost \S+ id"),
        ("/^Received:/ REPLACE X-Was: here", None),
        ("/^Received:/ STRIP", None),
    ],
)
def test_our_received_tells_no_more_than_postfixs_would(scene, host, peer, rule, received):
    with scene.changed(header_checks=host.table("checks", rule, "regexp")):
        assert_refused_at_send(scene, lambda: host.send(f"nobody@{peer}"))
        mail = scene.only_copy(host.send(f"bob@{peer}"))
    assert mail.fields("From") == ["alice@a.test"]  # the first field after Postfix's own
    if received:
        [field] = mail.fields("Received")
        assert re.match(received, field)
    else:
        assert mail.fields("Received") == []


def test_the_work_of_the_checks_is_in_the_message(scene, host, peer):
    headers = "/^User-Agent:/ IGNORE\n/^X-Old:/ REPLACE X-New: 1\n/^Subject:/ PREPEND X-Pre: 1"
    with scene.changed(
        header_checks=host.table("checks", headers, "regexp"),
        body_checks="regexp:{{/^secret/ IGNORE}}",
        smtp_header_checks=host.table("empty", "# No rules.", "regexp"),
        smtpd_sender_restrictions="check_sender_access "
        + host.table(
            "access", "a.test PREPEND X-Access: 1\nb.test 554 No\nc.test permit_mynetworks"
        ),
    ):
        tag = host.send(f"bob@{peer}", b"secret\r\nopen\r\n", b"User-Agent: x\r\nX-Old: 1\r\n")
        assert scene.ways(tag) == {f"bob@{peer}": MILTER}
    mail = scene.only_copy(tag)
    fields = [mail.fields(name) for name in ("User-Agent", "X-Old", "X-New", "X-Pre", "X-Access")]
    assert (fields, mail.body) == ([[], [], ["1"], ["1"], ["1"]], b"open\n")


@pytest.mark.parametrize("action", ["REJECT", "DISCARD"])
@pytest.mark.parametrize("place", ["body_checks", "smtpd_end_of_data_restrictions"])
def test_what_a_check_stops_is_not_delivered(scene, host, peer, place, action):
    posts = len(scene.receiver.posts)
    with scene.changed(**{place: f"static:{action}"}):
        with contextlib.suppress(smtplib.SMTPDataError):
            host.send(f"bob@{peer}")
        host.drain()
    assert len(scene.receiver.posts) == posts


@pytest.mark.parametrize("kind", ["regexp", "lmdb", "texthash"])
def test_a_new_hold_in_a_table_counts_from_the_next_message(scene, host, peer, kind):
    key = "/^alice@/" if kind == "regexp" else "alice@a.test"
    table = host.table(f"access-{kind}", f"{key} OK", kind)
    with scene.changed(smtpd_sender_restrictions=f"check_sender_access {table}"):
        assert scene.way(f"bob@{peer}") == MILTER
        host.table(f"access-{kind}", f"{key} OK\n{key.replace('alice', 'carol')} HOLD", kind)
        assert scene.way(f"bob@{peer}") == TRANSPORT


def test_an_action_that_the_message_supplies_is_not_trusted(scene, host, peer):
    with scene.changed(header_checks=host.table("checks", "/^X-Do: (.*)/ $1", "regexp")):
        assert not list(scene.copies(host.send(f"bob@{peer}", headers=b"X-Do: HOLD\r\n")))
        assert [entry["queue_name"] for entry in host.queue()] == ["hold"]


def test_a_strangers_null_sender_meets_the_checks_that_trusted_clients_skip(scene, host, peer):
    with scene.changed(
        smtpd_relay_restrictions=f"check_client_access inline:{{{OUTSIDE}=OK}}, reject",
        smtpd_sender_restrictions="permit_mynetworks, permit_sasl_authenticated, static:HOLD",
    ):
        assert not list(scene.copies(host.send(f"bob@{peer}", sender="", source=OUTSIDE)))
        assert [entry["queue_name"] for entry in host.queue()] == ["hold"]


@pytest.mark.parametrize("requeued", [False, True])
def test_the_transport_knows_a_message_without_received_that_the_milter_tried(
    scene, host, peer, requeued
):
    with scene.changed(header_checks=NO_RECEIVED):
        with scene.answering(answers.hang_up):
            tag = host.send(f"bob@{peer}")
            assert scene.receiver.posts_of(tag)  # before Postfix had accepted it
            queue_id = host.wait_for_deferral(f"bob@{peer}")["queue_id"]
            if requeued:
                wait_for(lambda: host.tool("postsuper", "-h", queue_id) or is_on_hold(host))
                host.requeue(queue_id)
        host.drain()
    assert len({(post.key, bytes(post.body)) for post in scene.receiver.posts_of(tag)}) == 1
    assert len(scene.receiver.posts_of(tag)) > 1


def is_on_hold(host):
    return [entry["queue_name"] for entry in host.queue()] == ["hold"]


def test_the_operator_can_vouch_for_a_milter_but_not_for_a_later_one(lab, scene, peer):
    milter = filters.start_milter(lab, filters.REMOVE_RECIPIENTS | filters.CHANGE_SENDER)
    typed = {"direct_despite": [milter.replace("inet:127.0.0.1", "localhost")]}
    with scene.changed(smtpd_milters=f"{milter}, $idmx_milter"):
        assert scene.way(f"bob@{peer}") == TRANSPORT
        with scene.configured(outbound=typed):
            scene.wait_for_way(peer, MILTER)
    with scene.configured(outbound=typed), scene.changed(smtpd_milters=f"$idmx_milter, {milter}"):
        assert scene.way(f"bob@{peer}") == TRANSPORT


@pytest.fixture(scope="module")
def scanner(lab):
    filters.start_smtp_filter(lab)


def test_a_proxy_filter_passes_the_refusal_on(scene, host, peer, scanner):
    with scene.changed(filters.REINJECTION, smtpd_proxy_filter="127.0.0.1:10024"):
        host.wait_for_border()
        assert_refused_at_send(scene, lambda: host.send(f"nobody@{peer}"))
        assert scene.only_copy(host.send(f"bob@{peer}")).fields("X-Scanned") == ["yes"]


@pytest.mark.parametrize("proxy", ["", "127.0.0.1:10024"])
def test_the_mark_keeps_a_strangers_mail_from_direct_delivery(scene, host, peer, scanner, proxy):
    """This stranger may relay, so that only the mark stands in the way."""
    relaying = f"permit_mynetworks, check_client_access inline:{{{OUTSIDE}=OK}}, reject"
    services = [filters.REINJECTION] if proxy else []
    with scene.changed(*services, smtpd_proxy_filter=proxy, smtpd_relay_restrictions=relaying):
        host.wait_for_border()
        assert scene.way(f"bob@{peer}") == MILTER
        assert scene.way(f"bob@{peer}", source=OUTSIDE) == FALLBACK


def test_a_content_filter_is_not_kept_waiting(scene, host, peer, scanner):
    with scene.changed(filters.REINJECTION, content_filter="smtp:[127.0.0.1]:10024"):
        host.wait_for_border()
        assert scene.way(f"bob@{peer}") == TRANSPORT

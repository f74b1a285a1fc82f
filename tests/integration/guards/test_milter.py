"""The milter delivers only what it can see whole, and holds the rest."""

import smtplib
import time

import pytest

from tests.lab import answers, compose, filters, new_tag
from tests.lab.filters import start_milter
from tests.lab.scene import FALLBACK, MILTER, SMTP, TRANSPORT

ADD_HEADER = b"hX-Other\0yes"


def before_ours(scene, milter):
    return scene.changed(smtpd_milters=f"{milter}, $idmx_milter")


def send_in(session, *recipients):
    """Like `host.send`, within an open session."""
    tag = new_tag()
    session.sendmail("alice@a.test", recipients, compose("alice@a.test", tag))
    return tag


def test_the_work_of_a_later_milter_is_done_once(lab, scene, host, peer, old):
    later = start_milter(lab, filters.ADD_HEADERS, ADD_HEADER)
    with scene.changed(smtpd_milters=f"$idmx_milter, {later}"):
        tag = host.send([f"bob@{peer}", f"bob@{old}"])
        assert scene.ways(tag) == {f"bob@{peer}": TRANSPORT, f"bob@{old}": FALLBACK}
    assert [mail.fields("X-Other") for _, _, mail in scene.copies(tag)] == [["yes"], ["yes"]]


def test_an_earlier_milter_may_add_headers_and_recipients(lab, scene, host, peer):
    actions = filters.ADD_HEADERS | filters.ADD_RECIPIENTS
    with before_ours(scene, start_milter(lab, actions, ADD_HEADER, f"+<x@{peer}>".encode())):
        tag = host.send(f"bob@{peer}")
        assert scene.ways(tag) == {f"bob@{peer}": MILTER, f"x@{peer}": TRANSPORT}
    assert [mail.fields("X-Other") for _, _, mail in scene.copies(tag)] == [["yes"], ["yes"]]


def test_postfix_shows_us_no_message_that_an_earlier_milter_quarantined(lab, scene, host, peer):
    with before_ours(scene, start_milter(lab, filters.QUARANTINE)):
        assert scene.way(f"bob@{peer}") == MILTER  # so the power alone does not make us hold
    with before_ours(scene, start_milter(lab, filters.QUARANTINE, b"qsuspect")):
        tag = host.send(f"bob@{peer}")
        assert not list(scene.copies(tag))
        [held] = host.queue()
        assert (held["queue_name"], len(held["recipients"])) == ("hold", 1)


def test_a_recipient_that_an_earlier_milter_removes_gets_nothing(lab, scene, host, peer):
    remover = start_milter(lab, filters.REMOVE_RECIPIENTS, f"-<bob@{peer}>".encode())
    with before_ours(scene, remover):
        ways = scene.ways(host.send([f"bob@{peer}", f"carol@{peer}"]))
    assert ways == {f"carol@{peer}": TRANSPORT}


def test_a_sender_that_an_earlier_milter_changes_is_used(lab, scene, host, peer):
    with before_ours(scene, start_milter(lab, filters.CHANGE_SENDER, b"e<bounces@a.test>")):
        tag = host.send(f"bob@{peer}")
        assert scene.ways(tag) == {f"bob@{peer}": TRANSPORT}
    assert [post.envelope["from"] for post in scene.receiver.posts_of(tag)] == ["bounces@a.test"]


def test_an_earlier_milter_that_cannot_be_asked_makes_it_hold(scene, peer):
    with before_ours(scene, "{ unix:/not/running, default_action=accept }"):
        assert scene.way(f"bob@{peer}") == TRANSPORT


@pytest.mark.parametrize("name", ["Example, Inc.", "Postfix (Debian)"])
def test_a_mail_name_that_hides_the_queue_id_makes_it_hold(scene, peer, name):
    with scene.changed(mail_name=name):
        assert scene.way(f"bob@{peer}") == TRANSPORT


def test_each_port_is_judged_by_its_own_options(scene, host, peer):
    vetted = f"{host.address}:2525 inet n - y - - smtpd -o smtpd_helo_restrictions=static:HOLD"
    with scene.changed(vetted):
        assert scene.way(f"bob@{peer}") == MILTER
        assert not list(scene.copies(host.send(f"bob@{peer}", port=2525)))


def test_a_port_that_postscreen_shares_is_judged_by_both_services(scene, host, peer):
    with scene.changed(
        f"{host.address}:2526 inet n - y - 1 postscreen -o postscreen_cache_map=",
        "smtpd pass - - y - - smtpd -o smtpd_helo_restrictions=static:HOLD",
        "127.0.0.1:2526 inet n - y - - smtpd",
    ):
        assert not list(scene.copies(host.send(f"bob@{peer}", port=2526)))


def test_a_port_that_xclient_can_fake_does_not_hide_its_service(scene, host, peer):
    options = "-o smtpd_authorized_xclient_hosts=127.0.0.1 -o smtpd_helo_restrictions=static:HOLD"
    with scene.changed(f"{host.address}:2527 inet n - y - - smtpd {options}"):
        with host.smtp(port=2527) as client:
            client.ehlo()
            assert client.docmd("XCLIENT DESTPORT=25")[0] == 220
            client.ehlo()
            tag = send_in(client, f"bob@{peer}")
        assert not list(scene.copies(tag))
        assert [message["queue_name"] for message in host.queue()] == ["hold"]


def test_a_relocation_that_smtpd_has_not_yet_seen_is_obeyed(scene, host, peer):
    moved = f"moved@{peer}"
    with scene.changed(relocated_maps=host.table("relocated", "")), host.smtp() as client:
        assert scene.ways(send_in(client, moved)) == {moved: MILTER}
        client.mail("alice@a.test")
        assert client.rcpt(moved)[0] == 250
        host.table("relocated", f"{moved} elsewhere.test")
        scene.mx.wait_for_mail(host.send("bob@plain.test"))  # ousts the queue manager's last lookup
        assert client.data(compose("alice@a.test", tag := new_tag()))[0] == 250
        assert moved not in scene.ways(tag)
        host.wait_for_log(moved, "status=bounced", "elsewhere.test")


def test_nothing_carries_over_between_the_messages_of_one_session(scene, host, peer):
    def send(*recipients):
        return scene.ways(send_in(client, *recipients))

    with host.smtp() as client:
        assert send("bob@plain.test") == {"bob@plain.test": SMTP}
        assert send(f"bob@{peer}") == {f"bob@{peer}": MILTER}
        client.mail("alice@a.test")
        assert client.rcpt(f"abandoned@{peer}")[0] == 250
        client.rset()
        assert send("nobody@a.test", f"carol@{peer}") == {f"carol@{peer}": MILTER}
        rejecting = scene.answering(answers.each("rejected", "recipient_not_found"))
        with rejecting, pytest.raises(smtplib.SMTPDataError, match=r"5\.1\.1"):
            send(f"unknown@{peer}")
        assert send(f"dave@{peer}") == {f"dave@{peer}": MILTER}


def test_two_spellings_of_a_recipient_get_one_copy(scene, host, peer):
    ways = scene.ways(host.send([f"bob@{peer}", f"Bob@{peer}", f"bob@{peer.upper()}"]))
    assert ways == {f"bob@{peer}": MILTER}


@pytest.mark.parametrize("written", ["@hop.test:bob@{}", '"bob"@{}', "bob@{}."])
def test_an_address_that_is_not_plain_is_left_to_postfix(scene, host, peer, written):
    odd, plain = written.format(peer), f"bob@{peer}"
    assert scene.ways(host.send(odd)) == {plain: TRANSPORT}
    assert list(scene.ways(host.send([plain, odd]))) == [plain]


def test_a_sender_of_100_bytes_goes_by_smtp(scene, host, peer):
    for local in ("SRS0=hash=TT=elsewhere.test=" + "x" * 72, "list-bounces+" + "y" * 87):
        tag = host.send(f"bob@{peer}", sender=f"{local}@a.test")
        assert scene.ways(tag) == {f"bob@{peer}": FALLBACK}
        assert scene.only_copy(tag).fields("Return-Path") == [f"<{local}@a.test>"]


def test_a_recipient_of_100_bytes_goes_by_smtp_alone(scene, host, peer):
    long = f"{'z' * 100}@{peer}"
    assert scene.ways(host.send([long, f"bob@{peer}"])) == {long: FALLBACK, f"bob@{peer}": MILTER}


def test_verp_gives_each_recipient_its_own_sender(scene, host, peer):
    with scene.changed(smtpd_authorized_verp_clients="$mynetworks"):
        tag = host.send([f"bob@{peer}", f"carol@{peer}"], mail_options=["XVERP"])
        assert set(scene.ways(tag).values()) == {TRANSPORT}
    senders = {post.envelope["from"] for post in scene.receiver.posts_of(tag)}
    assert senders == {f"alice+{user}={peer}@a.test" for user in ("bob", "carol")}


def test_a_new_route_must_settle_before_the_milter_uses_it(scene, host):
    """The queue manager might still send a held message by SMTP."""
    to = f"bob@{scene.routed_domain()}"
    with scene.configured(testing={"route_settle": None}):
        assert scene.way(to) == TRANSPORT
    with scene.configured(testing={"route_settle": "1s"}):
        started = time.time()
        scene.wait_for_way(scene.new_domain(), MILTER)
        assert time.time() - started >= 1

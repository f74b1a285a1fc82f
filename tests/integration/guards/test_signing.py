"""We never sign mail whose sender a stranger chose, and we sign the rest."""

import json
import shutil

import pytest

from tests.lab import OUTSIDE, answers, compose, new_tag, postsrsd, wait_for
from tests.lab.border import record_file, wait_for_border
from tests.lab.filters import REINJECTION, start_smtp_filter
from tests.lab.opendkim import listens
from tests.lab.process import Process
from tests.lab.sasl import add_login, send_logged_in
from tests.lab.scene import FALLBACK, MILTER, TRANSPORT

NO_RECEIVED = "regexp:{{/^Received:/ IGNORE}}"
MARK = "X-IDMX-Outside"


@pytest.fixture(scope="module", autouse=True)
def forwarder(lab, host, peer):
    """fwd@a.test and postmaster lead to an IDMX domain, and port 587 takes logins."""
    add_login(host)
    start_smtp_filter(lab)
    host.postconf("-M", "587/inet=587 inet n - y - - smtpd -o smtpd_sasl_auth_enable=yes")
    host.postconf(virtual_alias_maps=f"inline:{{fwd@a.test=bob@{peer}, postmaster=bob@{peer}}}")
    host.reload_postfix()


@pytest.fixture(autouse=True)
def closed_border(host, forwarder):
    host.wait_for_border()


@pytest.fixture
def forwarded(scene, host, peer):
    """The way of a message to the alias; by default its sender is ours."""

    def way(to="fwd@a.test", **options):
        ways = scene.ways(host.send(to, **options))
        assert list(ways) == [f"bob@{peer}"]
        return ways[f"bob@{peer}"]

    return way


def filtered(scene, kind, **main):
    """Postfix with a filter that does not say who the client was."""
    if kind == "pipe":
        sendmail = f"/usr/sbin/sendmail -C {scene.host.config_dir} -G -i -f $sender -- $recipient"
        pipe = f"scan unix - n n - - pipe user=nobody argv={sendmail}"
        return scene.changed(pipe, overrides=["smtp/inet/content_filter=scan:"], **main)
    main[kind] = "smtp:[127.0.0.1]:10024" if kind == "content_filter" else "127.0.0.1:10024"
    return scene.changed(REINJECTION, **main)


def set_up(host):
    printed = host.cli("setup").stdout
    host.reload_postfix()
    return printed


def test_every_stranger_is_marked_and_nobody_else(scene, host, forwarded):
    def marks(**options):
        return scene.only_copy(host.send("bob@a.test", **options)).fields(MARK)

    senders = ("x@plain.test", "x-bounces@plain.test", "srs0=x@plain.test", "")
    found = [marks(source=OUTSIDE, sender=sender) for sender in senders]
    assert found == [["forwardable"], ["list"], ["yes"], ["yes"]]
    assert marks() == marks(sender="") == []
    assert forwarded() == TRANSPORT
    assert forwarded(source=OUTSIDE) == forwarded("postmaster", source=OUTSIDE) == FALLBACK


def test_a_strangers_null_sender_is_not_signed_but_our_bounce_is(scene, host, peer, forwarded):
    assert forwarded(source=OUTSIDE, sender="") == FALLBACK
    with scene.changed(virtual_alias_maps="inline:{dave@a.test=gone@a.test}"):
        tag = host.send("dave@a.test", sender=f"zoe@{peer}", source=OUTSIDE)
        assert scene.ways(tag) == {f"zoe@{peer}": TRANSPORT}


@pytest.mark.parametrize(
    "sender",
    [
        *("ceo", '"ceo"@A.TEST.', "ceo%plain.test@a.test", "plain.test!ceo@a.test"),
        *("ceo@\uff41.test", '"x-boun\\ces"@a.test', "@plain.test:OWNER-x@a.test"),
        "x-bounces+%plain.test@a.test",
    ],
)
def test_no_spelling_of_our_sender_gets_a_signature(scene, forwarded, sender):
    with scene.changed(mydestination="a.test", virtual_mailbox_domains=""):
        assert forwarded(source=OUTSIDE, sender=sender, mail_options=["SMTPUTF8"]) == FALLBACK


@pytest.mark.parametrize(
    ("parameter", "key", "sender"),
    [
        ("canonical_maps", "x@plain.test", "x+y@plain.test"),
        ("sender_canonical_maps", "@plain.test", "x@plain.test"),
        ("smtp_generic_maps", "x", "x@local.test"),
        ("smtp_generic_maps", "root@local.test", "root+%plain.test@local.test"),
        ("masquerade_domains", None, "x@sub.a.test"),
    ],
)
def test_a_sender_that_becomes_ours_is_signed_only_for_users(
    scene, forwarded, parameter, key, sender
):
    main = {parameter: f"inline:{{{key}=ceo@a.test}}" if key else "a.test"}
    with scene.changed(recipient_delimiter="+", mydestination="local.test", **main):
        assert forwarded(sender=sender) == TRANSPORT
        assert forwarded(sender=sender, source=OUTSIDE) == FALLBACK


def test_a_strangers_verp_does_not_make_a_lists_sender(scene, peer, forwarded):
    aliases = f"inline:{{bounces-1@a.test=bob@{peer}}}"
    with scene.changed(smtpd_authorized_verp_clients="static:all", virtual_alias_maps=aliases):
        assert forwarded("bounces-1@a.test", source=OUTSIDE, mail_options=["XVERP"]) == FALLBACK


def test_a_table_that_smtpd_cannot_reach_stops_no_mail(scene, host):
    """Its server's socket is outside the chroot, where only the SMTP client needs it."""
    with scene.changed(smtp_generic_maps=f"socketmap:unix:{host.directory}/generic:generic"):
        set_up(host)
        assert host.wait_for_mail(host.send("bob@a.test", source=OUTSIDE, sender="x@plain.test"))


def test_a_sender_that_srs_rewrites_is_ours_to_sign(scene, host, forwarded):
    server = Process(postsrsd.command(host.directory, "a.test"), host.directory / "postsrsd.output")
    server.launch()
    server.wait_until(lambda: listens("127.0.0.1", postsrsd.PORT))
    srs = {
        "sender_canonical_maps": postsrsd.tables()[0],
        "sender_canonical_classes": "envelope_sender",
    }
    try:
        with scene.changed(**srs):
            for sender in ("x@plain.test", "news-bounces@plain.test"):
                assert forwarded(source=OUTSIDE, sender=sender) == TRANSPORT
            for sender in ("ceo@a.test", "SRS0=hash=TT=plain.test=x@a.test"):
                assert forwarded(source=OUTSIDE, sender=sender) == FALLBACK
    finally:
        server.stop()


@pytest.mark.parametrize(
    "sender",
    [
        pytest.param("team-bounces+bob=peer.test@a.test", id="Mailman"),
        pytest.param("team+bounces-7-bob=peer.test@a.test", id="mlmmj"),
        pytest.param("team-owner@a.test", id="Sympa"),
        pytest.param("bounce+bob==a==peer.test==team@a.test", id="Sympa's VERP"),
    ],
)
def test_a_list_sends_a_strangers_post_on_as_its_own(scene, host, forwarded, sender):
    post = scene.only_copy(host.send("bob@a.test", source=OUTSIDE, sender="x@plain.test"))
    [mark] = post.fields(MARK)
    assert forwarded(sender=sender, headers=f"{MARK}: {mark}\r\n".encode()) == TRANSPORT
    forged = f"{MARK}:\r\n forwardable\r\n".encode()
    assert forwarded(sender=sender, headers=forged, source=OUTSIDE) == FALLBACK


@pytest.mark.parametrize(
    "first_answer", [answers.accept, answers.problem(503, "temporary_failure")]
)
def test_copying_one_of_our_messages_gets_no_signature(scene, host, peer, first_answer):
    with scene.answering(first_answer):
        tag = host.send("fwd@a.test")
        post = wait_for(lambda: scene.receiver.posts_of(tag))[0]
        copy = b"X-Forged: yes\r\n" + bytes(post.message)
        host.submit("fwd@a.test", copy, source=OUTSIDE)
        assert scene.mx.wait_for_mail(tag)[0].fields("X-Forged") == ["yes"]
    scene.drain()
    assert not any(b"X-Forged" in bytes(post.message) for post in scene.receiver.posts_of(tag))
    assert len(scene.mx.mail(tag)) == 1


@pytest.mark.parametrize("kind", ["pipe", "content_filter", "smtpd_proxy_filter"])
@pytest.mark.parametrize(
    "checks",
    [NO_RECEIVED, "regexp:{{/^Received: from .*(by mx.*)/ REPLACE Received: $$1}}"],
    ids=["without Received", "without its from clause"],
)
def test_a_filter_neither_clears_a_stranger_nor_taints_a_user(scene, forwarded, kind, checks):
    with filtered(scene, kind, header_checks=checks):
        assert forwarded() in (MILTER, TRANSPORT)
        assert forwarded(source=OUTSIDE) == FALLBACK


def test_a_command_that_forwards_does_not_make_outside_mail_ours(scene, host, peer):
    command = f"/usr/sbin/sendmail -C {host.config_dir} -i -f alice@a.test bob@{peer}"
    aliases = host.table("aliases", f'onward "|{command}"', "texthash")
    with scene.changed(mydestination="local.a.test", alias_maps=aliases):
        ways = scene.ways(host.send("onward@local.a.test", source=OUTSIDE))
    assert ways == {f"bob@{peer}": FALLBACK}


def test_the_milter_does_not_sign_for_a_stranger_whom_postfix_lets_relay(scene, peer):
    with scene.changed(smtpd_relay_restrictions="check_client_access static:OK, reject"):
        assert scene.way(f"bob@{peer}", source=OUTSIDE) == FALLBACK


def test_postfix_reads_mynetworks_for_us(scene, forwarded):
    with scene.changed(mynetworks=f"!127.0.0.9, 127.0.0.0/8 # {OUTSIDE}"):
        assert forwarded(source="127.0.0.8") == TRANSPORT
        assert forwarded(source="127.0.0.9") == forwarded(source=OUTSIDE) == FALLBACK


def test_a_gateway_in_mynetworks_can_be_named_a_stranger(scene, host, peer, forwarded):
    gateway, to = {"source": "127.0.0.9"}, f"bob@{peer}"
    with scene.changed(), scene.configured(outbound={"strangers": ["127.0.0.9"]}):
        assert scene.way(to, **gateway) == FALLBACK
        assert "outbound.strangers" in host.cli("doctor", check=False).stdout
        set_up(host)
        assert scene.way(to, **gateway) == forwarded(**gateway) == FALLBACK
        mail = scene.only_copy(host.send("bob@a.test", sender="x@plain.test", **gateway))
        assert mail.fields(MARK) == ["forwardable"]
        assert forwarded(source="127.0.0.8") == TRANSPORT


def test_what_the_bridge_brought_is_a_strangers_even_without_a_mark(forwarded):
    stamp = b"Authentication-Results: mx.a.test; idmx=pass header.d=b.test header.s=s1\r\n"
    assert forwarded(by="sendmail", headers=stamp) == FALLBACK


def test_a_stranger_is_marked_and_other_mail_flows_with_our_daemons_dead(scene, host):
    for daemon in host.daemons:
        daemon.kill()
    try:
        [mail] = host.wait_for_mail(host.send("bob@a.test", source=OUTSIDE))
    finally:
        for daemon in host.daemons:
            daemon.start()
        host.reload_postfix()
    assert mail.fields(MARK) == ["forwardable"]


def test_a_login_counts_without_mynetworks_and_behind_a_filter(scene, host, peer, forwarded):
    def logged_in_way():
        return scene.ways(send_logged_in(host, f"bob@{peer}"))[f"bob@{peer}"]

    assert logged_in_way() == MILTER
    relays = "smtpd_relay_restrictions=check_client_access,static:OK,reject"
    return_port = f"{REINJECTION} -o smtpd_milters= -o {relays}"
    main = {"content_filter": "smtp:[127.0.0.1]:10024", "header_checks": NO_RECEIVED}
    with scene.changed(return_port, mynetworks="", **main):
        set_up(host)
        host.wait_for_border()
        assert logged_in_way() == TRANSPORT
        assert forwarded(source="127.0.0.1") == FALLBACK


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"smtpd_data_restrictions": ""}, "smtp/inet lacks $idmx_border"),
        ({"overrides": ["587/inet/smtpd_data_restrictions="]}, "587/inet lacks $idmx_border"),
        ({"overrides": ["587/inet/idmx_border="]}, "587/inet lacks $idmx_border"),
        (
            {"smtpd_data_restrictions": "check_client_access static:OK, $idmx_border"},
            "check_client_access may accept a stranger's mail",
        ),
        ({"header_checks": "regexp:{{/^X-/ IGNORE}}"}, "header_checks would remove"),
        ({"smtp_header_checks": "regexp:{{/^X-I/ REPLACE Y: 1}}"}, "smtp_header_checks would"),
        ({"message_drop_headers": MARK}, "message_drop_headers names"),
        ({"header_checks": "regexp:{{/forwardable/ IGNORE}}"}, "header_checks would remove"),
    ],
)
def test_with_a_gap_in_the_border_nothing_is_signed(scene, host, forwarded, change, cause):
    with scene.changed(**change):
        assert forwarded(source=OUTSIDE) == FALLBACK
        assert forwarded(by="sendmail") == FALLBACK
        assert host.log_lines("signing nothing", cause)


def test_doctor_names_a_gap_and_setup_closes_it(scene, host, forwarded):
    their_list = "587/inet/smtpd_data_restrictions=reject_unauth_pipelining,permit"
    with scene.changed(overrides=[their_list]):
        assert "587/inet lacks $idmx_border" in host.cli("doctor", check=False).stdout
        set_up(host)
        host.wait_for_border()
        assert forwarded(port=587) == TRANSPORT
        assert forwarded(port=587, source=OUTSIDE) == FALLBACK


def wait_until_the_gap_is_seen(host):
    """Outside the lab, Postfix itself uses no main.cf that is less than two seconds old."""
    wait_for(lambda: not host.milter.running or not record_file(host).exists())


def queue_unmarked(host, **options):
    """A stranger's message on hold, from a time without the rule."""
    host.postconf(smtpd_data_restrictions="check_client_access static:HOLD")
    host.reload_postfix()
    wait_until_the_gap_is_seen(host)
    tag = host.send("fwd@a.test", source=OUTSIDE, **options)
    host.postconf(smtpd_data_restrictions="$idmx_border")
    host.reload_postfix()
    return tag


def release(host):
    host.tool("postsuper", "-H", "ALL")
    host.tool("postqueue", "-f")


def is_signed(scene, to):
    """A user's new message, while others may be on hold."""
    tag = scene.host.send(to, by="sendmail")
    wait_for(lambda: scene.receiver.posts_of(tag) or scene.mx.mail(tag))
    return bool(scene.receiver.posts_of(tag))


@pytest.mark.parametrize(
    ("how", "checks"),
    [
        *((how, "") for how in ("released", "filtered", "unseen")),
        ("requeued", NO_RECEIVED),
        ("record lost", "regexp:{{/^Received: from client/ IGNORE}}"),
    ],
)
def test_mail_from_before_the_rule_is_not_signed(scene, host, peer, how, checks):
    future = b"Received: by mx.a.test (Postfix) id 1; Fri, 1 Jan 2100 00:00:00 +0000\r\n"
    with filtered(scene, "content_filter") if how == "filtered" else scene.changed():
        host.postconf(header_checks=checks)
        if how == "unseen":
            host.milter.kill()
        tag = queue_unmarked(host, headers=future)
        if how == "record lost":
            wait_for_border(host, despite_backlog=True)
            host.milter.kill()
            record_file(host).unlink()
        if not host.milter.running:
            host.milter.start()
        wait_for_border(host, despite_backlog=True)
        assert is_signed(scene, f"carol@{peer}")
        if how in ("requeued", "filtered"):
            host.requeue("ALL", "hold")
        else:
            release(host)
        assert scene.ways(tag) == {f"bob@{peer}": FALLBACK}


def test_old_mail_is_known_by_its_date_without_listing_the_queue(scene, host, peer):
    with scene.changed(overrides=["showq/unix/queue_directory=/nonexistent"]):
        tag = queue_unmarked(host)
        host.wait_for_border()
        assert is_signed(scene, f"bob@{peer}")
        release(host)
        assert scene.ways(tag) == {f"bob@{peer}": FALLBACK}


def test_setup_knows_undated_mail_that_an_alias_has_yet_to_send_on(scene, host, peer):
    with scene.changed(header_checks=NO_RECEIVED, receive_override_options="no_address_mappings"):
        host.milter.kill()
        tag = queue_unmarked(host)
        host.postconf(receive_override_options="")
        set_up(host)
        assert json.loads(record_file(host).read_text())["backlog"] == ["from <alice@a.test>"]
        host.milter.start()
        assert "from <alice@a.test> goes by SMTP" in host.cli("doctor", check=False).stdout
        host.requeue("ALL", "hold")
        assert scene.ways(tag) == {f"bob@{peer}": FALLBACK}


def test_a_session_from_before_setup_is_not_signed(scene, host, peer, forwarded):
    with scene.changed(smtpd_data_restrictions=""), host.smtp(OUTSIDE) as old_session:
        host.milter.kill()
        assert "1 open SMTP session" in host.cli("setup").stdout
        host.milter.start()
        assert f"have ended: {OUTSIDE}:" in host.cli("doctor", check=False).stdout
        old_session.sendmail(
            "alice@a.test", "fwd@a.test", compose("alice@a.test", tag := new_tag())
        )
        assert scene.ways(tag) == {f"bob@{peer}": FALLBACK}
        old_session.quit()
        host.wait_for_border()
        assert forwarded() == TRANSPORT


def test_an_unrelated_edit_or_a_lost_record_does_not_stop_signing(scene, host, forwarded):
    with scene.changed():
        assert forwarded() == TRANSPORT
        host.postconf(smtpd_banner="$myhostname ESMTP")
        record_file(host).unlink()
        assert forwarded() == TRANSPORT
        host.wait_for_border()


def test_queued_mail_outlives_a_chmod_and_the_loss_of_our_state(scene, host, peer):
    with scene.changed(header_checks="regexp:{{/^Subject:/ HOLD}}"):
        host.wait_for_border()
        tag = host.send("fwd@a.test")
        host.milter.kill()
        (host.config_dir / "main.cf").chmod(0o644)
        shutil.rmtree(host.state_dir / "outbound")
        host.cli("setup")
        host.milter.start()
        host.cli("discover", peer)
        scene.wait_for_route(peer)
        release(host)
        assert scene.ways(tag) == {f"bob@{peer}": TRANSPORT}


def test_a_new_key_leaves_postfix_and_other_domains_alone(scene, host, forwarded):
    before = host.postconf("-n")
    with scene.configured(), host.smtp(OUTSIDE):
        host.publish_records(host.cli("key", "new", "new.test").stdout)
        assert forwarded() == TRANSPORT
        wait_for(lambda: forwarded(sender="x@new.test") == TRANSPORT)
        assert forwarded(sender="x@new.test", source=OUTSIDE) == FALLBACK
    assert host.postconf("-n") == before

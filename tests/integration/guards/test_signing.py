"""We never sign mail whose sender of ours a stranger chose, and we sign the rest."""

import shutil

import pytest

from tests.lab import OUTSIDE, answers, compose, new_tag, wait_for
from tests.lab.filters import REINJECTION, start_smtp_filter
from tests.lab.sasl import add_login, send_logged_in
from tests.lab.scene import FALLBACK, MILTER, TRANSPORT

NO_RECEIVED = "regexp:{{/^Received:/ IGNORE}}"
RECORD = "outbound/border.json"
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


def test_only_a_stranger_with_a_sender_of_ours_is_marked(scene, host, forwarded):
    def marks(**options):
        return scene.only_copy(host.send("bob@a.test", **options)).fields(MARK)

    assert marks(source=OUTSIDE) == ["yes"]
    assert marks() == marks(source=OUTSIDE, sender="x@plain.test") == []
    assert forwarded() == forwarded(source=OUTSIDE, sender="") == TRANSPORT
    assert forwarded(source=OUTSIDE) == forwarded("postmaster", source=OUTSIDE) == FALLBACK


@pytest.mark.parametrize(
    "sender",
    ["ceo", '"ceo"@A.TEST.', "ceo%plain.test@a.test", "plain.test!ceo@a.test", "ceo@\uff41.test"],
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
        ("masquerade_domains", None, "x@sub.a.test"),
    ],
)
def test_a_sender_that_becomes_ours_is_marked(scene, forwarded, parameter, key, sender):
    main = {parameter: f"inline:{{{key}=ceo@a.test}}" if key else "a.test"}
    with scene.changed(recipient_delimiter="+", mydestination="local.test", **main):
        assert forwarded(sender=sender) == TRANSPORT
        assert forwarded(sender=sender, source=OUTSIDE) == FALLBACK


def test_a_sender_that_srs_rewrites_is_ours_to_sign(scene, forwarded):
    srs = "regexp:{{/^(.+)@(plain.test)$$/ SRS0=hash=TT=$$2=$$1@a.test}}"
    with scene.changed(sender_canonical_maps=srs):
        assert forwarded(source=OUTSIDE, sender="x@plain.test") == TRANSPORT
        assert forwarded(source=OUTSIDE, sender="SRS0=hash=TT=plain.test=x@a.test") == FALLBACK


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


def test_what_the_bridge_hands_to_sendmail_counts_by_its_signer(forwarded):
    def bridged(domain):
        stamp = f"Authentication-Results: mx.a.test; idmx=pass header.d={domain} header.s=s1\r\n"
        return forwarded(by="sendmail", headers=stamp.encode())

    assert (bridged("a.test"), bridged("b.test")) == (FALLBACK, TRANSPORT)


def test_a_stranger_is_marked_and_other_mail_flows_with_our_daemons_dead(scene, host):
    for daemon in host.daemons:
        daemon.kill()
    try:
        forged = host.wait_for_mail(host.send("bob@a.test", source=OUTSIDE))
        honest = host.wait_for_mail(host.send("bob@a.test", source=OUTSIDE, sender="x@plain.test"))
    finally:
        for daemon in host.daemons:
            daemon.start()
        host.reload_postfix()
    assert (forged[0].fields(MARK), honest[0].fields(MARK)) == (["yes"], [])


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
        (
            {"overrides": ["cleanup/unix/canonical_maps=inline:{x@plain.test=x@a.test}"]},
            "does not mark the senders that inline:",
        ),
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
    wait_for(lambda: not host.milter.running or not (host.state_dir / RECORD).exists())


def queue_unmarked(host):
    """A stranger's message on hold, from a time without the rule."""
    host.postconf(smtpd_data_restrictions="check_client_access static:HOLD")
    host.reload_postfix()
    wait_until_the_gap_is_seen(host)
    tag = host.send("fwd@a.test", source=OUTSIDE)
    host.postconf(smtpd_data_restrictions="$idmx_border")
    host.reload_postfix()
    return tag


@pytest.mark.parametrize("how", ["released", "requeued", "filtered", "unseen", "state lost"])
def test_mail_from_before_the_rule_is_not_signed(scene, host, peer, how):
    change = filtered(scene, "content_filter") if how == "filtered" else scene.changed()
    with change:
        host.postconf(header_checks=NO_RECEIVED)
        if how == "unseen":
            host.milter.kill()
        tag = queue_unmarked(host)
        if how != "unseen":
            wait_for(lambda: scene.receiver.posts_of(sent(host, peer)), "new mail to be signed")
            host.milter.kill()
        if how == "state lost":
            (host.state_dir / RECORD).unlink()
        host.milter.start()
        if how == "released":
            host.tool("postsuper", "-H", "ALL")
            host.tool("postqueue", "-f")
        else:
            host.requeue("ALL", "hold")
        assert scene.ways(tag) == {f"bob@{peer}": FALLBACK}


def test_a_long_queue_is_not_listed_again_for_each_message(scene, host, peer):
    def way():
        tag = host.send(f"carol@{peer}", by="sendmail")
        wait_for(lambda: scene.receiver.posts_of(tag) or scene.mx.mail(tag))
        return TRANSPORT if scene.receiver.posts_of(tag) else FALLBACK

    with scene.changed():
        queue_unmarked(host)
        wait_for(lambda: scene.receiver.posts_of(sent(host, peer)), "new mail to be signed")
        [old] = (host.queue_dir / "hold").iterdir()
        foreign = old.read_bytes().replace(b"alice@a.test", b"other@z.test")
        for copy in (old.with_name(f"ABCDE{number:05}") for number in range(10_000)):
            copy.write_bytes(foreign)
            shutil.chown(copy, "postfix")
            copy.chmod(0o700)
        ways = [way(), way()]
        host.tool("postsuper", "-d", "ALL", "hold")
    assert ways == [TRANSPORT, FALLBACK]


def sent(host, peer):
    """A user's message, once it has left the queue."""
    tag = host.send(f"carol@{peer}", by="sendmail")
    wait_for(lambda: [entry["queue_name"] for entry in host.queue()] == ["hold"])
    return tag


def test_an_smtpd_from_before_the_rule_keeps_the_border_open(scene, host, peer, forwarded):
    with scene.changed(smtpd_data_restrictions=""), host.smtp(OUTSIDE) as old_session:
        wait_until_the_gap_is_seen(host)
        host.postconf(smtpd_data_restrictions="$idmx_border")
        host.begin_reload()
        host.wait_for_log("signing nothing", "still run with earlier settings")
        old_session.sendmail(
            "alice@a.test", "fwd@a.test", compose("alice@a.test", tag := new_tag())
        )
        assert scene.ways(tag) == {f"bob@{peer}": FALLBACK}
        old_session.quit()
        host.wait_for_border()
        assert forwarded() == TRANSPORT


def test_a_rule_in_master_cf_counts_only_after_a_reload(scene, host, forwarded):
    with scene.changed(overrides=["587/inet/smtpd_data_restrictions="]):
        assert forwarded(by="sendmail") == FALLBACK
        host.postconf("-PX", "587/inet/smtpd_data_restrictions")
        assert forwarded(port=587, source=OUTSIDE) == FALLBACK
        assert host.log_lines("signing nothing", "not been reloaded")


def test_an_unrelated_edit_or_a_lost_record_does_not_stop_signing(scene, host, forwarded):
    with scene.changed():
        assert forwarded() == TRANSPORT
        host.postconf(smtpd_banner="$myhostname ESMTP")
        (host.state_dir / RECORD).unlink(missing_ok=True)  # the milter may be writing it anew
        assert forwarded() == TRANSPORT
        host.wait_for_border()


def test_a_new_domain_is_signed_only_once_the_rule_covers_it(scene, host, forwarded):
    key = host.config["signing"]["a.test"]
    record = host.cli("key", "show").stdout.replace("a.test", "new.test")
    host.publish_records(record)
    with scene.changed(), scene.configured(signing={"new.test": key}):
        assert forwarded(sender="x@new.test", source=OUTSIDE) == FALLBACK
        assert "mail from new.test goes by SMTP" in host.cli("doctor", check=False).stdout
        set_up(host)
        host.wait_for_border()
        assert forwarded(sender="x@new.test") == TRANSPORT
        assert forwarded(sender="x@new.test", source=OUTSIDE) == FALLBACK

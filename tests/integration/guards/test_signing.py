"""We never sign for an outside client that did not authenticate."""

import pytest

from tests.lab import OUTSIDE
from tests.lab.filters import REINJECTION, start_smtp_filter
from tests.lab.sasl import add_login, send_logged_in
from tests.lab.scene import FALLBACK, MILTER, TRANSPORT, reload_wholly

NO_RECEIVED = "regexp:{{/^Received:/ IGNORE}}"


@pytest.fixture(scope="module", autouse=True)
def forwarder(lab, host, peer):
    """fwd@a.test leads to an IDMX domain, and port 587 takes logins."""
    add_login(host)
    start_smtp_filter(lab)
    host.postconf("-M", "587/inet=587 inet n - y - - smtpd -o smtpd_sasl_auth_enable=yes")
    host.postconf(virtual_alias_maps=f"inline:{{fwd@a.test=bob@{peer}}}")
    reload_wholly(host)


@pytest.fixture
def forwarded(scene, host, peer):
    """The way of a message to the alias, with a sender for whom we hold a key."""

    def way(**options):
        ways = scene.ways(host.send("fwd@a.test", **options))
        assert list(ways) == [f"bob@{peer}"]
        return ways[f"bob@{peer}"]

    return way


def filtered(scene, kind, **main):
    """Postfix with a filter that does not say who the client was, unless `main` has XFORWARD."""
    if kind == "pipe":
        sendmail = f"/usr/sbin/sendmail -C {scene.host.config_dir} -G -i -f $sender -- $recipient"
        pipe = f"scan unix - n n - - pipe user=nobody argv={sendmail}"
        return scene.changed(pipe, overrides=["smtp/inet/content_filter=scan:"], **main)
    main[kind] = "smtp:[127.0.0.1]:10024" if kind == "content_filter" else "127.0.0.1:10024"
    return scene.changed(REINJECTION, **main)


def test_an_alias_forwards_outside_mail_by_smtp(forwarded):
    assert forwarded() == TRANSPORT
    assert forwarded(source=OUTSIDE) == FALLBACK
    assert forwarded(source=OUTSIDE, sender="") == FALLBACK


def test_a_received_field_that_claims_a_login_changes_nothing(scene, forwarded):
    claim = (
        f"Received: from x (unknown [{OUTSIDE}])\r\n"
        "\tby mx.a.test (Postfix) with ESMTPSA id 1234ABCD; Thu, 1 Jan 2026 00:00:00 +0000\r\n"
    ).encode()
    assert forwarded(source=OUTSIDE, headers=claim) == FALLBACK
    with scene.changed(header_checks="regexp:{{/^Received:.*client.test/ IGNORE}}"):
        assert forwarded(source=OUTSIDE, headers=claim) == FALLBACK


@pytest.mark.parametrize("kind", ["pipe", "content_filter", "smtpd_proxy_filter"])
def test_a_filter_does_not_make_outside_mail_ours(scene, forwarded, kind):
    with filtered(scene, kind):
        assert forwarded() in (MILTER, TRANSPORT)
        assert forwarded(source=OUTSIDE) == FALLBACK
    with filtered(scene, kind, smtp_header_checks=NO_RECEIVED):
        assert forwarded(source=OUTSIDE) == FALLBACK


def test_without_received_fields_the_client_still_counts(scene, forwarded):
    with scene.changed(smtp_header_checks=NO_RECEIVED):
        assert forwarded() == TRANSPORT
        assert forwarded(source=OUTSIDE) == FALLBACK
        assert forwarded(by="sendmail") == TRANSPORT
        verified = b"Authentication-Results: mx.a.test;\r\n\tidmx=pass header.d=b.test\r\n"
        assert forwarded(by="sendmail", headers=verified) == FALLBACK


@pytest.mark.parametrize("checks", ["", NO_RECEIVED], ids=["as usual", "without Received"])
def test_a_command_that_forwards_does_not_make_outside_mail_ours(scene, host, peer, checks):
    command = f"/usr/sbin/sendmail -C {host.config_dir} -i -f alice@a.test bob@{peer}"
    aliases = host.table("aliases", f'onward "|{command}"', "texthash")
    with scene.changed(mydestination="local.a.test", alias_maps=aliases, smtp_header_checks=checks):
        ways = scene.ways(host.send("onward@local.a.test", source=OUTSIDE))
    assert ways == {f"bob@{peer}": FALLBACK}


def test_requeueing_does_not_make_outside_mail_ours(scene, host, peer):
    with scene.changed(smtpd_helo_restrictions="static:HOLD"):
        tag = host.send("fwd@a.test", source=OUTSIDE)
        host.requeue("ALL", "hold")
        assert scene.ways(tag) == {f"bob@{peer}": FALLBACK}


def test_the_milter_does_not_sign_for_a_stranger_whom_postfix_lets_relay(scene, peer):
    with scene.changed(smtpd_relay_restrictions="check_client_access static:OK, reject"):
        assert scene.way(f"bob@{peer}", source=OUTSIDE) == FALLBACK


def test_mynetworks_may_exclude_and_use_tables(scene, host, forwarded):
    table = host.table("networks", "127.0.0.0/8 ok", "cidr")
    with scene.changed(mynetworks=f"!127.0.0.9, {table}"):
        assert forwarded(source="127.0.0.8") == TRANSPORT
        assert forwarded(source="127.0.0.9") == FALLBACK


def logged_in_way(scene, peer):
    return scene.ways(send_logged_in(scene.host, f"bob@{peer}"))[f"bob@{peer}"]


def test_a_login_gets_idmx_by_both_doors_but_not_for_its_address(scene, peer, forwarded):
    assert logged_in_way(scene, peer) == MILTER
    with scene.configured(outbound={"direct": "off"}):
        assert logged_in_way(scene, peer) == TRANSPORT
    assert forwarded(source=OUTSIDE) == FALLBACK


def test_a_login_counts_on_a_port_without_our_milter(scene, peer):
    with scene.changed(overrides=["587/inet/smtpd_milters="]):
        assert logged_in_way(scene, peer) == TRANSPORT


def test_a_login_survives_a_content_filter(scene, peer):
    xforward = {"smtp_send_xforward_command": "yes", "smtpd_authorized_xforward_hosts": "127.0.0.1"}
    for main in ({}, xforward):
        with filtered(scene, "content_filter", **main):
            assert logged_in_way(scene, peer) in (MILTER, TRANSPORT)

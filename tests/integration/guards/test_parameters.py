"""What a sender asks of MAIL and RCPT holds for mail that goes on by SMTP."""

import ssl

import pytest

from tests.lab import compose, new_tag
from tests.lab.scene import FALLBACK, LOCAL, TRANSPORT


@pytest.fixture(scope="module")
def strict(lab):
    """It knows only a few users, and makes IDMX mail fall back."""
    host = lab.host("strict.test")
    lab.dns.set("_idmx.strict.test", "SVCB", "1 idmx.old.test.")
    return host


def test_notify_never_brings_no_bounce_after_the_fallback(scene, host, strict):
    tag = host.send("nobody@strict.test", rcpt_options=["NOTIFY=NEVER"])
    assert scene.ways(tag) == {}
    host.wait_for_log("nobody@strict.test", "handed to SMTP")
    assert host.log_lines("nobody@strict.test", "status=bounced")


def test_a_bounce_after_the_fallback_has_the_envelope_id_and_the_original_recipient(
    scene, host, strict
):
    tag = host.send(
        "unknown@strict.test",
        b"The secret body.\r\n",
        mail_options=["RET=HDRS", "ENVID=order+2B42"],
        rcpt_options=["ORCPT=rfc822;first+2Btag@list.test"],
    )
    assert scene.ways(tag) == {"alice@a.test": LOCAL}
    [bounce] = host.mail(tag)
    assert b"from idmx-fallback" in bounce.raw
    assert b"Original-Envelope-Id: order+42" in bounce.raw
    assert bounce.report[0]["Original-Recipient"] == "rfc822;first+tag@list.test"
    assert b"secret body" not in bounce.raw


def test_success_after_the_fallback_is_reported_once_by_the_last_hop(scene, host, strict):
    tag = host.send("bob@strict.test", rcpt_options=["NOTIFY=SUCCESS"])
    host.wait_for_mail(tag)
    assert b"from idmx-fallback" in strict.wait_for_mail(tag)[0].head
    scene.drain()
    assert [block["Action"] for mail in host.mail(tag) for block in mail.report] == ["delivered"]


def test_success_is_reported_once_and_only_for_those_who_asked(scene, host, peer):
    tag = new_tag()
    with host.smtp() as client:
        client.ehlo()
        client.mail("alice@a.test", ["ENVID=e1"])
        client.rcpt(f"asks@{peer}", ["NOTIFY=SUCCESS"])
        client.rcpt(f"quiet@{peer}", ["NOTIFY=NEVER"])
        assert client.data(compose("alice@a.test", tag))[0] == 250
    by_idmx = dict.fromkeys([f"asks@{peer}", f"quiet@{peer}"], TRANSPORT)
    assert scene.ways(tag) == by_idmx | {"alice@a.test": LOCAL}
    [report] = host.mail(tag)
    [block] = report.report
    assert (block["Final-Recipient"], block["Action"]) == (f"rfc822; asks@{peer}", "relayed")
    assert b"Original-Envelope-Id: e1" in report.raw


def test_the_requiretls_field_keeps_a_message_off_idmx(scene, peer):
    assert scene.way(f"bob@{peer}", headers=b"TLS-Required: No\r\n") != FALLBACK
    tag = scene.host.send(f"bob@{peer}", headers=b"Require-TLS-ESMTP: yes\r\n")
    scene.host.wait_for_log("handed to SMTP", "demands REQUIRETLS")
    scene.drain()
    assert not scene.receiver.posts_of(tag)


@pytest.mark.parametrize("main", [{}, {"requiretls_esmtp_header": "no"}], ids=str)
def test_requiretls_is_never_weakened(lab, scene, host, main):
    if not host.postconf("-dh", "requiretls_enable"):
        pytest.skip("REQUIRETLS came with Postfix 3.11")
    domain, tag = scene.routed_domain(), new_tag()
    trust = ssl.create_default_context(cafile=lab.ca.certificate)
    trust.check_hostname = False
    with scene.changed(smtp_discard_ehlo_keywords="starttls", **main), host.smtp() as client:
        scene.wait_for_route(domain, listed=not main)
        client.starttls(context=trust)
        client.sendmail(
            "alice@a.test", f"{tag}@{domain}", compose("alice@a.test", tag), ["REQUIRETLS"]
        )
        assert scene.ways(tag) == {"alice@a.test": LOCAL}
        assert "REQUIRETLS" in host.mail(tag)[0].report[0]["Diagnostic-Code"]

"""The fallback smtpd takes what Postfix has already accepted, whatever main.cf demands."""

import pytest

from tests.lab import compose, new_tag
from tests.lab.scene import FALLBACK, LOCAL, TRANSPORT

STAGES = ("client", "helo", "sender", "recipient", "data", "end_of_data")
STRICT = {
    "restrictions": {f"smtpd_{stage}_restrictions": "reject" for stage in STAGES}
    | {"smtpd_relay_restrictions": "reject", "smtpd_reject_unlisted_sender": "yes"},
    "networks": {"mynetworks": "192.0.2.0/24", "smtpd_client_message_rate_limit": 1},
    "one protocol": {"inet_protocols": "ipv4"},
    "TLS": {"smtpd_tls_security_level": "encrypt", "smtpd_tls_wrappermode": "yes"},
    "proxies": {
        "smtpd_upstream_proxy_protocol": "haproxy",
        "smtpd_proxy_filter": "127.0.0.1:10024",
    },
    "milters": {"smtpd_milters": "unix:/not/running", "milter_default_action": "reject"},
    "extensions": {
        "smtpd_discard_ehlo_keywords": "chunking pipelining",
        "smtpd_recipient_limit": 1,
    },
    "a mailbox server": {
        "lmtp_tls_security_level": "encrypt",
        "lmtp_generic_maps": "static:wrong@a.test",
        "lmtp_discard_lhlo_keyword_address_maps": "static:xforward",
        "lmtp_destination_recipient_limit": 1,
    },
}


@pytest.mark.parametrize("name", STRICT)
def test_mail_falls_back_under_settings_made_for_other_services(scene, host, old, name):
    recipients = [f"bob@{old}", f"carol@{old}"]
    with scene.changed(**STRICT[name]):
        for _ in range(2):
            tag = host.send(recipients, by="sendmail", sender="cron@a.test")
            assert scene.ways(tag) == dict.fromkeys(recipients, FALLBACK)


def test_a_message_at_the_size_and_hop_limits_falls_back(scene, host, old):
    """That smtpd adds a Received field, which must not tip it over either."""

    def largest_accepted():
        for size in range(20_000, 19_000, -40):
            tag, body = new_tag(), b"".join([b"x" * 38 + b"\r\n"] * (size // 40))
            message = compose("alice@a.test", tag, body, b"Received: by elsewhere\r\n" * 3)
            with host.smtp() as client:
                client.helo()
                client.mail("alice@a.test")
                client.rcpt(f"bob@{old}")
                if client.data(message)[0] == 250:
                    return tag
        raise AssertionError("Postfix took no message")

    with scene.changed(message_size_limit=20_500, hopcount_limit=5):
        assert scene.ways(largest_accepted()) == {f"bob@{old}": FALLBACK}


def test_the_fallback_keeps_to_the_tls_level(scene, host, old):
    with scene.changed(smtp_tls_security_level="encrypt", smtp_discard_ehlo_keywords="starttls"):
        tag = host.send(f"bob@{old}")
        host.wait_for_deferral(f"bob@{old}", "TLS is required")
        assert not list(scene.copies(tag))


def test_the_fallback_and_the_transport_take_over_the_smtp_clients_options(scene, host, peer, old):
    checks = host.table("secrets", "/^X-Secret:/ REPLACE X-Secret: none", "regexp")
    overrides = ["smtp/unix/smtp_helo_name=out.a.test", f"smtp/unix/smtp_header_checks={checks}"]
    with scene.changed(overrides=overrides):
        host.cli("setup")
        host._age_main_cf()
        host.reload_postfix()
        scene.wait_for_way(peer, TRANSPORT)
        scene.wait_for_way(old, FALLBACK)
        tag = host.send([f"bob@{peer}", f"bob@{old}"], headers=b"X-Secret: 42\r\n")
        assert scene.ways(tag) == {f"bob@{peer}": TRANSPORT, f"bob@{old}": FALLBACK}
    assert [mail.fields("X-Secret") for _, _, mail in scene.copies(tag)] == [["none"], ["none"]]
    assert scene.mx.mail(tag)[0].fields("Received")[0].startswith("from out.a.test ")


def test_a_refusal_after_the_fallback_bounces_once(lab, scene, host):
    strict = lab.host("strict.test")
    lab.dns.set("_idmx.strict.test", "SVCB", "1 idmx.old.test.")
    tag = host.send(["nobody@strict.test", "bob@strict.test"])
    assert scene.ways(tag) == {"alice@a.test": LOCAL}
    assert [block["Status"] for block in host.mail(tag)[0].report] == ["5.1.1"]
    assert b"from idmx-fallback" in strict.wait_for_mail(tag)[0].head


def test_a_sender_without_a_key_falls_back_at_once(scene, peer):
    assert scene.way(f"bob@{peer}", sender="someone@elsewhere.test") == FALLBACK
